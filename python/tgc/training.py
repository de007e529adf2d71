"""Splits a graph from TorchDynamo into a forward and a backward program, with AOTAutograd.

Neither has weights. Every step changes the parameters, so they are inputs, and nothing is derived from them at load.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import GraphModule
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import _pytree as pytree

from . import attention
from .capture import program_of
from .compiled import Compiled
from .decompose import all_decompositions
from .trace import of_aot_graph


def needs_gradients(graph: GraphModule) -> bool:
    """Whether the graph makes a tensor that autograd tracks, be it a result or a write to an input."""
    calls = [node for node in graph.graph.nodes if node.op.startswith("call_")]
    values = pytree.tree_leaves([node.meta.get("example_value") for node in calls])
    return any(isinstance(value, torch.Tensor) and value.grad_fn is not None for value in values)


def _compile_part(target: str, part: GraphModule, _examples: Sequence[Any]) -> Callable:
    with unset_fake_temporarily():
        return make_boxed_func(Compiled(program_of(of_aot_graph(part), True, {}), target))


def _partition(joint: GraphModule, *args: Any, **kwargs: Any) -> tuple[GraphModule, GraphModule]:
    attention.recompute_scores(joint)
    return min_cut_rematerialization_partition(joint, *args, **kwargs)


def differentiable(graph: GraphModule, examples: Sequence[Any], target: str) -> Callable:
    compile_part = functools.partial(_compile_part, target)
    split = aot_autograd(
        fw_compiler=compile_part,
        bw_compiler=compile_part,
        partition_fn=_partition,
        decompositions=all_decompositions(),
    )
    attention.keep_whole(graph)
    # For attention that is left, as with dropout, the other choices are calls to PyTorch's own kernels.
    with sdpa_kernel(SDPBackend.MATH):
        return split(graph, examples)
