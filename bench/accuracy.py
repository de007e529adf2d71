"""Checks results against eager PyTorch in a wider type."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

WIDER = {torch.bfloat16: torch.float32, torch.float16: torch.float32, torch.float32: torch.float64}
WIDER |= {torch.float8_e4m3fn: torch.float32}

# An error passes if it is at most this many times eager's own, or at most the floor for the result's type.
EAGER_FACTOR = 2
FLOORS = {torch.float32: 1e-4, torch.float16: 2**-11, torch.bfloat16: 2**-8}

# A gradient is judged only if eager's error is below this, so that zeros fail. Most of them must be.
NOISE, LEAST_JUDGED = 0.4, 0.75


def reference(function: Callable, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Leaves the module and its buffers as they are."""
    tensors = [*inputs, *(function.parameters() if isinstance(function, torch.nn.Module) else ())]
    wider = next(WIDER[tensor.dtype] for tensor in tensors if tensor.is_floating_point())
    widened = copy.deepcopy(function).to(wider) if isinstance(function, torch.nn.Module) else function
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return pytree.tree_leaves(widened(*(x.to(wider) if x.is_floating_point() else x for x in inputs)))


def _errors(result: Tensor, exact: Tensor) -> list[float]:
    """Relative errors in the 2-norm, which sees a small bias, and in the largest entry, which sees one stray."""
    difference = result.to(exact.dtype, copy=True).sub_(exact)
    norm = torch.linalg.vector_norm
    return [(norm(difference, order) / norm(exact, order)).item() for order in (2, torch.inf)]


def compare_gradients(results: Sequence[Tensor], eager: Sequence[Tensor], exact: Sequence[Tensor]) -> dict[str, Any]:
    """Judges each by itself, in the 2-norm."""
    triples = zip(results, eager, exact, strict=True)
    errors = [(_errors(result, want)[0], _errors(own, want)[0]) for result, own, want in triples]
    judged = [(error, own) for error, own in errors if own < NOISE]
    is_right = len(judged) >= LEAST_JUDGED * len(errors) and all(result.isfinite().all() for result in results)
    is_right &= all(error <= max(EAGER_FACTOR * own, FLOORS[torch.bfloat16]) for error, own in judged)
    worst, eager_worst = (max(column) for column in zip(*judged or errors, strict=True))
    return {"correct": is_right, "error": worst, "eager_error": eager_worst}


def compare(results: Any, eager_results: Any, exact_results: Sequence[Tensor]) -> dict[str, Any]:
    is_right, worst, eager_worst = True, 0.0, 0.0
    leaves = pytree.tree_leaves(results), pytree.tree_leaves(eager_results), exact_results
    for result, eager, exact in zip(*leaves, strict=True):
        if (result.shape, result.dtype) != (eager.shape, eager.dtype):
            raise ValueError(f"got {result.dtype} {result.shape} where eager gives {eager.dtype} {eager.shape}")
        errors, eager_errors = _errors(result, exact), _errors(eager, exact)
        limits = [max(EAGER_FACTOR * error, FLOORS[result.dtype]) for error in eager_errors]
        is_right &= all(error <= limit for error, limit in zip(errors, limits, strict=True))
        worst, eager_worst = max(errors[0], worst), max(eager_errors[0], eager_worst)
    return {"correct": is_right, "error": worst, "eager_error": eager_worst}
