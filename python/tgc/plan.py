"""What one call needs that depends only on the shapes, strides, types and devices of its arguments.

Working this out is the slow part of a call, so a Runner does it once for each kind of arguments.
"""

from collections.abc import Sequence

import sympy
import torch

from . import layout
from .errors import ArgumentError
from .library import Library, array_of, describe
from .program import Input, Program


def _check_input(wanted: Input, tensor: torch.Tensor) -> None:
    if tensor.dtype != wanted.dtype or tensor.ndim != len(wanted.order):
        raise ArgumentError(
            f"the input '{wanted.name}' must be a {wanted.dtype} tensor of rank {len(wanted.order)}, "
            f"but is {tensor.dtype} with shape {list(tensor.shape)}"
        )
    if wanted.is_state and tensor.shape != wanted.sizes:
        raise ArgumentError(
            f"the input '{wanted.name}' must have the shape {list(wanted.sizes)}, but has {list(tensor.shape)}"
        )
    if tensor.is_meta:
        raise ArgumentError(f"the input '{wanted.name}' is on the meta device, and so has no values")
    if wanted.traced_order is not None and not tensor.permute(wanted.traced_order).is_contiguous():
        raise ArgumentError(f"as_strided reads the input '{wanted.name}', so it must have the layout of the example")


def _check_guards(program: Program, tensors: Sequence[torch.Tensor]) -> None:
    if not program.guards:
        return
    pairs = [
        pair
        for wanted, tensor in zip(program.inputs, tensors, strict=True)
        for pair in zip(wanted.sizes, tensor.shape, strict=True)
    ]
    values = {size: sympy.Integer(value) for size, value in pairs if size.is_Symbol}
    for size, value in pairs:
        if len(unknown := size.free_symbols - values.keys()) == 1:
            values[next(iter(unknown))] = sympy.solve(size.xreplace(values) - value, unknown)[0]
    for guard in program.guards:
        if not guard.xreplace(values):
            given = ", ".join(f"{program.dims[symbol].name} = {values[symbol]}" for symbol in guard.free_symbols)
            raise ArgumentError(f"the model was traced for sizes where {program.guard_text(guard)}, but {given}")


def _logical_layout(shape: Sequence[int], order: layout.Order) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape and strides of the tensor that, permuted by `order`, is contiguous with this shape."""
    strides = [1] * len(shape)
    for axis in reversed(range(len(shape) - 1)):
        strides[axis] = strides[axis + 1] * max(shape[axis + 1], 1)
    back = layout.inverse(order)
    return tuple(shape[axis] for axis in back), tuple(strides[axis] for axis in back)


class Plan:
    def __init__(self, program: Program, library: Library, device: torch.device, tensors: Sequence[torch.Tensor]):
        views = []
        for wanted, tensor in zip(program.inputs, tensors, strict=True):
            _check_input(wanted, tensor)
            views.append(tensor.permute(wanted.order))
        described = [describe(view.shape, view.dtype, device) for view in views]
        passed = [index for index, wanted in enumerate(program.inputs) if not wanted.is_state]
        self.inputs = array_of([described[index] for index in passed])
        for index, slot in zip(passed, self.inputs, strict=True):
            described[index] = slot
        shapes = library.output_shapes(self.inputs, len(program.outputs))
        _check_guards(program, tensors)
        results = list(zip(program.outputs, shapes, strict=True))
        self.outputs = array_of([describe(shape, output.dtype, device) for output, shape in results])
        self.allocations = [(*_logical_layout(shape, output.order), output.dtype) for output, shape in results]
        # The inputs that must first be copied into the declared layout, or to the device.
        self.copies = [index for index, view in enumerate(views) if view.device != device or not view.is_contiguous()]
        self.input_slots, self.output_slots = described, list(self.outputs)
