"""Matmuls, convolutions and attention at the sizes of the tensor cores' schedules. Each adds values to a builder, or
raises Unfit.
"""

import math

from builder import require
from operations import error_bound
from programs import CODE_EXTREMES, CODE_RUN, LEAF_BOUND
from sizes import ONE, Size, most_elements

LONGEST = 16_384
LONG_DEPTH = 2048  # from which Hopper has its largest tiles
HEAD_SIZES = (8, 16, 32, 40, 64, 64, 64, 80, 96, 128, 128, 192, 256)
# Of a gradient's row, relative to its norm plus a usual row's.
ROW_ERRORS = {"bf16": 0.02, "f16": 0.003, "f32": 1e-5}


def extent(b, low, high, may_vary=True):
    """Evenly on a logarithmic scale. Most are aligned for the copy engine, and some are whole tiles."""
    size = math.exp(b.random.uniform(math.log(low), math.log(high)))
    if may_vary and b.is_dynamic and b.chance(0.25):
        return Size.of("A") * (8 * math.ceil(size / 8 / Size.of("A").high))
    grain = b.choice(1, 8, 8, 8, 8, 64, 64, 128) if high > 64 else 1
    return Size.of(grain * max(1, round(size / grain)))


def element_type(b):
    return (
        "f32"
        if b.build.tf32
        else b.choice(*["bf16"] * 5, *["f16"] * 3, *["f32"] * (1 if b.build.draws_schedules else 2))
    )


def require_work(b, *sizes, is_thin=False):
    work = most_elements(sizes)
    require(work < b.suite.work.stop and (is_thin or work >= b.suite.work.start))


def small(b, x):
    """Unlike a clamp, a remainder still shows a small error in a large value."""
    return x if x.bound <= LEAF_BOUND else b.compute("{0} % 7 - 3", [x], bound=3)


def factor(b, dtype, shape):
    """An operand in any layout, which may be computed from a leaf."""
    if b.chance(0.85):
        return small(b, b.partner(dtype, shape))
    stored = b.leaf(b.choice(dtype, "f32", "i8"), shape)
    return b.compute(f"clamp({{0}}.to({dtype}), -3, 4)", [stored], dtype=dtype, bound=3.9)


def matrix(b, dtype, shape):
    """Of [outputs, inputs, taps...], and a bound on the sum of the magnitudes for one output."""
    depth = most_elements(shape[1:])
    if not b.build.quantize:
        return factor(b, dtype, shape), LEAF_BOUND * depth
    if b.chance(0.15):
        return b.leaf(dtype, shape, ("input", "state")), LEAF_BOUND * depth
    require(shape[0].is_static and shape[1].is_static and shape[1].low % CODE_RUN == 0)
    # Far more outputs than inputs, even in two matrices that are packed as one, would become int8 instead.
    require(b.build.quantize == "int8" or shape[0].low < 4 * depth)
    extreme = max(map(abs, CODE_EXTREMES[b.build.quantize]))
    weight = b.append(dtype, shape, extreme, kind="weight", codes=b.build.quantize)
    return weight, 2 * LEAF_BOUND * depth + extreme * most_elements(shape[2:])


def multiply(b, x, columns):
    batch, depth, shape = x.shape[:-2], x.shape[-1], (*x.shape[:-1], columns)
    if not b.build.quantize and b.chance(0.6 if batch else 0.2):
        y = factor(b, x.dtype, (*batch, depth, columns))
        b.note("matmul", left=x, right=y)
        return b.compute("{0} @ {1}", [x, y], shape, bound=x.bound * y.bound * depth.high)
    weight, total = matrix(b, x.dtype, (columns, depth))
    b.note("matmul", left=x, right=weight)
    if b.chance(0.7):
        return b.compute("linear({0}, {1})", [x, weight], shape, bound=x.bound * total)
    bias = b.leaf(x.dtype, (columns,))
    return b.compute("linear({0}, {1}, {2})", [x, weight, bias], shape, bound=x.bound * total + LEAF_BOUND)


def matmul(b):
    is_thin = b.chance(0.05 if b.build.draws_schedules else 0.3)
    batch = [extent(b, 2, 48)] if b.chance(0.2) else []
    rows = Size.of(b.choice(1, 1, 1, 2, 3, 8, 16, 17)) if is_thin else extent(b, 24, LONGEST)
    columns, depth = extent(b, 16, LONGEST), extent(b, b.choice(16, LONG_DEPTH), LONGEST, b.chance(0.3))
    require_work(b, *batch, rows, columns, depth, is_thin=is_thin)
    x = factor(b, element_type(b), (*batch, rows, depth))
    y = multiply(b, x, columns)
    if b.chance(0.15):
        other = multiply(b, x, columns)
        b.compute(b.choice("relu({0}) - {1}", "maximum({0}, {1})"), [y, other], bound=y.bound + other.bound)


def next_matmul(b, x):
    require(x is b.values[-1] and len(x.shape) in (2, 3) and x.dtype in ROW_ERRORS and x.shape[-1].low)
    columns = extent(b, 16, LONGEST)
    require_work(b, *x.shape, columns, is_thin=True)
    multiply(b, small(b, x), columns)


def recurrence(b, x):
    """A recurrent layer of up to three gates on a corner of x. Its remainders keep the states exact."""
    steps, rows, units, gates = (
        b.random.randint(1, 6),
        b.choice(1, 3, 8, 19),
        extent(b, 8, 160, False),
        b.choice(1, 2, 3),
    )
    require(len(x.shape) == 2 and x.dtype in ROW_ERRORS and not b.build.quantize)
    require(x.shape[0].low >= steps * rows and x.shape[1].low >= units.low)
    first, weight = b.leaf(x.dtype, (Size.of(rows), units)), b.leaf(x.dtype, (units * gates, units))
    parts = " + ".join(f"linear(h, {{2}}).chunk({gates}, 1)[{i}] % {5 + i}" for i in range(gates))
    step = f"lambda h, row: (lambda new: (new, new - h))(({parts} + row) % 7 - 3)"
    template = f"scan({step}, {{1}}, {{0}}[:{steps * rows}, :{units}].reshape({steps}, {rows}, {units}))[1]"
    b.compute(template, [small(b, x), first, weight], (Size.of(steps), Size.of(rows), units), bound=4 + LEAF_BOUND)


def scale_channels(b, x):
    """By powers of two, which give the same result if they are folded into the weights."""
    require(len(x.shape) >= 2 and x.dtype in ROW_ERRORS)
    signs = b.leaf(x.dtype, (x.shape[1], ONE, ONE) if len(x.shape) == 4 else x.shape[-1:])
    b.compute(f"{{0}} * where({{1}} > 0, 2, -1).to({x.dtype})", [x, signs], bound=2 * x.bound)


def convolution(b):
    dtype, images = element_type(b), Size.of("B") if b.is_dynamic else extent(b, 1, 32)
    channels, outputs = Size.of(b.choice(3, 8, 24, 32, 64, 64, 96, 128, 256, 512)), extent(b, 16, 512, False)
    taps, stride, dilation = b.choice(1, 2, 3, 3, 3, 5, 7), b.choice(1, 1, 2), b.choice(1, 1, 1, 2)
    padding = b.choice(0, taps // 2 * dilation)
    sides = [extent(b, 4, 64, False) for _ in range(2)]
    lengths = [(side.low + 2 * padding - dilation * (taps - 1) - 1) // stride + 1 for side in sides]
    require(min(lengths) > 0)
    shape, window = (images, outputs, *map(Size.of, lengths)), (Size.of(taps),) * 2
    require_work(b, *shape, channels, *window)
    # The reference stores every patch.
    require(most_elements([images, channels, *shape[2:], *window]) <= 4 * b.suite.most_elements)
    if b.chance(0.5):
        x = b.move("{0}.permute(0, 3, 1, 2)", [b.leaf(dtype, (images, *sides, channels))], (images, channels, *sides))
    else:
        x = factor(b, dtype, (images, channels, *sides))
    filters, total = matrix(b, dtype, (outputs, channels, *window))
    b.note("convolution", image=x, filters=filters)
    call = f"conv2d({{0}}, {{1}}, stride={stride}, padding={padding}, dilation={dilation})"
    b.compute(call, [x, filters], shape, bound=x.bound * total)


def mask(b, dtype, samples, heads, rows, keys):
    """The argument, with {3} for its operand, and a list of that if it has one. Some hide every key."""
    if b.chance(0.45):
        return f"is_causal={b.chance(0.7)}", []
    if b.chance(0.55):
        distance = f"(arange({rows})[:, None] - arange({keys}))"
        least = b.random.randint(-keys.high, rows.high + rows.high // 4)
        window = f" & ({distance} < {least + extent(b, 4, 1024, False).low})"
        return f"attn_mask=({distance} >= {least}){b.choice(window, '')}", []
    shape = b.choice((samples, ONE, ONE, keys), (rows, keys), (heads, rows, keys), (samples, ONE, rows, keys))
    return "attn_mask={3}", [b.leaf(b.choice("bool", dtype), shape)]


def attention(b):
    is_thin = b.chance(0.25)
    rows = Size.of(b.choice(1, 1, 2, 4)) if is_thin else extent(b, 16, 2048)
    keys = extent(b, 16, LONGEST if is_thin else 2048) if is_thin or b.chance(0.5) else rows
    attend(b, extent(b, 1, 8), extent(b, 1, 32, False), rows, keys, b.choice(*HEAD_SIZES))


def crowded_attention(b):
    """With more tiles than a GPU has multiprocessors."""
    rows, keys = extent(b, 129, 600, False), extent(b, 16, 600)
    size = b.choice(8, 16, 32, 64, 64, 128)
    attend(b, Size.of(b.choice(3, 4)), extent(b, 17, 33, False), rows, keys, size, is_plain=b.chance(0.4))


def score_scale(head_size, has_gradient, are_alike):
    """A few keys should decide each row, so that a lost one shows. But where one key has all the weight, a gradient is
    only the rounding error of the result, in PyTorch's flash kernel too. A query's score with itself is the largest.
    """
    if has_gradient and are_alike:
        return 2.0 ** -round(math.log2(head_size) + 2)
    return 2.0 ** -round(math.log2(head_size) / 2 + (3 if has_gradient else 1))


def attend(b, samples, key_heads, rows, keys, head_size, is_plain=False):
    """Plain attention has no mask and no gradient. Only that gets the tallest tile."""
    dtype, sharers, size, is_thin = element_type(b), b.choice(1, 1, 2, 4), Size.of(head_size), rows.high <= 4
    heads = key_heads * sharers
    require_work(b, samples, heads, rows, keys, size, Size.of(2), is_thin=is_thin)
    # The reference stores the scores, and the keys for each head.
    require(most_elements([samples, heads, keys]) * max(rows.high, size.low) <= 2 * b.suite.most_elements)
    q = factor(b, dtype, (samples, heads, rows, size))
    k, v = (factor(b, dtype, (samples, key_heads, keys, size)) for _ in range(2))
    b.note("attention", query=q, key=k, value=v)
    argument, given = ("None", []) if is_plain else mask(b, dtype, samples, heads, rows, keys)
    has_gradient = not (is_thin or is_plain) and b.chance(0.5)
    scale = score_scale(head_size, has_gradient, b.source(q) is b.source(k))
    call = f"scaled_dot_product_attention(q, k, v, {argument}, scale={scale}, enable_gqa={sharers > 1})"
    function, rounding = f"lambda q, k, v: {call}", "f16" if b.build.tf32 else dtype
    if not has_gradient:
        b.compute(f"({function})({{0}}, {{1}}, {{2}})", [q, k, v, *given], bound=5, error=error_bound(rounding, 5))
        return
    operands = [q, k, v, *given, factor(b, dtype, q.shape)]
    template = f"{{out}}_all = vjp({function}, {{0}}, {{1}}, {{2}})[1]({{{len(operands) - 1}}})\n{{out}} = {{out}}_all"
    fields = {"bound": 1, "error": ROW_ERRORS[rounding], "is_by_row": True}
    for number in b.random.sample(range(3), b.choice(1, 3, 3)):
        names = tuple(operand.name for operand in operands)
        gradient = b.append(dtype, (q, k, v)[number].shape, template=f"{template}[{number}]", operands=names, **fields)
        template, operands = ("{0}_all", [gradient]) if len(operands) > 1 else (template, operands)


def draw_contraction(b):
    """A lone matrix of keys or values would be quantized, and attention has no schedules that can be drawn."""
    has_attention = not (b.build.quantize or b.build.draws_schedules)
    return b.choice(*[matmul] * 6, convolution, *[attention, crowded_attention] * (4 * has_attention))
