"""Recurrent layers: as one kernel where the weights fit a cluster, and else as an unrolled loop."""

from itertools import product

import pytest

from numeric.batch import Batch
from numeric.case import Dim, close, tensor
from numeric.program import command
from numeric.test_table import report

BUILDS = [("cpu", "x86-64-v3"), *product(("cuda-sim", "cuda"), ("sm_90a", "sm_80"))]
pytestmark = pytest.mark.parametrize(
    ("target", "arch"), [pytest.param(*build, marks=[pytest.mark.gpu] * (build[0] == "cuda")) for build in BUILDS]
)
GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1}


def layer(kind, dtype, steps, batch, units, both_ways=False):
    """One layer with biases. Both directions have the same weights."""
    size, bound = GATES[kind] * units, (-(units**-0.5), units**-0.5)
    operands = {
        "x": tensor(dtype, steps, batch, 8),
        "h": tensor(dtype, 1 + both_ways, batch, units, data=(-1, 1)),
        "w": tensor(dtype, size, 8, data=(-0.3, 0.3)),
        "u": tensor(dtype, size, units, data=bound),
        "b": tensor(dtype, size, data=bound),
    }
    states = "[h, -h]" if kind == "lstm" else "h"
    call = f"{kind}(x, {states}, [w, u, b, -b] * {1 + both_ways}, True, 1, 0.0, False, {both_ways}, False)"
    return close(f"aten.{call}", call, **operands)


def count_recurrences(cases, target, arch, folder):
    report(Batch(cases).faults(folder, target, "--arch", arch))
    explained = command("tgc", "explain", folder / "program.tg", "--target", target, "--arch", arch)
    return explained.count(" recurrence, ")


def test_small_layers(target, arch, tmp_path):
    steps, batch = Dim(1, 99, (5, 1)), Dim(1, 40, (11, 2))
    cases = [
        layer("lstm", "f16", steps, batch, 70),
        layer("gru", "bf16", 4, 3, 24, both_ways=True),
        layer("rnn_tanh", "f16", 37, 1, 9),
        layer("gru", "f32", steps, batch, 67),
    ]
    found = count_recurrences(cases, target, arch, tmp_path)
    assert found == 0 if target == "cpu" else found >= len(cases)


def test_weights_in_shared_memory(target, arch, tmp_path):
    if arch != "sm_90a":
        pytest.skip("only a cluster holds so many weights")
    cases = [layer("lstm", "f16", 4, 3, 512), layer("lstm", "f32", 3, 5, 256)]
    assert count_recurrences(cases, target, arch, tmp_path) == len(cases)


def test_layers_that_stay_loops(target, arch, tmp_path):
    cases = [
        layer("gru", "f64", 35, 2, 5, both_ways=True),
        layer("rnn_tanh", "f64", 32, 2, 5),
        layer("lstm", "f64", 3, 2, 5),
    ]
    assert count_recurrences(cases, target, arch, tmp_path) == 0


def test_a_large_batch_stays_a_loop(target, arch, tmp_path):
    source = tmp_path / "program.tg"
    source.write_text("""const B = 1
        export def main(x: f32[3, B, 96], w: f32[96, 96]) -> (y) {
            return scan(lambda h, row: (tanh(h @ w + row), h), x[0], x)[1]
        }""")
    for batch in (16, 65536):
        explained = command("tgc", "explain", source, "--target", target, "--arch", arch, "-D", f"B={batch}")
        assert (" recurrence, " in explained) == (batch == 16 and target != "cpu")
