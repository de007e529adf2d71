"""What the process of one workload does: prepare beside the others, then take its times alone."""

import gc
import signal
import time
from collections.abc import Callable, Sequence
from typing import Any

import accuracy
import tgc
import timing
import torch
from pool import Link
from sweep import SWEEP
from tgc.capture import capture
from torch.utils import _pytree as pytree
from workloads import WORKLOADS

EVERYTHING = WORKLOADS | SWEEP
HANG_SECONDS = 20  # a first call that takes longer ends its process, with the status of SIGALRM


def _bytes(tensors: Any) -> int:
    return sum(tensor.nbytes for tensor in pytree.tree_leaves(tensors))


def source_text(name: str) -> str:
    """The program that `tgc.compile` would build on a GPU, from a model that has no values."""
    module, inputs = EVERYTHING[name].make("meta")
    return capture(module, inputs, None, EVERYTHING[name].dynamic_shapes, in_process=True).text


def describe_machine(link: Link, device: str) -> None:
    link.report(torch=torch.__version__)
    if device == "cuda":
        link.report(device=torch.cuda.get_device_name())
        link.wait_for_turn()
        link.report(ceiling_bytes_per_us=timing.streaming_ceiling())
    else:
        link.report(device=f"CPU, {torch.get_num_threads()} threads")


class _Measurement:
    def __init__(self, link: Link, name: str, device: str) -> None:
        self.link, self.workload, self.is_gpu = link, EVERYTHING[name], device == "cuda"
        self.module, self.inputs = self.workload.make(device)
        self.resident = _bytes([self.inputs, [*self.module.parameters()], [*self.module.buffers()]])

    def build(self) -> tgc.Compiled:
        """The two halves of `tgc.compile`, timed apart."""
        start = time.perf_counter()
        program = capture(self.module, self.inputs, None, self.workload.dynamic_shapes, in_process=True)
        captured = time.perf_counter()
        compiled = tgc.Compiled(program, "auto")
        self.link.report(export_s=captured - start, build_s=time.perf_counter() - captured)
        return compiled

    def check(self, compiled: tgc.Compiled) -> None:
        eager = self.workload.stand_in or self.module
        with self.link.much_memory():
            exact = accuracy.reference(eager, self.inputs)
            signal.alarm(HANG_SECONDS)
            results = compiled(*self.inputs)  # before eager, which could put right a buffer that tgc failed to write
            compiled.synchronize()
            signal.alarm(0)
            self.link.report(bytes=_bytes([self.inputs, results]))
            self.link.report(**accuracy.compare(results, eager(*self.inputs), exact))
            del exact, results
            self.release()

    def release(self) -> None:
        gc.collect()
        if self.is_gpu:
            torch.cuda.empty_cache()

    def torch_compile(self) -> Callable:
        """Inductor compiles beside the other processes, but tunes its kernels on their first run, so alone."""

        def inductor_then_wait(graph: torch.fx.GraphModule, examples: Sequence[torch.Tensor]) -> Callable:
            function = torch._dynamo.lookup_backend("inductor")(graph, examples)
            self.link.report(compiled_build_s=time.perf_counter() - start)
            self.wait_for_turn()
            return function

        start = time.perf_counter()
        compiled = torch.compile(self.module, backend=inductor_then_wait, dynamic=False, fullgraph=True)
        compiled(*self.inputs)
        return compiled

    def wait_for_turn(self) -> None:
        if self.is_gpu:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
        self.link.wait_for_turn()

    def time(self, label: str, function: Callable) -> int:
        """Gives the peak of memory, as far as PyTorch's allocator sees it."""
        stopwatch = timing.gpu_time if self.is_gpu else timing.cpu_time
        self.link.report(**{f"{label}_us": stopwatch(lambda: function(*self.inputs))})
        if not self.is_gpu:
            return 0
        peak = self.resident + timing.transient_bytes(lambda: function(*self.inputs))
        self.link.report(**{f"{label}_peak_bytes": peak})
        return peak


@torch.no_grad()
def measure(link: Link, name: str, device: str, peers: Sequence[str], profile: bool) -> None:
    torch.manual_seed(0)
    run = _Measurement(link, name, device)
    compiled = run.build()
    run.check(compiled)
    try:
        if "compiled" in peers:
            run.time("compiled", run.torch_compile())
    except torch._dynamo.exc.TorchDynamoException as error:
        link.report(failure=f"torch.compile failed: {error}")
    run.wait_for_turn()
    if "eager" in peers and not run.workload.stand_in:
        run.time("eager", run.module)
    peak = run.time("tgc", compiled)
    compiled.synchronize()
    if profile:
        link.report(kernels=timing.kernel_times(lambda: compiled(*run.inputs)))
    if run.is_gpu:
        # tgc's workspace and derived weights come from the driver, so they show in what freeing them gives back.
        run.release()
        free = torch.cuda.mem_get_info()[0]
        del compiled
        link.report(tgc_peak_bytes=peak + torch.cuda.mem_get_info()[0] - free)
