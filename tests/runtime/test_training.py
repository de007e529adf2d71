"""Runs over --data: batches, progress, checkpoints and resuming."""

import contextlib
import os
import re
import time
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

SOURCE = """dim B in 1..64
state w: f32[3]
export def step(x: f32[B, 3], y: f32[B]) -> (loss, first) {
    miss = (x * w).sum(1) - y
    w = w - 0.01 * (miss[:, None] * x).mean(0)
    return (miss * miss).mean(), y[0]
}
"""
RUN = ("--data", "data.safetensors", "--dim", "B=4")
X = np.random.default_rng(0).normal(size=(14, 3)).astype(np.float32)
Y = np.arange(14, dtype=np.float32)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def model(build, request):
    save_file({"x": X, "y": Y}, "data.safetensors")
    return build(SOURCE, target=request.param)


def firsts(output):
    return [int(first) for first in re.findall(r"^step \d+/\d+  loss \S+  first (\d+)$", output, re.MULTILINE)]


def holds_an_unnamed_file(pid):
    with contextlib.suppress(OSError):
        return any(os.readlink(link).startswith(f"{Path.cwd()}/#") for link in Path(f"/proc/{pid}/fd").iterdir())


def test_batches_follow_one_another_and_start_over(model):
    assert firsts(model.run(*RUN, "--log-every", 1)) == [0, 4, 8]
    assert firsts(model.run(*RUN, "--log-every", 1, "--steps", 5, "--save-state", "w.safetensors")) == [0, 4, 8, 0, 4]
    w = np.zeros(3)
    for row in [0, 4, 8, 0, 4]:
        w -= 0.01 * (X[row : row + 4] @ w - Y[row : row + 4]) @ X[row : row + 4] / 4
    np.testing.assert_allclose(load_file("w.safetensors")["w"], w, rtol=1e-5)


def test_stacked_batches(model):
    np.save("x.npy", X.reshape(2, 7, 3))
    np.save("y.npy", Y.reshape(2, 7))
    assert firsts(model.run("--data", "x=x.npy", "--data", "y=y.npy", "--log-every", 1)) == [0, 7]


def test_progress_shows_the_loss_and_the_time_left(model):
    errors = model.start(*RUN).communicate()[1]
    assert re.search(r"^step 3/3  loss [\d.]+  first 8  [\d.]+ steps/s  0:00:00 left$", errors, re.MULTILINE)


def test_a_killed_run_resumes_to_the_same_bits(model):
    saving = ("--save-state", "run.safetensors", "--save-every", 7, "--resume")
    with model.start(*RUN, *saving, "--steps", 10**12) as process:
        while not Path("run.safetensors").exists() and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    with safe_open("run.safetensors", "pt") as checkpoint:
        steps = int(checkpoint.metadata()["tg.step"]) + 10
    assert len(firsts(model.run(*RUN, *saving, "--steps", steps, "--log-every", 1))) == 10
    model.run(*RUN, "--steps", steps, "--save-state", "whole.safetensors")
    assert Path("run.safetensors").read_bytes() == Path("whole.safetensors").read_bytes()
    assert model.run(*RUN, *saving, "--steps", steps, "--log-every", 1) == ""


def test_a_kill_during_a_save_leaves_no_partial_file(build):
    try:
        os.close(os.open(".", os.O_TMPFILE | os.O_WRONLY))
    except OSError:
        pytest.skip("the file system has no unnamed files")
    model = build("state w: f32[1 << 24]\nexport def step() { w = w + 1 }\n")
    before = sorted(os.listdir())
    with model.start("--save-state", "run.safetensors") as process:
        while not holds_an_unnamed_file(process.pid):
            assert process.poll() is None
        process.kill()
    assert sorted(os.listdir()) in (before, sorted([*before, "run.safetensors"]))


def test_errors(model):
    assert "set the size of a batch with --dim" in model.run("--data", "data.safetensors", status=1)
    assert "has 14 rows, and a batch takes 20" in model.run("--data", "data.safetensors", "--dim", "B=20", status=1)
    save_file({"w": X[0]}, "plain.safetensors")
    assert "no step to resume from" in model.run(*RUN, "--save-state", "plain.safetensors", "--resume", status=1)
    save_file({"x": X, "y": Y[:12]}, "data.safetensors")
    assert "has 12 rows in batches of 4, but that for another has 14" in model.run(*RUN, status=1)
