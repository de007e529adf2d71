"""A functional graph of ATen operators, with what its inputs and results stand for."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind, OutputSpec, TensorArgument
from torch.fx import Graph, GraphModule, Node
from torch.utils import _pytree as pytree

from .nodes import value_of
from .sizes import expression


@dataclass
class Trace:
    graph: Graph
    inputs: list[tuple[InputSpec, Node]]
    results: list[tuple[OutputSpec, Any]]
    in_spec: pytree.TreeSpec  # of (args, kwargs)
    out_spec: pytree.TreeSpec
    tensors: Mapping[str, torch.Tensor]  # the parameters, buffers and constants
    bounds: Mapping[sympy.Symbol, Any] = field(default_factory=dict)  # of the sizes, where the user gave any
    guards: list[sympy.Basic] = field(default_factory=list)  # what it assumed of the sizes, and nobody else checks

    @property
    def arguments(self) -> list[Node]:
        return [node for spec, node in self.inputs if spec.kind == InputKind.USER_INPUT]


def of_export(program: ExportedProgram) -> Trace:
    signature, graph = program.graph_signature, program.graph
    trace = Trace(
        graph,
        list(zip(signature.input_specs, graph.find_nodes(op="placeholder"), strict=True)),
        list(zip(signature.output_specs, graph.output_node().args[0], strict=True)),
        program.call_spec.in_spec,
        program.call_spec.out_spec,
        {**program.state_dict, **program.constants},
        program.range_constraints,
    )
    if symbolic := [size for node in trace.arguments for size in sizes_of(node) if isinstance(size, torch.SymInt)]:
        environment = symbolic[0].node.shape_env
        asserts = graph.find_nodes(op="call_function", target=torch.ops.aten._assert_scalar.default)
        guards = [*_saved_guards(program, trace.arguments), *(guard.expr for guard in environment.guards)]
        guards += [expression(value_of(node.args[0])) for node in asserts if isinstance(node.args[0], Node)]
        # A condition that computes with floats, as int(0.5 * n) makes, is deferred but never put in the graph.
        guards += [each.expr for group in environment.deferred_runtime_asserts.values() for each in group]
        trace.guards = [environment.replace(guard) for guard in guards]
    return trace


def of_aot_graph(module: GraphModule) -> Trace:
    """A forward or backward graph from AOTAutograd. It takes and gives flat lists, and TorchDynamo guards it."""
    graph = module.graph
    placeholders, results = graph.find_nodes(op="placeholder"), graph.output_node().args[0]
    attributes = {node: getattr(module, node.target) for node in graph.find_nodes(op="get_attr")}
    constants = {node: value for node, value in attributes.items() if isinstance(value, torch.Tensor)}
    inputs = [(InputSpec(InputKind.USER_INPUT, TensorArgument(node.name), None), node) for node in placeholders]
    inputs += [(InputSpec(InputKind.CONSTANT_TENSOR, TensorArgument(node.name), node.name), node) for node in constants]
    return Trace(
        graph,
        inputs,
        [(OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(""), None), result) for result in results],
        pytree.tree_structure((tuple(placeholders), {})),
        pytree.tree_structure(list(results)),
        {node.name: value for node, value in constants.items()},
    )


def sizes_of(argument: Node) -> list[Any]:
    """An integer argument counts as a size."""
    value = value_of(argument)
    return list(value.shape) if isinstance(value, torch.Tensor) else [value] * isinstance(value, torch.SymInt)


def _saved_guards(program: ExportedProgram, arguments: list[Node]) -> Iterator[sympy.Basic]:
    """A program from a .pt2 file keeps its guards only as Python source over its arguments, named `L`."""
    args, kwargs = pytree.tree_unflatten([value_of(node) for node in arguments], program.call_spec.in_spec)
    names = program.module_call_graph[0].signature.forward_arg_names or []
    scope = {"L": {**dict(zip(names, args, strict=False)), **kwargs}, "max": torch.sym_max, "min": torch.sym_min}
    scope |= {"math": math, "torch": torch}
    for code in getattr(program, "_guards_code", []):
        # Like PyTorch, skip a guard that speaks of something else than the arguments.
        with contextlib.suppress(KeyError, NameError):
            yield expression(eval(code, scope))
