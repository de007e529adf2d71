"""Scatters into tables that may be larger than the L2 cache, which are done a few columns at a time."""

import pytest

from numeric.batch import Batch
from numeric.case import Dim, rounded, small, tensor
from numeric.program import command
from numeric.test_skeletons import GPUS
from numeric.test_table import report


@pytest.mark.parametrize("target", GPUS)
def test_rows_are_added_in_blocks_of_columns(target, tmp_path):
    nodes, edges = Dim(1, 150_000, (9, 40, 9)), Dim(0, 1 << 20, (300, 1, 0))
    ends = tensor("i64", edges, data=range(9))
    cases = [
        rounded("x.index_add(0, i, x[j])", x=small("f32", nodes, 128), i=ends, j=ends),
        rounded("x.index_add(0, i, u)", x=small("i32", nodes, 192), i=ends, u=small("i32", edges, 192)),
    ]
    report(Batch(cases).faults(tmp_path, target))
    assert command("tgc", "explain", tmp_path / "program.tg", "--target", target).count("columns at a time") == len(
        cases
    )
