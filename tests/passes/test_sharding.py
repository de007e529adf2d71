"""A sharded program gives, on several ranks, what the interpreter gives for it on one."""

import functools
from pathlib import Path

import pytest
import torch
from launchers import ON_THE_HOST, THROUGH_NCCL
from numeric.program import INTERPRETER, Program

SOURCE = Path(__file__).parent / "Inputs" / "sharded.tg"
CALLS = [
    ["tensor_parallel", "--dim", "T=5"],
    ["looped"],
    ["data_parallel", "--dim", "B=12"],
    ["fully_sharded", "--dim", "B=24"],
    ["across", "--dim", "B=12"],
]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return functools.cache(lambda *words: Program(tmp_path_factory.mktemp("sharded"), words[0], SOURCE, *words[1:]))


@pytest.mark.parametrize("call", CALLS, ids=[call[0] for call in CALLS])
@pytest.mark.parametrize("started", [*ON_THE_HOST, *THROUGH_NCCL])
def test_ranks_agree_with_one(started, call, program):
    words = [*call, "--random", "--repeat", "3"]
    found = program(started.target, *started.options).run({}, *words, *started.after, launcher=started.before)
    torch.testing.assert_close(found, program(INTERPRETER).run({}, *words), rtol=1e-4, atol=1e-4)
