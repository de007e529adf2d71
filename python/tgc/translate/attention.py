"""Two operators that stand for attention and its gradient in a graph from AOTAutograd.

They are only ever traced and printed, so they have no kernels.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.fx import Node

if TYPE_CHECKING:
    from .printer import Printer

_OPERANDS = "Tensor query, Tensor key, Tensor value, Tensor? mask, bool is_causal, float? scale, bool enable_gqa"
_OPERANDS += ", float dropout_p, Tensor? seed"
PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")

# The first gives the result, and then any statistics of the rows that the second needs.
torch.library.define("tgc::attention", f"({_OPERANDS}, SymInt[] shape, int[] order) -> Tensor[]")
torch.library.define("tgc::attention_backward", f"({_OPERANDS}, Tensor gradient, Tensor[] results) -> Tensor[]")


def _is_bias(mask: Tensor | None) -> bool:
    return mask is not None and mask.is_floating_point()


@torch.library.register_fake("tgc::attention")
def _results(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *others: Any) -> list[Tensor]:
    enable_gqa, shape, order = others[2], *others[-2:]
    inner = 3 if enable_gqa else 2
    rows = [*torch.broadcast_shapes(query.shape[:-inner], key.shape[:-inner]), *query.shape[-inner:-1]]
    wide = torch.promote_types(query.dtype, torch.float32)
    statistics = [query.new_empty(rows, dtype=wide) for _ in range(1 + _is_bias(mask))]
    return [torch.empty_permuted(shape, order, dtype=query.dtype, device=query.device), *statistics]


@torch.library.register_fake("tgc::attention_backward")
def _gradients(*operands: Any) -> list[Tensor]:
    return [*map(torch.empty_like, operands[: 3 + _is_bias(operands[3])])]


def _save(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*inputs[:4], inputs[8], *output)
    ctx.options = inputs[4:8]


def _differentiate(ctx: Any, gradients: list[Tensor]) -> tuple[Tensor | None, ...]:
    query, key, value, mask, seed, *results = ctx.saved_tensors
    found = torch.ops.tgc.attention_backward(query, key, value, mask, *ctx.options, seed, gradients[0], results)
    return *found, *[None] * (11 - len(found))


torch.library.register_autograd("tgc::attention", _differentiate, setup_context=_save)


def _arguments(printer: Printer, node: Node) -> tuple[str, str]:
    """Those of the attention, and those of its statistics."""
    query, key, value, mask, is_causal, scale, enable_gqa, dropout_p, seed = map(printer.argument, node.args[:9])
    options = f"{mask}, is_causal={is_causal}, scale={scale}, enable_gqa={enable_gqa}"
    dropout = f", dropout_p={dropout_p}, seed={seed}" if node.args[7] else ""
    return f"{query}, {key}, {value}, {options}{dropout}", f"{query}, {key}, {options}"


def _print_forward(printer: Printer, node: Node) -> str:
    own, for_statistics = _arguments(printer, node)
    is_kept = any(user.args[1] and user.users for user in node.users)
    statistics = (
        f"*aten._attention_statistics({for_statistics})" if is_kept else f"*[None] * {len(node.meta['val']) - 1}"
    )
    return f"[aten.scaled_dot_product_attention({own}), {statistics}]"


def _print_backward(printer: Printer, node: Node) -> str:
    gradient, (result, *statistics) = node.args[9:]
    saved = ", ".join(map(printer.argument, (gradient, result, statistics)))
    return f"aten._attention_backward({saved}, {_arguments(printer, node)[0]})"


RULES = {torch.ops.tgc.attention.default: _print_forward, torch.ops.tgc.attention_backward.default: _print_backward}
