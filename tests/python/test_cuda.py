"""What only a real driver shows: memory over many calls, and side streams in the caller's CUDA graph."""

import gc
import itertools
import resource
import statistics
from pathlib import Path

import pytest
import tgc
import torch
from torch import nn
from torch.export import Dim

from .checks import assert_same

pytestmark = pytest.mark.gpu

MOST_ROWS = 200  # more sizes than a context keeps layouts or graphs for
REPEATS = 5  # of each size, so that it is captured and replayed
CALLS_A_ROUND = MOST_ROWS * REPEATS


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.towers = nn.ModuleList(
            nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64), nn.Softmax(dim=1)) for _ in range(3)
        )

    def forward(self, x):
        return torch.cat([tower(x[index]) for index, tower in enumerate(self.towers)], dim=1)


@pytest.fixture(scope="module")
def towers():
    model = Towers().cuda().requires_grad_(False)
    shapes = [{1: Dim("rows", min=1, max=MOST_ROWS)}]
    return model, tgc.compile(model, (torch.randn(3, 8, 64, device="cuda"),), dynamic_shapes=shapes)


def bytes_in_use():
    """By this process on the host, and by all on the device."""
    torch.cuda.synchronize()
    gc.collect()
    free, total = torch.cuda.mem_get_info()
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize(), total - free


@pytest.mark.alone
def test_memory_is_flat_over_10000_calls(towers):
    model, compiled = towers
    inputs = [torch.randn(3, rows, 64, device="cuda") for rows in range(1, MOST_ROWS + 1)]
    uses = []
    for _ in range(1 + 10_000 // CALLS_A_ROUND):
        for x in inputs:
            for _ in range(REPEATS):
                compiled(x)
        uses.append(bytes_in_use())
    host, device = zip(*uses, strict=True)
    print(f"host {host[0]} to {host[-1]} bytes, device {device[0]} to {device[-1]}")
    assert host[-1] - host[0] < 1 << 20
    # Other processes may come and go on the device, but a leak shows in every round.
    assert statistics.median(after - before for before, after in itertools.pairwise(device)) <= 0
    assert_same(compiled(inputs[-1]), model(inputs[-1]))


def test_branches_run_in_the_callers_graph(towers):
    model, compiled = towers
    x = torch.randn(3, 50, 64, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = compiled(x * 2) + 1
    for _ in range(20):
        x.normal_()
        graph.replay()
        assert_same(result, model(x * 2) + 1)
        assert_same(compiled(x), model(x))
