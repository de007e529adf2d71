"""On two ranks, each collective batches as a loop would, and its derivatives agree with finite differences."""

import torch
from launchers import needs_mpi
from numeric.program import command, save
from safetensors.torch import load_file

SOURCE = """
const STEP = 1e-6
const COLLECTIVES = [
    all_reduce, lambda x: all_reduce(x, "prod"), lambda x: all_reduce(x, "max"), lambda x: broadcast(x, 1),
    lambda x: reduce(x, 1, "avg"), lambda x: all_gather(x, 1), reduce_scatter, lambda x: all_to_all(x, 1, 0),
]

def pairs(f, x, v) {
    slope = (f(x + STEP * v) - f(x - STEP * v)) / (2 * STEP)
    y, backward = vjp(f, x)
    return [
        [vmap(f)(stack([x, v, x * v])), stack([y, f(v), f(x * v)])],
        [jvp(f, (x,), (v,))[1], slope],
        [all_reduce((backward(cos(y))[0] * v).sum()), all_reduce((cos(y) * slope).sum())],
    ]
}

export def main(x: f64[2, 4], v: f64[2, 4]) { return [pairs(f, x, v) for f in COLLECTIVES] }
"""
PAIRS = 24


@needs_mpi
def test_batching_and_derivatives(tmp_path):
    torch.manual_seed(0)
    (tmp_path / "program.tg").write_text(SOURCE)
    for rank in range(2):
        save({name: torch.randn(2, 4, dtype=torch.float64) for name in "xv"}, tmp_path / f"in{rank}.safetensors")
    command("tgc", "build", tmp_path / "program.tg", "-o", tmp_path / "program", "--target", "cpu", "--world-size", "2")
    files = ["--input", tmp_path / "in{rank}.safetensors", "--output", tmp_path / "out{rank}.safetensors"]
    command(tmp_path / "program", "--nproc", "2", *files)
    for rank in range(2):
        found = load_file(tmp_path / f"out{rank}.safetensors")
        for pair in range(PAIRS):
            torch.testing.assert_close(found[f"out{2 * pair}"], found[f"out{2 * pair + 1}"], rtol=1e-6, atol=1e-7)
