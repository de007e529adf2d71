"""Makes the modules of a model treat their inputs as their quantized weights require: reordered, or rounded to fp8."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..errors import UnsupportedError
from ..translate.experts import grouped_mm
from ..translate.fp8 import dequantize
from .layers import Layer, Rounding, reshaped
from .recipes import Call, Recipe, sources_of

FP8 = torch.float8_e4m3fn
FP8_MAX = torch.finfo(FP8).max
F32_FRACTION, F32_EXPONENT = 0x007FFFFF, 0x7F800000


def _own_scales(x: Tensor, rounding: Rounding) -> Tensor:
    scales = x.abs().amax(-1, keepdim=True) / FP8_MAX
    if rounding.is_by_powers_of_two:
        scales = ((scales.view(torch.int32) + F32_FRACTION) & F32_EXPONENT).view(torch.float32)
    return torch.where(scales == 0, torch.finfo(scales.dtype).eps, scales)


def _codes(x: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """The conversion saturates. For widened inputs of `dtype`, the makers' kernels do not divide exactly either."""
    if x.dtype == dtype:
        return (x / scales).to(FP8)
    return (x * scales.reciprocal().clamp_max(torch.finfo(x.dtype).max)).to(FP8)


def _rounded(x: Tensor, rounding: Rounding, scale: Tensor | None) -> Tensor:
    values, width = x.float() if rounding.is_in_f32 else x, x.shape[-1]
    if scale is not None:
        scale = scale.to(values.dtype)[(None,) * (x.ndim - scale.ndim)]
        return dequantize(_codes(values, scale, x.dtype), scale, width, x.dtype)
    group = rounding.group or width
    groups = nn.functional.pad(values, (0, -width % group)).unflatten(-1, (-1, group))
    scales = _own_scales(groups, rounding)
    return dequantize(_codes(groups, scales, x.dtype).flatten(-2)[..., :width], scales.squeeze(-1), group, x.dtype)


@dataclass(frozen=True)
class _Treatment:
    """Of the input, for some outputs of a weight. The module holds the tensors that it needs as buffers."""

    outputs: slice
    rounding: Rounding | None
    buffers: Mapping[str, str]  # their names, by role

    def __call__(self, module: nn.Module, x: Tensor, experts: Tensor | None = None) -> Tensor:
        own = {role: getattr(module, name) for role, name in self.buffers.items()}
        own = own if experts is None else {role: tensor[experts] for role, tensor in own.items()}
        if "order" in own:
            x = x.gather(-1, own["order"].expand_as(x))
        return _rounded(x, self.rounding, own.get("scale")) if self.rounding else x


def _linear_forward(module: nn.Module, forward: Any, treatment: _Treatment, x: Tensor) -> Any:
    return forward(treatment(module, x))


def _experts_forward(
    module: nn.Module,
    treatments: Mapping[str, Sequence[_Treatment]],
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    experts, places = top_k_index.flatten().sort()
    ends = (experts <= torch.arange(module.num_experts, device=experts.device)[:, None]).sum(1, dtype=torch.int32)

    def project(name: str, x: Tensor) -> Tensor:
        matrices = getattr(module, name) if module.is_transposed else getattr(module, name).mT
        pieces = treatments.get(name, [_Treatment(slice(None), None, {})])
        y = torch.cat([grouped_mm(each(module, x, experts), matrices[..., each.outputs], ends) for each in pieces], -1)
        return y + getattr(module, f"{name}_bias")[experts] if module.has_bias else y

    x = hidden_states[places // top_k_index.shape[-1]]
    x = module._apply_gate(project("gate_up_proj", x)) if module.has_gate else module.act_fn(project("up_proj", x))
    y = project("down_proj", x)[places.argsort()].unflatten(0, top_k_index.shape)
    return (y * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


def _needs(layer: Layer) -> dict[str, Recipe]:
    scale, needs = layer.parts.get("input_scale"), {"order": layer.order} if layer.order else {}
    stack = layer.weight(torch.float32).shape[:-2]
    return needs | ({"scale": reshaped(scale, [*stack, 1])} if scale else {})


def _agree(first: Layer, second: Layer, tensors: Mapping[str, Tensor]) -> bool:
    """Layers that have one input, as a gate and an up projection do, mostly treat it alike."""

    def values(layer: Layer) -> list[Tensor]:
        return [tensors[source.key] for recipe in _needs(layer).values() for source, _ in sources_of(recipe)]

    if first.scheme.rounding != second.scheme.rounding or _needs(first).keys() != _needs(second).keys():
        return False
    return all(map(torch.equal, values(first), values(second)))


def _pieces(
    key: str, recipe: Recipe, layers: Sequence[Layer], tensors: Mapping[str, Tensor]
) -> list[tuple[slice, Layer]]:
    """Gives each range of the weight's outputs that needs the input in a form of its own."""
    shapes = [layer.weight(torch.float32).shape for layer in layers]
    if len(layers) > 1 and any(len(shape) != len(recipe.shape) for shape in shapes):
        raise UnsupportedError(
            f"{key} is made of quantized layers of different kinds, which reorder or round their inputs"
        )
    if all(_agree(layers[0], layer, tensors) for layer in layers[1:]):
        return [(slice(None), layers[0])]
    if len(recipe.shape) != 3:
        raise UnsupportedError(f"{key} is made of quantized layers that reorder or round their inputs differently")
    ends = torch.tensor([shape[1] for shape in shapes]).cumsum(0).tolist()
    return [(slice(end - shape[1], end), layer) for end, shape, layer in zip(ends, shapes, layers, strict=True)]


class Adapter:
    """Changes a model's modules, and adds the recipes of their new buffers."""

    def __init__(self, model: nn.Module, recipes: dict[str, Recipe], tensors: Mapping[str, Tensor]) -> None:
        self._model, self._recipes, self._tensors = model, recipes, tensors
        self._of_experts: dict[str, dict[str, list[_Treatment]]] = {}

    def _treatment(self, owner: str, stem: str, outputs: slice, layer: Layer) -> _Treatment:
        buffers = {}
        for role, recipe in _needs(layer).items():
            name = buffers[role] = f"{stem}_{role}"
            dtype = torch.int64 if role == "order" else torch.float32
            self._model.get_submodule(owner).register_buffer(
                name, torch.empty(recipe.shape, dtype=dtype, device="meta")
            )
            self._recipes[f"{owner}.{name}"] = Call("to", [recipe, dtype], recipe.shape)
        return _Treatment(outputs, layer.scheme.rounding, buffers)

    def adapt(self, key: str, layers: Sequence[Layer]) -> None:
        """`layers` are those that make up the weight."""
        if not any(layer.order or layer.scheme.rounding for layer in layers):
            return
        owner, _, leaf = key.rpartition(".")
        module = self._model.get_submodule(owner)
        pieces = _pieces(key, self._recipes[key], layers, self._tensors)
        treatments = [self._treatment(owner, f"{leaf}_input{number}", *piece) for number, piece in enumerate(pieces)]
        if hasattr(module, "has_gate"):
            self._of_experts.setdefault(owner, {})[leaf] = treatments
            module.forward = functools.partial(_experts_forward, module, self._of_experts[owner])
        elif isinstance(module, (nn.Linear, Conv1D)):
            module.forward = functools.partial(_linear_forward, module, module.forward, treatments[0])
        elif not isinstance(module, nn.Embedding) or layers[0].order:
            raise UnsupportedError(f"{key} needs its inputs reordered or rounded, but is in a {type(module).__name__}")
