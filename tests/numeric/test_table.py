"""Runs the table of cases on each target."""

import random

import pytest

from numeric import contractions, elements, movement, reductions, rules, windows
from numeric.batch import Batch
from numeric.program import HOST_TARGETS

GROUPS = [group for table in (elements, movement, reductions, contractions, windows, rules) for group in table.GROUPS]
CASES_PER_PROGRAM = 40


def chosen_cases(group, exhaustive):
    if exhaustive or group.share is None:
        return group.cases
    return random.Random(group.name).sample(group.cases, min(group.share, len(group.cases)))


def programs(groups, exhaustive):
    for group in groups:
        cases = chosen_cases(group, exhaustive)
        size = 1 if group.gpu_only else CASES_PER_PROGRAM
        # Those that need gigabytes take turns, with one worker for each group.
        marks = [pytest.mark.xdist_group(group.name)] if group.gpu_only else []
        for start in range(0, len(cases), size):
            yield pytest.param(cases[start : start + size], id=f"{group.name}-{start // size}", marks=marks)


def pytest_generate_tests(metafunc):
    huge = "huge_cases" in metafunc.fixturenames
    groups = [group for group in GROUPS if group.gpu_only == huge]
    exhaustive = metafunc.config.getoption("exhaustive")
    metafunc.parametrize("huge_cases" if huge else "cases", list(programs(groups, exhaustive)))


def report(faults):
    if faults:
        pytest.fail("\n".join(faults), pytrace=False)


@pytest.mark.parametrize("target", HOST_TARGETS)
def test_matches_pytorch(cases, target, tmp_path):
    report(Batch(cases).faults(tmp_path, target))


@pytest.mark.gpu
def test_gpu_matches_pytorch_and_the_simulation(cases, tmp_path):
    batch = Batch(cases)
    report(batch.faults(tmp_path / "real", "cuda"))
    simulated = batch.results(tmp_path / "simulated", "cuda-sim")
    expected = [[[(tensor.dtype, tensor) for tensor in results] for results in run] for run in simulated]
    report(list(batch.differences(batch.found["cuda"], expected)))


@pytest.mark.gpu
def test_past_32_bit_indices(huge_cases, tmp_path):
    report(Batch(huge_cases).faults(tmp_path, "cuda"))
    (tmp_path / "input.safetensors").unlink()
