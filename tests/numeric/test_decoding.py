"""The kernels of a step of decoding: the skinny GEMM, epilogues on slices of a GEMM, and flash-decoding."""

import re

import pytest
import torch

from numeric.batch import Batch
from numeric.case import Dim, close, rounded, small, tensor
from numeric.program import Program, command, save
from numeric.test_skeletons import GPUS, SDPA
from numeric.test_table import report

pytestmark = pytest.mark.parametrize("target", GPUS)


def schedules(folder, *options):
    explained = command("tgc", "explain", folder / "program.tg", "--target", "cuda-sim", *options)
    return set(re.findall("  schedule +(.*)", explained.partition("== entry")[2]))


def signs(dtype, *shape):
    return tensor(dtype, *shape, data=range(-1, 2))


def test_skinny_gemm(target, tmp_path):
    """No K is a multiple of 64, since such small operands could then be resident."""
    rows, normed = Dim(1, 200, (1, 65)), "rms_norm(x @ w.t(), [288], g) @ u.t()"
    cases = [
        rounded("x @ w.t() + r", x=signs("bf16", 2, 2120), w=signs("bf16", 125, 2120), r=small("bf16", 2, 125)),
        rounded("x @ w", x=signs("f16", 23, 1032), w=signs("f16", 1032, 264)),
        rounded("x @ w.t()", x=signs("bf16", rows, 264), w=signs("bf16", 1030, 264)),
        close(
            "silu(x @ w.t()) * (x @ u.t())", x=signs("f16", 64, 520), w=signs("f16", 256, 520), u=signs("f16", 256, 520)
        ),
        close(
            normed,
            x=tensor("bf16", 9, 1032),
            w=tensor("bf16", 288, 1032),
            g=tensor("bf16", 288),
            u=tensor("bf16", 1024, 288),
        ),
    ]
    report(Batch(cases).faults(tmp_path, target))
    splits = {16: ", split-K by 8", 32: ", split-K by 4", 64: ", split-K by 2"}
    assert {f"skinny GEMM, {count} rows{split}" for count, split in splits.items()} < schedules(tmp_path)


def test_flash_decoding_on_the_tensor_cores(target, tmp_path):
    texts = Dim(1, 80, (2, 34))
    masked = f"{SDPA}(q, k, v, attn_mask=arange(270) <= at[:, None, None, None], enable_gqa=True)"
    keys, values = tensor("bf16", texts, 2, 270, 16), tensor("bf16", texts, 2, 270, 32)
    long, wide = tensor("f16", 1, 2, Dim(1, 4000, (600, 1)), 128), tensor("bf16", 2, 10, 150, 80)
    cases = [
        close(
            masked, q=tensor("bf16", texts, 6, 1, 16), k=keys, v=values, at=tensor("i64", texts, data=range(-9, 270))
        ),
        close(f"{SDPA}(q, k, v, enable_gqa=True)", q=tensor("f16", 1, 38, 1, 128), k=long, v=long),
        close(
            f"{SDPA}(q, k, v, attn_mask=m)", q=tensor("bf16", 2, 10, 7, 80), k=wide, v=wide, m=tensor("bf16", 7, 150)
        ),
    ]
    report(Batch(cases).faults(tmp_path, target))
    splits = ["", *(f", split-KV by {count}" for count in (2, 8))]
    assert {f"mma.sync flash-decoding{split}" for split in splits} <= schedules(tmp_path)


def test_work_on_slices_reads_its_own_columns(target, tmp_path):
    """Some of these can join the GEMM, and some only seem to."""
    parts = [
        "y[:, :64] * 2, y[:, :128] + y[:, :64].repeat(1, 2), y[:, 131:136] * 3, y[1:, 192:] + 1",
        "y[:, 16:24] - y[:, 24:32], y, y[:, 40:48] - y[:, 48:56], y[:, 64:96].flip(1) * 2",
        "600 // (y[:, 8:16].abs().int() + 1), y[:, 100:] * 2",
    ]
    operands = {"x": signs("bf16", Dim(2, 90, (9, 70)), 64), "w": signs("bf16", 256, 64)}
    report(Batch([rounded(f"(lambda y: ({each}))(x @ w.t())", **operands) for each in parts]).faults(tmp_path, target))


PROJECTS = """
dim T in 1..300
weight w: bf16[8 * D, 520]
state keys: bf16[2, 300, D]
state values: bf16[2, 300, D]
def rotate(x, c, s) {{ return x * c + ({rotated}) * s }}
export def main(x: bf16[T, 520], c: bf16[T, 1, D], s: bf16[T, 1, D], at: i64[T]) -> (q, k, v) {{
    q, k, v = linear(x, w).view(T, 8, D).split([4, 2, 2], 1)
    keys[:, at] = rotate(k, c, s).transpose(0, 1)
    values[:, at] = v.transpose(0, 1)
    return rotate(q, c, s), keys, values
}}
"""
HALVES = "cat([-x[..., D // 2:], x[..., :D // 2]], -1)"
NEIGHBOURS = "stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)"


@pytest.mark.parametrize(
    ("width", "rotated", "arch"),
    [(64, HALVES, "sm_90a"), (80, HALVES, "sm_90a"), (64, NEIGHBOURS, "sm_90a"), (32, HALVES, "sm_80")],
)
def test_rotation_and_cache_writes_join_the_gemm(width, rotated, arch, target, tmp_path):
    """The small integers make every step exact."""
    source = f"const D = {width}\n{PROJECTS.format(rotated=rotated)}"
    program = Program(tmp_path, target, source, "--arch", arch)
    plan = command("tgc", "dump", tmp_path / "program.tg", "--stage", "plan", "--target", target, "--arch", arch)
    assert re.search(r"0: linear\w*\(.*&keys, &values", plan.partition("entry main")[2])
    w = signs("bf16", 8 * width, 520).make(0, "w")
    for rows in (3, 150):
        given = {name: signs("bf16", rows, 1, width).make(0, name) for name in "cs"}
        given |= {
            "x": signs("bf16", rows, 520).make(0, "x"),
            "at": tensor("i64", 300, data="shuffled").make(0, "at")[:rows],
        }
        results = program.run(given, "--weights", save({"w": w}, tmp_path / "weights.safetensors"))
        x = (given["x"].float() @ w.float().t()).bfloat16().view(rows, 8, width)
        turned = (
            x * given["c"] + eval(rotated, {"x": x, "D": width, "cat": torch.cat, "stack": torch.stack}) * given["s"]
        )
        assert torch.equal(results["q"], turned[:, :4])
        for name, new in (("k", turned[:, 4:6]), ("v", x[:, 6:])):
            assert torch.equal(
                results[name], new.new_zeros(2, 300, width).index_copy(1, given["at"], new.transpose(0, 1))
            )
