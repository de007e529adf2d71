"""Branches that run side by side give what the CPU gives, and take little more memory."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

# Without clusters, attention that splits its keys has counters. A long sort has scratch, and N skips launches.
KINDS = """
dim N in 0..40
def attend(q, k) {
    return scaled_dot_product_attention(q, k, k).float().flatten()
}
export def run(q: f16[2, 1, 1, 1, 32], k: f16[2, 1, 1, 8192, 32], x: f32[5000], y: f32[N, 33], w: f32[33, 33]) {
    return attend(q[0], k[0]), attend(q[1], k[1]), x.sort()[0].cumsum(0), (softmax(y @ w, dim=1) @ w).cumsum(0)
}
"""

LOOP = """
weight w: [f32[32, 32]; 4]
def step(i, x, y) {
    x, y = cond(i % 2 == 0, lambda x, y: (tanh(x @ w[0]) @ w[1], tanh(y @ w[1]) @ w[0]), lambda x, y: (y, x), (x, y))
    return i + 1, tanh(tanh(x @ w[0]) @ w[1]), tanh(tanh(y @ w[2]) @ w[3])
}
export def run(x: f32[8, 32], y: f32[8, 32]) {
    _, x, y = while_loop(lambda i, x, y: i < 3, step, (zeros([], dtype=i64), tanh(x @ w[3]), tanh(y @ w[2])))
    return softmax(x @ w[0], dim=1), softmax(y @ w[1], dim=0)
}
"""

TOWERS = """
weight towers: [[bf16[512, 512]; 40]; 12]
def tower(weights, x) {
    for w in weights {
        x = relu(x @ w)
    }
    return x.sum(0)
}
export def run(x: bf16[12, 1024, 512]) {
    return stack([tower(towers[i], x[i]) for i in range(12)])
}
"""

GPU = [pytest.param("cuda", graphs, marks=pytest.mark.gpu) for graphs in "02"]


def ask(source, *words):
    Path("model.tg").write_text(source)
    return subprocess.run(["tgc", *words, "model.tg"], check=True, capture_output=True, text=True).stdout


@pytest.mark.parametrize(("target", "graphs"), [("cuda-sim", "1"), *GPU])
@pytest.mark.parametrize(
    ("source", "arch", "words"),
    [(KINDS, "sm_80", ("--dim", "N=0")), (KINDS, "sm_90a", ("--dim", "N=37")), (LOOP, "sm_90a", ())],
    ids=["counters", "scratch", "loop"],
)
def test_branches_agree_with_the_cpu(build, source, arch, words, target, graphs):
    assert "on side stream" in ask(source, "dump", "--stage", "plan", "--target", target, "--arch", arch)
    build(source).run("--random", *words, "--output", "cpu.safetensors")
    words = ("--random", *words, "--repeat", 20 if target == "cuda" else 1, "--output", "gpu.safetensors")
    build(source, "--arch", arch, target=target).run(*words, env={"TG_GRAPHS": graphs})
    expected, got = load_file("cpu.safetensors"), load_file("gpu.safetensors")
    for name, value in expected.items():
        np.testing.assert_allclose(got[name], value, rtol=1e-4, atol=1e-3 * np.abs(value).max(initial=0), err_msg=name)


def test_many_deep_branches_hold_little_memory():
    """Their temporaries come to 480 MiB, of which one stream needs two at a time."""
    assert "on side stream" in ask(TOWERS, "dump", "--stage", "plan", "--target", "cuda-sim")
    workspace = re.search(r"workspace +([\d.]+) MB", ask(TOWERS, "explain", "--target", "cuda-sim"))
    assert float(workspace[1]) < 20
