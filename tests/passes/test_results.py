"""What the passes rewrite still computes what the interpreter does, which runs no pass."""

import re
from pathlib import Path

import pytest
import torch
from numeric.program import INTERPRETER, TARGETS, Program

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
