"""Operators that are only other spellings of those that the prelude defines."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _add_products(addend: Tensor, left: Tensor, right: Tensor, **factors: Any) -> Tensor:
    return torch.addmm(addend, left.transpose(0, 1).flatten(1), right.flatten(0, 1), **factors)


def _copy_of(view: Callable) -> Callable:
    return lambda *args, **kwargs: view(*args, **kwargs).clone(memory_format=torch.contiguous_format)


RULES: dict[str, Callable] = {
    "prims::convert_element_type": lambda x, dtype: x.to(dtype, copy=True),
    "aten::_int_mm": lambda a, b: torch.mm(a.int(), b.int()),
    "aten::_is_all_true": torch.all,
    "aten::_is_any_true": torch.any,
    "aten::_weight_int8pack_mm": lambda x, codes, scales: (x.float() @ codes.float().T * scales).to(x.dtype),
    "aten::addbmm": _add_products,
    "aten::as_strided_copy": _copy_of(aten.as_strided),
    "aten::narrow_copy": _copy_of(aten.narrow),
    "aten::view_copy": _copy_of(aten.reshape),
}
