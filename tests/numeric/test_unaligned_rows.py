"""Hopper's GEMM stores rows that start anywhere by aligned vectors."""

import pytest

from numeric.batch import Batch
from numeric.case import Dim, rounded, small
from numeric.test_bf16x6 import explain
from numeric.test_skeletons import GPUS
from numeric.test_table import report


@pytest.mark.parametrize("target", GPUS)
def test_rows_of_any_length(target, tmp_path):
    cases = [
        rounded("a @ b.mT", a=small("bf16", 3, 97, 64), b=small("bf16", 3, 197, 64)),
        rounded("(a @ b.t()).relu() + c", a=small("f16", 130, 40), b=small("f16", 262, 40), c=small("f16", 262)),
        rounded("a @ b.t()", a=small("bf16", 70, 24), b=small("bf16", Dim(9, 999, (9, 33, 64, 143)), 24)),
    ]
    report(Batch(cases).faults(tmp_path, target))
    assert explain(tmp_path).count("realigned rows") == len(cases)
