"""Results have PyTorch's strides, so that `view` fails exactly where PyTorch's does."""

import math
import random

import pytest
import torch
from numeric.program import CommandError, command
from numeric.reference import NAMESPACE

SHAPE = [2, 4, 6, 6]
SIGNATURE = f"export def main(base: f32{SHAPE}, w: f32[4, 4, 3, 3], v: f32[6], at: i64[3])"
OPERANDS = {"base": torch.ones(SHAPE), "w": torch.ones(4, 4, 3, 3), "v": torch.ones(6), "at": torch.arange(3)}

LAYOUTS = [
    "base",
    "base.transpose(2, 3)",
    "base.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)",
    "base.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0)",
    "base.repeat(1, 1, 1, 2)[..., ::2]",
    "base[:, :1].expand(2, 4, 6, 6)",
]
EXPRESSIONS = """
x + 1; x + base; base + x; x * v; -x; x.exp(); x > 0; x.half(); x.to(f32); x.clone(); x.contiguous(); relu(x); gelu(x)
silu(x); sigmoid(x); where(x > 0, x, 0); where(base > 0, x, x); x.clamp(0, 1); x ** 2; x.masked_fill(x > 0, 1); x // 2
zeros_like(x); x.softmax(-1); x.softmax(1); x.log_softmax(-1); layer_norm(x, [6], v, v); rms_norm(x, [6], v)
x.sum(1); x.sum(0, keepdim=True); x.mean(-1); x.amax(2); x.argmax(1); x.var(0); x.max(1)[0]; x.cumsum(1); x.sort(2)[0]
x.sort(2)[1]; x.topk(2)[0]; x @ x; linear(x, x[0, 0], v); cat([x, x]); cat([x, x], 1); cat([x, base], -1); stack([x, x])
x.flip(1); x.roll(1, 2); x.repeat(1, 2, 1, 1); x.tril(); x.reshape(8, 36); x.reshape(2, 2, 2, 6, 6); x.flatten(2)
x.unflatten(1, [2, 2]); x.unsqueeze(2); x[:, :1].squeeze(1); x[1]; x[:, 1:3]; x[..., None, ::3]; x.chunk(2, 1)[1]
x.unbind(2)[1]; x.narrow(2, 1, 3); x.movedim(0, 2); x.mT; x.diagonal(0, 2, 3); x.unfold(2, 2, 2); x.unfold(3, 3, 1)
base.as_strided([3, 2], [1, 6]); x[:, at, :, at]; x[:, at]; x[at - at]; x.index_select(2, at)
x.gather(0, x.long()); x.index_fill(1, at, 0); x.index_copy(1, at, x[:, :3]); x.scatter(0, x.long(), x)
embedding(x.long(), x[0, 0]); pad(x, [1, 1]); conv2d(x, w); max_pool2d(x, 2); avg_pool2d(x, 2)
adaptive_avg_pool2d(x, 3); interpolate(x, scale_factor=2); interpolate(x, scale_factor=2, mode='bilinear')
group_norm(x, 2); pixel_shuffle(x, 2); einsum('bhij,bhjk->bhik', x, x); x.repeat_interleave(2, 1)
"""
FUNCTIONS = {**NAMESPACE, "sigmoid": torch.sigmoid}


def check(folder, lines):
    path = folder / "program.tg"
    path.write_text("\n".join([f"{SIGNATURE} {{", *lines, "return base }"]))
    command("tgc", "check", path)


def stride_assertion(expression, expected):
    """The stride of an axis of size 1 means nothing."""
    axes = [axis for axis, size in enumerate(expected.shape) if size > 1]
    wanted = [expected.stride(axis) for axis in axes]
    got = f"[y.stride(axis) for axis in {axes}]"
    return f'y = {expression}\nassert {got} == {wanted}, f"{expression} has the strides {{y.stride()}}"'


@pytest.mark.parametrize("layout", LAYOUTS)
def test_results_have_pytorchs_strides(layout, tmp_path):
    names = {**FUNCTIONS, **OPERANDS, "x": eval(layout, dict(OPERANDS))}
    expressions = EXPRESSIONS.strip().replace("\n", "; ").split("; ")
    check(tmp_path, [f"x = {layout}", *(stride_assertion(text, eval(text, names)) for text in expressions)])


def random_step(rng, x):
    axis = rng.randrange(x.ndim)
    start = rng.randrange(x.shape[axis] + 1) if rng.random() < 0.3 and x.numel() else 0
    return rng.choice(
        [
            f".transpose({axis}, {rng.randrange(x.ndim)})",
            f"[{':, ' * axis}{start}::{rng.choice([1, 1, 2])}]",
            f".unsqueeze({axis})",
            f".unfold({axis}, {min(x.shape[axis], 2)}, {rng.choice([1, 2])})",
            f".unsqueeze({axis}).expand({[*x.shape[:axis], 2, *x.shape[axis:]]})",
        ]
    )


def random_shape(rng, x):
    """Merges and splits neighbouring axes."""
    shape = list(x.shape)
    first = rng.randrange(len(shape))
    last = rng.randrange(first, len(shape)) + 1
    merged = math.prod(shape[first:last])
    factor = rng.choice([n for n in (1, 2, 3) if merged % n == 0])
    return [*shape[:first], *rng.choice([[merged], [factor, merged // factor]]), *shape[last:]]


def test_view_fails_where_pytorchs_does(tmp_path):
    rng = random.Random(0)
    possible, impossible = [], []
    for _ in range(200):
        text = "base"
        for _ in range(rng.randrange(1, 4)):
            text += random_step(rng, eval(text, dict(OPERANDS)))
        text += f".view({random_shape(rng, eval(text, dict(OPERANDS)))})"
        try:
            result = eval(text, dict(OPERANDS))
            possible.append(stride_assertion(text, result) if result.numel() else f"y = {text}")
        except RuntimeError:
            impossible.append(text)
    assert len(possible) > 30 and len(impossible) > 30
    check(tmp_path, possible)
    for text in impossible:
        with pytest.raises(CommandError, match=r"with strides .* cannot be viewed as"):
            check(tmp_path, [f"y = {text}"])
