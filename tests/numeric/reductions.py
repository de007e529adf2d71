"""Reductions and scans, alone and fused into softmax and the norms."""

from itertools import combinations, product

from numeric.case import FLOATS, NUMBERS, VALUES, Dim, Group, bits, close, rounded, small, tensor

LENGTHS = (1, 2, 3, 5, 9, 17, 31, 32, 33, 65, 127, 129, 257, 768, 1025, 4096, 4097)
LONG_ROWS = (16_385, 50_257, 131_073)
NORMS = (
    "softmax(x, dim=-1)",
    "log_softmax(x, dim=-1)",
    "layer_norm(x, [x.shape[-1]], w, b)",
    "rms_norm(x, [x.shape[-1]], w, eps=1e-6)",
)


def row_count(length):
    return 37 if length < 300 else 3


def rows(lengths):
    for dtype, length in product(("bf16", "f32", "i32"), lengths):
        yield rounded("x.sum(dim=-1), x.amax(dim=-1)", x=small(dtype, row_count(length), length))
        yield bits("x.argmax(dim=-1), x.amin(dim=-1)", x=tensor(dtype, row_count(length), length))


def columns():
    shapes = ((1, 1), (2, 1025), (33, 3), (65, 64), (129, 33), (1025, 17), (4097, 8), (50_257, 2), (300, 257))
    for dtype, shape in product(("f16", "f32", "i64"), shapes):
        yield rounded("x.sum(dim=0), x.sum()", x=small(dtype, *shape))
        yield bits("x.amax(dim=0), x.argmin(dim=0), x.argmax()", x=tensor(dtype, *shape))
    for shape in shapes:
        yield close("softmax(x, dim=0), x.var(dim=0, correction=0)", x=tensor("f32", *shape))


def types_and_axes():
    for dtype in VALUES:
        yield rounded("x.sum(dim=1), x.any(dim=0), x.all(dim=1)", x=small(dtype, 13, 67))
        yield bits("x.amax(dim=1), x.amin(dim=0)", x=tensor(dtype, 13, 67))
        yield rounded("x.sum(dim=0), x.sum(dim=1), x.prod(dim=0), x.sum()", x=small(dtype, 0, 5))
        yield rounded("x.sum(), x.amax()", x=small(dtype))
    for dtype in NUMBERS:
        yield rounded("x.prod(dim=1), x.argmax(dim=1), x.argmin(dim=0)", x=small(dtype, 40, 5))
    for axes in (list(axes) for count in (1, 2, 3) for axes in combinations(range(4), count)):
        yield rounded(f"x.sum(dim={axes})", x=small("f32", 5, 8, 33, 12))
        yield bits(f"x - x.amax(dim={axes}, keepdim=True)", x=tensor("f16", 5, 8, 33, 12))
    yield rounded("x.sum(dim=[0, 2, 5]), x.amax(dim=[1, 3, 4])", x=small("f32", 2, 3, 4, 5, 2, 7))


def operands():
    for dtype, (m, n) in product(("bf16", "f32"), ((7, 33), (40, 128), (3, 1025))):
        x = small(dtype, m, n)
        yield rounded("x.t().sum(dim=0), x.t().sum(dim=1), x.t().argmax()", x=x)
        yield rounded("x[1:, 1:].sum(dim=1), x[:, ::2].sum(dim=1), x.flip(1).argmax(dim=1)", x=x)
        yield rounded("(x * y.t()).sum(dim=1)", x=x, y=small(dtype, n, m))
        yield rounded("(x * row).sum(dim=1), (x * row).sum(dim=0)", x=x, row=small(dtype, n))
        yield rounded(f"row.expand({m}, {n}).sum(dim=0), row.expand({m}, {n}).sum(dim=1)", row=small(dtype, n))
        yield rounded("cat([x, x * 2], dim=1).sum(dim=1), pad(x, [3, 1], value=5).amax(dim=1)", x=x)
        yield bits("x - x.amax(dim=0) - x.amin(dim=1, keepdim=True)", x=x)


def norms(dtypes, lengths):
    for dtype, length, expression in product(dtypes, lengths, NORMS):
        x = tensor(dtype, row_count(length), length)
        yield close(expression, x=x, w=tensor(dtype, length), b=tensor(dtype, length))
    for dtype, length in product(dtypes, lengths):
        x = tensor(dtype, row_count(length), length, data=(0, 1))
        yield close("x.mean(dim=-1), x.var(dim=-1, correction=0), logsumexp(x, dim=-1)", x=x)


def scans():
    for dtype in VALUES:
        yield rounded("x.cumsum(dim=1), x.cumsum(dim=0)", x=tensor(dtype, 9, 67, data=range(2)))
    for length in (0, 1, 2, 31, 33, 129, 1025, 4097, 50_257, 131_073):
        yield rounded("x.cumsum(dim=-1)", x=small("f32", 3, length))
        yield rounded("x.cumsum(dim=0)", x=small("i32", length, 5))
    for length in (5, 257, 4097):
        yield bits("x.cummax(dim=1)", x=tensor("f32", 3, length))
        yield bits("x.cumprod(dim=1)", x=tensor("i64", 3, length, data=range(-5, 6, 2)))
        yield rounded("(x.t().flip(0) * 2).cumsum(dim=0) + 1", x=small("f32", 3, length))


def dynamic():
    count, length = Dim(0, 100, (3, 0, 1, 67)), Dim(1, 5000, (1, 8, 1025, 77, 4097))
    unbounded = Dim(1, 1_000_000, (1, 50_257, 33))
    for dtype in ("bf16", "f32"):
        yield rounded("x.sum(dim=1), x.sum(dim=0), x.sum(), x.argmax(dim=1)", x=small(dtype, count, length))
        yield rounded("x.sum(dim=1), x.amax(dim=0)", x=small(dtype, 2, unbounded))
        yield close("softmax(x, dim=-1)", x=tensor(dtype, 2, unbounded))
        for size, expression in product((length, 768), NORMS):
            yield close(expression, x=tensor(dtype, count, size), w=tensor(dtype, size), b=tensor(dtype, size))
    yield rounded("x.cumsum(dim=1), x.cumsum(dim=0)", x=small("f32", count, length))


def long_axes():
    yield rounded("x.sum(dim=1), x.cumsum(dim=1)", x=small("f32", 65_537, 5))
    yield rounded("x.sum(dim=0)", x=small("f32", 5, 65_537))
    yield rounded("x.sum(dim=1)", x=small("f32", 65_537, 3, 2))
    yield close("softmax(x, dim=1)", x=tensor("f32", 65_537, 33))


def huge():
    yield bits("x.amax(dim=0), x.amin(dim=1), x[-1].sum(), x.sum(dtype=u8)", x=tensor("u8", 65_537, 32_771))
    yield bits("cat([x, y]).argmax()", x=tensor("u8", 2**31 + 17, data=range(200)), y=tensor("u8", 5))


GROUPS = [
    Group("rows", list(rows(LENGTHS)), share=12),
    Group("long-rows", [*rows(LONG_ROWS), *norms(("bf16", "f32"), LONG_ROWS)], share=5),
    Group("columns", list(columns()), share=8),
    Group("types-and-axes", list(types_and_axes()), share=12),
    Group("reduced-operands", list(operands()), share=6),
    Group("norms", list(norms(FLOATS, (1, 5, 33, 128, 768, 1025, 4097))), share=12),
    Group("scans", list(scans()), share=6),
    Group("dynamic-reductions", list(dynamic()), share=5),
    Group("long-reductions", list(long_axes()), share=0),
    Group("huge-reductions", list(huge()), gpu_only=True),
]
