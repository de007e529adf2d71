"""Spares PyTorch work that makes no difference to a trace."""

import contextlib
import functools
import gc
from collections.abc import Iterator
from unittest import mock

import torch._export.utils
from torch.fx._lazy_graph_module import _use_lazy_graph_module
from torch.fx.experimental import proxy_tensor

from . import repeats


@contextlib.contextmanager
def reduced() -> Iterator[None]:
    """Tracing makes millions of objects that stay alive, which the garbage collector would search again and again.
    And FX would generate Python code after every pass, for graphs that are never called. It would also
    note whether each tensor is contiguous, which ties the trace to the answer: a crop must never be the whole, and a
    size never 1. And it would load all composite operators again for each namespace that it searches for them."""
    load = functools.cache(torch._export.utils._materialize_cpp_cia_ops)
    describe = functools.partial(proxy_tensor._extract_tensor_metadata, include_contiguity=False)
    collects = gc.isenabled()
    gc.disable()
    try:
        with (
            _use_lazy_graph_module(True),
            mock.patch.object(proxy_tensor, "_extract_tensor_metadata", describe),
            mock.patch.object(torch._export.utils, "_materialize_cpp_cia_ops", load),
            repeats.remembered(),
        ):
            yield
    finally:
        if collects:
            gc.enable()
