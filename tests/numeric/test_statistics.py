"""Reductions of a matrix product, which on Hopper start in its epilogue."""

import subprocess

import pytest
import torch

from numeric.batch import Batch
from numeric.case import Dim, close, rounded, small, tensor
from numeric.program import CommandError, Program, command
from numeric.test_skeletons import GPUS
from numeric.test_table import report

# Those without this fusion must agree.
TARGETS = [*GPUS, "cpu"]


def factors(rows, columns, depth=64, dtype="bf16"):
    """Their product is exact in 16 bits, and has many ties."""
    signs = range(-1, 2)
    return {"x": tensor(dtype, *rows, depth, data=signs), "w": tensor(dtype, columns, depth, data=signs)}


def products_in_plan(folder):
    words = ["tgc", "dump", folder / "program.tg", "--target", "cuda-sim", "--stage", "plan"]
    plan = subprocess.run(words, capture_output=True, text=True, check=True).stdout
    return [kernel.split("\n}")[0] for kernel in plan.split("kernel ") if " = matmul(" in kernel]


@pytest.mark.parametrize("target", TARGETS)
def test_statistics_of_rows_need_no_product_in_memory(target, tmp_path):
    rows, columns = Dim(0, 600, (1, 0, 131)), Dim(1, 3000, (1, 64, 333))
    y = "linear(x, w).float()"
    labels = tensor("i64", 130, data=range(1031))
    cases = [
        close(f"cross_entropy({y}, t)", **factors([130], 1031), t=labels),
        rounded(f"{y}[arange(130), t - 500], {y}.amin(dim=1), {y}.argmin(dim=1)", **factors([130], 1031), t=labels),
        close(f"nll_loss(log_softmax({y}, dim=1), t)", **factors([130], 1088), t=labels),
        close("logsumexp(linear(x, w), dim=2)", **factors([2, 70], 1024, dtype="f16")),
        rounded(f"{y}.argmax(dim=1), ({y} > 9).any(dim=1)", **factors([rows], 333)),
        rounded(f"({y} * {y}).sum(), ({y} + r).sum(dim=1)", **factors([48], columns), r=small("f32", 48, columns)),
        rounded("(a @ b).float().sum(dim=(0, 2))", a=small("f16", 3, 70, 16), b=small("f16", 3, 16, 648)),
    ]
    report(Batch(cases).faults(tmp_path, target))
    kernels = products_in_plan(tmp_path)
    assert len(kernels) == len(cases)
    assert all("column // 64" in line for kernel in kernels for line in kernel.splitlines() if "] = " in line)


@pytest.mark.parametrize("target", GPUS)
def test_statistics_beside_a_stored_product(target, tmp_path):
    y = "linear(x, w)"
    heads = f"{y}.view(70, 3, 64)"
    gated = f"({y} * r)"
    cases = [
        rounded(f"{y}, ({y}.float() * {y}.float()).sum(dim=1)", **factors([130], 1032)),
        rounded(f"{y}.view(520, 32, 8).permute(2, 0, 1), {y}.amax(dim=1), {y}.amin(dim=0)", **factors([520], 256)),
        rounded(f"{heads} - {heads}.amax(dim=2, keepdim=True)", **factors([70], 192)),
        rounded(f"{gated}, {gated}.float().sum(dim=0)", **factors([1000], 136), r=small("bf16", 1000, 136)),
        rounded(f"{y}, {y}.amax(dim=0)", **factors([Dim(1, 5000, (1, 17, 530))], 99)),
        rounded(f"{y}.float().sum(dim=(0, 1))", **factors([3, 301], 150)),
    ]
    report(Batch(cases).faults(tmp_path, target))
    kernels = products_in_plan(tmp_path)
    assert ["reduce[" in kernel for kernel in kernels] == [True] * 3 + [False] * 3
    assert ["in partials of" in kernel for kernel in kernels] == [False, True, False] + [True] * 3


@pytest.mark.parametrize("target", GPUS)
def test_a_gate_is_stored_with_its_operands(target, tmp_path):
    gate, up = "linear(x, w)", "linear(x, u)"
    operands = factors([130], 72) | {"u": tensor("bf16", 72, 64, data=range(-1, 2))}
    report(Batch([rounded(f"{gate}, {up}, relu({gate}) * {up}", **operands)]).faults(tmp_path, target))
    assert "stmatrix" in command("tgc", "dump", tmp_path / "program.tg", "--target", "cuda", "--stage", "ptx")


SPECIAL = """
export def main(x: bf16[128, 8], w: bf16[1100, 8], r: f32[128, 1100], t: i64[128]) -> (total, loss, first) {
    y = linear(x, w) + r
    return logsumexp(y, dim=1), cross_entropy(y, t, reduction="none"), y.argmax(dim=1)
}
"""


@pytest.mark.parametrize("target", GPUS)
def test_infinities_nan_and_bad_labels(target, tmp_path):
    r = torch.randn(128, 1100, generator=torch.Generator().manual_seed(0))
    r[0] = r[1, 64:] = r[2, :1099] = -torch.inf
    r[1, :64] -= 300
    r[3, 700] = r[4, [70, 900]] = r[5, 3] = torch.inf
    r[5, [640, 1000]] = torch.nan
    r[6, 1099] = 300
    t = torch.arange(128) * 8
    t[7] = -100
    inputs = {"x": torch.zeros(128, 8).bfloat16(), "w": torch.ones(1100, 8).bfloat16(), "r": r, "t": t}
    program = Program(tmp_path, target, SPECIAL)
    got = program.run(inputs)
    assert "reduce[" in products_in_plan(tmp_path)[0]
    torch.testing.assert_close(got["total"], r.logsumexp(1), equal_nan=True)
    torch.testing.assert_close(got["loss"], torch.nn.functional.cross_entropy(r, t, reduction="none"), equal_nan=True)
    assert torch.equal(got["first"], r.argmax(1))

    t[100] = 1100
    with pytest.raises(CommandError, match=r"program\.tg:4.*1100"):
        program.run(inputs)
