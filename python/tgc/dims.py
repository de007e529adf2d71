"""The dynamic sizes of an exported program: their names, their bounds, and what the trace assumed of them."""

import string
from collections.abc import Iterator, Mapping

import sympy
import torch
from torch.fx import Node
from torch.utils._sympy import functions
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from . import attention
from .nodes import tensors_of, value_of
from .sizes import TRACED_MINIMUM, Dim, element_count, expression, largest_default_bound
from .syntax import INT64_MAX, Names
from .trace import Trace, sizes_of


def _example(symbol: sympy.Symbol, size: torch.SymInt) -> int:
    return int(size.node.shape_env.backed_var_to_val[symbol])


def _element_counts(node: Node) -> Iterator[sympy.Expr]:
    """Attention's scores are never stored, but its definition has them, so their size must fit too."""
    yield from map(element_count, tensors_of(node))
    if node.target is torch.ops.aten.scaled_dot_product_attention.default or node.target in attention.RULES:
        query, key = map(value_of, node.args[:2])
        yield element_count(query) * expression(key.shape[-2])


def find_dims(trace: Trace, names: Names, wishes: Mapping[tuple[int, int], str]) -> dict[sympy.Symbol, Dim]:
    """`wishes` holds the user's name for the size at (input number, axis), where there is one."""
    dims: dict[sympy.Symbol, Dim] = {}
    inputs, unbounded = trace.arguments, []
    letters = iter("NMKLPQRS" + string.ascii_uppercase * len(inputs))
    for number, node in enumerate(inputs):
        for axis, size in enumerate(sizes_of(node)):
            for symbol in sorted(expression(size).free_symbols - dims.keys(), key=str):
                bounds = trace.bounds.get(symbol) or size.node.shape_env.var_to_range[symbol]
                name = names.fresh(wishes.get((number, axis)) or next(letters))
                is_bounded = bounds.upper.is_Integer and bounds.upper < INT64_MAX - 1
                lower = int(bounds.lower) if bounds.lower.is_Integer else 0
                # Dim.AUTO reports the minimum that tracing assumes, which the model need not have.
                lower = 0 if lower == TRACED_MINIMUM else max(lower, 0)
                dims[symbol] = Dim(name, lower, int(bounds.upper) if is_bounded else 0, _example(symbol, size))
                unbounded += [symbol] * (not is_bounded)
    if unbounded:
        counts = (count for node in trace.graph.nodes for count in _element_counts(node))
        bound = largest_default_bound(counts, dims, unbounded)
        for symbol in unbounded:
            dims[symbol].upper = max(bound, dims[symbol].example)
    return dims


def find_guards(trace: Trace, dims: Mapping[sympy.Symbol, Dim]) -> list[sympy.Basic]:
    """The conditions on the dims under which the trace holds, beyond their bounds."""
    return [
        guard
        for guard in dict.fromkeys(trace.guards)
        if guard.free_symbols and guard.free_symbols <= dims.keys() and not _follows_from_bounds(guard, dims)
    ]


def _follows_from_bounds(guard: sympy.Basic, dims: Mapping[sympy.Symbol, Dim]) -> bool:
    ranges = {
        symbol: ValueRanges(min(max(dim.lower, TRACED_MINIMUM), dim.upper), dim.upper) for symbol, dim in dims.items()
    }
    # PyTorch's own Min and Max do not see that 8 * n is at most 16 * n.
    guard = guard.replace(functions.Min, sympy.Min).replace(functions.Max, sympy.Max)
    return bool(guard == sympy.true or bound_sympy(guard, ranges).lower == sympy.true)
