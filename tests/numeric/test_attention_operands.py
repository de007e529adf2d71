"""Attention that is fused once its heads are padded, or its widened queries and keys are taken narrow."""

import pytest

from numeric.batch import Batch
from numeric.case import Dim, close_by_row, tensor
from numeric.program import command
from numeric.test_skeletons import GPUS, SDPA
from numeric.test_table import report


@pytest.mark.parametrize("target", GPUS)
def test_fitted_attention(target, tmp_path):
    def attend(expression, dtype, rows, head, value_head):
        q, k = tensor(dtype, 2, 3, rows, head), tensor(dtype, 2, 3, 70, head)
        return close_by_row(expression, q=q, k=k, v=tensor(dtype, 2, 3, 70, value_head))

    widened = "(q.float() @ k.float().mT / 4).softmax(-1).to(v.dtype) @ v"
    cases = [
        attend(f"{SDPA}(q, k, v)", "bf16", Dim(1, 80, (1, 67)), 26, 26),
        attend(f"{SDPA}(q, k, v, is_causal=True)", "f32", 70, 16, 9),
        attend(widened, "f16", 70, 32, 32),
        attend(widened, "bf16", 33, 12, 16),
    ]
    batch = Batch(cases)
    (tmp_path / "all.tg").write_text(batch.source())
    plan = command("tgc", "dump", tmp_path / "all.tg", "--stage", "plan", "--target", "cuda")
    assert plan.count(" = attention(") == len(cases)
    report(batch.faults(tmp_path, target))
