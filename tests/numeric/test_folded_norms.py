"""Norms that are folded into the matmuls around them, whose errors must be no larger than eager's."""

import re
from dataclasses import dataclass

import pytest
import torch
from torch.nn import functional

from numeric.program import Program, command, save
from numeric.test_skeletons import GPUS

DEPTH, OUTPUTS = 64, 136
DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16}

# The errors of two methods that round equally often differ by about this much from sample to sample.
CHANCE = 1.1

# Each is valid both as .tg and as Python.
CENTERED = "(x.float() - x.float().mean(dim=-1, keepdim=True))"
NORMS = {
    "layer": "layer_norm(x, [D], g, b, 1e-12)",
    "plain": "layer_norm(x, [D])",
    "rms": "rms_norm(x, [D], g, 1e-6)",
    "llama": "g * (x.float() * rsqrt(x.float().pow(2).mean(dim=-1, keepdim=True) + 1e-6)).to(x.dtype)",
    "gemma": "(rms_norm(x.float(), [D], None, 1e-6) * (1 + g.float())).to(x.dtype)",
    "onnx": f"({CENTERED} / sqrt({CENTERED}.pow(2).mean(dim=-1, keepdim=True) + 1e-5)).to(x.dtype) * g + b",
}
FUNCTIONS = {name: getattr(functional, name) for name in ("layer_norm", "rms_norm")}
FUNCTIONS |= {"rsqrt": torch.rsqrt, "sqrt": torch.sqrt}


@dataclass
class Block:
    """x = r + a w0 is normalized, and multiplied by w1. The norm is also the residual of a later matmul."""

    norm: str
    dtype: str = "bf16"
    width: int = 192
    is_live: bool = False

    def shapes(self):
        d = self.width
        return {"w0": [d, DEPTH], "w1": [OUTPUTS, d], "w2": [d, DEPTH], "c": [OUTPUTS], "g": [d], "b": [d]}

    def source(self, rows):
        declared = [f"{name}: {self.dtype}{shape}" for name, shape in self.shapes().items()]
        inputs = [f"a: {self.dtype}[{rows}, {DEPTH}]", f"r: {self.dtype}[{rows}, D]", *declared * self.is_live]
        weights = "\n".join(f"weight {line}" for line in declared)
        return f"""
const D = {self.width}
dim M in 1..600
{"" if self.is_live else weights}
export def main({", ".join(inputs)}) -> (y, z) {{
    x = r + linear(a, w0)
    n = {NORMS[self.norm]}
    return linear(n, w1, c), n + linear(a, w2)
}}"""

    def weights(self):
        """w0 and `a` are small whole numbers, so x has the same bits however it is summed."""
        found = {name: torch.randn(shape) for name, shape in self.shapes().items()}
        found["w0"] = torch.randint(-1, 2, found["w0"].shape) / 8
        found["w1"] *= torch.logspace(-4, 0, OUTPUTS)[:, None] * 0.1
        found["c"] *= torch.logspace(-4, 0, OUTPUTS) * 0.1
        found["g"] = found["g"].exp()
        found["g"][5], found["g"][6] = 0, -1e-3
        return {name: tensor.to(DTYPES[self.dtype]) for name, tensor in found.items()}

    def eager(self, tensors, wide=None):
        x = tensors["r"] + functional.linear(tensors["a"], tensors["w0"])
        t = {name: tensor.to(wide or x.dtype) for name, tensor in (tensors | {"x": x}).items()}
        text = NORMS[self.norm].replace(".float()", ".double()" if wide else ".float()")
        n = eval(text, FUNCTIONS | t | {"D": self.width})
        return {"y": functional.linear(n, t["w1"], t["c"]), "z": n + functional.linear(t["a"], t["w2"])}

    def build(self, folder, target, rows, *options):
        program = Program(folder, target, self.source(rows), *options)
        plan = command("tgc", "dump", folder / "program.tg", "--target", target, "--stage", "plan", *options)
        return program, len(re.findall(r"^ +\d+: ", plan[plan.index("main") :], re.MULTILINE))

    def run(self, program, weights, inputs):
        if self.is_live:
            return program.run(inputs | weights)
        return program.run(inputs, "--weights", save(weights, program.folder / "weights.safetensors"))


def hard_rows(block, count):
    """Gives `count` rows of each kind. Those whose `a` is 0 have x = r."""
    r = torch.randn(7, count, block.width)
    a = torch.randint(-1, 2, (7, count, DEPTH))
    r[1] += 30
    r[2] -= 200
    r[3] *= 1 + 300 * (torch.rand(count, block.width) < 0.02)
    r[4] = (r[4] * 2e4).clamp(-6e4, 6e4)
    r[5] *= 1e-4
    # A layer norm makes 0 of a constant row. An RMS norm makes 1, which eager rounds without error.
    r[6] = torch.randn(count, 1) * 100 + (0 if block.norm in ("layer", "plain", "onnx") else r[6] * 10)
    a[5:] = 0
    return {name: tensor.flatten(0, 1).to(DTYPES[block.dtype]) for name, tensor in {"a": a, "r": r}.items()}


def check_errors(block, found, tensors, kinds):
    """Compares each kind of row alone, with each column weighed by its own size."""
    exact, eager = block.eager(tensors, torch.float64), block.eager(tensors)
    for name, wanted in exact.items():
        size = wanted.pow(2).mean(dim=0).sqrt()
        ours, theirs = (((x[name] - wanted) / size).view(kinds, -1).norm(dim=1) for x in (found, eager))
        assert (ours <= CHANCE * theirs).all(), (name, ours / theirs)


BLOCKS = [
    Block("layer"),
    Block("layer", "f16", 160),
    Block("plain", "f16", 48),
    Block("onnx"),
    Block("rms", "f16"),
    Block("llama", is_live=True),
    Block("gemma", is_live=True, width=112),
]


@pytest.mark.parametrize("block", BLOCKS, ids=str)
@pytest.mark.parametrize("target", GPUS)
def test_errors_are_no_larger_than_eagers(block, target, tmp_path):
    torch.manual_seed(0)
    weights, inputs = block.weights(), hard_rows(block, 131)
    program, launches = block.build(tmp_path, target, len(inputs["r"]))
    assert launches == 3
    check_errors(block, block.run(program, weights, inputs), weights | inputs, kinds=7)


@pytest.mark.parametrize("block", [Block("layer", width=256), Block("llama", is_live=True)], ids=str)
@pytest.mark.parametrize("target", GPUS)
def test_dynamic_rows(block, target, tmp_path):
    torch.manual_seed(0)
    weights = block.weights()
    program, launches = block.build(tmp_path, target, "M")
    assert launches == 3
    for rows in (1, 2, 67, 530):
        inputs = {name: tensor[:rows] for name, tensor in hard_rows(block, 80).items()}
        exact = block.eager(weights | inputs, torch.float64)
        for name, found in block.run(program, weights, inputs).items():
            assert ((found - exact[name]).norm(dim=1) <= 2**-7 * exact[name].norm(dim=1)).all()


@pytest.mark.parametrize("seed", range(1, 4))
@pytest.mark.parametrize("target", GPUS)
def test_schedules_drawn_at_random(seed, target, tmp_path):
    torch.manual_seed(0)
    block = Block("layer", width=256)
    weights, inputs = block.weights(), hard_rows(block, 41)
    program, _ = block.build(tmp_path, target, len(inputs["r"]), "--schedule-seed", str(seed))
    check_errors(block, block.run(program, weights, inputs), weights | inputs, kinds=7)
