"""The skinny GEMM for up to a few hundred rows, with all its operands resident in shared memory."""

import pytest

from numeric.batch import Batch
from numeric.case import Dim, close, rounded, small
from numeric.test_decoding import schedules, signs
from numeric.test_skeletons import GPUS
from numeric.test_table import report


@pytest.mark.parametrize("target", GPUS)
def test_each_tiling(target, tmp_path):
    gate = signs("f16", 1024, 128)
    cases = [
        rounded("x @ w.t() + r", x=signs("bf16", 65, 2048), w=signs("bf16", 131, 2048), r=small("bf16", 65, 131)),
        rounded("x @ w", x=signs("f16", 130, 192), w=signs("f16", 192, 2248)),
        rounded("(x @ w.t()).float().amax(dim=1)", x=signs("bf16", 250, 192), w=signs("bf16", 2048, 192)),
        rounded("x @ w.t()", x=signs("bf16", Dim(0, 200, (0, 1, 65, 128, 129)), 512), w=signs("bf16", 520, 512)),
        close("silu(x @ w.t()) * (x @ u.t())", x=signs("f16", 200, 128), w=gate, u=gate),
    ]
    report(Batch(cases).faults(tmp_path, target))
    wanted = {f"skinny GEMM, {rows} rows, resident" for rows in (32, 48, 64)}
    assert {*wanted, "skinny GEMM, 16 rows, resident, split-K by 4"} <= schedules(tmp_path)
