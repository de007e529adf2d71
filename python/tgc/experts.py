"""Decompositions that PyTorch lacks, of the operators that route tokens in a mixture of experts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _histogram(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Any:
    if min == max:
        return NotImplemented
    values = x.reshape(-1, 1)
    scaled = (values - min) * bins
    place = scaled / (max - min) if x.is_floating_point() else scaled // int(max - min)
    is_in = (
        (values >= min) & (values <= max) & (place.long().clamp(max=bins - 1) == torch.arange(bins, device=x.device))
    )
    return is_in.sum(0).to(x.dtype)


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
    "aten::histc": _histogram,
    "aten::_grouped_mm": _grouped_product,
    "transformers::grouped_mm_fallback": _grouped_product,
}
