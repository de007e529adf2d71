"""From whatever the user hands over (a module, a function, an ExportedProgram or a .pt2 file) to a Program."""

import contextlib
import inspect
import os
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias
from unittest import mock

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from . import layout, toolchain
from .decompose import decompose
from .nodes import recording_lines
from .objects import open_objects
from .program import Program
from .sizes import TRACED_MINIMUM
from .trace import Trace, of_export
from .translate import translate

Model: TypeAlias = torch.nn.Module | Callable | ExportedProgram | str | os.PathLike


class _Function(torch.nn.Module):
    def __init__(self, function: Callable) -> None:
        super().__init__()
        if isinstance(function, types.MethodType) and isinstance(function.__self__, torch.nn.Module):
            self.module = function.__self__
        if isinstance(function, (types.FunctionType, types.MethodType)):
            self.forward: Callable = function
        else:
            self.forward = lambda *args, **kwargs: function(*args, **kwargs)


def unshared(tree: Any, module: torch.nn.Module | None = None) -> Any:
    """Copies the tensors that share memory with an earlier one, lest the trace rely on their sharing."""
    stored = [] if module is None else [*module.parameters(), *module.buffers()]
    seen = {layout.storage_identity(tensor) for tensor in stored if tensor.layout == torch.strided}

    def own(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.layout != torch.strided:
            return tensor
        is_shared = layout.storage_identity(tensor) in seen
        seen.add(layout.storage_identity(tensor))
        return tensor.detach().clone() if is_shared else tensor

    return pytree.tree_map_only(torch.Tensor, own, tree)


def _named_sizes(value: Any, shapes: Any) -> Iterator[tuple[torch.Tensor, int, str]]:
    """Walks the arguments beside `dynamic_shapes`, which torch.export has already checked."""
    if not isinstance(shapes, (Mapping, list, tuple)):
        return
    keyed = shapes.items() if isinstance(shapes, Mapping) else enumerate(shapes)
    for key, shape in keyed:
        if isinstance(value, torch.Tensor):
            if isinstance(shape, torch.export.Dim):
                yield value, key % value.ndim, (getattr(shape, "root", None) or shape).__name__
        elif isinstance(value, Mapping):
            yield from _named_sizes(value.get(key) if isinstance(shapes, Mapping) else [*value.values()][key], shape)
        elif isinstance(value, (list, tuple)):
            yield from _named_sizes(value[key], shape)


def _dim_names(module: torch.nn.Module, args: tuple, kwargs: dict, shapes: Any) -> dict[tuple[int, int], str]:
    if not shapes:
        return {}
    arguments = inspect.signature(module.forward).bind(*args, **kwargs).arguments
    leaf_of = {id(leaf): number for number, leaf in enumerate(pytree.tree_leaves((args, kwargs)))}
    return {(leaf_of[id(tensor)], axis): name for tensor, axis, name in _named_sizes(arguments, shapes)}


def _export(module: torch.nn.Module, args: tuple, kwargs: dict, shapes: Any) -> ExportedProgram:
    hook = module.register_forward_hook(lambda _module, _args, result: open_objects(result))
    try:
        with torch.no_grad(), recording_lines():
            # A condition on sizes that PyTorch cannot prove from the bounds is no fault: each call checks it.
            return torch.export.export(
                module,
                args,
                kwargs,
                dynamic_shapes=shapes,
                strict=False,
                prefer_deferred_runtime_asserts_over_guards=True,
            )
    finally:
        hook.remove()


@contextlib.contextmanager
def _eager_convolution_layouts() -> Iterator[None]:
    """torch.export turns cuDNN off, and so takes a result for contiguous where eager's is channels-last."""
    choose, uses_cudnn = torch._C._conv_determine_backend_memory_format, torch.backends.cudnn.enabled

    def as_eager(input: torch.Tensor, weight: torch.Tensor, backend: object) -> torch.memory_format:
        return choose(input, weight, torch._C._ConvBackend.Cudnn if uses_cudnn and input.is_cuda else backend)

    with mock.patch.object(torch._C, "_conv_determine_backend_memory_format", as_eager):
        yield


@_eager_convolution_layouts()
def capture(model: Model, args: Any, kwargs: Mapping[str, Any] | None, shapes: Any, in_process: bool) -> Program:
    if isinstance(model, (str, os.PathLike)):
        os.stat(model)  # torch.export.load hides why a file could not be opened
        model = torch.export.load(model)
    names = {}
    if isinstance(model, ExportedProgram):
        if shapes is not None:
            raise ValueError("an ExportedProgram has its dynamic shapes already; give them to torch.export.export")
        exported = model
    elif callable(model):
        module = model if isinstance(model, torch.nn.Module) else _Function(model)
        args = (args,) if isinstance(args, torch.Tensor) else tuple(args or ())
        args, keywords = unshared((args, dict(kwargs or {})), module)
        exported = _export(module, args, keywords, shapes)
        names = _dim_names(module, args, keywords, shapes)
    else:
        raise TypeError(f"expected a module, a function, an ExportedProgram or a path, not {type(model).__name__}")
    return program_of(of_export(decompose(exported)), in_process, names)


def program_of(trace: Trace, in_process: bool, dim_names: Mapping[tuple[int, int], str]) -> Program:
    program = translate(trace, in_process, dim_names)
    _settle_lower_bounds(program)
    return program


def _settle_lower_bounds(program: Program) -> None:
    """Raises each dim's lower bound to the least at which the model makes sense.

    PyTorch leaves it at 0 even where eager fails, as when the model takes the first token or a maximum.
    """
    if not program.dims or toolchain.accepts(program.text):
        return
    lowest = {symbol: dim.lower for symbol, dim in program.dims.items()}
    for dim in program.dims.values():
        dim.lower = dim.example
    toolchain.check(program.text)
    for symbol, dim in program.dims.items():
        refused, accepted = lowest[symbol] - 1, dim.example
        while accepted - refused > 1:
            # The answer is nearly always 0, 1 or 2, so try those before halving.
            dim.lower = refused + 1 if refused < TRACED_MINIMUM else (refused + accepted) // 2
            refused, accepted = (refused, dim.lower) if toolchain.accepts(program.text) else (dim.lower, accepted)
        dim.lower = accepted
