"""Loops and conditions on each target. On the GPU they must run as conditional nodes, and also without."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

SOURCE = """
state seen: i64[200]
export def collatz(start: i64[]) -> (steps) {
    _, steps, log = while_loop(
        lambda n, i, log: n != 1,
        lambda n, i, s: (cond(n % 2 == 0, lambda n: n // 2, lambda n: 3 * n + 1, (n,)), i + 1, index_put(s, [i], n)),
        (start, zeros([], dtype=i64), seen),
    )
    seen = log
    return steps
}
"""


@pytest.fixture(
    params=[
        ("cpu", "1"),
        ("cuda-sim", "1"),
        *(pytest.param(("cuda", graphs), marks=pytest.mark.gpu) for graphs in "02"),
    ],
    ids="-".join,
)
def run(build, request):
    target, graphs = request.param

    def run_from(start, **options):
        save_file({"start": np.array(start)}, "in.safetensors")
        words = ("--input", "in.safetensors", "--repeat", 3, "--save-state", "state.safetensors")
        return build(SOURCE, target=target).run(*words, env={"TG_GRAPHS": graphs}, **options)

    return run_from


def test_a_loop_runs_no_round_or_many(run):
    assert run(1).endswith("tensor(0)\n")
    assert run(27).endswith("tensor(111)\n")
    assert load_file("state.safetensors")["seen"][:5].tolist() == [27, 82, 41, 124, 62]


def test_a_fault_ends_an_endless_loop(run):
    assert "index 200 is out of range for an axis of size 200" in run(0, status=1)
