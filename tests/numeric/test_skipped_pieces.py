"""Pieces of a concatenation that look elements up, around which a kernel branches; and images that change layout."""

import pytest
import torch

from numeric.batch import Batch
from numeric.case import Dim, bits, close, tensor
from numeric.program import TARGETS, CommandError, Program
from numeric.test_table import report

pytestmark = pytest.mark.parametrize("target", TARGETS[1:])


def resized(name, size):
    return f"interpolate({name}.permute(0, 3, 1, 2), size=[{size}, {size}], mode='bilinear')".replace("'", '"')


def test_resized_images(target, tmp_path):
    joined = f"cat([{resized('a', 9)}, {resized('b', 9)}, c.permute(0, 3, 1, 2)], 1).permute(0, 2, 3, 1)"
    batch = Dim(1, 4, (1, 3))
    cases = [
        close(
            joined, a=tensor("f32", batch, 4, 5, 64), b=tensor("f32", batch, 13, 3, 16), c=tensor("f32", batch, 9, 9, 8)
        ),
        close(joined, a=tensor("bf16", 2, 4, 5, 3), b=tensor("bf16", 2, 13, 3, 6), c=tensor("bf16", 2, 9, 9, 7)),
        close(f"{resized('a', 22)}.contiguous()", a=tensor("f32", 2, 7, 9, 69)),
        bits("a.permute(0, 3, 1, 2)[:, :, 1:].flip(3).contiguous()", a=tensor("f16", batch, 11, 10, 70)),
    ]
    report(Batch(cases).faults(tmp_path, target))


def test_a_side_that_is_not_chosen_still_checks_its_indices(target, tmp_path):
    source = """export def f(x: f32[8], i: i64[6], j: i64[6]) {
        return where(arange(8) < 2, cat([x[i] + x[j], x[:2]]), 0.0)
    }"""
    inputs = {"x": torch.ones(8), "i": torch.tensor([0, 1, 2, 3, 9, 5]), "j": torch.arange(6)}
    with pytest.raises(CommandError, match="9"):
        Program(tmp_path, target, source).run(inputs)
