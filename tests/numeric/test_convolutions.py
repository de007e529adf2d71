"""Convolutions that are no plain implicit GEMM. A batch that may be large makes a small one take their paths."""

import math
import re
from itertools import product

import pytest

from numeric.batch import Batch
from numeric.case import Dim, close, rounded, small, tensor
from numeric.program import command
from numeric.test_table import report

BUILDS = product(("cuda-sim", "cuda"), ("sm_90a", "sm_80"))
pytestmark = pytest.mark.parametrize(
    ("target", "arch"), [pytest.param(*build, marks=[pytest.mark.gpu] * (build[0] == "cuda")) for build in BUILDS]
)

BATCH = Dim(1, 4096, (1, 3))
NHWC = "x.permute(0, 3, 1, 2)"


def run(cases, target, arch, folder):
    """Checks the results, and gives the launches as `tgc explain` tells them."""
    report(Batch(cases).faults(folder, target, "--arch", arch))
    return command("tgc", "explain", folder / "program.tg", "--target", target, "--arch", arch)


def with_infinity(*shape):
    """Ones, and a pixel that must reach only the windows that hold it."""
    values = [1.0] * math.prod(shape)
    values[len(values) // 2 + 5] = math.inf
    return tensor("bf16", *shape, data=values)


def test_tall_gemms(target, arch, tmp_path):
    rows = Dim(0, 1 << 20, (5, 150))
    cases = [
        rounded(
            f"conv2d({NHWC}, w, b, 2, 3).relu()",
            x=small("bf16", BATCH, 13, 18, 3),
            w=small("bf16", 40, 3, 7, 7),
            b=small("bf16", 40),
        ),
        rounded("conv2d(x, w, None, 2, 1)", x=small("f16", BATCH, 3, 13, 11), w=small("f16", 13, 3, 3, 3)),
        rounded("conv2d(x, w, None, 1, 2, 2)", x=small("f16", BATCH, 1, 9, 11), w=small("f16", 8, 1, 5, 5)),
        rounded("conv2d(x, w, None, 1, 1, 1, 2)", x=small("bf16", BATCH, 20, 5, 7), w=small("bf16", 24, 10, 3, 3)),
        rounded(
            "conv2d(x, w, None, 2)", x=with_infinity(1, 3, 135, 135), w=tensor("bf16", 8, 3, 7, 7, data=range(1, 3))
        ),
        rounded("x @ w + r", x=small("bf16", rows, 27), w=small("bf16", 27, 70), r=small("bf16", rows, 70)),
        rounded("(x * x.amax(1, keepdim=True)) @ w.mT", x=small("f16", BATCH, 21, 40), w=small("f16", 24, 40)),
    ]
    assert run(cases, target, arch, tmp_path).count("tall GEMM") == len(cases)


def upsampled(call, factors):
    return {"expression": call.format(f"interpolate(x, scale_factor={factors})")}


def test_upsampling_is_folded_into_filters(target, arch, tmp_path):
    height = Dim(1, 99, (1, 4))
    huge = tensor("f16", 8, 8, 3, 3, data=range(32768, 60000, 16384))
    cases = [
        rounded(
            **upsampled("conv2d({}, w, b, 1, 1)", 2),
            x=small("bf16", BATCH, 16, height, 5),
            w=small("bf16", 24, 16, 3, 3),
            b=small("bf16", 24),
        ),
        rounded(
            **upsampled("conv2d({}, w, None, 1, (2, 0))", (2, 1)),
            x=small("f32", BATCH, 3, 4, 5),
            w=small("f32", 5, 3, 5, 2),
        ),
        rounded(**upsampled("conv2d({}, w)", 2), x=small("f16", BATCH, 8, 4, 5), w=small("f16", 8, 8, 3, 3)),
        rounded(**upsampled("conv1d({}, w, None, 1, 2)", 4), x=small("f16", BATCH, 8, 9), w=small("f16", 8, 8, 5)),
        rounded(
            **upsampled("conv2d({}, w, None, 1, 1)", 2), x=tensor("f16", 1, 8, 32, 32, data=[2.0**-10] * 8192), w=huge
        ),
    ]
    run(cases, target, arch, tmp_path)
    plan = command("tgc", "dump", tmp_path / "program.tg", "--target", target, "--arch", arch, "--stage", "plan")
    assert len(re.findall(r"for batch < [24], .* k <", plan)) == len(cases)


def test_few_outputs_are_summed_by_taps(target, arch, tmp_path):
    width = Dim(3, 99, (3, 8))
    cases = [
        rounded(
            "conv2d(x, w, b, 1, 1)",
            x=small("bf16", BATCH, 48, 6, width),
            w=small("bf16", 3, 48, 3, 3),
            b=small("bf16", 3),
        ),
        rounded("conv2d(x, w, None, 1, (3, 0), 2)", x=small("f32", BATCH, 17, 7, 9), w=small("f32", 1, 17, 3, 2)),
        rounded("conv1d(x, w, None, 1, 3)", x=small("f16", BATCH, 32, 50), w=small("f16", 2, 32, 7)),
    ]
    explained = run(cases, target, arch, tmp_path)
    assert explained.count("GEMM") >= len(cases)
    assert "gathered rows" not in explained


def test_group_norms_of_large_images(target, arch, tmp_path):
    """The mean is far from 0, where a variance from raw sums would cancel."""
    batch = Dim(1, 16, (2, 1))
    far = (60, 62)
    cases = [close(f"group_norm({NHWC}, 4)", x=tensor(dtype, batch, 40, 64, 40, data=far)) for dtype in ("f32", "bf16")]
    x, w = small("bf16", batch, 40, 64, 8), tensor("bf16", 40, 8, 1, 1, data=range(-1, 2))
    cases.append(close(f"group_norm(conv2d({NHWC}, w) + 200, 4)", x=x, w=w))
    explained = run(cases, target, arch, tmp_path)
    assert ("fuses      conv2d, add, group_norm" in explained) == (arch == "sm_90a")


def test_patches_of_one_image_are_resident(target, arch, tmp_path):
    if arch != "sm_90a":
        pytest.skip("only Hopper has the skinny GEMM")
    signs = range(-1, 2)
    cases = [
        rounded(
            f"conv2d({NHWC}{before}, w, None, {stride}, 1).permute(0, 2, 3, 1)",
            x=tensor("bf16", 1, side, side + 1, inputs, data=signs),
            w=tensor("bf16", outputs, inputs, 3, 3, data=signs),
        )
        for side, inputs, outputs, stride in [(5, 512, 72, 1), (13, 256, 128, 2), (29, 64, 72, 1)]
        for before in ("", ".relu()")  # the patches of another kernel's result must wait for it
    ]
    assert run(cases, target, arch, tmp_path).count("resident, gathered rows") == len(cases)
