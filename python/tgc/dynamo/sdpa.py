"""Keeps `scaled_dot_product_attention` whole through AOTAutograd, which would else choose one of PyTorch's kernels or
save the scores. For attention that is written by hand, see recompute.py.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.nn.attention import SDPBackend, sdpa_kernel

from .. import layout
from ..translate.attention import PARAMETERS

_pytorch_attention = torch.nn.functional.scaled_dot_product_attention


def _attend(order: layout.Order | None, *args: Any, **kwargs: Any) -> Tensor:
    """`order` is that of PyTorch's result, if anything can tell."""
    given = dict(zip(PARAMETERS, args, strict=False)) | kwargs
    query, mask = given["query"], given.get("attn_mask")
    order = order or layout.logical_order(max((given[name] for name in PARAMETERS[:3]), key=Tensor.dim))
    is_cast = torch.is_autocast_enabled(query.device.type) and query.dtype != torch.float64
    dtype = torch.get_autocast_dtype(query.device.type) if is_cast else query.dtype
    query, key, value = (given[name].to(dtype) for name in PARAMETERS[:3])
    if is_cast and mask is not None and mask.is_floating_point():
        mask = mask.to(dtype)
    options = given.get("is_causal", False), given.get("scale"), given.get("enable_gqa", False)
    torch._check(key.shape[-2] == value.shape[-2])  # so that the trace gives a cache one length, and not two
    inner = 3 if options[2] else 2
    batch = torch.broadcast_shapes(*(operand.shape[:-inner] for operand in (query, key, value)))
    shape = [*batch, *query.shape[-inner:-1], value.shape[-1]]
    dropout_p = float(given.get("dropout_p", 0))
    seed = torch.randint(2**62, (), device=query.device) if dropout_p else None
    return torch.ops.tgc.attention(query, key, value, mask, *options, dropout_p, seed, shape, order)[0]


@contextlib.contextmanager
def kept_whole(module: GraphModule) -> Iterator[None]:
    """Changes a graph from TorchDynamo, and for a while the function that `nn.MultiheadAttention` calls."""
    for part in module.modules():
        if isinstance(part, GraphModule):
            for node in part.graph.find_nodes(op="call_function", target=_pytorch_attention):
                node.target, node.args = _attend, (layout.dense_order(node.meta["example_value"]), *node.args)
            part.recompile()
    with (
        mock.patch.object(torch.nn.functional, "scaled_dot_product_attention", functools.partial(_attend, None)),
        # For attention that is left, the other choices are calls to PyTorch's own kernels.
        sdpa_kernel(SDPBackend.MATH),
    ):
        yield
