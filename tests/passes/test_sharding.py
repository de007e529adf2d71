"""A sharded program gives, on several ranks, what the interpreter gives for it on one."""

import shutil
from pathlib import Path

import pytest
import torch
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
def expected(tmp_path_factory):
    program = Program(tmp_path_factory.mktemp("reference"), INTERPRETER, SOURCE)
    return [program.run({}, *call, "--random", "--repeat", "2") for call in CALLS]


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs MPI")
@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_ranks_agree_with_one(ranks, expected, tmp_path):
    program = Program(tmp_path, "cpu", SOURCE, "--world-size", str(ranks))
    for call, results in zip(CALLS, expected, strict=True):
        found = program.run({}, *call, "--random", "--repeat", "2", "--nproc", str(ranks))
        torch.testing.assert_close(found, results, rtol=1e-4, atol=1e-4, msg=lambda text, call=call: f"{call}: {text}")
