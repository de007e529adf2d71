"""Pointwise operators: every element type, rank, and size around the vector widths."""

from itertools import product

from numeric.case import DTYPES, FLOATS, INTEGERS, NUMBERS, VALUES, Dim, Group, bits, close, small, tensor, ulps

SIZES = (0, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33, 127, 129, 257, 1025, 4097, 8192)
SHAPES = ((), (7,), (3, 8), (2, 0, 3), (5, 1, 17), (2, 3, 4, 5), (3, 1, 2, 2, 16), (2, 3, 1, 2, 3, 5))

DOMAINS = {
    (-10, 10): ("exp", "exp2", "expm1", "sin", "cos", "tan", "atan", "sinh", "cosh", "tanh", "asinh", "erf"),
    (0.001, 100): ("log", "log2", "log10", "log1p", "sqrt", "rsqrt"),
    (-0.99, 0.99): ("asin", "acos", "atanh", "erfc"),
    (1, 100): ("acosh",),
}


def arithmetic():
    for dtype, size in product(NUMBERS, (67, 256)):
        x = tensor(dtype, size, data="special")
        yield bits("x + y, x - y, x * y, -x, abs(x)", x=x, y=x)
        yield bits("x == y, x != y, x < y, x <= y, x > y, x >= y, where(x < y, x, y)", x=x, y=x)
        yield bits("maximum(x, y), minimum(x, y)", x=tensor(dtype, size), y=x)
    for dtype in FLOATS:
        x = tensor(dtype, 131, data="special")
        yield bits("x / y, floor(x), ceil(x), round(x), trunc(x), isnan(x), isinf(x)", x=x, y=x)
        yield bits("x / y, fmod(x, y)", x=tensor(dtype, 131), y=tensor(dtype, 131, data=(0.1, 3)))
    for dtype in ("bool", *INTEGERS):
        x = tensor(dtype, 67)
        yield bits("x & y, x | y, x ^ y, ~x, logical_not(x)", x=x, y=x)
    for dtype in INTEGERS:
        divisor = tensor(dtype, 67, data=range(1, 12, 2) if dtype == "u8" else range(-10, 15, 4))
        yield bits('x // y, x % y, fmod(x, y), div(x, y, rounding_mode="trunc")', x=tensor(dtype, 67), y=divisor)
        yield bits("x // 7, x % 7, x // 8, x % 8", x=tensor(dtype, 67))
        yield bits("x << y, x >> y", x=tensor(dtype, 67), y=tensor(dtype, 67, data=range(8)))


def functions():
    for dtype in FLOATS:
        for domain, names in DOMAINS.items():
            for name in names:
                yield ulps(f"{name}(x)", x=tensor(dtype, 259, data=domain))
        yield ulps("pow(x, y), atan2(y, x)", x=tensor(dtype, 259, data=(0.1, 8)), y=tensor(dtype, 259))
        yield close('sigmoid(x), silu(x), gelu(x), gelu(x, approximate="tanh")', x=tensor(dtype, 1024, data=(-8, 8)))
    for dtype, kind in product(FLOATS, ("none", "tanh")):
        call = f'aten.gelu_backward(g, x, approximate="{kind}")'
        yield close(call, f"torch.ops.{call}", g=tensor(dtype, 1024), x=tensor(dtype, 1024, data=(-8, 8)))
    for dtype, name in product(("bf16", "f32", "f64"), ("exp", "log", "sqrt", "rsqrt", "tanh", "erf", "atan")):
        yield ulps(f"{name}(x)", x=tensor(dtype, 259, data="special"))


def conversions():
    for source, target in product(DTYPES, DTYPES):
        # C leaves a float outside an integer's range undefined, and so does PyTorch.
        narrows = source not in ("bool", *INTEGERS) and target in INTEGERS
        bounded = narrows or "f8e4m3" in (source, target)
        data = range(2) if source == "bool" else (0, 127) if bounded else "any"
        yield bits(f"x.to({target})", x=tensor(source, 80, data=data))
    for source, target in product(FLOATS, ("bool", *FLOATS)):
        yield bits(f"x.to({target})", x=tensor(source, 80, data="special"))
    for a, b in product(VALUES, VALUES):
        yield bits("x + y, x * z", x=small(a, 9), y=small(b, 9), z=small(b))


def sizes():
    for dtype, size in product(("bool", "u8", "i16", "bf16", "f32", "f64"), SIZES):
        yield bits("where(c, x, y)", c=tensor("bool", size), x=tensor(dtype, size), y=tensor(dtype, size))
    for dtype, shape in product(VALUES, SHAPES):
        yield bits("x * y", x=tensor(dtype, *shape), y=tensor(dtype, *shape))


def operands():
    for dtype, (m, n) in product(("i8", "f16", "f32", "i64"), ((5, 7), (8, 16), (33, 65), (64, 128), (129, 17))):
        x = tensor(dtype, m, n)
        yield bits("x + y.t()", x=x, y=tensor(dtype, n, m))
        yield bits(
            "where(c.t(), x, y.t()) * z.t()", x=x, c=tensor("bool", n, m), y=tensor(dtype, n, m), z=tensor(dtype, n, m)
        )
        yield bits("x + row, x * column", x=x, row=tensor(dtype, n), column=tensor(dtype, m, 1))
        yield bits("column * row, x + s", x=x, row=tensor(dtype, n), column=tensor(dtype, m, 1), s=tensor(dtype))
        yield bits("x + y[1:, 1:]", x=x, y=tensor(dtype, m + 1, n + 1))
        yield bits("x + y[::2, ::3]", x=x, y=tensor(dtype, 2 * m, 3 * n))
        yield bits(f"x + y[:, {n}:], x + x.flip(0, 1)", x=x, y=tensor(dtype, m, 2 * n))
        yield bits("x + y.permute(2, 0, 1)", x=tensor(dtype, 3, m, n), y=tensor(dtype, m, n, 3))


def dynamic():
    rows, columns = Dim(0, 300, (0, 1, 33, 128)), Dim(0, 5000, (5, 0, 1025, 1, 64))
    for dtype in ("u8", "bf16", "f32", "i64"):
        x = tensor(dtype, rows, columns)
        yield bits("x + y", x=x, y=x)
        yield bits("x + row, x * column", x=x, row=tensor(dtype, columns), column=tensor(dtype, rows, 1))
        yield bits("x + y.t()", x=x, y=tensor(dtype, columns, rows))
        yield bits("x * row", x=tensor(dtype, rows, 64), row=tensor(dtype, 64))
        yield bits("x + arange(x.shape[1]).to(x.dtype)", x=x)


def huge():
    yield bits("x + 3", x=tensor("u8", 2**31 + 17))
    yield bits("column ^ row", column=tensor("u8", 65_537, 1), row=tensor("u8", Dim(1, 70_000, (32_771,))))


GROUPS = [
    Group("arithmetic", list(arithmetic()), share=16),
    Group("functions", list(functions()), share=20),
    Group("conversions", list(conversions()), share=24),
    Group("sizes", list(sizes()), share=20),
    Group("operands", list(operands()), share=16),
    Group("dynamic-elements", list(dynamic()), share=6),
    Group("huge-elements", list(huge()), gpu_only=True),
]
