"""What the passes rewrite still computes what the interpreter does, which runs no pass."""

import re
from pathlib import Path

import pytest
import torch
from numeric.program import INTERPRETER, TARGETS, Program, save

SOURCE = Path(__file__).parent / "Inputs" / "rewritten.tg"
COMPILED = [target for target in TARGETS if target != INTERPRETER]
SIZES = {"T": (1, 77), "N": (0, 100_003), "B": (3,)}

# Relative to the root mean square of a result. In bf16 that is a few roundings of 2^-9 each.
TOLERANCES = {torch.bfloat16: 2e-2, torch.float32: 1e-5}


def relative_error(found, expected):
    found, expected = found.double(), expected.double()
    return ((found - expected).norm() / expected.norm().clamp_min(1e-30)).item()


def calls():
    for entry, inputs in re.findall(r"^export def (\w+)\((.*)\) \{", SOURCE.read_text(), re.MULTILINE):
        dims = [dim for dim in SIZES if re.search(rf"\b{dim}\b", inputs)]
        for size in SIZES[dims[0]] if dims else [None]:
            yield [entry, "--random", *(["--dim", f"{dims[0]}={size}"] if dims else [])]


@pytest.mark.parametrize("dtype", ["bf16", "f32"])
@pytest.mark.parametrize("target", COMPILED)
def test_rewrites_keep_results(target, dtype, tmp_path):
    compiled, reference = (Program(tmp_path / t, t, SOURCE, "-D", f"DTYPE={dtype}") for t in (target, INTERPRETER))
    for call in calls():
        found = compiled.run({}, *call)
        for name, expected in reference.run({}, *call).items():
            assert relative_error(found[name], expected) <= TOLERANCES.get(expected.dtype, 0), (call, name)


def dequantized(weights, form):
    """The weights as the documented format holds them."""
    if form == "int4":
        groups = weights.view(len(weights), -1, 128 if weights.shape[1] % 128 == 0 else 32)
        low, high = groups.amin(-1, True).clamp_max(0), groups.amax(-1, True).clamp_min(0)
        scale = ((high - low) / 15).clamp_min(torch.finfo().tiny).bfloat16().float()
        zero = (-low / scale).round()
        return ((((groups / scale).round() + zero).clamp(0, 15) - zero) * scale).view_as(weights)
    scale = (weights.abs().amax(1, True) / (127 if form == "int8" else 448)).clamp_min(torch.finfo().tiny)
    codes = (weights / scale).round() if form == "int8" else (weights / scale).to(torch.float8_e4m3fn).float()
    return codes * scale


QUANTIZED = """
weight w: f32[24, 256]
weight v: f32[96, 24]
export def forward(one: f32[1, 256], three: f32[3, 96], many: f32[9, 256]) -> (a, b, c) {
    return linear(one, w), three @ v, linear(many, w)
}
"""


@pytest.mark.parametrize("form", ["int8", "int4", "f8e4m3"])
@pytest.mark.parametrize("target", COMPILED)
def test_quantized_products_use_the_nearest_codes(target, form, tmp_path):
    torch.manual_seed(0)
    w, v = torch.randn(24, 256) * torch.logspace(-1, 1, 24)[:, None], torch.randn(96, 24)
    w[3], w[4] = 0, w[4].abs()
    inputs = {"one": torch.randn(1, 256), "three": torch.randn(3, 96), "many": torch.randn(9, 256)}
    program = Program(tmp_path, target, QUANTIZED, "--quantize", form)
    found = program.run(inputs, "--weights", save({"w": w, "v": v}, tmp_path / "weights.safetensors"))
    for name, x, weights in zip("abc", inputs.values(), (w, v.T.contiguous(), w), strict=True):
        assert relative_error(found[name], x @ dequantized(weights, form).T) < 1e-5, name
        assert relative_error(found[name], x @ weights.T) > 1e-3, name
