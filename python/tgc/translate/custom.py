"""The bodies that `tgc.define` has given to operators, and how a call to one is printed."""

from __future__ import annotations

import os
import re
import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch.fx import Graph, GraphModule, Node

from .. import toolchain
from ..errors import Error, UnsupportedError
from ..syntax import INDENT, dtype_text, list_text, literal_text
from .nodes import named_arguments, tensors_of

if TYPE_CHECKING:
    from .printer import Printer

# The user's definitions stand inside this one, so that their names meet no others. What follows the call was traced for
# the types that the operator's fake kernel gave.
WRAPPER = """\
def {name}(_call, _dtypes, _shapes) {{
{text}
    _result = _call({function})
    _got = tree_leaves(_result)
    assert len(_got) == len(_dtypes), f"the body of {operator} gives {{len(_got)}} tensors, not {{len(_dtypes)}}"
    for _tensor, _dtype, _shape in zip(_got, _dtypes, _shapes) {{
        assert _tensor.dtype == _dtype and _tensor.ndim == len(_shape) and _tensor.shape == _shape, (
            f"the body of {operator} gives {{_tensor.dtype}}{{_tensor.shape}}, and PyTorch {{_dtype}}{{_shape}}")
    }}
    return _result
}}"""

# The program is built in another folder than the one that the paths of hand-written kernels start from.
KERNEL_FILE = re.compile(r"""(["'])([^"'{}\\\n]+\.(?:cu|ptx))\1""", re.IGNORECASE)


class Body(NamedTuple):
    text: str
    function: str  # the definition that is called


BODIES: dict[OpOverload, Body] = {}


def define(operator: OpOverload | OpOverloadPacket, text: str) -> None:
    if isinstance(operator, OpOverloadPacket) and len(operator.overloads()) == 1:
        operator = getattr(operator, operator.overloads()[0])
    if not isinstance(operator, OpOverload):
        raise TypeError(f"expected one overload of an operator, such as torch.ops.mine.scale.default, not {operator!r}")
    if not isinstance(text, str):
        raise TypeError(f"the body of {operator} must be .tg text, not {type(text).__name__}")
    if operator._schema.is_mutable:
        raise UnsupportedError(f"{operator} writes to an argument, and a body can only give results")
    text = textwrap.dedent(text).strip("\n")
    text = KERNEL_FILE.sub(lambda match: literal_text(os.path.abspath(match[2])), text)
    functions, name = re.findall(r"^def +(\w+)", text, re.MULTILINE), operator.overloadpacket.__name__
    if name not in functions and len(functions) != 1:
        raise Error(f"the body of {operator} must have one definition, or one named '{name}' among several")
    toolchain.check(f"def body() {{ {text}\n}}\n")
    BODIES[operator] = Body(text, name if name in functions else functions[0])


def advice(target: object) -> str:
    """What to add to the refusal of an operator."""
    if not isinstance(target, OpOverload) or target._schema.is_mutable:
        return ""
    parameters = ", ".join(argument.name for argument in target._schema.arguments)
    body = f"def {target.overloadpacket.__name__}({parameters}) {{ return ... }}"
    return f'; give it a body with tgc.define(torch.ops.{target}, "{body}")'


def _targets(graph: Graph) -> Iterator[object]:
    for node in graph.nodes:
        inner = getattr(graph.owning_module, node.target, None) if node.op == "get_attr" else None
        yield from _targets(inner.graph) if isinstance(inner, GraphModule) else [node.target]


def words(graph: Graph) -> set[str]:
    """Every name in the bodies that the graph calls."""
    used = BODIES.keys() & _targets(graph) if BODIES else ()
    return {word for operator in used for word in re.findall(r"\w+", WRAPPER + BODIES[operator].text)}


def expression(printer: Printer, node: Node) -> str:
    operator, body = node.target, BODIES[node.target]
    if operator not in printer.wrappers:
        name = printer.wrappers[operator] = printer.names.fresh(f"{operator.name()}_body")
        text = textwrap.indent(body.text, INDENT)
        printer.definitions.append(WRAPPER.format(name=name, text=text, function=body.function, operator=operator))
    printer.asserts_values |= bool(re.search(r"\bassert\b", body.text))
    given, texts = named_arguments(node), []
    for argument in operator._schema.arguments:
        value = given.get(argument.name, argument.default_value)
        text = literal_text(str(value)) if isinstance(value, torch.device) else printer.argument(value)
        texts.append(f"{argument.name}={text}" if argument.kwarg_only else text)
    results = tensors_of(node)
    dtypes, shapes = list_text(dtype_text(each.dtype) for each in results), [each.shape for each in results]
    call = f"lambda _body: _body({', '.join(texts)})"
    return f"{printer.wrappers[operator]}({call}, {dtypes}, {printer.argument(shapes)})"
