"""Marks tensors that PyTorch's partitioner would save, but that the backward program does better to compute again."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils.checkpoint import CheckpointPolicy

from ..translate.nodes import is_view, tensors_of

aten = torch.ops.aten
DRAWS_LIKE = "tgc_draws_like"  # in a node's meta: the name of the node whose random numbers it repeats
COPIES_AND_VIEWS = {aten._to_copy.default, aten.clone.default, aten.view.default, aten._unsafe_view.default}


def _is_integer_arithmetic(node: Node) -> bool:
    tensors = [tensor for each in (node, *node.all_input_nodes) for tensor in tensors_of(each)]
    is_plain = (
        isinstance(node.target, torch._ops.OpOverload) and torch.Tag.nondeterministic_seeded not in node.target.tags
    )
    return is_plain and node.target.namespace == "aten" and not any(tensor.is_floating_point() for tensor in tensors)


def _is_written(node: Node) -> bool:
    return any(user.target is aten.copy_.default and user.args[0] is node for user in node.users)


def _making_of_mask(mask: Node) -> set[Node]:
    """In memory, a mask would hide from the kernels which of its keys they can skip."""
    found, pending = set(), [mask]
    while pending:
        node = pending.pop()
        if _is_written(node):
            return set()
        if node not in found and any(True for _ in tensors_of(node)) and _is_integer_arithmetic(node):
            found.add(node)
            pending += node.all_input_nodes
    return found


def _repeating_of_heads(node: Node) -> list[Node]:
    """Kernels read a shared head where it lies."""
    steps = []
    while node.target in COPIES_AND_VIEWS:
        steps.append(node)
        node = node.args[0]
    return [*steps, node] if node.target is aten.expand.default and not _is_written(node.args[0]) else []


def _views_of(node: Node) -> Iterator[Node]:
    """Each view that was saved beside its base would be a copy."""
    for user in node.users:
        if is_view(user) and user.args[0] is node:
            yield from (user, *_views_of(user))


def _cheap_nodes(graph: Graph) -> Iterator[Node]:
    for attention in graph.find_nodes(op="call_function", target=torch.ops.tgc.attention.default):
        _, key, value, mask = attention.args[:4]
        yield from (*_repeating_of_heads(key), *_repeating_of_heads(value), *(_making_of_mask(mask) if mask else ()))
        yield from (view for result in attention.users for view in _views_of(result))
    # Narrow logits take half the room of their log-probabilities, which the forward program then need not write.
    for softmax in graph.find_nodes(op="call_function", target=aten._log_softmax.default):
        steps = [softmax]
        while (source := steps[-1].args[0]).target in COPIES_AND_VIEWS:
            steps.append(source)
        if source.op != "placeholder" and source.meta["val"].itemsize < softmax.meta["val"].itemsize:
            yield from steps


def _added(model: Node, operator: Callable, *args: Any, **kwargs: Any) -> Node:
    """A new node, with the place in the source and in the passes that `model` has."""
    node = model.graph.call_function(operator, args, kwargs)
    with model.meta["val"].fake_mode:
        node.meta = model.meta | {"val": operator(*map_arg(args, lambda each: each.meta["val"]), **kwargs)}
    node.meta.pop("tensor_meta", None)
    return node


def _widening_of_indices(graph: Graph) -> Iterator[Node]:
    """The positions of a pooling's maxima are saved in the narrowest type that holds them."""
    for gradient in graph.find_nodes(op="call_function", target=aten.max_pool2d_with_indices_backward.default):
        indices, pixels = gradient.args[-1], math.prod(gradient.args[1].meta["val"].shape[-2:])
        dtypes = (each for each in (torch.int16, torch.int32) if statically_known_true(pixels <= torch.iinfo(each).max))
        if dtype := next(dtypes, None):
            with graph.inserting_after(indices):
                narrow = _added(indices, aten._to_copy.default, indices, dtype=dtype)
            with graph.inserting_before(gradient):
                gradient.replace_input_with(indices, _added(narrow, aten._to_copy.default, narrow, dtype=torch.int64))
            yield gradient.args[-1]


def _drawing_of_masks(graph: Graph) -> Iterator[Node]:
    """A dropout's mask is a hash of a seed. A second dropout, of ones, makes it again without the first's input."""
    for dropout in graph.find_nodes(op="call_function", target=aten.native_dropout.default):
        source, *options = dropout.args
        for mask in [user for user in dropout.users if user.args[1] == 1 and user.users]:
            example = source.meta["val"]
            with graph.inserting_before(mask):
                shape = [
                    size if isinstance(size, int) else _added(source, aten.sym_size.int, source, axis)
                    for axis, size in enumerate(example.shape)
                ]
                ones = _added(mask, aten.full.default, shape, 1, dtype=example.dtype, device=example.device)
                twin = graph.call_function(dropout.target, (ones, *options))
            twin.meta = dropout.meta | {DRAWS_LIKE: dropout.name}
            mask.replace_input_with(dropout, twin)
            yield from (ones, twin, mask)


def recompute_cheap(graph: Graph) -> None:
    for node in (*_cheap_nodes(graph), *_widening_of_indices(graph), *_drawing_of_masks(graph)):
        node.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)
        node.meta.setdefault("ac_graph_id", 0)
