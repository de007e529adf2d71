"""Runs a built program on PyTorch's tensors."""

import operator
import threading
from collections.abc import Sequence
from typing import Any

import torch

from . import layout
from .errors import ArgumentError, Error, UnsupportedError
from .library import Context, Library, view_of
from .plan import Plan
from .program import Program

ALIGNMENT = 16  # of a tensor that the runtime uses where it lies
MAX_PLANS = 256
SEED_KEY, COUNTER_KEY = "tg.rng.seed", "tg.rng.counter"

_version = operator.attrgetter("_version")


def _storage_address(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage().data_ptr())


def _fits(tensor: torch.Tensor, device: torch.device) -> bool:
    return bool(tensor.device == device and tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0)


def _copy_to(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return tensor.to(device, memory_format=torch.contiguous_format, copy=True)


class _Loaded:
    """A context on one version of the model's parameters and buffers."""

    def __init__(self, program: Program, library: Library, device: torch.device, tensors: Sequence[torch.Tensor]):
        weights: dict[str, torch.Tensor] = {}
        state: dict[str, torch.Tensor] = {}
        self.mirrors = []  # pairs of a buffer that can't be used where it lies, and the state that stands for it
        for stored, tensor in zip(program.stored, tensors, strict=True):
            if tensor.is_meta:
                raise Error(f"'{stored.key}' is on the meta device, and so has no values")
            view = tensor.detach().permute(stored.order)
            usable = view if _fits(view, device) else _copy_to(view, device)
            (state if stored.is_state else weights)[stored.key] = usable
            if stored.is_state and usable is not view:
                self.mirrors.append((view, usable))
        self.written = [tensor for stored, tensor in zip(program.stored, tensors, strict=True) if stored.is_state]
        self.state_storages = {_storage_address(tensor) for tensor in self.written if tensor.numel()}
        with torch.inference_mode(False):
            keys = {SEED_KEY, COUNTER_KEY}.intersection(library.state_keys())
            self._random = {key: torch.zeros((), dtype=torch.int64, device=device) for key in keys}
        self._refuse_shared_state(program, tensors)
        if device.type == "cuda":
            torch.cuda.synchronize(device)  # loading reads the weights on a stream of its own
        self.context = Context(library, device, weights, state | self._random, (program.world_size or 1) > 1)
        # The first binding frees the state's own memory, which a call under capture must not do.
        for wanted in (wanted for wanted in program.inputs if wanted.is_state):
            shape = [int(wanted.sizes[axis]) for axis in wanted.order]
            self.context.bind(wanted.name, view_of(torch.empty(shape, dtype=wanted.dtype, device=device)))
        # Tensors made in inference mode count no versions.
        self._counted = [
            index
            for index, stored in enumerate(program.stored)
            if not (stored.is_state or tensors[index].is_inference())
        ]
        self._keep_addresses = [tensor.detach() for tensor in tensors]
        self._stamp = self._stamp_of(tensors)

    def _refuse_shared_state(self, program: Program, tensors: Sequence[torch.Tensor]) -> None:
        pairs = zip(program.stored, tensors, strict=True)
        suspects = [(stored, tensor) for stored, tensor in pairs if _storage_address(tensor) in self.state_storages]
        for stored, tensor in suspects:
            for other, memory in suspects:
                if stored.is_state and other is not stored and layout.overlap(tensor, memory):
                    raise UnsupportedError(
                        f"the model writes to '{stored.key}', which shares memory with '{other.key}'"
                    )

    def _stamp_of(self, tensors: Sequence[torch.Tensor]) -> list[int]:
        return [*map(torch.Tensor.data_ptr, tensors), *map(_version, map(tensors.__getitem__, self._counted))]

    def reseed(self) -> None:
        """From PyTorch's generator, so that torch.manual_seed and replays of a CUDA graph act as in eager."""
        if self._random:
            self._random[SEED_KEY].random_()
            self._random[COUNTER_KEY].zero_()

    def is_current(self, tensors: Sequence[torch.Tensor]) -> bool:
        return self._stamp == self._stamp_of(tensors)


class Runner:
    """`stored` is always the model's present tensors for `program.stored`. They are loaded anew if they changed."""

    def __init__(self, program: Program, library: Library, device: torch.device, stored: Sequence[torch.Tensor]):
        self._program, self._library, self._device = program, library, device
        self._is_cuda = device.type == "cuda"
        self._loaded = _Loaded(program, library, device, stored)
        self._captured: set[_Loaded] = set()  # CUDA graphs point into these, so they stay
        self._plans: dict[tuple, Plan] = {}
        self._lock = threading.Lock()
        self._stream: torch.cuda.Stream | None = None
        self._stream_handle = -1
        self._states = [index for index, wanted in enumerate(program.inputs) if wanted.is_state]
        self._written = [output.leaf for output in program.outputs if output.updates_input]
        self._written += [program.inputs[index].leaf for index in self._states]

    def __call__(self, leaves: Sequence[Any], stored: Sequence[torch.Tensor]) -> list[Any]:
        """From the model's flattened arguments to its flattened results."""
        tensors = self._input_tensors(leaves)
        with self._lock:
            plan = self._plan(tensors)
            if not self._loaded.is_current(stored):
                self._loaded = _Loaded(self._program, self._library, self._device, stored)
            if self._written or self._loaded.state_storages:
                self._refuse_overlap(leaves, tensors)
            outputs = self._run(plan, tensors)
            # Whoever else depends on a tensor that was written, be it autograd or another program, can then tell.
            if written := self._loaded.written + [tensors[index] for index in self._states]:
                torch.autograd.graph.increment_version(written)
        return self._deliver(leaves, outputs)

    def wait(self) -> None:
        with self._lock:
            if self._is_cuda:
                torch.cuda.synchronize(self._device)  # a CUDA graph may have been replayed on any stream
            for loaded in {self._loaded, *self._captured}:
                loaded.context.wait(0)

    def _input_tensors(self, leaves: Sequence[Any]) -> list[torch.Tensor]:
        for leaf, fixed in self._program.fixed_arguments.items():
            given = leaves[leaf]
            if isinstance(given, torch.Tensor) or repr(given) != repr(fixed):
                raise ArgumentError(f"the model was compiled for {fixed!r} as argument {leaf}, but got {given!r}")
        tensors = []
        for wanted in self._program.inputs:
            given = leaves[wanted.leaf]
            if wanted.is_integer:
                if type(given) is not int or given < 0:
                    raise ArgumentError(f"the input '{wanted.name}' must be an integer of 0 or more, not {given!r}")
                given = torch.empty((0, given), dtype=wanted.dtype, device=self._device)
            elif not isinstance(given, torch.Tensor):
                raise ArgumentError(f"the input '{wanted.name}' must be a tensor, not {type(given).__name__}")
            tensors.append(given)
        return tensors

    def _plan(self, tensors: Sequence[torch.Tensor]) -> Plan:
        key = tuple([(tensor.shape, tensor.stride(), tensor.dtype, tensor.device) for tensor in tensors])
        plan = self._plans.get(key)
        if plan is None:
            if len(self._plans) == MAX_PLANS:
                self._plans.clear()
            plan = self._plans[key] = Plan(self._program, self._library, self._device, tensors)
        return plan

    def _refuse_overlap(self, leaves: Sequence[Any], tensors: Sequence[torch.Tensor]) -> None:
        """The program reads every input as it was before the call, where eager would see the write."""
        addresses = list(map(_storage_address, tensors))
        for wanted, tensor, address in zip(self._program.inputs, tensors, addresses, strict=True):
            if address in self._loaded.state_storages:
                raise UnsupportedError(
                    f"the input '{wanted.name}' shares memory with a buffer that the model writes to"
                )
            if wanted.leaf in self._written and addresses.count(address) > 1:
                for other in self._program.inputs:
                    if other is not wanted and not other.is_integer and layout.overlap(tensor, leaves[other.leaf]):
                        raise UnsupportedError(
                            f"the model writes to the input '{wanted.name}', which overlaps '{other.name}'"
                        )

    def _current_stream(self) -> int:
        """Calls share one workspace, so a call on a new stream waits for the calls before it."""
        handle: int = torch._C._cuda_getCurrentRawStream(self._device.index)
        is_capturing = torch.cuda.is_current_stream_capturing()
        if is_capturing:
            self._captured.add(self._loaded)
        elif handle != self._stream_handle:
            stream = torch.cuda.current_stream(self._device)
            if self._stream is not None:
                stream.wait_stream(self._stream)
            self._stream, self._stream_handle = stream, handle
        return handle

    def _run(self, plan: Plan, given: list[torch.Tensor]) -> list[torch.Tensor]:
        device, loaded, inputs = self._device, self._loaded, self._program.inputs
        stream = self._current_stream() if self._is_cuda else 0
        tensors, mirrors = list(given), list(loaded.mirrors)
        for index in {*plan.copies, *(index for index in self._states if given[index].data_ptr() % ALIGNMENT)}:
            view = given[index].detach().permute(inputs[index].order)
            tensors[index] = _copy_to(view, device)
            mirrors += [(view, tensors[index])] * inputs[index].is_state
        outputs = [
            torch.empty_strided(shape, strides, dtype=dtype, device=device)
            for shape, strides, dtype in plan.allocations
        ]
        for slot, tensor in zip(plan.input_slots, tensors, strict=True):
            slot.data = tensor.data_ptr()
        for slot, tensor in zip(plan.output_slots, outputs, strict=True):
            slot.data = tensor.data_ptr()
        for buffer, state in loaded.mirrors:
            state.copy_(buffer)
        for index in self._states:
            loaded.context.bind(inputs[index].name, plan.input_slots[index])
        loaded.reseed()
        loaded.context.run(plan.inputs, plan.outputs, stream)
        for buffer, state in mirrors:
            buffer.copy_(state)
        return outputs

    def _deliver(self, leaves: Sequence[Any], outputs: Sequence[torch.Tensor]) -> list[Any]:
        program = self._program
        results: list[Any] = [program.fixed_results.get(leaf) for leaf in range(program.out_spec.num_leaves)]
        for result, argument in program.returned_arguments.items():
            results[result] = leaves[argument]
        for output, tensor in zip(program.outputs, outputs, strict=True):
            if output.updates_input:
                leaves[output.leaf].detach().copy_(tensor)
            elif output.cuts_axis is not None:
                results[output.leaf] = results[output.leaf].narrow(output.cuts_axis, 0, tensor.item())
            elif output.is_size:
                results[output.leaf] = tensor.shape[1]
            elif output.is_number:
                results[output.leaf] = tensor.item()
            else:
                results[output.leaf] = tensor if output.device == self._device else tensor.to(output.device)
        return results
