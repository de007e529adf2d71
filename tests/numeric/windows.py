"""Sliding windows: pooling, convolution in narrow groups, and transposed convolution."""

from itertools import product

from numeric.case import Dim, Group, bits, close, rounded, small, tensor

# The upper bound makes a thread take a whole patch of results, as it does in a large tensor.
BATCH = Dim(0, 8192, (2, 0, 1))


def in_both_layouts(make, expression, dtype, channels, sizes, **operands):
    first = (0, len(sizes) + 1, *range(1, len(sizes) + 1))
    last = (0, *range(2, len(sizes) + 2), 1)
    yield make(expression.format("x"), x=small(dtype, BATCH, channels, *sizes), **operands)
    turned = f"({expression.format(f'x.permute{first}')}).permute{last}"
    yield make(turned, x=small(dtype, BATCH, *sizes, channels), **operands)


def narrow_groups():
    windows = ((3, 1, 1), (5, 1, 1), (7, 1, 1), (3, 2, 1), (5, 2, 1), (3, 1, 2))
    for dtype, (size, stride, dilation), sizes in product(("bf16", "f32"), windows, ((8, 16), (13, 11))):
        call = f"relu(conv2d({{}}, w, b, {stride}, {size // 2}, {dilation}, 6))"
        yield from in_both_layouts(rounded, call, dtype, 6, sizes, w=small(dtype, 6, 1, size, size), b=small(dtype, 6))
    for dtype, (inputs, outputs), stride in product(("f16", "f32"), ((1, 2), (2, 1), (3, 5), (4, 4), (8, 8)), (1, 2)):
        w = small(dtype, 3 * outputs, inputs, 3, 3)
        yield from in_both_layouts(
            rounded, f"conv2d({{}}, w, None, {stride}, 1, 1, 3)", dtype, 3 * inputs, (7, 10), w=w
        )
        call = f"conv_transpose2d({{}}, w, None, {stride}, 1, 0, 3)"
        yield from in_both_layouts(rounded, call, dtype, 3 * outputs, (5, 4), w=w)
    sizes = Dim(4, 256, (17, 4, 9)), Dim(4, 256, (19, 8, 4))
    for size, stride, inputs in ((7, 1, 1), (3, 2, 1), (3, 1, 4)):
        call, w = (
            f"conv2d({{}}, w, None, {stride}, {size // 2}, 1, {8 // inputs})",
            small("bf16", 8, inputs, size, size),
        )
        yield from in_both_layouts(rounded, call, "bf16", 8, sizes, w=w)
        yield rounded(call.format("x.permute(0, 3, 1, 2)"), x=small("bf16", 5, *sizes, 8), w=w)
    for dtype in ("bf16", "f64"):
        w = small(dtype, 8, 1, 4)
        yield from in_both_layouts(rounded, "conv1d({}, w, None, 1, 3, 1, 8)", dtype, 8, (37,), w=w)
        yield from in_both_layouts(
            rounded, "conv1d({}, w, None, 1, 3, 1, 8)", dtype, 8, (Dim(1, 999, (5, 1, 64)),), w=w
        )
        w = small(dtype, 4, 1, 3, 3, 3)
        yield from in_both_layouts(rounded, "conv3d({}, w, None, 1, 1, 1, 4)", dtype, 4, (3, 5, 6), w=w)


def pools():
    for dtype, sizes in product(("f16", "f32"), ((8, 16), (13, 11))):
        for call in ("max_pool2d({}, 3, 1, 1)", "max_pool2d({}, 3, 2, 1)", "max_pool2d({}, (2, 5), 1)"):
            yield from in_both_layouts(bits, call, dtype, 8, sizes)
        yield from in_both_layouts(close, "avg_pool2d({}, 3, 1, 1)", dtype, 8, sizes)
        yield bits("max_pool2d(x.abs(), 3, 1, 1)", x=tensor(dtype, BATCH, 3, *sizes))
    for dtype in ("bool", "u8", "i64"):
        x = small(dtype, BATCH, 40)
        yield bits("x.unfold(1, 5, 1).amax(dim=2), x.unfold(1, 4, 2).sum(dim=2)", x=x)


def pool_gradients():
    windows = ((2, 2, 0), (3, 2, 1), (3, 1, 1), (2, 3, 0), (5, 3, 2))
    for name, (size, stride, padding), ceil in product(("max_pool2d", "avg_pool2d"), windows, (False, True)):
        loss = f"lambda x: {name}(x, {size}, {stride}, {padding}, ceil_mode={ceil}).pow(2).sum()"
        yield close(f"grad({loss})(x)", f"func.grad({loss})(x)", x=small("f32", 2, 3, 11, 12))


def strided_transposes():
    windows = ((2, 2, 0, 0), (4, 2, 1, 0), (4, 2, 0, 1), (6, 3, 4, 2), (4, 4, 1, 3), (3, 2, 1, 1))
    for dtype, (size, stride, padding, extra) in product(("bf16", "f32"), windows):
        call = f"conv_transpose2d({{}}, w, b, {stride}, {padding}, {extra})"
        yield from in_both_layouts(rounded, call, dtype, 8, (5, 7), w=small(dtype, 8, 5, size, size), b=small(dtype, 5))
    w = small("f32", 3, 4, 8)
    yield from in_both_layouts(rounded, "conv_transpose1d({}, w, None, 4, 2)", "f32", 3, (Dim(1, 99, (5, 1, 64)),), w=w)
    w = small("f32", 3, 4, 3, 4)
    yield from in_both_layouts(rounded, "conv_transpose2d({}, w, None, (1, 2), (1, 0))", "f32", 3, (4, 5), w=w)


def folds():
    windows = ((4, 4, 0, 1), (7, 4, 2, 1), (2, 3, 0, 1), (3, 1, 1, 1), (3, 2, 4, 1), (3, 2, 2, 2))
    windows += ((3, 2, 1, 3), (4, 3, 0, 2), (3, 6, 3, 4), (2, 1, 0, 3))
    for size, stride, padding, dilation in windows:
        counts = [(side + 2 * padding - dilation * (size - 1) - 1) // stride + 1 for side in (13, 18)]
        x = small("f32", BATCH, 2 * size * size, counts[0] * counts[1])
        call = f"fold(x, (13, 18), {size}, {dilation}, {padding}, {stride})"
        yield rounded(call, f"torch.nn.functional.{call}", x=x)
    frames = small("f32", 2, 10, Dim(1, 999, (7, 1, 30)))
    call = "fold(x, (1, 4 * x.shape[2] + 7), (1, 10), 1, 0, (1, 4))"
    yield rounded(call, f"torch.nn.functional.{call}", x=frames)


GROUPS = [
    Group("narrow-groups", list(narrow_groups()), share=8),
    Group("pools", list(pools()), share=5),
    Group("pool-gradients", list(pool_gradients()), share=5),
    Group("strided-transposes", list(strided_transposes()), share=4),
    Group("folds", list(folds()), share=3),
]
