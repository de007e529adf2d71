"""Products of broadcasts that are summed."""

import pytest

from numeric.batch import Batch
from numeric.case import Dim, rounded, small
from numeric.program import TARGETS, command
from numeric.test_table import report

COMPILED = TARGETS[1:]


@pytest.mark.parametrize("target", COMPILED)
def test_summed_products(target, tmp_path):
    rows = Dim(1, 200, (1, 67))
    found = [
        rounded("(a[:, None] * b).sum(-1)", a=small("f32", rows, 70), b=small("f32", 130, 70)),
        rounded("(a * b).sum((1, 4))", a=small("f32", 3, 5, 1, 4, 9, 33), b=small("f32", 3, 5, 61, 4, 9, 1)),
    ]
    left = [rounded("(a * b).sum((0, 2))", a=small("f32", 20, 64, 1, 32), b=small("f32", 20, 1, 32, 32))]
    batch = Batch(found + left)
    (tmp_path / "all.tg").write_text(batch.source())
    assert command("tgc", "dump", tmp_path / "all.tg", "--stage", "plan").count(" = matmul(") == len(found)
    report(batch.faults(tmp_path, target))
