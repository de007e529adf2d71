"""A model that is built and loaded, and is called as the original is."""

from typing import Any

import torch
from torch.utils import _pytree as pytree

from . import toolchain
from .errors import ArgumentError, UnsupportedError
from .library import Library
from .objects import rebuild
from .program import Program
from .runner import Runner

TARGETS = ("auto", "cuda", "cuda-sim", "cpu")
HOPPER = (9, 0)


def check_target(target: str) -> None:
    if target not in TARGETS:
        raise ValueError(f"the target must be one of {', '.join(TARGETS)}, not {target!r}")


def _choose_device(program: Program, target: str) -> torch.device:
    """`auto` runs the model where its tensors are."""
    gpus = {device for device in program.devices if device.type != "cpu"}
    if len(gpus) > 1 or any(device.type != "cuda" for device in gpus):
        listed = ", ".join(sorted(map(str, gpus)))
        raise UnsupportedError(f"the model's tensors must be on the CPU or on one CUDA device, but are on {listed}")
    if target in ("cpu", "cuda-sim") or (target == "auto" and not gpus):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise UnsupportedError("the target cuda needs a GPU, and PyTorch finds none")
    return gpus.pop() if gpus else torch.device("cuda", torch.cuda.current_device())


def build(program: Program, target: str) -> tuple[Library, torch.device]:
    device = _choose_device(program, target)
    options = ["--target", device.type if target == "auto" else target]
    # The compiler looks at the first GPU by itself.
    if device.index and (capability := torch.cuda.get_device_capability(device)) != torch.cuda.get_device_capability(0):
        options += ["--arch", "sm_90a" if capability == HOPPER else "sm_80"]
    if program.world_size:
        options += ["--world-size", str(program.world_size)]
    with toolchain.shared_library(program.text, options) as path:
        return Library(path), device


class Compiled:
    """What `tgc.compile` returns."""

    def __init__(self, program: Program, target: str) -> None:
        self._program = program
        self._stored = [stored.tensor for stored in program.stored]
        self._runner = Runner(program, *build(program, target), self._stored)
        args, kwargs = program.in_spec.children()
        self._keywords = list(kwargs.context)
        is_flat = not self._keywords and all(child.is_leaf() for child in args.children())
        self._flat_count = args.num_children if is_flat else None

    @property
    def source(self) -> str:
        """The .tg text that was built. Faults at run time refer to its lines."""
        return self._program.text

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves = args if len(args) == self._flat_count and not kwargs else self._flatten(args, kwargs)
        return rebuild(self._runner(leaves, self._stored), self._program.out_spec)

    def synchronize(self) -> None:
        """Waits for all earlier calls, and raises the fault of any, such as an index out of range."""
        self._runner.wait()

    def _flatten(self, args: tuple, kwargs: dict[str, Any]) -> list[Any]:
        count = self._program.in_spec.child(0).num_children
        if len(args) != count or kwargs.keys() != set(self._keywords):
            raise ArgumentError(
                f"the model was compiled for {count} positional arguments and the keywords {self._keywords}, "
                f"but got {len(args)} and {list(kwargs)}"
            )
        return _leaves((args, kwargs), self._program.in_spec)


def _leaves(value: Any, spec: pytree.TreeSpec) -> list[Any]:
    """Flattens by the example's structure. The order of a dictionary's keys does not matter."""
    if spec.is_leaf():
        return [value]
    children = None
    if spec.type is dict and isinstance(value, dict):
        children = [value[key] for key in spec.context] if value.keys() == set(spec.context) else None
    elif spec.type in (list, tuple) and isinstance(value, (list, tuple)):
        children = list(value)
    elif pytree._get_node_type(value) is spec.type:
        children, context = pytree.SUPPORTED_NODES[spec.type].flatten_fn(value)
        children = children if context == spec.context else None
    if children is None or len(children) != spec.num_children:
        expected = (
            pytree.tree_unflatten([...] * spec.num_leaves, spec) if spec.type in (dict, list, tuple) else spec.type
        )
        raise ArgumentError(f"an argument is nested differently from the example, which had {expected}")
    return [leaf for child, part in zip(children, spec.children(), strict=True) for leaf in _leaves(child, part)]
