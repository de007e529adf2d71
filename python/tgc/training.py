"""Splits a graph from TorchDynamo into a forward and a backward graph, with AOTAutograd."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import GraphModule
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import _pytree as pytree

Compiler = Callable[[GraphModule, Sequence[Any]], Callable]

aten = torch.ops.aten


def needs_gradients(graph: GraphModule) -> bool:
    """Whether the graph makes a tensor that autograd tracks, be it a result or a write to an input."""
    values = pytree.tree_leaves([node.meta.get("example_value") for node in graph.graph.nodes if node.op[:4] == "call"])
    return any(isinstance(value, torch.Tensor) and value.grad_fn is not None for value in values)


def _compile_part(compiler: Compiler, part: GraphModule, examples: Sequence[Any]) -> Callable:
    # A saved tensor comes back dense, where the trace may have had a view.
    for node in part.graph.nodes:
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default
    return make_boxed_func(compiler(part, examples))


def differentiable(graph: GraphModule, examples: Sequence[Any], compiler: Compiler) -> Callable:
    compile_part = functools.partial(_compile_part, compiler)
    split = aot_autograd(
        fw_compiler=compile_part, bw_compiler=compile_part, partition_fn=min_cut_rematerialization_partition
    )
    # The other kinds of attention are calls to PyTorch's own kernels, with opaque results saved between them.
    with sdpa_kernel(SDPBackend.MATH):
        return split(graph, examples)
