"""The dynamic sizes of an exported program: their names, their bounds, and what the trace assumed of them."""

import contextlib
import string
from collections.abc import Iterator, Mapping, Sequence

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.utils import _pytree as pytree
from torch.utils._sympy import functions
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from .nodes import tensors_of, value_of
from .sizes import TRACED_MINIMUM, Dim, element_count, expression, largest_default_bound
from .syntax import INT64_MAX, Names


def _sizes(node: Node) -> Sequence[object]:
    value = value_of(node)
    return value.shape if isinstance(value, torch.Tensor) else [value] * isinstance(value, torch.SymInt)


def _example(symbol: sympy.Symbol, size: torch.SymInt) -> int:
    return int(size.node.shape_env.backed_var_to_val[symbol])


def find_dims(
    program: ExportedProgram, inputs: Sequence[Node], names: Names, wishes: Mapping[tuple[int, int], str]
) -> dict[sympy.Symbol, Dim]:
    """`wishes` holds the user's name for the size at (input number, axis), where there is one."""
    dims: dict[sympy.Symbol, Dim] = {}
    unbounded = []
    letters = iter("NMKLPQRS" + string.ascii_uppercase * len(inputs))
    for number, node in enumerate(inputs):
        for axis, size in enumerate(_sizes(node)):
            for symbol in sorted(expression(size).free_symbols - dims.keys(), key=str):
                bounds = program.range_constraints.get(symbol) or size.node.shape_env.var_to_range[symbol]  # type: ignore[attr-defined]
                name = names.fresh(wishes.get((number, axis)) or next(letters))
                is_bounded = bounds.upper.is_Integer and bounds.upper < INT64_MAX - 1
                lower = int(bounds.lower) if bounds.lower.is_Integer else 0
                # Dim.AUTO reports the minimum that tracing assumes, which the model need not have.
                lower = 0 if lower == TRACED_MINIMUM else max(lower, 0)
                dims[symbol] = Dim(name, lower, int(bounds.upper) if is_bounded else 0, _example(symbol, size))
                unbounded += [symbol] * (not is_bounded)
    if unbounded:
        counts = (element_count(tensor) for node in program.graph.nodes for tensor in tensors_of(node))
        bound = largest_default_bound(counts, dims, unbounded)
        for symbol in unbounded:
            dims[symbol].upper = max(bound, dims[symbol].example)
    return dims


def _saved_guards(program: ExportedProgram, inputs: Sequence[Node]) -> Iterator[sympy.Basic]:
    """A program from a .pt2 file keeps its guards only as Python source over its arguments, named `L`."""
    args, kwargs = pytree.tree_unflatten([value_of(node) for node in inputs], program.call_spec.in_spec)
    names = program.module_call_graph[0].signature.forward_arg_names or []
    scope = {"L": {**dict(zip(names, args, strict=False)), **kwargs}, "max": torch.sym_max, "min": torch.sym_min}
    for code in getattr(program, "_guards_code", []):
        # Like PyTorch, skip a guard that speaks of something else than the arguments.
        with contextlib.suppress(KeyError, NameError):
            yield expression(eval(code, scope))


def find_guards(
    program: ExportedProgram, inputs: Sequence[Node], dims: Mapping[sympy.Symbol, Dim]
) -> list[sympy.Basic]:
    """The conditions on the dims under which the trace holds, beyond their bounds."""
    sizes = [size for node in inputs for size in _sizes(node) if isinstance(size, torch.SymInt)]
    if not dims:
        return []
    environment = sizes[0].node.shape_env
    guards = list(_saved_guards(program, inputs))
    guards += [guard.expr for guard in environment.guards]
    asserts = program.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_scalar.default)
    guards += [expression(value_of(node.args[0])) for node in asserts if isinstance(node.args[0], Node)]
    guards = [environment.replace(guard) for guard in guards]
    return [
        guard
        for guard in dict.fromkeys(guards)
        if guard.free_symbols and guard.free_symbols <= dims.keys() and not _follows_from_bounds(guard, dims)
    ]


def _follows_from_bounds(guard: sympy.Basic, dims: Mapping[sympy.Symbol, Dim]) -> bool:
    ranges = {
        symbol: ValueRanges(min(max(dim.lower, TRACED_MINIMUM), dim.upper), dim.upper) for symbol, dim in dims.items()
    }
    # PyTorch's own Min and Max do not see that 8 * n is at most 16 * n.
    guard = guard.replace(functions.Min, sympy.Min).replace(functions.Max, sympy.Max)
    return bool(guard == sympy.true or bound_sympy(guard, ranges).lower == sympy.true)
