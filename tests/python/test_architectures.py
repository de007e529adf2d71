"""Whole models match eager."""

import copy

import pytest
import tgc
import torch
from tgc.objects import open_objects
from torch.utils import _pytree as pytree

from .architectures import FULL, OTHERS, PRETRAINED, PUBLISHED, SMALL
from .checks import assert_accurate, device_of

IN_CI = ["minilm", "whisper", "t5"]


def tensors_in(result):
    """A cache of keys and values is a plain object."""
    leaves = pytree.tree_leaves(open_objects(result), is_leaf=lambda value: isinstance(value, torch.Tensor))
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.is_floating_point() and leaf.numel()]


def converted(kwargs, device, dtype):
    return {key: x.to(device, dtype if x.is_floating_point() else x.dtype) for key, x in kwargs.items()}


@torch.no_grad()
def check(architecture, size, target, dtype=torch.float32):
    device = device_of(target)
    with torch.device(device):
        wide = architecture.make(size)
    model = wide if dtype == torch.float32 else copy.deepcopy(wide).to(dtype)
    calls = architecture.inputs(size)
    compiled = tgc.compile(model, (), target, architecture.dynamic_shapes, kwargs=converted(calls[0], device, dtype))
    for call in calls:
        kwargs = converted(call, device, dtype)
        result, expected = compiled(**kwargs), model(**kwargs)
        assert type(result) is type(expected)
        eager = tensors_in(expected)
        exact = eager if model is wide else tensors_in(wide(**converted(kwargs, device, torch.float32)))
        assert eager
        for tensors in zip(tensors_in(result), eager, exact, strict=True):
            assert_accurate(*tensors)


@pytest.mark.parametrize("name", PUBLISHED | OTHERS)
def test_small(name, target, request):
    if name not in IN_CI:
        request.getfixturevalue("exhaustive")
    check((PUBLISHED | OTHERS)[name], SMALL, target)


@pytest.mark.parametrize("name", PUBLISHED)
def test_pretrained(name, exhaustive):
    check(PUBLISHED[name], PRETRAINED, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["f32", "bf16"])
@pytest.mark.parametrize("name", PUBLISHED)
def test_full_size(name, dtype):
    check(PUBLISHED[name], FULL, "cuda", dtype)
