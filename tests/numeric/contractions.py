"""Matmul, attention and convolution, at and one past the size of each tile."""

from dataclasses import replace
from itertools import product

from numeric.case import NUMBERS, Dim, Group, Match, bits, close, rounded, small, tensor

TYPES = ("f16", "bf16", "f32")
TILES = (32, 64, 128, 192, 256)
EDGES = sorted({1, 7, 8, *TILES, *(tile + 1 for tile in TILES)})
LAYOUTS = list(product((False, True), repeat=2))


def matmul(dtype, m, n, k, layout=(False, False), batch=()):
    a = small(dtype, *batch, *((k, m) if layout[0] else (m, k)))
    b = small(dtype, *batch, *((n, k) if layout[1] else (k, n)))
    flip_a, flip_b = (".transpose(-1, -2)" if flipped else "" for flipped in layout)
    return rounded(f"a{flip_a} @ b{flip_b}", a=a, b=b)


def tiles():
    for dtype in TYPES:
        for i, size in enumerate(EDGES):
            for j, shape in enumerate(((size, 136, 72), (72, size, 136), (136, 72, size))):
                yield matmul(dtype, *shape, LAYOUTS[(i + j) % len(LAYOUTS)])


def layouts():
    shapes = ((128, 256, 64), (200, 264, 328), (129, 193, 65), (1, 520, 264), (3, 257, 1025), (264, 1, 136))
    for dtype, layout, shape in product(TYPES, LAYOUTS, shapes):
        yield matmul(dtype, *shape, layout)


def batches():
    for dtype, layout, shape in product(TYPES, LAYOUTS, ((72, 40, 64), (33, 17, 9))):
        yield matmul(dtype, *shape, layout, batch=(3,))
    for dtype in TYPES:
        yield rounded("a @ b", a=small(dtype, 3, 50, 72), b=small(dtype, 72, 40))
        yield rounded("a @ b", a=small(dtype, 50, 72), b=small(dtype, 3, 72, 40))
        yield rounded("a @ b", a=small(dtype, 2, 1, 20, 24), b=small(dtype, 3, 24, 16))
        yield rounded(
            "a.transpose(1, 2) @ b.permute(0, 2, 3, 1)", a=small(dtype, 2, 70, 3, 64), b=small(dtype, 2, 40, 3, 64)
        )


def odd_operands():
    for dtype in NUMBERS:
        yield matmul(dtype, 33, 17, 20)
    for dtype in TYPES:
        for shape in ((0, 8, 8), (8, 0, 8), (8, 8, 0), (1, 1, 1), (5, 8, 4097), (16, 16, 16_384)):
            yield matmul(dtype, *shape)
        a, b = small(dtype, 80, 144), small(dtype, 144, 96)
        yield rounded("a[1:, 1:] @ b[1:, 3:], a[8:, 16:] @ b[16:, 8:]", a=a, b=b)
        yield rounded("a[:, ::2] @ b[::2], a.flip(1) @ b", a=a, b=b)
        yield rounded("a[:1].expand(70, 144) @ b, a @ b[:, :1].expand(144, 70)", a=a, b=b)
        yield rounded("a[0] @ b, a @ b[:, 0], a[1] @ b[:, 1]", a=a, b=b)
        yield rounded("(a + 1) @ relu(b), a @ a.t()", a=a, b=b)
        yield rounded("cat([a, a], dim=1) @ pad(b, [0, 0, 72, 72])", a=a, b=b)
        yield close("a @ b", a=tensor(dtype, 130, 1000), b=tensor(dtype, 1000, 136))


def epilogues():
    for dtype, (m, n, k) in product(TYPES, ((128, 128, 64), (130, 264, 72), (67, 50, 40), (1, 264, 128))):
        # Products stay below 256, so bf16 holds every intermediate value exactly.
        x, w = tensor(dtype, m, k, data=range(-1, 2)), tensor(dtype, n, k, data=range(-1, 2))
        bias, residual = small(dtype, n), small(dtype, m, n)
        yield rounded("relu(linear(x, w, bias)) + r", x=x, w=w, bias=bias, r=residual)
        yield rounded("linear(x, w) + column + r.t()", x=x, w=w, column=small(dtype, m, 1), r=small(dtype, n, m))
        yield rounded("linear(x, w), linear(x, w) > 0, linear(x, w).to(i32)", x=x, w=w)
        yield rounded("linear(x, w).t() * 2", x=x, w=w)
        yield rounded(f"linear(x, w, bias).view({m}, 2, {n // 2}).transpose(0, 1)", x=x, w=w, bias=bias)
        yield rounded("linear(x, w).sum(dim=1), linear(x, w).argmax(dim=1)", x=x, w=w)
        yield close('gelu(linear(x, w, bias), approximate="tanh")', x=x, w=w, bias=bias)
        yield close("silu(linear(x, w)) * linear(x, v)", x=x, w=w, v=w)


def dynamic_matmuls():
    m, n, k = Dim(0, 4096, (1, 0, 129, 64, 257)), Dim(1, 1000, (8, 1, 193, 256)), Dim(0, 1000, (65, 64, 0, 200))
    for dtype in TYPES:
        for layout in LAYOUTS:
            yield matmul(dtype, m, 136, 72, layout)
            yield matmul(dtype, m, n, k, layout)
        yield matmul(dtype, 40, n, 64, (False, True), batch=(Dim(0, 8, (2, 0, 1)),))
        x = tensor(dtype, Dim(1, 8, (1, 3)), m, 72, data=range(-1, 2))
        yield rounded("relu(linear(x, w, bias))", x=x, w=small(dtype, 51, 72), bias=small(dtype, 51))


def attention(dtype, queries, keys, size, options="", heads=(1, 2), **more):
    q, k = tensor(dtype, *heads, queries, size), tensor(dtype, *heads, keys, size)
    return close(f"scaled_dot_product_attention(q, k, v{options})", q=q, k=k, v=k, **more)


def attention_sizes():
    for i, length in enumerate(EDGES):
        for dtype, options in (("bf16", ", is_causal=True"), ("f16", "")):
            yield attention(dtype, length, length, (64, 128)[i % 2], options)
    for dtype, size in product(TYPES, (32, 40, 64, 80, 96, 128, 192, 256)):
        yield attention(dtype, 130, 130, size, ", is_causal=True")
    for dtype, (queries, keys) in product(TYPES, ((1, 257), (1, 1025), (65, 193), (193, 33), (3, 1))):
        yield attention(dtype, queries, keys, 64)
        yield attention(dtype, queries, keys, 64, ", is_causal=True, scale=0.2")


def attention_variants():
    for dtype in TYPES:
        yield attention(dtype, 70, 136, 64, ", attn_mask=m", m=tensor("bool", 70, 136))
        yield attention(dtype, 70, 129, 64, ", attn_mask=m", m=tensor(dtype, 1, 2, 70, 129))
        yield attention(dtype, 70, 129, 64, ", attn_mask=m", heads=(3, 2), m=tensor("bool", 3, 1, 1, 129))
        q, k = tensor(dtype, 2, 4, 65, 64), tensor(dtype, 2, 2, 65, 64)
        yield close("scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)", q=q, k=k, v=k)
        yield close("scaled_dot_product_attention(k, k, v)", k=k, v=tensor(dtype, 2, 2, 65, 32))
        yield close("scaled_dot_product_attention(q * 0.3, k * 0.25, v, scale=1.0, enable_gqa=True)", q=q, k=k, v=k)
        parts = ", ".join(f"x[:, :, {i}].transpose(1, 2)" for i in range(3))
        packed = tensor(dtype, 2, 77, 3, 2, 64)
        yield close(f"scaled_dot_product_attention({parts}, is_causal=True).transpose(1, 2)", x=packed)
        # Written out, the scores are rounded to the element type, so they must be exact in it.
        whole = tensor(dtype, 2, 2, 65, 64, data=range(-1, 2))
        yield close("softmax(q @ k.transpose(-1, -2) * 0.125, dim=-1) @ v", q=whole, k=whole, v=k)


def attention_biases():
    """Each way in which a kernel reads what changes its scores."""
    bias, padding = tensor("f16", 1, 2, 70, 150), tensor("bool", 3, 1, 1, 150)
    for options, operands in (
        ("where(p, b, -6e4)", {"p": padding, "b": bias}),
        ("b + c", {"b": small("f16", 1, 2, 70, 150), "c": small("f16", 3, 1, 1, 150)}),
        ("t[:, i]", {"t": tensor("f16", 2, 9), "i": tensor("i64", 70, 150, data=range(9))}),
        ("m", {"m": tensor("bool", 3, 1, 70, 150)}),
    ):
        yield attention("f16", 70, 150, 16, f", attn_mask={options}", heads=(3, 2), **operands)
    # Enough tiles for four warpgroups.
    yield attention("f16", 140, 70, 8, ", attn_mask=p", heads=(3, 45), p=tensor("bool", 3, 1, 1, 70))
    length = Dim(0, 100, (33, 0))
    yield attention("f32", length, length, 16, ", is_causal=True")


def dynamic_attention():
    batch, length, cached = Dim(1, 4, (1, 2)), Dim(1, 1024, (1, 77, 129, 256)), Dim(1, 4096, (300, 1, 64))
    for dtype in TYPES:
        yield attention(dtype, length, length, 64, ", is_causal=True", heads=(batch, 2))
        yield attention(dtype, 1, cached, 128)
        yield attention(dtype, length, cached, 64)


def convolutions():
    for dtype in TYPES:
        x, w = small(dtype, 2, 8, 13, 17), small(dtype, 24, 8, 3, 3)
        yield rounded("conv2d(x, w, padding=1), conv2d(x, w, stride=2, dilation=2)", x=x, w=w)
        yield rounded("conv2d(x, w, groups=8), max_pool2d(x, 3, 2, 1)", x=x, w=small(dtype, 8, 1, 3, 3))
        yield rounded("conv1d(x, w, stride=3)", x=small(dtype, 3, 5, 129), w=small(dtype, 33, 5, 4))
        yield rounded("conv_transpose2d(x, w, stride=2)", x=x, w=small(dtype, 8, 5, 3, 3))


def long_axes():
    for dtype in ("bf16", "f32"):
        yield matmul(dtype, 65_537, 8, 8)
        yield matmul(dtype, 2, 8, 8, batch=(65_537,))


# A row shrinks as it averages more values, and so does the error from rounding its weights to bf16.
LONG_ATTENTION = replace(attention("bf16", 4097, 4097, 128, ", is_causal=True", heads=(2, 3)), match=Match.BY_ROW)


def huge():
    a, b = small("bf16", 65_537, 8), small("bf16", 8, 32_776)
    yield bits("(a @ b).to(i8)", "(a.float() @ b.float()).to(i8)", a=a, b=b)
    yield bits(
        "a @ b", "(a.float() @ b.float()).bfloat16()", a=small("bf16", 65_537, 32_776), b=small("bf16", 32_776, 8)
    )
    yield attention("bf16", 2, 3, 64, heads=(65_537, 1))
    yield LONG_ATTENTION
    for dtype, layout in zip(TYPES, LAYOUTS, strict=False):
        yield matmul(dtype, 4104, 4360, 1032, layout)


GROUPS = [
    Group("matmul-tiles", list(tiles()), share=8),
    Group("matmul-layouts", list(layouts()), share=8),
    Group("matmul-batches", list(batches()), share=4),
    Group("matmul-operands", list(odd_operands()), share=5),
    Group("matmul-epilogues", list(epilogues()), share=6),
    Group("dynamic-matmuls", list(dynamic_matmuls()), share=4),
    Group("attention-sizes", list(attention_sizes()), share=4),
    Group("attention-variants", list(attention_variants()), share=3),
    Group("attention-biases", list(attention_biases())),
    Group("dynamic-attention", list(dynamic_attention()), share=2),
    Group("convolutions", list(convolutions()), share=2),
    Group("long-matmuls", list(long_axes()), share=0),
    Group("huge-contractions", list(huge()), gpu_only=True),
]
