"""Traces a repeated call without running it again on fake tensors.

A model repeats its layers, and the results of an operator have the same sizes, strides and types whenever its arguments
do. PyTorch remembers that only for the small operators into which `linear` or `layer_norm` falls apart, and most of a
trace's time goes into taking them apart. Writes, and calls on symbolic sizes or on constants are left to PyTorch.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from torch.fx.experimental import proxy_tensor

from ..layout import storage_identity

LITERALS = (bool, int, float, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)
READS_DATA = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)


class _Form(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    mode: FakeTensorMode


class _Result(NamedTuple):
    form: _Form
    source: int | None  # the operand whose storage it shares
    is_source: bool

    def make(self, operands: list[torch.Tensor]) -> torch.Tensor:
        form, source = self.form, None if self.source is None else operands[self.source]
        if source is not None and self.is_source:
            return source
        with in_kernel_invocation_manager(form.mode):
            blank = torch.empty_strided(form.shape, form.strides, dtype=form.dtype, device="meta")
            if source is not None:
                blank.set_(source.untyped_storage(), form.offset, form.shape, form.strides)
        return FakeTensor(form.mode, blank, form.device)


def _form(value: Any) -> _Form | None:
    """None unless that is all there is to know of the value."""
    if type(value) is not FakeTensor or value.constant is not None or value.layout != torch.strided:
        return None
    if value._has_symbolic_sizes_strides or value.is_conj() or value.is_neg() or value.is_nested:
        return None
    place = value.shape, value.stride(), value.storage_offset()
    return _Form(*place, value.dtype, value.fake_device, value.requires_grad, value.fake_mode)


@functools.cache
def _is_pure(function: Any) -> bool:
    if not isinstance(function, OpOverload) or function.namespace != "aten":
        return False
    return not torch._C._SchemaInfo(function._schema).is_mutable() and not any(t in function.tags for t in READS_DATA)


def _is_plain() -> bool:
    """Whether nothing but its arguments decides a call's results."""
    return not (
        torch.is_grad_enabled() or torch._C._is_any_autocast_enabled() or torch._C._are_functorch_transforms_active()
    )


class _Call:
    """The arguments of one call. `kind` tells them from those that could give other results, and is None where that
    cannot be said."""

    def __init__(self, tracer: Any, args: tuple, kwargs: dict[str, Any]) -> None:
        self._tracer = tracer
        self.tensors: list[torch.Tensor] = []
        # Each trace has fake tensors of its own, which a call without operands could not tell.
        self._parts: list[Hashable] = [tracer, torch.get_default_dtype(), *kwargs]
        self.args, self.kwargs = self._proxy(args), {name: self._proxy(value) for name, value in kwargs.items()}
        self.kind = None if None in self._parts else tuple(self._parts)

    def _proxy(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            self._parts.append(len(value))
            return type(value)(map(self._proxy, value))
        if type(value) in LITERALS:
            self._parts.append(repr(value))  # the text tells 1 from 1.0 and True
            return value
        form = _form(value)
        slot = form and proxy_tensor.get_proxy_slot(value, self._tracer, None)
        self._parts.append(form if slot and slot.constant is None else None)
        self.tensors.append(value)
        return slot and slot.proxy


def _described(tensors: Sequence[Any], operands: list[torch.Tensor]) -> list[_Result] | None:
    """None unless `_Result.make` can give each of them again."""
    storages, found = list(map(storage_identity, operands)), []
    for tensor in tensors:
        if not (form := _form(tensor)) or form.requires_grad:
            return None
        storage = storage_identity(tensor)
        source = storages.index(storage) if storage in storages else None
        if source is None:
            storages.append(storage)
        is_whole = not form.offset and tensor.untyped_storage().nbytes() == tensor.nbytes
        if not (is_whole if source is None else source < len(operands) and storages.count(storage) == 1):
            return None
        found.append(_Result(form, source, source is not None and tensor is operands[source]))
    return found


def _remembering(original: Callable) -> Callable:
    known: dict[Hashable, tuple[list[_Result] | None, type | None]] = {}

    def proxy_call(mode: Any, function: OpOverload, pre_dispatch: bool, args: tuple, kwargs: dict[str, Any]) -> Any:
        call = _Call(mode.tracer, args, kwargs) if pre_dispatch and _is_pure(function) and _is_plain() else None
        if call is None or call.kind is None:
            return original(mode, function, pre_dispatch, args, kwargs)
        described, container = known.get((function, call.kind), (None, None))
        if described is None:
            count = len(mode.tracer.graph.nodes)
            results = original(mode, function, pre_dispatch, args, kwargs)
            container = type(results) if type(results) in (list, tuple) else None
            # The call must have become one node, with one more for each of several results.
            if len(mode.tracer.graph.nodes) == count + 1 + (len(results) if container else 0):
                known[function, call.kind] = _described(results if container else [results], call.tensors), container
            return results
        name = mode.tracer.graph._target_to_str(function.overloadpacket.__name__)
        proxy = mode.tracer.create_proxy("call_function", function, call.args, call.kwargs, name=name)
        made = [result.make(call.tensors) for result in described]
        results = container(made) if container else made[0]
        proxy_tensor.track_tensor_tree(results, proxy, constant=None, tracer=mode.tracer)
        return results

    return proxy_call


@contextlib.contextmanager
def remembered() -> Iterator[None]:
    with mock.patch.object(proxy_tensor, "proxy_call", _remembering(proxy_tensor.proxy_call)):
        yield
