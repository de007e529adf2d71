"""Stopwatches. Times are medians in microseconds."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable

import torch

MEASURE_MS, BRIEF_MS = 150, 60
WARM_UP_SHARE = 1 / 6
ESTIMATE_RUNS = 5
FLUSH_BYTES = 256 << 20  # several times the L2 cache
STREAM_ELEMENTS = 1 << 27
CPU_SECONDS, CPU_LEAST_RUNS = 2.0, 5
PROFILE_RUNS = 5

Call = Callable[[], object]


def _replay_times_ms(graph: torch.cuda.CUDAGraph, flush: torch.Tensor, count: int) -> tuple[list[float], float]:
    """The time of each replay, and of all of them with their flushes."""
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
    origin = torch.cuda.Event(enable_timing=True)
    origin.record()
    for start, end in events:
        flush.zero_()
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) for start, end in events], origin.elapsed_time(events[-1][1])


def gpu_time(call: Call, duration_ms: float = MEASURE_MS) -> float:
    """Replays the call from a CUDA graph, so that Python's overhead is not counted, with L2 flushed each time."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            call()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    flush = torch.zeros(FLUSH_BYTES // 4, dtype=torch.int32, device="cuda")
    graph.replay()
    torch.cuda.synchronize()
    estimate = _replay_times_ms(graph, flush, ESTIMATE_RUNS)[1] / ESTIMATE_RUNS
    for _ in range(max(1, int(WARM_UP_SHARE * duration_ms / estimate))):
        graph.replay()
    return 1000 * statistics.median(_replay_times_ms(graph, flush, max(1, int(duration_ms / estimate)))[0])


def cpu_time(call: Call) -> float:
    call()
    times: list[float] = []
    while sum(times) < CPU_SECONDS or len(times) < CPU_LEAST_RUNS:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times)


def streaming_ceiling() -> float:
    """Bytes a microsecond, read and written, of a pointwise operator on a large tensor."""
    source = torch.randn(STREAM_ELEMENTS, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / gpu_time(lambda: torch.add(source, 1, out=target))


def transient_bytes(call: Call) -> int:
    """The most that one call takes from PyTorch's allocator, its results included."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    call()
    return torch.cuda.max_memory_allocated() - before


def kernel_times(call: Call) -> list[tuple[str, float, float]]:
    """For each kernel, slowest first: its name, its launches in a call, and their total time."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(PROFILE_RUNS):
            call()
        torch.cuda.synchronize()
    times = defaultdict(list)
    for event in profile.events():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            times[event.name].append(event.time_range.elapsed_us())
    rows = [(name, len(each) / PROFILE_RUNS, sum(each) / PROFILE_RUNS) for name, each in times.items()]
    return sorted(rows, key=lambda row: -row[2])


def is_usable() -> bool:
    """A kernel's fault spoils the whole CUDA context."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True
