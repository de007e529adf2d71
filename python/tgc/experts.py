"""A decomposition that PyTorch lacks, of the grouped product in a mixture of experts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _grouped_product(
    rows: Tensor, matrices: Tensor, offs: Tensor | None = None, bias: None = None, out_dtype: None = None
) -> Any:
    """The groups have sizes that depend on data, so every row meets every matrix and keeps its own product."""
    if offs is None or bias is not None or out_dtype is not None or (rows.ndim, matrices.ndim) != (2, 3):
        return NotImplemented
    numbers = torch.arange(rows.shape[0], device=rows.device)
    group = (numbers[:, None] >= offs).sum(1)
    products = torch.bmm(rows.expand(len(matrices), -1, -1), matrices)
    return torch.where(group[:, None] < len(matrices), products[group.clamp(max=len(matrices) - 1), numbers], 0)


RULES: dict[str, Callable] = {
    "aten::_grouped_mm": _grouped_product,
    "transformers::grouped_mm_fallback": _grouped_product,
}
