"""The grouped matmul in each kernel, and the gating between two of them. Sums of the data are exact in any order."""

import itertools
import os
import re
import subprocess

import pytest
import torch

from numeric.program import TARGETS, CommandError, Program, command
from numeric.test_schedules import SCHEDULES, few_processors, schedule_text, tuning_file  # noqa: F401
from numeric.test_skeletons import GPUS

SIZES, ROWS, K, N = [0, 130, 1, 0, 64, 200, 0], 400, 72, 136
DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32, "f64": torch.float64}

WITH_GRADIENTS = """
export def forward(x: {0}[400, 72], w: {0}[7, 136, 72], g: {0}[400, 136], ends: i32[7]) -> (y, dx, dw) {{
    y, pull = vjp(lambda x, w: aten._grouped_mm(x, w.mT, ends), x, w)
    dx, dw = pull(g)
    return y, dx, dw
}}
"""
GATED = """
export def forward(x: bf16[400, 72], w: bf16[7, 272, 72], down: bf16[7, 136, 72], bias: bf16[400, 272],
                   ends: i32[7]) -> (y) {
    gate, up = (aten._grouped_mm(x, w.mT, ends) + bias).chunk(2, -1)
    return aten._grouped_mm(gate.sign() * up.clamp(-1, 1), down, ends)
}
"""


def whole(dtype, *shape):
    return torch.randint(-1, 2, shape).to(dtype)


def grouped(x, matrices):
    parts = [part @ matrix for part, matrix in zip(x[: sum(SIZES)].split(SIZES), matrices, strict=True)]
    return torch.cat([*parts, x.new_zeros(ROWS - sum(SIZES), matrices.shape[-1])])


ENDS = torch.tensor(list(itertools.accumulate(SIZES)), dtype=torch.int32)


def check_gradients(folder, target, dtype, *options):
    inputs = {"x": (ROWS, K), "w": (len(SIZES), N, K), "g": (ROWS, N)}
    inputs = {name: whole(DTYPES[dtype], *shape) for name, shape in inputs.items()}
    got = Program(folder, target, WITH_GRADIENTS.format(dtype), *options).run(inputs | {"ends": ENDS})
    x, w = (inputs[name].double().requires_grad_() for name in "xw")
    y = grouped(x, w.mT)
    for name, wanted in zip(["y", "dx", "dw"], [y, *torch.autograd.grad(y, (x, w), inputs["g"].double())], strict=True):
        assert torch.equal(got[name].double(), wanted), name


@pytest.mark.parametrize("dtype", ["bf16", "f32"])
@pytest.mark.parametrize("target", TARGETS)
def test_the_product_and_its_gradients(target, dtype, tmp_path):
    check_gradients(tmp_path, target, dtype)


@pytest.mark.parametrize("dtype", ["f16", "f64"])
@pytest.mark.parametrize("target", GPUS)
def test_the_portable_kernels(target, dtype, tmp_path):
    check_gradients(tmp_path, target, dtype, "--arch", "sm_80")


@pytest.mark.parametrize("schedule", [each for each in SCHEDULES if each[-2:] == (1, 0)], ids=str)
@pytest.mark.parametrize("target", GPUS)
def test_each_schedule_skips_empty_tiles(target, schedule, tmp_path):
    (tmp_path / "probe.tg").write_text(WITH_GRADIENTS.format("bf16"))
    words = [
        "tgc",
        "explain",
        tmp_path / "probe.tg",
        "--target",
        "cuda-sim",
        "--tuning",
        tuning_file(tmp_path / "t", []),
    ]
    asked = subprocess.run(words, env=os.environ | {"TGC_PRINT_GEMMS": "1"}, capture_output=True, text=True).stderr
    text = schedule_text(*schedule)
    keys = [re.match(r".*? \| (.*?) \|", part)[1] for part in asked.split("gemm ")[1:] if f"candidate {text} |" in part]
    assert keys
    check_gradients(
        tmp_path, target, "bf16", "--tuning", tuning_file(tmp_path / "t", [f"{key} -> {text}" for key in keys])
    )


@pytest.mark.parametrize("target", TARGETS)
def test_gating_between_two_products(target, tmp_path):
    shapes = {"x": (ROWS, K), "w": (len(SIZES), 2 * N, K), "down": (len(SIZES), N, K), "bias": (ROWS, 2 * N)}
    inputs = {name: whole(torch.bfloat16, *shape) for name, shape in shapes.items()}
    got = Program(tmp_path, target, GATED).run(inputs | {"ends": ENDS})["y"]
    x, w, down, bias = (tensor.double() for tensor in inputs.values())
    gate, up = (grouped(x, w.mT) + bias).chunk(2, -1)
    assert torch.equal(got.double(), grouped(gate.sign() * up.clamp(-1, 1), down))
    if target == "cuda-sim":
        plan = command("tgc", "dump", tmp_path / "program.tg", "--target", target, "--stage", "plan")
        assert [kernel.count("= matmul(") for kernel in plan.split("\nkernel ") if "= matmul(" in kernel] == [2, 1]


@pytest.mark.parametrize("target", GPUS)
def test_the_producer_gathers_the_tokens(target, tmp_path):
    """A row that is masked must not see its token's infinities."""
    source = """dim T in 1..99
    export def forward(x: bf16[T, 72], w: bf16[7, 136, 72], at: i64[400], hides: bool[400], ends: i32[7]) -> (y) {
        return aten._grouped_mm((x * 2)[at].masked_fill(hides[:, None], 0), w.mT, ends)
    }"""
    program, at = Program(tmp_path, target, source), torch.randint(-50, 50, [ROWS])
    x, w, hides = whole(torch.bfloat16, 50, K), whole(torch.bfloat16, len(SIZES), N, K), at % 10 == 0
    x[::10] = torch.inf
    inputs = {"x": x, "w": w, "at": at, "hides": hides, "ends": ENDS}
    assert torch.equal(program.run(inputs)["y"], grouped((x * 2)[at].masked_fill(hides[:, None], 0), w.mT))
    assert "gathered rows" in command("tgc", "explain", tmp_path / "program.tg", "--target", target)
    at[7] = 50
    with pytest.raises(CommandError, match=r"program.tg:3.*50|50.*program.tg:3"):
        program.run(inputs)
