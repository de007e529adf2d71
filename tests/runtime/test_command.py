"""The options of a compiled executable."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

SOURCE = """dim B in 1..64
weight table: f32[10, 4]
state calls: i64[]
export def forward(ids: i64[B]) -> (y: f32[B, 4], n: i64[]) {
    calls = calls + 1
    return table[ids], calls
}
export def roots(x: f32[B, 64]) -> (y) {
    a = x @ x.t()
    b = sqrt(a) @ x
    return b @ x.t()
}
"""
TARGETS = ["cpu", "cuda-sim", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(params=TARGETS)
def model(build, request):
    return build(SOURCE, target=request.param)


def results(model, *words):
    model.run(*words, "--output", "out.safetensors")
    return load_file("out.safetensors")


def test_describe(model):
    lines = model.run("--describe").splitlines()
    assert lines[1:4] == ["dim B in 1..64", "weight table: f32[10, 4]", "state calls: i64[]"]
    assert lines[4] == "export def forward(ids: i64[B]) -> (y: f32[B, 4], n: i64[])"


def test_random_depends_on_the_seed_alone(model, build):
    first = results(model, "--random", "--dim", "B=5")["y"]
    assert first.shape == (5, 4)
    assert np.array_equal(first, results(build(SOURCE), "--random", "--dim=B=5")["y"])
    assert not np.array_equal(first, results(model, "--random", "--dim", "B=5", "--seed", "1")["y"])


def test_state_is_carried_saved_and_loaded(model):
    assert results(model, "--random", "--repeat", "3", "--save-state", "s{rank}.safetensors")["n"] == 3
    assert results(model, "--random", "--weights", "s0.safetensors")["n"] == 4


def test_an_index_out_of_range_names_its_line(model):
    save_file({"ids": np.array([3, 10])}, "in.safetensors")
    errors = model.run("--random", "--input", "in.safetensors", "--output", "out.safetensors", status=1)
    assert re.search(r"model.tg:6:\d+: index 10 is out of range for an axis of size 10\n +return table\[ids\]", errors)
    assert not Path("out.safetensors").exists()


def test_check_nan_names_the_first_kernel(model):
    errors = model.run("roots", "--random", "--check-nan", status=1)
    assert re.search(r"kernel \w+ \(.*model.tg:10.*\) is the first that makes a NaN\n  it wrote", errors)
    assert "model.tg:11" not in errors
    np.save("x.npy", np.ones((3, 64)))
    assert results(model, "roots", "--random", "--input", "x.npy", "--check-nan")["y"][0, 0] == 8 * 3 * 64


def test_bench_and_profile(model):
    output = model.run("roots", "--random", "--bench", "--trace", "trace.json")
    assert float(re.match(r"roots: ([\d.]+) us median", output)[1]) > 0
    launches = [event for event in json.loads(Path("trace.json").read_text())["traceEvents"] if event["ph"] == "X"]
    assert f"{len(launches)} launches" in output
    assert len(launches) >= 3
    assert all(event["name"] in output and event["dur"] > 0 for event in launches)


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("--frobnicate", 2, "unknown option '--frobnicate'"),
        ("backward", 2, "there is no entry 'backward'; the program has forward, roots"),
        ("--repeat 0", 2, "--repeat takes a whole number from 1 up"),
        ("--weights --random", 2, "--weights needs a value"),
        ("--dim B", 2, "--dim takes NAME=N"),
        ("--random --bench --check-nan", 2, "time plain runs"),
        ("--random --steps 3", 2, "need --data"),
        ("", 1, "an input is missing; give each with --input NAME=PATH, or use --random:\n  ids: i64[B]"),
        ("--input idz=x.npy", 1, "'forward' has no input 'idz'; it has ids"),
        ("--random --dim B=65", 1, "dim B is 65, outside its range 1..64"),
        ("--random --dim C=1", 1, "the program has no dim 'C'"),
        ("--random --device 1", 1, "there is no device 1"),
        ("--random --nproc 2", 1, "build it with --world-size 2"),
    ],
)
def test_errors(build, words, status, message):
    assert message in build(SOURCE).run(*words.split(), status=status)


def test_a_dim_that_shapes_do_not_tell_apart(build):
    model = build("dim N in 0..99\nexport def f(x: f32[N // 3]) -> (y) {\n return arange(N)\n}")
    assert results(model, "--random")["y"].shape == (6,)
    assert "--dim N=10 gives the inputs the shapes that mean 9" in model.run("--random", "--dim", "N=10", status=1)
