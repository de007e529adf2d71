"""What the process of one workload does: prepare beside the others, then take its times alone."""

import abc
import contextlib
import copy
import functools
import gc
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import accuracy
import tgc
import timing
import torch
import torch._inductor.config
import training
from pool import Link
from published import LOSSES, PUBLISHED
from sweep import SWEEP
from tgc.capture.source import capture
from tgc.options import Options
from tgc.translate.translator import program_of
from torch.utils import _pytree as pytree
from workloads import MODELS, WORKLOADS
from zoo import ZOO

EVERYTHING = PUBLISHED | LOSSES | WORKLOADS | SWEEP | ZOO
WHOLE_MODELS = PUBLISHED | MODELS | ZOO
INDUCTOR_MODES = ("compiled", "freezing")
HANG_SECONDS = 20  # a first call that takes longer ends its process, with the status of SIGALRM


def _bytes(tensors: Any) -> int:
    return sum(tensor.nbytes for tensor in pytree.tree_leaves(tensors))


def source_text(name: str) -> str:
    """The program that `tgc.compile(freeze=True)` would build on a GPU, from a model that has no values."""
    module, inputs = EVERYTHING[name].make("meta")
    captured = capture(module, inputs, None, EVERYTHING[name].dynamic_shapes)
    return program_of(captured.trace, True, captured.dim_names).text


def describe_machine(link: Link, device: str) -> Iterator[None]:
    link.report(torch=torch.__version__)
    if device == "cuda":
        link.report(device=torch.cuda.get_device_name())
        yield
        link.report(ceiling_bytes_per_us=timing.streaming_ceiling())
    else:
        link.report(device=f"CPU, {torch.get_num_threads()} threads")


@contextlib.contextmanager
def _not_hanging() -> Iterator[None]:
    signal.alarm(HANG_SECONDS)
    try:
        yield
    finally:
        signal.alarm(0)


class _NotYetError(Exception):
    """Stops the call that made torch.compile compile, before its kernels run."""


class _Measurement(abc.ABC):
    inputs: Sequence[torch.Tensor]
    resident: int  # the bytes that stay between calls
    copied = 0  # those among them that tgc has its own copy of, and does not need
    eager: Callable | None

    def __init__(self, link: Link, device: str) -> None:
        self.link, self.is_gpu = link, device == "cuda"
        self.arch: str | None = None
        self.has_turn = False
        self.milliseconds = timing.MEASURE_MS

    @abc.abstractmethod
    def build(self) -> Any:
        """Gives tgc's function, which also has `synchronize`."""

    @abc.abstractmethod
    def check(self, compiled: Any) -> dict[str, Any]:
        """Gives the findings of `accuracy.compare`."""

    @abc.abstractmethod
    def with_compiler(self, compiler: Callable) -> Callable:
        """The eager function, with `compiler` applied to what users give torch.compile."""

    def release(self) -> None:
        gc.collect()
        if self.is_gpu:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()

    def torch_compile(self, label: str) -> Callable:
        """Inductor compiles beside the other processes, but tunes its kernels on their first run, so alone."""

        def inductor(graph: torch.fx.GraphModule, examples: Sequence[torch.Tensor]) -> Callable:
            function = torch._dynamo.lookup_backend("inductor")(graph, examples)

            def run_in_turn(*arguments: torch.Tensor) -> Any:
                if not self.has_turn:
                    raise _NotYetError
                return function(*arguments)

            return run_in_turn

        start = time.perf_counter()
        torch._dynamo.config.recompile_limit = len(INDUCTOR_MODES) * len(
            EVERYTHING
        )  # many workloads share one `forward`
        compiled = self.with_compiler(torch.compile(backend=inductor, dynamic=False, fullgraph=True))
        with contextlib.suppress(_NotYetError), torch._inductor.config.patch(freezing=label == "freezing"):
            compiled(*self.inputs)
        self.link.report(**{f"{label}_build_s": time.perf_counter() - start})
        return compiled

    def time(self, label: str, function: Callable) -> int:
        """Gives the peak of memory, as far as PyTorch's allocator sees it."""
        stopwatch = (
            functools.partial(timing.gpu_time, duration_ms=self.milliseconds) if self.is_gpu else timing.cpu_time
        )
        self.link.report(**{f"{label}_us": stopwatch(lambda: function(*self.inputs))})
        if not self.is_gpu:
            return 0
        peak = self.resident + timing.transient_bytes(lambda: function(*self.inputs))
        self.link.report(**{f"{label}_peak_bytes": peak})
        return peak


class _Inference(_Measurement):
    def __init__(self, link: Link, name: str, device: str) -> None:
        super().__init__(link, device)
        self.workload = EVERYTHING[name]
        self.module, self.inputs = self.workload.make(device)
        self.resident = _bytes([self.inputs, [*self.module.parameters()], [*self.module.buffers()]])
        self.copied = _bytes([*self.module.parameters()])
        self.milliseconds = timing.BRIEF_MS if name in SWEEP else timing.MEASURE_MS
        self.eager = None if self.workload.stand_in else self.module

    def build(self) -> tgc.Compiled:
        """The two halves of `tgc.compile(freeze=True)`, timed apart."""
        start = time.perf_counter()
        captured = capture(self.module, self.inputs, None, self.workload.dynamic_shapes)
        middle = time.perf_counter()
        compiled = tgc.Compiled(captured, Options(arch=self.arch), is_frozen=True)
        self.link.report(export_s=middle - start, build_s=time.perf_counter() - middle)
        return compiled

    def check(self, compiled: tgc.Compiled) -> dict[str, Any]:
        eager = self.workload.stand_in or self.module
        exact = accuracy.reference(eager, self.inputs)
        with _not_hanging():
            results = compiled(*self.inputs)  # before eager, which could put right a buffer that tgc failed to write
            compiled.synchronize()
        self.link.report(bytes=_bytes([self.inputs, results]))
        return accuracy.compare(results, eager(*self.inputs), exact)

    def with_compiler(self, compiler: Callable) -> Callable:
        return compiler(self.module)


class _Training(_Measurement):
    def __init__(self, link: Link, device: str) -> None:
        super().__init__(link, device)
        self.model, self.inputs = training.make(device)
        self.resident = _bytes([self.inputs, [*self.model.parameters()] * (1 + len(training.MOMENTS))])
        self.eager = self.step = training.TorchStep(self.model)

    def build(self) -> training.TgcStep:
        start = time.perf_counter()
        compiled = training.TgcStep(self.model, self.arch)
        self.link.report(build_s=time.perf_counter() - start)
        return compiled

    def check(self, compiled: training.TgcStep) -> dict[str, Any]:
        exact = training.two_steps(training.TorchStep(copy.deepcopy(self.model), is_narrow=False), *self.inputs)
        with _not_hanging():
            results = training.two_steps(compiled, *self.inputs)
            compiled.synchronize()
        return accuracy.compare(results, training.two_steps(self.step, *self.inputs), exact)

    def with_compiler(self, compiler: Callable) -> Callable:
        step = copy.copy(self.step)
        step.loss = compiler(step.loss)
        return step


class _Gradients(_Measurement):
    """The forward and backward passes of a published model."""

    def __init__(self, link: Link, name: str, device: str) -> None:
        super().__init__(link, device)
        module, self.inputs = LOSSES[name].make(device)
        self.module = module.train()
        self.resident = _bytes([self.inputs, [*module.parameters()], [*module.buffers()]])
        self.eager = training.Gradients(module)

    def build(self) -> training.Gradients:
        start = time.perf_counter()
        compiled = self.with_compiler(
            torch.compile(backend="tgc", dynamic=False, fullgraph=True, options={"arch": self.arch})
        )
        compiled(*self.inputs)
        self.link.report(build_s=time.perf_counter() - start)
        return compiled

    def check(self, compiled: training.Gradients) -> dict[str, Any]:
        """Without its dropout a model is compiled again. What is timed must then at least be finite."""
        is_finite = all(each.isfinite().all() for each in compiled(*self.inputs))
        with training.steadied(self.module):
            results, eager = compiled.by_layer(*self.inputs), training.Gradients(self.module).by_layer(*self.inputs)
            with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                exact = training.Gradients(self.module, is_narrow=False).by_layer(*self.inputs)
        found = accuracy.compare_gradients(results, eager, exact)
        return found | {"correct": found["correct"] and is_finite}

    def with_compiler(self, compiler: Callable) -> training.Gradients:
        return training.Gradients(compiler(self.module))


def _measurement(link: Link, name: str, device: str) -> _Measurement:
    if name == training.NAME:
        return _Training(link, device)
    return (_Gradients if name in LOSSES else _Inference)(link, name, device)


@torch.no_grad()
def measure(
    link: Link, name: str, device: str, peers: Sequence[str], profile: bool, arch: str | None = None
) -> Iterator[None]:
    torch.manual_seed(0)
    torch._functorch.config.force_non_lazy_backward_lowering = True  # so that it compiles before its turn
    run = _measurement(link, name, device)
    run.arch = arch
    compiled = run.build()
    others: dict[str, Callable] = {}
    if isinstance(run, _Inference) and name in WHOLE_MODELS:
        others["live"] = tgc.compile(run.module, run.inputs, arch=arch)
    with link.much_memory():
        findings = [run.check(each) for each in (compiled, *others.values())]
        link.report(**max(findings, key=lambda found: (not found["correct"], found["error"])))
        run.release()
    try:
        for mode in INDUCTOR_MODES if name in WHOLE_MODELS else INDUCTOR_MODES[:1]:
            if mode in peers and (name not in EVERYTHING or EVERYTHING[name].is_compilable):
                others[mode] = run.torch_compile(mode)
    except torch._dynamo.exc.TorchDynamoException as error:
        link.report(failure=f"torch.compile failed: {error}")
    run.release()
    yield
    run.has_turn = True
    for label, function in others.items():
        run.time(label, function)
    if "eager" in peers and run.eager is not None:
        run.time("eager", run.eager)
    peak = run.time("tgc", compiled)
    compiled.synchronize()
    if profile:
        link.report(kernels=timing.kernel_times(lambda: compiled(*run.inputs)))
    if run.is_gpu:
        # tgc's weights are copies that come from the driver, so they show in what freeing them gives back.
        run.release()
        free = torch.cuda.mem_get_info()[0]
        del compiled
        link.report(tgc_peak_bytes=peak - run.copied + torch.cuda.mem_get_info()[0] - free)
