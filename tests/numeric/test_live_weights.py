"""Weights that come with each call, and so cannot be joined or laid out at load."""

import pytest

from numeric.batch import Batch
from numeric.case import Dim, bits, rounded, small, tensor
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
        rounded("conv2d(x, w, padding=1)", x=small("f16", 2, 48, 6, 5), w=small("f16", 40, 48, 3, 3)),
        bits(swap, x=tensor("bf16", 37, 40, 25)),
        bits(swap, x=tensor("f32", Dim(1, 70, (1, 67)), 12, 7)),
        bits(swap, x=tensor("u8", 3, 48, 3)),
        bits(swap, x=tensor("bool", 1040, 2)),
        bits(f"{swap}.to(bf16) * s", x=small("f32", 5, 24, 9), s=small("bf16", 24)),
    ]
    assert schedules(taken, tmp_path).count("deinterleaves") == len(taken)
    declined = [
        bits(swap, x=tensor("bf16", 5, 21, 9)),
        bits(swap, x=tensor("bf16", 5, Dim(1, 40, (8, 23)), 9)),
        bits("x[:, :, 1:].transpose(1, 2).contiguous()", x=tensor("f32", 6, 8, 4)),
        bits("x[:, 1:17].transpose(1, 2).contiguous()", x=tensor("bf16", 6, 19, 3)),
    ]
    report(Batch(taken + declined).faults(tmp_path, target))
