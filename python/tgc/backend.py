"""The back end of `torch.compile(model, backend="tgc")`.

TorchDynamo hands over a graph whose inputs include the parameters and every dynamic size. This makes it a module
again, with parameters as weights and sizes read from tensors, and sends that the way of `tgc.compile`. A graph
that needs gradients goes another way, through training.py.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.export import Dim
from torch.fx import Graph, GraphModule, Node
from torch.utils.weak import WeakIdKeyDictionary

from . import training
from .capture import capture, unshared
from .compiled import build, check_target
from .errors import ArgumentError
from .runner import Runner
from .sizes import expression


def _example(node: Node) -> Any:
    return node.meta["example_value"]


def _is_dynamic(size: object) -> bool:
    return bool(expression(size).free_symbols)


def _is_stored(node: Node, value: object) -> bool:
    """Whether the input is a parameter or a buffer."""
    if not isinstance(value, torch.Tensor) or any(map(_is_dynamic, _example(node).shape)):
        return False
    return isinstance(value, torch.nn.Parameter) or "_dynamo_static_input_type" in node.meta.get("tensor_dict", {})


def _is_wrapped_float(node: Node) -> bool:
    """Dynamo passes a Python float that varies as a tensor, and reads it back with item()."""
    is_wrapped = getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False)
    return is_wrapped and all(user.target == "item" for user in node.users)


class _Roles:
    """What each input of Dynamo's graph is, by position. An input in none of these is unused."""

    def __init__(self, placeholders: Sequence[Node], examples: Sequence[Any]) -> None:
        self.stored = [index for index, node in enumerate(placeholders) if _is_stored(node, examples[index])]
        self.floats = [index for index, node in enumerate(placeholders) if _is_wrapped_float(node)]
        others = sorted(set(range(len(placeholders))) - set(self.stored) - set(self.floats))
        tensors = [index for index in others if isinstance(examples[index], torch.Tensor)]
        axes = {
            expression(size): (index, axis)
            for index in tensors
            for axis, size in enumerate(_example(placeholders[index]).shape)
        }
        used = [index for index in others if index not in tensors and placeholders[index].users]
        numbers = {index: expression(_example(placeholders[index])) for index in used}
        self.sizes = {index: axes[number] for index, number in numbers.items() if number in axes}
        self.arguments = tensors + [index for index in numbers if index not in self.sizes]


def _as_module(graph: GraphModule, roles: _Roles, values: Sequence[Any]) -> tuple[GraphModule, dict[str, int]]:
    """Also gives the position of each weight's tensor among the values, by its key."""
    placeholders = graph.graph.find_nodes(op="placeholder")
    new = Graph()
    nodes: dict[Node, Any] = dict.fromkeys(placeholders)
    attributes = {node.target: graph.get_submodule(node.target) for node in graph.graph.find_nodes(op="call_module")}
    for node in graph.graph.find_nodes(op="get_attr"):
        attributes[node.target] = torch.fx.graph_module._get_attr(graph, node.target)
    for index in roles.arguments:
        nodes[placeholders[index]] = new.placeholder(placeholders[index].name.removeprefix("l_"))
    for index, (tensor, axis) in roles.sizes.items():
        nodes[placeholders[index]] = new.call_method("size", (nodes[placeholders[tensor]], axis))
    for index in roles.floats:
        nodes.update(dict.fromkeys(placeholders[index].users, values[index].item()))
    keys = {placeholders[index].name: index for index in roles.stored}
    for (key, index), tensor in zip(keys.items(), unshared([values[index] for index in roles.stored]), strict=True):
        attributes[key] = tensor.detach()
        nodes[placeholders[index]] = new.get_attr(key)
    new.output(new.graph_copy(graph.graph, nodes))
    return GraphModule(attributes, new), keys


def _dynamic_shape(node: Node, value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return Dim.AUTO if type(value) is int and value >= 0 else None
    return {axis: Dim.AUTO for axis, size in enumerate(_example(node).shape) if _is_dynamic(size)}


class _Variant:
    """One build of the graph. Modules of one class share it, each with its own weights."""

    def __init__(self, graph: GraphModule, roles: _Roles, values: Sequence[Any], target: str) -> None:
        placeholders = graph.graph.find_nodes(op="placeholder")
        module, keys = _as_module(graph, roles, values)
        shapes = tuple(_dynamic_shape(placeholders[index], values[index]) for index in roles.arguments)
        program = capture(module, [values[index] for index in roles.arguments], None, shapes or None, in_process=True)
        self._sources = [keys.get(stored.key) for stored in program.stored]
        self._constants = [None if stored.key in keys else stored.tensor for stored in program.stored]
        # This object outlives the model, so it must not keep the model's weights.
        program.stored = [dataclasses.replace(stored, tensor=stored.tensor.to("meta")) for stored in program.stored]
        self._program, self._arguments = program, roles.arguments
        self._library, self._device = build(program, target)
        self._owner = next((index for index in self._sources if index is not None), None)
        self._runners = WeakIdKeyDictionary()

    def __call__(self, values: Sequence[Any]) -> list[Any]:
        pairs = zip(self._sources, self._constants, strict=True)
        stored = [constant if index is None else values[index] for index, constant in pairs]
        owner = self if self._owner is None else values[self._owner]
        runner = self._runners.get(owner)
        if runner is None:
            runner = self._runners[owner] = Runner(self._program, self._library, self._device, stored)
        return runner([values[index] for index in self._arguments], stored)


class _CompiledGraph:
    """Builds on the first call, and again when tracing tied a build to values that a later call lacks."""

    def __init__(self, graph: GraphModule, examples: Sequence[Any], target: str) -> None:
        self._graph, self._target = graph, target
        self._roles = _Roles(graph.graph.find_nodes(op="placeholder"), examples)
        self._variants: dict[str, list[_Variant]] = {}

    def run(self, *values: Any) -> list[Any]:
        variants = self._variants.setdefault(repr([values[index].item() for index in self._roles.floats]), [])
        for variant in variants:
            with contextlib.suppress(ArgumentError):
                return variant(values)
        variants.append(_Variant(self._graph, self._roles, values, self._target))
        return variants[-1](values)


def backend(graph: GraphModule, examples: Sequence[Any], options: Mapping[str, str] | None = None) -> Callable:
    """`options={"target": ...}` chooses the target, as for `tgc.compile`."""
    target = (options or {}).get("target", "auto")
    check_target(target)
    if unknown := set(options or ()) - {"target"}:
        raise ValueError(f"the tgc back end has no option {unknown.pop()!r}")
    if training.needs_gradients(graph):
        return training.differentiable(graph, examples, target)
    return _CompiledGraph(graph, examples, target).run
