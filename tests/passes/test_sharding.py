"""A sharded program gives, on several ranks, what the interpreter gives for it on one."""

import functools
import re
from pathlib import Path

import pytest
import torch
from launchers import ON_THE_HOST, THROUGH_NCCL
from numeric.program import INTERPRETER, Program, command

SOURCE = Path(__file__).parent / "Inputs" / "sharded.tg"
CALLS = {"tensor_parallel": "T=5", "looped": "T=1", "data_parallel": "B=12", "fully_sharded": "B=24"}
CALLS |= {"deep": "B=12", "stacked": "B=12", "across": "B=12"}
TRAINING = ["data_parallel", "deep"]
DEEP = """state layers: [f32[1024, 1024]; 32] shard(0)
def loss(layers, x) {
    for w in layers { x = tanh(linear(x, w)) }
    return x.mean()
}
export def step(x: f32[8, 1024] shard(0)) {
    layers = [w - g for w, g in zip(layers, grad(loss)(layers, x))]
}
"""


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return functools.cache(lambda *words: Program(tmp_path_factory.mktemp("sharded"), words[0], SOURCE, *words[1:]))


def compare(program, started, entry):
    words = [entry, "--dim", CALLS[entry], "--random", "--repeat", "3"]
    found = program(started.target, *started.options).run({}, *words, *started.after, launcher=started.before)
    torch.testing.assert_close(found, program(INTERPRETER).run({}, *words), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("entry", CALLS)
@pytest.mark.parametrize("started", ON_THE_HOST)
def test_ranks_agree_with_one(program, started, entry):
    compare(program, started, entry)


@pytest.mark.parametrize("entry", TRAINING)
@pytest.mark.parametrize("started", THROUGH_NCCL)
def test_training_through_nccl(program, started, entry):
    compare(program, started, entry)


def test_fully_sharded_training_needs_less_memory_on_more_ranks(tmp_path):
    (tmp_path / "deep.tg").write_text(DEEP)

    def megabytes(ranks):
        text = command("tgc", "explain", tmp_path / "deep.tg", "--target", "cpu", "--world-size", str(ranks))
        return float(re.search(r"peak memory ([\d.]+) MB", text)[1])

    # A rank has its share of 32 layers and their gradients, and a few whole ones.
    for ranks in (2, 8):
        assert megabytes(ranks) < (2 * 32 / ranks + 8) * 4.2
