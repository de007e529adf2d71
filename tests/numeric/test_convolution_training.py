"""The kernels that train a convolutional network: both gradients of a convolution, and the sums of batch norm."""

import math
import re

import pytest
import torch
import torch.nn.functional as F

from numeric.case import DTYPES
from numeric.program import Program, command
from numeric.test_skeletons import GPUS
from numeric.test_statistics import products_in_plan

SM80 = [("cuda-sim", "sm_80"), pytest.param("cuda", "sm_80", marks=pytest.mark.gpu)]
BUILDS = [("cpu", None), ("cuda-sim", None), pytest.param("cuda", None, marks=pytest.mark.gpu), *SM80]

# The channels, outputs, image, kernel, stride, padding and groups.
GEOMETRIES = [
    (24, 40, (9, 11), (3, 3), (1, 1), (1, 1), 1),
    (16, 32, (9, 10), (3, 3), (2, 2), (1, 1), 1),
    (32, 24, (8, 7), (1, 1), (2, 2), (0, 0), 1),
    (32, 32, (7, 12), (2, 5), (1, 3), (0, 4), 2),
    (3, 16, (14, 16), (7, 7), (2, 2), (3, 3), 1),
]


def integers(generator, *shape, dtype=torch.bfloat16):
    return torch.randint(-2, 3, shape, generator=generator).to(dtype)


def declared(name, tensor, batch=None):
    sizes = [batch or tensor.shape[0], *tensor.shape[1:]]
    dtype = next(name for name, each in DTYPES.items() if each == tensor.dtype)
    return f"{name}: {dtype}[{', '.join(map(str, sizes))}]"


@pytest.mark.parametrize(("target", "arch"), BUILDS)
def test_gradients_of_convolutions_are_exact(target, arch, tmp_path):
    generator = torch.Generator().manual_seed(0)
    inputs, wanted, parameters, lines = {}, {}, [], []
    for i, (channels, outputs, image, kernel, stride, padding, groups) in enumerate(GEOMETRIES):
        x, w = integers(generator, 3, *image, channels), integers(generator, outputs, channels // groups, *kernel)
        wide = [x.double().requires_grad_(), w.double().requires_grad_()]
        y = F.conv2d(wide[0].permute(0, 3, 1, 2), wide[1], None, stride, padding, 1, groups).permute(0, 2, 3, 1)
        g = integers(generator, *y.shape)
        wanted[f"dx{i}"], wanted[f"dw{i}"] = torch.autograd.grad(y, wide, g.double())
        inputs |= {f"x{i}": x, f"w{i}": w, f"g{i}": g}
        batch = "N" if i == 1 else None
        parameters += [declared(f"x{i}", x, batch), declared(f"w{i}", w), declared(f"g{i}", g, batch)]
        call = f"conv2d(x.permute(0, 3, 1, 2), w, None, {stride}, {padding}, 1, {groups}).permute(0, 2, 3, 1)"
        lines.append(f"dx{i}, dw{i} = vjp(lambda x, w: {call}, x{i}, w{i})[1](g{i})")
    names, body = ", ".join(wanted), "\n".join(lines)
    source = f"dim N in 1..4\nexport def main({', '.join(parameters)}) -> ({names}) {{\n{body}\nreturn {names}\n}}"
    got = Program(tmp_path, target, source, *["--arch", arch] * bool(arch)).run(inputs)
    for name, want in wanted.items():
        assert torch.equal(got[name], want.bfloat16()), name


def test_the_weights_gradient_stores_no_patches(tmp_path):
    (tmp_path / "program.tg").write_text("""
export def main(x: bf16[8, 14, 14, 64], w: bf16[64, 64, 3, 3], g: bf16[8, 14, 14, 64]) -> (dw) {
    return vjp(lambda w: conv2d(x.permute(0, 3, 1, 2), w, None, 1, 1), w)[1](g.permute(0, 3, 1, 2))[0]
}""")
    plan = command("tgc", "dump", tmp_path / "program.tg", "--target", "cuda-sim", "--stage", "plan")
    assert all(math.prod(eval(sizes)) < 8 * 14 * 14 * 64 for sizes in re.findall(r"%\d+: bf16(\[.*?\])", plan))
    assert "gathered rows" in command("tgc", "explain", tmp_path / "program.tg", "--target", "cuda-sim")


STATISTICS = """
dim N in 1..64
export def main(x: {0}[{1}, 8, 15, 15], w: {0}[136, 8, 3, 3], b: {0}[136],
                other: {0}[{1}, 15, 15, 136]) -> (y, mean, rstd, dot) {{
    y = conv2d(x, w, b, 1, 1)
    _, mean, rstd = aten._native_batch_norm_legit(y, ones([136]), None, True, 0.1, 1e-5)
    return y.permute(0, 2, 3, 1), mean, rstd, (y.float() * other.permute(0, 3, 1, 2).float()).sum([0, 2, 3])
}}
"""


@pytest.mark.parametrize("target", GPUS)
@pytest.mark.parametrize(("dtype", "batch", "most_bias"), [("bf16", "N", 3000), ("f16", 5, 30)])
def test_batch_norm_sums_in_the_convolution(dtype, batch, most_bias, target, tmp_path):
    """The means reach far past the deviations, which are about 1, and the first channels are constant."""
    generator = torch.Generator().manual_seed(0)
    shapes = {"x": (5, 8, 15, 15), "w": (136, 8, 3, 3), "other": (5, 15, 15, 136)}
    inputs = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    inputs["w"] *= (torch.arange(136) > 3)[:, None, None, None] / 8
    inputs["b"] = torch.logspace(math.log10(most_bias), -1, 136)
    inputs = {name: tensor.to(DTYPES[dtype]) for name, tensor in inputs.items()}
    got = Program(tmp_path, target, STATISTICS.format(dtype, batch)).run(inputs)
    y = got["y"].double()
    variance, mean = torch.var_mean(y, (0, 1, 2), correction=0)
    torch.testing.assert_close(got["mean"].double(), mean, rtol=1e-6, atol=1e-7)
    torch.testing.assert_close(got["rstd"].double(), (variance + 1e-5).rsqrt(), rtol=1e-5, atol=0)
    terms = y * inputs["other"].double()
    assert ((got["dot"] - terms.sum((0, 1, 2))).abs() <= 1e-6 * terms.abs().sum((0, 1, 2))).all()
    assert products_in_plan(tmp_path)[0].count("in partials of") == 3
