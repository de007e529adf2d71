"""Weights that come with each call, and so cannot be joined or laid out at load."""

import pytest

from numeric.batch import Batch
from numeric.case import Dim, bits, close, rounded, small, tensor
from numeric.program import command
from numeric.test_skeletons import GPUS
from numeric.test_table import report

pytestmark = pytest.mark.parametrize("target", GPUS)


def schedules(cases, tmp_path):
    """What `tgc explain` says of the cases."""
    path = tmp_path / "explained.tg"
    path.write_text(Batch(cases).source())
    return command("tgc", "explain", path, "--target", "cuda")


def test_short_structures(target, tmp_path):
    swap = "x.transpose(-1, -2).contiguous()"
    taken = [
        rounded("conv2d(x, w, padding=1)", x=small("f16", Dim(1, 3, (2, 1)), 48, 6, 5), w=small("f16", 40, 48, 3, 3)),
        bits(swap, x=tensor("bf16", 37, 40, 25)),
        bits(swap, x=tensor("f32", Dim(1, 70, (1, 67)), 12, 7)),
        bits(f"{swap}, y.mT.contiguous()", x=tensor("f16", 35, 32, 9), y=tensor("f16", 35, 32, 9)),
        bits(swap, x=tensor("u8", 3, 48, 3)),
        bits(swap, x=tensor("bool", 1040, 2)),
        bits(f"{swap}.to(bf16) * s", x=small("f32", 5, 24, 9), s=small("bf16", 24)),
    ]
    assert schedules(taken, tmp_path).count("deinterleave,") == len(taken)
    declined = [
        bits(swap, x=tensor("bf16", 5, 21, 9)),
        bits(swap, x=tensor("bf16", 5, Dim(1, 40, (8, 23)), 9)),
        bits("x[:, :, 1:].transpose(1, 2).contiguous()", x=tensor("f32", 6, 8, 4)),
        bits("x[:, 1:17].transpose(1, 2).contiguous()", x=tensor("bf16", 6, 19, 3)),
    ]
    report(Batch(taken + declined).faults(tmp_path, target))


def projections(dtype, rows, depth, *widths, biased=()):
    """Attention-like users keep the projections from having epilogues of their own."""
    weights = {f"w{i}": tensor(dtype, width, depth, data=range(-1, 2)) for i, width in enumerate(widths)}
    biases = {f"b{i}": small(dtype, widths[i]) for i in biased}
    calls = (f"linear(x, w{i}, {f'b{i}' if i in biased else None}).flip(0)" for i in range(len(widths)))
    return rounded(", ".join(calls), x=tensor(dtype, rows, depth, data=range(-1, 2)), **weights, **biases)


def test_stacked_matrices(target, tmp_path, monkeypatch):
    monkeypatch.setenv("TG_SIM_PROCESSORS", "3")
    cases = [
        projections("bf16", 130, 200, 128, 128, 128, biased=(0, 2)),
        projections("f16", 300, 136, 224, 32, 96, biased=(0, 1, 2)),
        projections("bf16", Dim(1, 200, (1, 9, 131)), 72, 64, 160),
        projections("f32", 520, 264, 128, 160, biased=(1,)),
        projections("bf16", 8, 264, 32, 64, 32, 96, 64, 32),
    ]
    kernels = schedules(cases, tmp_path).split("\nkernel ")[1:]
    matmuls = [kernel for kernel in kernels if "GEMM" in kernel]
    assert len(matmuls) == len(cases) + 1  # six matrices make two stacks
    assert all("wgmma" in kernel for kernel in matmuls)
    apart = [
        projections("bf16", 70, 64, 64, 40),
        projections("bf16", 70, 35, 64, 64),
        projections("f16", 1, 64, 64, 64),
    ]
    report(Batch(cases + apart).faults(tmp_path, target))
    for seed in "12":
        report(Batch(cases[:2]).faults(tmp_path / seed, target, "--schedule-seed", seed))


def test_pooled_parameters(target, tmp_path):
    def normalized(channels, dtype):
        vectors = {name: tensor(dtype, channels) for name in ("mean", "gain", "bias")}
        vectors["variance"] = tensor(dtype, channels, data=(0.5, 2.0))
        call = "batch_norm(x, mean, variance, gain, bias)"
        return close(call, x=tensor(dtype, Dim(1, 9, (1, 4)), channels, 5), **vectors)

    cases = [normalized(*each) for each in ((24, "f32"), (1030, "f32"), (3, "f16"), (24, "bf16"), (263, "bf16"))]
    assert schedules(cases, tmp_path).count("\nkernel ") <= len(cases) + 1
    report(Batch(cases).faults(tmp_path, target))
