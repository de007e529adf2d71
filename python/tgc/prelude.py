"""Which ATen overloads the compiler's prelude defines, learnt from the prelude's own source."""

import ast
import functools
import re
from dataclasses import dataclass
from pathlib import Path

import torch
from torch._ops import OpOverload

PACKAGE = Path(__file__).resolve().parent
DEFINITION = re.compile(r"^(?:export )?def (\w+)\((.*?)\)\s*\{", re.MULTILINE | re.DOTALL)

# Arguments that say where and by which library PyTorch computes. They are never printed.
IGNORED = frozenset(["layout", "device", "pin_memory", "non_blocking", "generator", "cudnn_enable", "cudnn_enabled"])


@dataclass(frozen=True)
class Definition:
    parameters: tuple[str, ...]
    defaults: dict[str, str]  # as source text


@dataclass(frozen=True)
class Binding:
    """How to call a definition for one overload."""

    name: str
    definition: Definition
    parameter_of: dict[str, str]  # from the schema's arguments; lacks those that the definition lacks


def _parse(parameters: str) -> Definition:
    function = ast.parse(f"lambda {' '.join(parameters.split())}: 0", mode="eval").body
    assert isinstance(function, ast.Lambda)
    names = tuple(argument.arg for argument in function.args.args)
    defaults = map(ast.unparse, reversed(function.args.defaults))
    return Definition(names, dict(zip(reversed(names), defaults, strict=False)))


@functools.cache
def _sources() -> dict[str, str]:
    """The parameter list of each definition. A wheel carries the prelude; a checkout has it in frontend/."""
    folder = PACKAGE / "operators"
    if not folder.is_dir():
        folder = PACKAGE.parent.parent / "frontend" / "prelude"
    texts = (path.read_text() for level in ("core", "aten") for path in sorted(folder.glob(f"{level}/*.tg")))
    return {name: parameters for text in texts for name, parameters in DEFINITION.findall(text)}


@functools.cache
def bind(overload: OpOverload) -> Binding | None:
    """None unless the overload is functional and a definition of its name takes its arguments."""
    name = overload.overloadpacket.__name__
    # SchemaInfo also knows of writes that a schema hides, as those of instance_norm to its running statistics.
    if overload.namespace != "aten" or name not in _sources() or torch._C._SchemaInfo(overload._schema).is_mutable():
        return None
    definition = _parse(_sources()[name])
    arguments = overload._schema.arguments
    is_core = torch.Tag.core in overload.tags
    parameter_of = {}
    for position, argument in enumerate(arguments):
        if argument.name in IGNORED:
            continue
        if argument.name in definition.parameters:
            parameter_of[argument.name] = argument.name
        elif is_core and not argument.kwarg_only and position < len(definition.parameters):
            # Overloads of one core operator may name a position differently, as `src` and `value` in scatter.
            parameter_of[argument.name] = definition.parameters[position]
        else:
            return None
    bound = set(parameter_of.values())
    if len(bound) < len(parameter_of) or set(definition.parameters) - bound - set(definition.defaults):
        return None
    return Binding(name, definition, parameter_of)
