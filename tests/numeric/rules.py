"""A group of cases for each rule on numerics that one expression can break. test_rules.py has the other rules."""

from itertools import product
from math import inf, nan

from numeric.case import INTEGERS, Group, bits, close, literal, rounded, small, tensor, ulps

SHAPES = ((5, 37), (3, 4100))


def rewrites():
    for dtype in ("bf16", "f32"):
        x = tensor(dtype, 131, data="special")
        yield bits("x * 0, x + 0, 0 + x, x - 0, 0 - x, x + -0.0, x - x, x / x, x * 1, x * -1, -(x - y)", x=x, y=x)
        yield bits("x == x, x != x, x <= x, ~(x < y), where(x > 0, x, 0), x + y - y, x * y / y", x=x, y=x)
    yield bits(
        "x / 3, x + 1e6 - 1e6, x * 0.1 * 10, x / y / y, x * y + x * x", x=tensor("f32", 131), y=tensor("f32", 131)
    )
    yield bits("x @ zeros(3, 2)", x=literal("f32", [[1, inf, 2], [1, 2, 3]]))


def nan_propagation():
    for dtype, shape in zip(("bf16", "f32"), SHAPES, strict=True):
        x, y = tensor(dtype, *shape, data=(0.1, 1)), f"where(x > {1 - 0.5 / shape[1] ** 0.9}, nan, x)"
        yield bits(f"{y}.amax(dim=1), {y}.amin(dim=0), {y}.amax(), {y}.argmax(dim=1), {y}.argmin(dim=0)", x=x)
        yield bits(f"maximum({y}, x), minimum(x, {y}), relu({y}), clamp({y}, 0.25, 0.5), {y}.cummax(dim=1)[0]", x=x)


def precision():
    yield bits("logspace(0, 4, 4, dtype=bf16), logspace(4.3, 1.2, 4, 5.0, dtype=bf16), logspace(0, 30, 8)")
    # TF32 would drop 13 of these operands' bits.
    yield bits("x @ eye(72), eye(136) @ x", x=tensor("f32", 136, 72))
    for dtype in ("f16", "bf16"):
        ones = tensor(dtype, 3, 8192, data=range(1, 3))
        yield rounded("x.sum(dim=1), x.t().contiguous().sum(dim=0), x @ x.t(), x.cumsum(dim=1)", x=ones)
    large = tensor("f16", 3, 256, data=(30_000, 60_000))
    yield close("x.mean(dim=1), rms_norm(x, [256], eps=1e-6), layer_norm(x, [256])", x=large)


def casts():
    x = tensor("f32", 9, 67, data=(-300, 300))
    for dtype in ("f8e4m3", "f16", "bf16", "i32"):
        yield bits(f"x.to({dtype}).to(f32) - x, (x * 1.25).to({dtype}).to(f32).amax(dim=1)", x=x)
    yield bits("x.to(f32).to(f64) - x", x=tensor("f64", 67))
    yield bits("x.to(f32).to(i64) - x // 2, x.to(i8).to(i64)", x=tensor("i64", 67, data=range(-(2**40), 2**40, 99_991)))
    yield bits("(a @ b).to(bf16).to(f32) + 0.5", a=small("f32", 40, 8), b=tensor("f32", 8, 24, data=range(-999, 999)))


def whole_results():
    """One place too low, and a cast to an integer is off by one."""
    for dtype, exponents, digits, octaves in (("f32", 6, 7, 126), ("f64", 14, 16, 1022)):
        bases, powers = literal(dtype, list(range(-12, 13))), literal(dtype, list(range(exponents)))
        yield bits("x[:, None] ** y", x=bases, y=powers)
        yield bits("log10(x)", x=literal(dtype, [10.0**n for n in range(digits)]))
        twos = range(-octaves, octaves)
        yield bits("log2(x), exp2(n), 2**n", x=literal(dtype, [2.0**n for n in twos]), n=literal(dtype, list(twos)))
        near = literal(dtype, [0, -0.0, -1, 1e-45, 1e-323, 0.1, 0.99, 999, 1001, 1023, 1025, inf, -inf, nan])
        yield ulps("log2(x), log10(x), x[:, None] ** y", x=near, y=literal(dtype, [-inf, -1, 0, 0.5, 1, 3, inf, nan]))
    yield bits("logspace(x, 4, 4, 3.0, dtype=i64), logspace(0, 15, 16, dtype=i64)", x=tensor("i64", data=range(1, 2)))


def recomputation():
    """An element equals the largest only if the kernel that compares computes it as the one that reduced."""
    for dtype, value in product(("bf16", "f32"), ("(x * y + 0.3)", "(exp(x) / (y * y + 1))", "(gelu(x) * y)")):
        x = tensor(dtype, 300, 33)
        tests = f"({value} == {value}.amax(dim=0)).any(dim=0), ({value}.t() == {value}.amax()).any()"
        yield bits(tests, x=x, y=x)


def integers():
    for dtype in INTEGERS:
        x = tensor(dtype, 67)
        yield bits("x + y > x, (x * y).to(f64), (x + 100) // 2, x * 4 // 4, -x < 0, abs(x).to(f64)", x=x, y=x)
    x, i = tensor("f32", 20), "(arange(20) - 7)"
    yield bits(f'x[{i} // 3], x[{i} % 3], x[fmod({i}, 3)], x[div({i}, 3, rounding_mode="trunc")], x[{i} // -4]', x=x)
    yield bits("x + (arange(300).to(i8) * 3) // 2, x + (arange(300) * 2**62) // 2**61", x=small("i64", 300))


def stability():
    for shape in SHAPES:
        yield close("x.var(dim=1), x.std(dim=1)", x=tensor("f32", *shape, data=(995, 1005)))
        far = tensor("f32", *shape, data=(-1e4, 1e4))
        yield close("softmax(x, dim=1), log_softmax(x, dim=1), logsumexp(x, dim=1)", x=far)
    yield close("layer_norm(x, [256])", x=tensor("f32", 3, 256, data=range(9990, 10_010)))
    for dtype in ("f16", "bf16", "f32"):
        x = literal(dtype, [-6e4, -1e3, -104, -89, -30, 30, 89, 104, 1e3, 6e4])
        yield close("tanh(x), sigmoid(x), softplus(x), logsigmoid(x), silu(x), gelu(x, approximate='tanh')", x=x)


def masked_rows():
    rows = "(arange(70) % 3 != 0)[:, None].expand(70, 70)"
    for dtype in ("bf16", "f32"):
        q, whole = tensor(dtype, 1, 2, 70, 64), tensor(dtype, 1, 2, 70, 64, data=range(-1, 2))
        yield close(f"scaled_dot_product_attention(q, k, v, attn_mask={rows})", q=q, k=q, v=q)
        yield close(f"softmax(where({rows}, x, -inf), dim=-1)", x=tensor(dtype, 70, 70))
        yield close(f"softmax(where({rows}, q @ k.transpose(2, 3) / 8, -inf), dim=-1) @ v", q=whole, k=whole, v=q)
    # Later keys raise a row's highest score a little, past what f16 weights hold, and past what f32 does.
    for dtype in ("f16", "bf16", "f32"):
        q, k = (tensor(dtype, 2, length, 16, data=range(-1, 2)) for length in (20, 700))
        rising, v = (
            "k * (1 + arange(700) // 128 % 4 * (arange(700) // 128))[:, None]",
            tensor(dtype, 2, 700, 16, data=(0, 1)),
        )
        yield close(f"scaled_dot_product_attention(q * 2, {rising}, v, scale=1.0)", q=q, k=k, v=v)
        yield close(f"scaled_dot_product_attention(q, {rising}, v, arange(700)[None] > 300, scale=2.0)", q=q, k=k, v=v)
    yield close("softmax(where(arange(20_000) < 19_000, -inf, x), dim=-1)", x=tensor("f32", 2, 20_000))


def reductions():
    yield rounded("x.sum(dim=0), x.prod(dim=0), x.any(dim=0), x.all(dim=0), x.mean(), x.t() @ x", x=small("f32", 0, 5))
    yield bits("x.amax(dim=1), (-x).amin(dim=1), x.amax()", x=tensor("f32", 5, 37, data=(-9, -1)))
    for shape in SHAPES:
        ties = tensor("f32", *shape, data=range(2))
        yield bits("x.argmax(dim=1), x.argmin(dim=0), x.t().argmax(), x.flip(1).argmax(dim=1)", x=ties)
        yield bits("x.max(dim=1)", x=ties)
    latest = "associative_scan(lambda a, b: where(b > 2, b, a), x, {})"
    reference = "x.gather({0}, where(x > 2, arange(x.shape[{0}]).view({1}), 0).cummax({0})[0])"
    x = tensor("i32", 70, 4100, data=range(-200, 9))
    yield bits(latest.format(1), reference.format(1, "1, -1"), x=x)
    yield bits(latest.format(0), reference.format(0, "-1, 1"), x=x)


def addressing():
    yield bits("x[i], x[:, i]", x=tensor("f32", 7, 7), i=literal("i64", [-7, -1, 0, 6]))
    yield bits("x.permute(0, 2, 1) + 1, x.sum(dim=1)", x=small("i32", 65_537, 2, 2))
    for dtype in ("u8", "bf16", "f32"):
        yield bits("x[1:65] + x[3:67], x[:66].view(2, 33)[:, :32] * 2", x=tensor(dtype, 80))


RULES = (
    rewrites,
    nan_propagation,
    precision,
    casts,
    whole_results,
    recomputation,
    integers,
    stability,
    masked_rows,
    reductions,
    addressing,
)
GROUPS = [Group(f"rule-{rule.__name__.replace('_', '-')}", list(rule())) for rule in RULES]
