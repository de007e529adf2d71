"""An operator that stands for `dequantize_blocks` of activations in fp8, whose matmul may then take their codes.

It is only ever traced and printed, so it has no kernel.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.fx import Node

if TYPE_CHECKING:
    from .printer import Printer

torch.library.define("tgc::dequantize_fp8", "(Tensor codes, Tensor scales, int group, ScalarType dtype) -> Tensor")
dequantize = torch.ops.tgc.dequantize_fp8.default


@torch.library.register_fake("tgc::dequantize_fp8")
def _result(codes: Tensor, scales: Tensor, group: int, dtype: torch.dtype) -> Tensor:
    return codes.new_empty(codes.shape, dtype=dtype)


def _print(printer: Printer, node: Node) -> str:
    codes, scales, group, dtype = map(printer.argument, node.args)
    return f'dequantize_blocks("f8e4m3", {codes}, {scales}, [1, {group}], None, {dtype})'


RULES = {dequantize: _print}
