"""Pointwise work that the idle warps of an unrelated GEMM do."""

import pytest
import torch
from safetensors.torch import load_file

from numeric.program import Program, command
from numeric.test_skeletons import GPUS

SIDE, ELEMENTS = 1280, 400_016

SOURCE = f"""
state moment: f32[{ELEMENTS}]
export def main(x: bf16[{SIDE}, {SIDE}], g: f32[{ELEMENTS}], rate: f32[]) -> (y) {{
    y = x @ x
    moment = moment * 0.5 + g / rate
    return y
}}
"""

# Each step needs what the GEMM before it makes, or writes what that reads.
DEPENDENT = f"""
state w: bf16[{SIDE}, {SIDE}]
export def main(x: bf16[{SIDE}, {SIDE}]) {{
    y = x @ w
    w = w * 0.5
    return y, (y.float() / y.float().sum()).to(f16)
}}
"""


@pytest.mark.parametrize("target", GPUS)
def test_a_state_is_updated_in_place_beside_a_gemm(target, tmp_path):
    generator = torch.Generator().manual_seed(0)
    x = torch.randint(-1, 2, (SIDE, SIDE), generator=generator).bfloat16()
    g = torch.randint(-8, 9, (ELEMENTS,), generator=generator).float()
    inputs, saved = {"x": x, "g": g, "rate": torch.tensor(4.0)}, tmp_path / "state.safetensors"
    got = Program(tmp_path, target, SOURCE).run(inputs, "--repeat", "2", "--save-state", saved)
    assert torch.equal(got["y"], (x.float() @ x.float()).bfloat16())
    assert torch.equal(load_file(saved)["moment"], g / 8 + g / 4)
    explained = command("tgc", "explain", tmp_path / "program.tg", "--target", "cuda-sim")
    assert "side work" in explained and "kernel copy" not in explained


def test_what_depends_on_the_gemm_stays_apart(tmp_path):
    (tmp_path / "program.tg").write_text(DEPENDENT)
    assert "key <" not in command("tgc", "dump", tmp_path / "program.tg", "--target", "cuda-sim", "--stage", "plan")
