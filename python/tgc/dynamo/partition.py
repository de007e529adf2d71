"""Splits AOTAutograd's joint graph into a forward and a backward one, with PyTorch's min-cut partitioner.

The partitioner may compute an operator again in the backward graph, to save memory or inside a checkpoint. A random
one must then draw the same numbers, so the forward graph saves a seed, from which both start each random operator.
"""

from typing import Any
from unittest import mock

import torch
from torch._functorch import compile_utils, config, partitioners
from torch._ops import HigherOrderOperator
from torch.fx import Graph, GraphModule, Node

from ..options import Options
from ..translate import flex, seeds
from ..translate.nodes import value_of
from .cheap import DRAWS_LIKE, recompute_cheap
from .recompute import recompute_scores


def _is_random(node: Node) -> bool:
    """Control flow counts, for what its functions may hold."""
    tags = getattr(node.target, "tags", ())
    is_control = isinstance(node.target, HigherOrderOperator) and node.target not in flex.RULES
    return is_control or torch.Tag.nondeterministic_seeded in tags


def _draw_of(node: Node) -> str:
    return node.meta.get(DRAWS_LIKE, node.name)


def _seed_each(graph: Graph, seed: Node, numbers: dict[str, int]) -> None:
    for node in filter(_is_random, list(graph.nodes)):
        with graph.inserting_before(node):
            graph.call_function(seeds.start_from, (seed, numbers.setdefault(_draw_of(node), len(numbers))))


def _share_seed(forward: Graph, backward: Graph, result_count: int) -> None:
    """The seed becomes the first of the saved tensors."""
    example = next(value_of(node) for node in forward.nodes if isinstance(value_of(node), torch.Tensor))
    with forward.inserting_before(next(node for node in forward.nodes if node.op != "placeholder")):
        drawn = forward.call_function(seeds.draw)
    tensors = (node for node in backward.find_nodes(op="placeholder") if isinstance(value_of(node), torch.Tensor))
    with backward.inserting_before(next(tensors)):
        saved = backward.placeholder("saved_seed")
    devices = [value_of(node).device for node in forward.nodes if isinstance(value_of(node), torch.Tensor)]
    device = next((device for device in devices if device.type != "cpu"), example.device)
    drawn.meta["val"] = saved.meta["val"] = example.new_empty((), dtype=torch.int64, device=device)
    results = forward.output_node().args[0]
    forward.output_node().args = ((*results[:result_count], drawn, *results[result_count:]),)
    numbers: dict[str, int] = {}
    _seed_each(forward, drawn, numbers)
    _seed_each(backward, saved, numbers)


def partition(
    options: Options, joint: GraphModule, *args: Any, num_fwd_outputs: int, **kwargs: Any
) -> tuple[GraphModule, GraphModule]:
    flex.drop_unread_arguments(joint.graph)
    recompute_cheap(joint.graph)
    recompute_scores(joint, num_fwd_outputs, options)
    draws = [
        node.target.overloadpacket for node in joint.graph.nodes if _is_random(node) and node.target.namespace == "aten"
    ]
    with (
        # A view costs the backward program nothing, and would cost the forward one a copy.
        config.patch(recompute_views=True),
        # The search for common subexpressions knows only some of the random operators.
        mock.patch.object(compile_utils, "rand_ops", [*compile_utils.rand_ops, *draws]),
        mock.patch.object(partitioners, "has_recomputable_rng_ops", lambda _: False),
    ):
        forward, backward = partitioners.min_cut_rematerialization_partition(
            joint, *args, num_fwd_outputs=num_fwd_outputs, **kwargs
        )
    drawn = [_draw_of(node) for part in (forward, backward) for node in part.graph.nodes if _is_random(node)]
    if len(set(drawn)) < len(drawn):
        _share_seed(forward.graph, backward.graph, num_fwd_outputs)
        forward.recompile()
        backward.recompile()
    return forward, backward
