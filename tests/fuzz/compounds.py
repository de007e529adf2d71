"""Operations of several parts, which chance would seldom put together: control flow, and the steps of decoding."""

import math

from builder import require
from operations import indices, operation, resized
from programs import FLOATS
from sizes import ONE, Size, most_elements

MOST_ROUNDS = 3
TALL_ELEMENTS = 1 << 16


def overwrite(b, target, row):
    """One position along the first axis, so that no two updates compete."""
    return b.move("{0}.index_copy(0, {1}, {2})", [target, indices(b, [ONE], target.shape[0]), row], target.shape)


@operation(2)
def write_row(b, x):
    require(x.shape)
    overwrite(b, x, b.partner(x.dtype, resized(x.shape, 0, 1)))


@operation(3)
def vector_product(b, x):
    """A matrix times a vector, perhaps with a reduction of the vector before, and then parts of the result combined."""
    require(x.dtype in FLOATS)
    heads, half, columns = b.choice(3, 4, 6), b.choice(1, 4, 5, 8), Size.of(b.choice(5, 16, 40))
    vector = b.partner(x.dtype, (ONE, columns))
    vector = b.bounded(vector, 4)
    if b.chance(0.6):
        vector = b.compute("{0} - {0}.amax(-1, keepdim=True)", [vector], bound=2 * vector.bound)
    matrix = b.leaf(x.dtype, (Size.of(2 * heads * half), columns))
    shape = (Size.of(heads), Size.of(2 * half))
    bound = vector.bound * matrix.bound * columns.high
    y = b.compute(f"linear({{0}}, {{1}}).view({heads}, {2 * half})", [vector, matrix], shape, bound=bound)
    for _ in range(b.choice(1, 2, 3)):
        first = b.random.randrange(heads)
        count = b.random.randint(1, heads - first)
        part = b.move(f"{{0}}[{first}:{first + count}]", [y], resized(shape, 0, count))
        low, high = b.choice((f"{{0}}[:, :{half}]", f"{{0}}[:, {half}:]"), ("{0}[:, ::2]", "{0}[:, 1::2]"))
        template, width = b.choice((f"cat([{low} - {high}, {high}], -1)", 2), (f"{low} + {high}", 1), ("-{0}", 2))
        part = b.compute(template, [part], resized(part.shape, 1, width * half), bound=2 * part.bound)
        if b.chance(0.5):
            row = b.move("{0}[None]", [part], (ONE, *part.shape))
            overwrite(b, b.leaf(x.dtype, (Size.of(4), *part.shape)), row)


@operation(2)
def join_products(b, x):
    """Products that are only put side by side."""
    require(x.dtype in FLOATS and len(x.shape) >= 2)
    x, depth = b.bounded(x, 4), x.shape[-1]
    widths = [Size.of(b.choice(16, 32, 32, 40, 33)) for _ in range(b.choice(2, 2, 3))]
    parts = []
    for width in widths:
        matrix = b.bounded(b.partner(x.dtype, (depth, width)), 4)
        template = b.choice("{0} @ {1}", "relu({0} @ {1})", "clamp({0} @ {1}, -3, 3)")
        parts.append(b.compute(template, [x, matrix], (*x.shape[:-1], width), bound=16 * depth.high))
    listed = ", ".join(f"{{{i}}}" for i in range(len(parts)))
    b.move(f"cat([{listed}], dim=-1)", parts, (*x.shape[:-1], sum(widths[1:], widths[0])))


@operation(2)
def rows_and_columns(b, x):
    """Reductions both ways over a matrix, repeated until it is tall enough for those of columns to be split."""
    require(len(x.shape) >= 2 and x.dtype in ("f32", "f64", "i64") and x.shape[-1].is_static and x.shape[-1].low > 1)
    x, columns = b.bounded(x, 8), x.shape[-1]
    rows = most_elements(x.shape[:-1])
    require(rows)
    times = TALL_ELEMENTS // (rows * min(columns.low, 128)) + 1
    positions = f"arange(({math.prod(x.shape[:-1], start=ONE)}) * {times})"
    tall = f"({{0}}.flatten(0, -2).repeat({times}, 1) + ({positions} % 3)[:, None])"
    total = b.choice("(t - t.amax(1, keepdim=True)).sum(0)", "t.sum(0) - (t * (t.sum(1, keepdim=True) % 2)).sum(0)")
    b.compute(f"(lambda t: {total})({tall})", [x], (columns,), bound=20 * rows * times)


def draw_function(b, x, depth=0):
    """An expression of `u` and `v`, which are like x, with elements no larger than theirs."""
    options = ["u", "v", "maximum(u, v)", "minimum(v, {1})", "{0}"]
    if x.shape:
        options += ["u.flip(0)", "v.roll(1, -1)"]
    if x.shape and x.shape[0].low:
        options += [f"u.index_copy(0, {{2}}.view(1) % ({x.shape[0]}), {source}[:1])" for source in ("u", "v", "{1}")]
    if depth < 2 and b.chance(0.3):
        return b.choice(draw_choice, draw_loop)(b, x, "u", "v", depth + 1) + f"[{b.choice(-1, -2)}]"
    return b.choice(*options)


def draw_choice(b, x, first, second, depth=0):
    branches = [f"lambda u, v: ({draw_function(b, x, depth)}, {draw_function(b, x, depth)})" for _ in range(2)]
    return f"cond({{2}} % 2 == {b.choice(0, 1)}, {', '.join(branches)}, ({first}, {second}))"


def draw_loop(b, x, first, second, depth=0):
    body = f"lambda i, u, v: (i + 1, {draw_function(b, x, depth)}, {draw_function(b, x, depth)})"
    return f"while_loop(lambda i, u, v: i < {{2}}, {body}, (zeros([], dtype=i64), {first}, {second}))"


@operation(4)
def control(b, x):
    require(x.dtype != "bool")
    operands = [x, b.partner(x.dtype, x.shape), indices(b, [], Size.of(MOST_ROUNDS + 1))]
    call = b.choice(draw_choice, draw_loop)(b, x, "{0}", "{1}")
    b.move(b.choice(f"{call}[-1]", f"{call}[-2]", f"maximum(*{call}[-2:])"), operands, x.shape)
