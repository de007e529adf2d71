"""Operators that only move elements: views, joins, gathers, scatters and sorts."""

from itertools import permutations, product

from numeric.case import DTYPES, VALUES, Dim, Group, bits, rounded, small, tensor

WIDTHS = ("u8", "bf16", "f32", "i64")
PAST_GRID_LIMIT = 65_537


def views():
    for dtype, (m, n) in product(WIDTHS, ((1, 1), (0, 5), (31, 33), (32, 64), (65, 129), (257, 3), (2, 1025))):
        yield bits("x.t()", x=tensor(dtype, m, n))
    for dtype, (m, n) in product(("bf16", "f32"), ((1501, 1499), (1502, 1499), (300_001, 3), (3, 300_001))):
        yield bits("x.t()", x=tensor(dtype, m, n))
    yield bits("pixel_shuffle(x, 2)", x=tensor("bf16", 2, 16, 24, 40))
    for order in permutations(range(4)):
        yield bits(f"x.permute{order}", x=tensor("f16", 3, 33, 5, 16))
    for dtype in DTYPES:
        yield bits("x.transpose(1, 2)[:, 1:]", x=tensor(dtype, 2, 35, 40, data=range(2)))
    for dtype in WIDTHS:
        x = tensor(dtype, 6, 10, 16)
        yield bits("x.permute(5, 3, 1, 0, 4, 2)", x=tensor(dtype, 2, 3, 4, 5, 2, 7))
        yield bits("x.transpose(0, 1).reshape(15, 64)[3:, 1:].t().reshape(-1)", x=x)
        yield bits("x.permute(2, 0, 1).reshape(8, 5, 24).permute(1, 2, 0).reshape(30, 32)", x=x)
        yield bits("x[1::2, -7:-1, ::5], x[-1], x[..., 3], x[:, None, 2:2]", x=x)
        yield bits("x.flip(2), x.flip(0, 1), x.roll(3, 2), x.roll(-1, 0)", x=x)
        yield bits("x[:, :1].expand(6, 7, 16), x.repeat(2, 1, 3)", x=x)
        yield bits("x.split([3, 8, 5], dim=2)", x=x)
        yield bits("x.unfold(2, 5, 3), x.diagonal(1, 1, 2), tril(x), triu(x, 2)", x=x)


def joins():
    for dtype, (m, n) in product(WIDTHS, ((3, 5), (8, 16), (0, 7), (33, 64))):
        x, y = tensor(dtype, m, n), tensor(dtype, m, n + 8)
        yield bits("cat([x, y, x], dim=1), cat([x, y[:, 1:-7]], dim=0)", x=x, y=y)
        yield bits("stack([x, x + x], dim=-1), cat([x.t(), y.t()]).t()", x=x, y=y)
        yield bits("pad(x, [1, 2, 3, 0], value=7), pad(x, [8, 8]), pad(x, [-1, 2])", x=x)
        yield bits(f"cat([-x[:, {n // 2}:], x[:, :{n // 2}]], dim=-1) * x", x=x)
    yield bits(f"cat([{', '.join(f'x[{i}, :{i}]' for i in range(40))}])", x=tensor("f32", 40, 40))
    yield bits('pad(x, [2, 3], mode="reflect"), pad(x, [2, 3], mode="replicate")', x=tensor("f32", 2, 3, 9))


def short_rows():
    """Two loads share a mask, of which some lanes are known at compile time."""
    for dtype, n in product((*WIDTHS, "f64"), (1, 3, 4, 8)):
        x, y = tensor(dtype, 3, 3, n), tensor(dtype, 3, 3, n)
        for amounts in ([1, 1, 1, 1], [0, 2, 0, 1], [4, 0, 1, 0]):
            yield bits(f"pad(x, {amounts}, value=1), pad(y, {amounts}, value=2)", x=x, y=y)
            yield bits(f"pad(x, {amounts}), pad(y, {amounts})", x=x, y=y)


def indexing():
    for dtype, width in product(WIDTHS, (1, 7, 64, 769)):
        table, rows = tensor(dtype, 37, width), tensor("i64", 3, 11, data=range(-37, 37))
        yield bits("x[i]", x=table, i=rows)
        yield bits("x.t()[:, i]", x=table, i=rows)
        yield bits("x.gather(1, i)", x=table, i=tensor("i64", 37, 5, data=range(width)))
        yield bits("x[i, j]", x=table, i=rows, j=tensor("i32", 11, data=range(width)))
        yield bits("x.index_copy(0, i, y)", x=table, i=tensor("i64", 20, data="shuffled"), y=tensor(dtype, 20, width))
    for dtype, (m, n) in product(("u8", "i16", "i32", "i64", "f16", "bf16", "f32", "f64"), ((5, 3), (40, 65))):
        x, y, i = small(dtype, 17, n), small(dtype, m, n), tensor("i64", m, n, data=range(17))
        yield rounded("x.scatter_add(0, i, y)", x=x, i=i, y=y)
        yield rounded('x.scatter_reduce(0, i, y, "amax"), x.scatter_reduce(0, i, y, "amin")', x=x, i=i, y=y)
        yield rounded("x.index_add(0, i, y)", x=x, i=tensor("i64", m, data=range(17)), y=y)
    yield bits("x[i]", x=tensor("f32", 4, 3), i=tensor("i64", 0))


def sorts():
    for dtype, length in product(VALUES, (1, 33, 300)):
        yield bits("sort(x, dim=-1, stable=True)", x=small(dtype, 3, length))
    for length in (0, 2, 31, 64, 1025, 4097, 50_257):
        yield bits("sort(x, dim=-1, descending=True, stable=True)", x=tensor("f32", 2, length))
        yield bits("argsort(x, dim=0, stable=True)", x=tensor("bf16", length, 3, data="special"))
    for length, k in ((5, 5), (1025, 8), (50_257, 50)):
        yield bits(f"topk(x, {k})", x=tensor("f32", 2, length, data="shuffled"))
    for x, k in product((tensor("bf16", 3, 4099, data="special"), small("i8", 3, 9000)), (1, 7, 64)):
        stable = f"[y[:, :{k}] for y in sort(x, dim=1, descending=True, stable=True)]"
        yield bits(f"topk(x, {k})", stable, x=x)
        yield bits(f"topk(x.t(), {k}, dim=0)", f"[y.t() for y in {stable}]", x=x)
    yield bits("topk(x, 9)", "x[:, :9], arange(9).expand(2, 9)", x=tensor("u8", 2, 5001, data=range(1)))


def dynamic():
    rows, columns = Dim(1, 200, (1, 33, 128)), Dim(2, 2000, (65, 2, 1024))
    for dtype in WIDTHS:
        x = tensor(dtype, rows, columns)
        yield bits("x.t(), x.t().reshape(-1), x.flip(1)", x=x)
        yield bits("x[:, 1:] - x[:, :-1], x[:, ::2], x[-1]", x=x)
        yield bits("cat([x, y], dim=1), cat([x, x]), pad(x, [1, 2, 0, 1])", x=x, y=tensor(dtype, rows, 8))
        yield bits("x[i], tril(x)", x=x, i=tensor("i64", Dim(0, 50, (0, 7, 50)), data=range(-1, 1)))
        yield bits("argsort(x, dim=1, stable=True)", x=x)


def long_axes():
    for shape in sorted(set(permutations((PAST_GRID_LIMIT, 2, 3)))):
        yield bits("x.permute(0, 2, 1), x.permute(2, 1, 0), x + x[:1]", x=tensor("f16", *shape))
    yield bits("x[i]", x=tensor("f32", 9, 5), i=tensor("i64", PAST_GRID_LIMIT, data=range(9)))
    yield bits("argsort(x, dim=1, stable=True)", x=tensor("f32", PAST_GRID_LIMIT, 3))


def huge():
    x = tensor("u8", PAST_GRID_LIMIT, 32_771)
    yield bits("x.t()", x=x)
    yield bits("x[i], x[-3:, 5:], cat([x, x])[-2]", x=x, i=tensor("i64", 64, data=range(65_500, PAST_GRID_LIMIT)))


GROUPS = [
    Group("views", list(views()), share=16),
    Group("joins", list(joins()), share=8),
    Group("short-rows", list(short_rows())),
    Group("indexing", list(indexing()), share=14),
    Group("sorts", list(sorts()), share=5),
    Group("dynamic-movement", list(dynamic()), share=5),
    Group("long-movement", list(long_axes()), share=1),
    Group("huge-movement", list(huge()), gpu_only=True),
]
