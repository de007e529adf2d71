"""Prints the operators of a functional FX graph as .tg statements."""

import itertools
import math
import operator
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import sympy
import torch
from torch._ops import OpOverload
from torch.fx import Graph, Node
from torch.utils import _pytree as pytree

from .. import layout
from ..errors import UnsupportedError
from ..sizes import SizePrinter, Symbolic, expression
from ..syntax import INT64_MAX, Names, dtype_text, list_text, literal_text
from . import (
    assertions,
    attention,
    collectives,
    control,
    custom,
    experts,
    flex,
    fp8,
    gradients,
    linalg,
    positions,
    prelude,
    recurrent,
    resizing,
    seeds,
    selection,
    shapes,
)
from .measures import Measures
from .nodes import is_view, named_arguments, source_line, tensors_of, value_of

aten = torch.ops.aten

RULES = attention.RULES | control.RULES | experts.RULES | collectives.RULES | flex.RULES | gradients.RULES
RULES |= recurrent.RULES | seeds.RULES
RULES |= fp8.RULES | linalg.RULES | resizing.RULES
EFFECTS = assertions.EFFECTS | linalg.EFFECTS | seeds.EFFECTS  # each gives a whole statement, or None

# Values are immutable, so these give their argument, unless they change its type or layout.
COPIES = {aten.alias.default, aten.detach.default, aten.lift_fresh_copy.default, aten.clone.default}
COPIES |= {aten._to_copy.default, aten.detach_.default}
RESHAPES = {aten.view.default, aten._unsafe_view.default}
SQUEEZES = {aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims}
WRITES = {aten.as_strided_scatter, aten.slice_scatter, aten.select_scatter, aten.diagonal_scatter}
# The views that read the same storage as other values, and what each makes of a contiguous tensor that fills it.
READINGS = {
    aten._conj.default: "aten._conj({})",
    aten._neg_view.default: "aten._neg_view({})",
    aten.view_as_real.default: "aten.view_as_real({})",
    aten.view_as_complex.default: "aten.view_as_complex(aten.reshape({}, [-1, 2]))",
}
NORMS = re.compile(r"_?native_(layer|group|batch)_norm")  # and their variants and gradients

# A Python number that is known only at run time is a tensor of rank 0. These are the operators on it.
NUMBER_DTYPES = {torch.SymInt: "i64", torch.SymFloat: "f64", torch.SymBool: "bool"}
NUMBER_DTYPES |= {int: "i64", float: "f64", bool: "bool"}
NUMBER_OPERATORS = {
    operator.add: "{} + {}",
    operator.sub: "{} - {}",
    operator.mul: "{} * {}",
    operator.truediv: "{} / {}",
    operator.floordiv: "{} // {}",
    operator.mod: "{} % {}",
    operator.pow: "{} ** {}",
    operator.neg: "-{}",
    operator.eq: "{} == {}",
    operator.ne: "{} != {}",
    operator.lt: "{} < {}",
    operator.le: "{} <= {}",
    operator.gt: "{} > {}",
    operator.ge: "{} >= {}",
    operator.and_: "{} & {}",
    operator.or_: "{} | {}",
    torch.sym_float: "{}",
    **{
        getattr(torch, f"_sym_{name}"): f"aten.{name}({{}})"
        for name in ("sqrt", "log2", "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh")
    },
    operator.abs: "aten.abs({})",
    torch.sym_max: "aten.maximum({}, {})",
    torch.sym_min: "aten.minimum({}, {})",
    torch.sym_not: "aten.logical_not({})",
    torch.sym_ite: "aten.where(aten.ne({}, 0), {}, {})",
    math.floor: "aten._to_copy(aten.floor({}), dtype=i64)",
    math.ceil: "aten._to_copy(aten.ceil({}), dtype=i64)",
    math.trunc: "aten._to_copy({}, dtype=i64)",
}


# The arguments of each operator that may be such a number.
RUN_TIME_FLOATS = {
    **dict.fromkeys(
        ("mul", "div", "remainder", "fmod", "floor_divide", "eq", "ne", "lt", "le", "gt", "ge"), "self other"
    ),
    **dict.fromkeys(("add", "sub", "rsub"), "self other alpha"),
    **dict.fromkeys(("addcmul", "addcdiv", "masked_fill", "fill"), "value"),
    **dict.fromkeys(("clamp", "clamp_min", "clamp_max"), "min max"),
    **dict.fromkeys(("hardtanh", "hardtanh_backward"), "min_val max_val"),
    **dict.fromkeys(("leaky_relu", "leaky_relu_backward"), "negative_slope"),
    **dict.fromkeys(("full", "full_like", "new_full"), "fill_value"),
    "scalar_tensor": "s",
    "pow": "self exponent",
    "lerp": "weight",
    "where": "self other",
}


def is_printable(target: object) -> bool:
    if target in custom.BODIES:
        return True
    if not isinstance(target, OpOverload) or target in COPIES | RESHAPES | {aten.view.dtype} or target in RULES:
        return True
    return prelude.bind(target) is not None or selection.rule(target) is not None


def takes_run_time_float(node: Node, operand: Node) -> bool:
    """Whether the operator's definition takes a tensor of rank 0 in the place of that number."""
    if not isinstance(node.target, OpOverload) or not prelude.bind(node.target):
        return False
    name = node.target.overloadpacket.__name__
    places = {place for place, value in named_arguments(node).items() if value is operand}
    return bool(places) and places <= set(RUN_TIME_FLOATS.get(name, "").split())


def _is_narrow(value: object) -> bool:
    return isinstance(value, Node) and getattr(value_of(value), "dtype", None) in (torch.float16, torch.bfloat16)


def _has_narrow_statistics(node: Node) -> bool:
    """Whether a norm of 16-bit floats gives more than its first result. The types of the others depend on the
    device, and even differ between a trace and an eager run."""
    if not NORMS.match(node.target.overloadpacket.__name__) or not isinstance(value_of(node), (list, tuple)):
        return False
    return _is_narrow(node.args[0]) and any(user.args[1] and user.users for user in node.users)


def _new_shape(node: Node) -> list[Any]:
    """PyTorch may write a size that the model gave as a number as a quotient of dynamic ones."""
    traced = list(value_of(node).shape)
    given = node.args[1] if node.target in RESHAPES else traced
    return [size if type(size) is int and size >= 0 else other for size, other in zip(given, traced, strict=True)]


def _storage_owner(node: Node) -> Node:
    while is_view(node):
        node = node.args[0]
    return node


def _as_read_by(view: Node, owner: Node, storage: str) -> str:
    """The owner's storage, with the elements that the view sees in it."""
    if view is owner:
        return storage
    return READINGS.get(view.target, "{}").format(_as_read_by(view.args[0], owner, storage))


def _storage_offset(node: Node) -> sympy.Expr:
    """A functional write keeps the offset of what it writes to, which its fake result does not always show."""
    while getattr(node.target, "overloadpacket", None) in WRITES:
        node = node.args[0]
    return expression(value_of(node).storage_offset())


def permuted(text: str, order: layout.Order) -> str:
    return text if layout.is_identity(order) else f"aten.permute({text}, {list_text(order)})"


class Printer:
    """Prints graphs that share one set of names. Whatever cannot be printed is collected in `problems`."""

    def __init__(self, names: Names, sizes: SizePrinter) -> None:
        self.names, self.sizes = names, sizes
        self.texts: dict[Node, str] = {}  # the caller fills in the placeholders
        self.origins: dict[str, Node] = {}  # from each statement that was printed
        self.definitions: list[str] = []
        self.wrappers: dict[OpOverload, str] = {}  # the definition around each body that the user gave
        self.problems: dict[str, None] = {}
        self.read_by_stride: set[Node] = set()
        self.measures = Measures(self)
        self._failed: set[Node] = set()
        self.asserts_values = False
        self.world_size: int | None = None  # once a collective is printed

    def is_size(self, node: Node) -> bool:
        """Whether it prints as an expression over dims. A float does so only if that is a constant."""
        value = value_of(node)
        if isinstance(value, (torch.SymFloat, torch.SymBool)):
            return self.sizes.is_fixed(value)
        return isinstance(value, (int, torch.SymInt)) and self.sizes.can_print(value)

    def _is_checked_otherwise(self, node: Node) -> bool:
        return assertions.is_on_sizes(node, self.sizes) or self.measures.is_implied(node)

    def effects(self, graph: Graph) -> list[Node]:
        """The nodes that count although they give nothing. Any that writes is then reported, not dropped."""
        return [
            node
            for node in graph.nodes
            if (node.target in EFFECTS and not self._is_checked_otherwise(node))
            or self.measures.is_equated(node)
            or (isinstance(node.target, OpOverload) and node.target._schema.is_mutable)
        ]

    def needed(self, results: Iterable[object]) -> set[Node]:
        """The nodes that the results depend on. A size prints as an expression, and needs only those that measure."""
        found: set[Node] = set()
        pending = [result for result in results if isinstance(result, Node)]
        while pending:
            node = pending.pop()
            pending += [source for source in self.measures.sources(node) if source not in found]
            if node not in found and (not self.is_size(node) or self.measures.is_size_from_item(node)):
                found.add(node)
                is_strided = node.target is aten.as_strided.default
                pending += [_storage_owner(node)] if is_strided else node.all_input_nodes
        return found

    def statements(self, graph: Graph, needed: set[Node]) -> Iterator[str]:
        for node in graph.nodes:
            is_due = node.op == "call_function" and node in needed and node not in self.texts and not self.is_size(node)
            own = self._statement(node, needed) if is_due else ()
            measures = self.measures.statements(node) if node in needed or node.op == "placeholder" else ()
            try:
                for statement in itertools.chain(own, measures):
                    self.origins[statement] = node
                    yield statement
            except UnsupportedError as error:
                self.texts[node] = node.name
                self._report(node, error)

    def argument(self, value: object) -> str:
        if isinstance(value, Node):
            return self.sizes.text(value_of(value)) if self.is_size(value) else self.texts[value]
        if isinstance(value, (torch.SymInt, sympy.Expr)):
            return self.sizes.text(value)
        if isinstance(value, (list, tuple)):
            return list_text(map(self.argument, value))
        return literal_text(value)

    def number(self, value: object, dtype: str) -> str:
        """A Python number, or a node that gives one, as a tensor of rank 0."""
        if not isinstance(value, Node) or self.is_size(value):
            return f"aten.scalar_tensor({self.argument(value)}, dtype={dtype})"
        fits = NUMBER_DTYPES.get(type(value_of(value))) == dtype
        return self.texts[value] if fits else f"aten._to_copy({self.texts[value]}, dtype={dtype})"

    def tensor(self, value: object) -> str:
        """A tensor as it is, and a number in the type that holds any of its kind."""
        example = value_of(value) if isinstance(value, Node) else value
        if isinstance(example, torch.Tensor):
            return self.argument(value)
        return self.number(value, NUMBER_DTYPES[type(example)])

    def _report(self, node: Node, error: UnsupportedError) -> None:
        self._failed.add(node)
        causes = self._failed.intersection(node.all_input_nodes)
        if causes and (node.target is operator.getitem or self.measures.sources(node)):
            return  # it follows from a problem that is already listed
        line = source_line(node)
        place = f"{line[0]}:{line[1]}: " if line else ""
        target = node.args[1] if node.target is torch.ops.higher_order.with_effects else node.target
        self.problems[f"{place}{target}: {error}"] = None

    def _statement(self, node: Node, needed: set[Node]) -> Iterator[str]:
        line = source_line(node)
        comment = f"  # {Path(line[0]).name}:{line[1]}" if line else ""
        if node.target in EFFECTS:
            if statement := EFFECTS[node.target](self, node):
                yield statement + comment
            return
        if self._is_plain_copy(node):
            self.texts[node] = self.texts[node.args[0]]
            return
        right = self._expression(node)
        for tensor in tensors_of(node):
            dtype_text(tensor.dtype)
        if isinstance(value_of(node), (list, tuple)):
            left, right = self._unpack(node, right, needed)
        else:
            left = self.texts[node] = self.names.fresh(node.name)
        yield f"{left} = {right}{comment}"

    def _is_plain_copy(self, node: Node) -> bool:
        if node.target not in COPIES:
            return False
        before, after = value_of(node.args[0]), value_of(node)
        return before.dtype == after.dtype and layout.dense_order(before) == layout.dense_order(after)

    def _unpack(self, node: Node, call: str, needed: set[Node]) -> tuple[str, str]:
        """Names the results of a node that has several, which FX picks out with getitem nodes."""
        stem = re.sub(r"_\d+$", "", node.name)
        names: dict[int, str] = {}
        for user in node.users:
            if user in needed:
                index = user.args[1] % len(value_of(node))
                if index not in names:
                    names[index] = self.names.fresh(stem)
                self.texts[user] = names[index]
        if len(names) == 1:
            [(index, name)] = names.items()
            return name, f"{call}[{index}]"
        return ", ".join(names.get(index, "_") for index in range(len(value_of(node)))), call

    def _expression(self, node: Node) -> str:
        target = node.target
        if target in custom.BODIES:
            return custom.expression(self, node)
        if target in RULES:
            return RULES[target](self, node)
        if target is operator.getitem:  # of a list among a node's results
            return f"{self.argument(node.args[0])}[{node.args[1]}]"
        if (rule := selection.rule(target)) and (selected := rule(self, node)):
            return selected
        if target in NUMBER_OPERATORS:
            return self._number_operator(node)
        if not isinstance(target, OpOverload) or not is_printable(target):
            raise UnsupportedError(f"tgc has no such operator{custom.advice(target)}")
        if target is aten._local_scalar_dense.default:
            dtype = NUMBER_DTYPES.get(type(value_of(node)), "f64")
            return f"aten._to_copy(aten.reshape({self.argument(node.args[0])}, []), dtype={dtype})"
        if target in (aten.as_strided.default, aten.as_strided_scatter.default):
            return self._as_strided(node)
        if target in RESHAPES or (target in SQUEEZES and self._has_dynamic_shape(node.args[0])):
            # The compiler's strides need not be those of the trace, nor its bounds decide if a size is 1.
            return f"aten.reshape({self.argument(node.args[0])}, {self.argument(_new_shape(node))})"
        if target is aten.view.dtype:
            return self._bitcast(node)
        if special := positions.expression(self, node) or shapes.expression(self, node):
            return special
        if _has_narrow_statistics(node):
            dtypes = list_text("None" if value is None else dtype_text(value.dtype) for value in value_of(node))
            result, dtype = map(self.names.fresh, ("result", "type_of_result"))
            pairs = f"zip({self._call(node, widens=True)}, {dtypes})"
            return f"[aten._to_copy({result}, dtype={dtype}) for {result}, {dtype} in {pairs}]"
        if any(self.is_run_time_number(operand) for operand in node.all_input_nodes):
            # A tensor of rank 0 is rounded to a 16-bit operand's type, and can widen a result. A number does neither.
            call = self._call(node, widens=value_of(node).is_floating_point())
            return f"aten._to_copy({call}, dtype={dtype_text(value_of(node).dtype)})"
        return linalg.with_pytorchs_factors(self, node, self._call(node))

    def _bitcast(self, node: Node) -> str:
        before, after = value_of(node.args[0]).dtype, value_of(node).dtype
        if before.is_complex != after.is_complex and before.to_real() == after.to_real():
            return f"aten.view({self.argument(node.args[0])}, {dtype_text(after)})"
        if before.itemsize != after.itemsize or torch.bool in (before, after) or before.is_complex or after.is_complex:
            raise UnsupportedError(f"a view of {before} as {after} is not supported")
        return f"prim.bitcast({self.argument(node.args[0])}, {dtype_text(after)})"

    def _has_dynamic_shape(self, node: Node) -> bool:
        return any(expression(size).free_symbols for size in value_of(node).shape)

    def is_run_time_number(self, value: object) -> bool:
        return isinstance(value, Node) and isinstance(value_of(value), Symbolic) and not self.is_size(value)

    def _number_operator(self, node: Node) -> str:
        values = [value_of(item) if isinstance(item, Node) else item for item in (node, *node.args)]
        dtype = "f64" if any(isinstance(value, (float, torch.SymFloat)) for value in values) else "i64"
        dtype = "bool" if all(isinstance(value, (bool, torch.SymBool)) for value in values) else dtype
        return NUMBER_OPERATORS[node.target].format(*(self.number(operand, dtype) for operand in node.args))

    def _call(self, node: Node, widens: bool = False) -> str:
        binding = prelude.bind(node.target)
        assert binding
        self.asserts_values |= linalg.checks_values(node)
        given = self._given_arguments(node)
        defaults = binding.definition.defaults
        texts: list[str] = []
        positional = 0
        for argument in node.target._schema.arguments:
            parameter = binding.parameter_of.get(argument.name)
            if parameter is None or (argument.name not in given and defaults.get(parameter) == "None"):
                continue
            value = given.get(argument.name, argument.default_value)
            if "int" in str(argument.type) and any(map(self.is_run_time_number, pytree.tree_leaves(value))):
                raise UnsupportedError(f"its argument '{argument.name}' depends on the values in a tensor")
            text = self.argument(value)
            if widens and _is_narrow(value):
                text = f"aten._to_copy({text}, dtype=f32)"
            if text == defaults.get(parameter):
                continue
            is_next = positional == len(texts) and binding.definition.parameters[positional] == parameter
            if is_next and not argument.kwarg_only and not (text in ("True", "False") and parameter in defaults):
                positional += 1
                texts.append(text)
            else:
                texts.append(f"{parameter}={text}")
        # Attention with dropout is a plain definition, since an operator cannot draw random numbers.
        prefix = "" if given.get("dropout_p") else "aten."
        return f"{prefix}{binding.name}({', '.join(texts)})"

    def _given_arguments(self, node: Node) -> dict[str, Any]:
        given = named_arguments(node)
        if given.get("generator") is not None:
            raise UnsupportedError("a torch.Generator is not supported")
        if given.get("layout") not in (None, torch.strided):
            raise UnsupportedError(f"the layout {given['layout']} is not supported")
        if node.target is aten.slice.Tensor and given.get("end") == INT64_MAX:
            del given["end"]
        is_factory = not any(isinstance(value_of(operand), torch.Tensor) for operand in node.all_input_nodes)
        if is_factory and isinstance(value_of(node), torch.Tensor):
            given["dtype"] = value_of(node).dtype  # it may come from torch.set_default_dtype
        return given

    def _as_strided(self, node: Node) -> str:
        """as_strided reads the storage under its argument, and as_strided_scatter writes it. So this rebuilds that
        storage from the tensor that fills it, and counts the offset from where that begins."""
        given, source = named_arguments(node), node.args[0]
        owner = source if "src" in given else _storage_owner(source)
        order = layout.dense_order(value_of(owner))
        ratio = sympy.Rational(value_of(owner).element_size(), value_of(source).element_size())
        if (start := given.get("storage_offset")) is None:
            start, first = value_of(source).storage_offset(), expression(value_of(owner).storage_offset())
        else:
            start, first = value_of(start) if isinstance(start, Node) else start, _storage_offset(owner)
        offset = expression(start) - first * ratio
        if order is None or offset.is_negative or not (first * ratio).is_integer:
            raise UnsupportedError("it reads storage that lies outside the tensors of the model")
        self.read_by_stride.add(owner)
        storage = f'aten.clone({permuted(self.argument(owner), order)}, memory_format="contiguous_format")'
        place = f"{self.argument(given['size'])}, {self.argument(given['stride'])}, {self.sizes.text(offset)}"
        if "src" in given:
            written = f"aten.as_strided_scatter({storage}, {self.argument(given['src'])}, {place})"
            return permuted(written, layout.inverse(order))
        return f"aten.as_strided({_as_read_by(source, owner, storage)}, {place})"
