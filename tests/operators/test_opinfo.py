"""A seeded share of PyTorch's operator samples. survey.py runs them all."""

import functools
import random

import pytest
import torch
from numeric.program import TARGETS

from operators import judging, running, samples, survey
from operators.running import Outcome

# How many samples, each of another operator. Writing a sample out is far cheaper than exporting it.
SHARES = {"core": 90, "whole": 40, "written": 120}
MOSTLY_REFUSED = ("linalg.", "fft.", "special.", "sparse.", "jiterator")
COMPILED_SHARE = 25


@functools.cache
def share(route):
    rng = random.Random(route)
    names = [name for name in samples.operators() if not name.startswith(MOSTLY_REFUSED)]
    chosen = rng.sample(names, SHARES[route])
    found = [sample for name in chosen for sample in samples.samples(name, rng.choice(list(samples.DTYPES)), 1)]
    return survey.cases_of(found, route)


def verdicts_on(target, cases, folder):
    verdicts = running.run(cases, target, folder)
    wrong = [str(verdict) for verdict in verdicts if verdict.outcome == Outcome.WRONG]
    assert not wrong, "\n".join(wrong)
    return verdicts


@pytest.mark.xdist_group("opinfo")
@pytest.mark.parametrize("route", survey.ROUTES)
def test_no_value_is_wrong(route, tmp_path):
    verdicts = verdicts_on("interpreter", share(route), tmp_path)
    assert sum(verdict.outcome == Outcome.PASSED for verdict in verdicts) >= len(verdicts) / 2


@pytest.mark.xdist_group("opinfo")
@pytest.mark.parametrize("target", TARGETS)
def test_core_aten_passes(target, tmp_path, request):
    cases = [case for case in share("core") if not case.refusal]
    if target != "interpreter" and not request.config.getoption("exhaustive"):
        cases = random.Random(target).sample(cases, COMPILED_SHARE)
    refused = [str(verdict) for verdict in verdicts_on(target, cases, tmp_path) if verdict.outcome == Outcome.REFUSED]
    assert not refused, "\n".join(refused)


@pytest.mark.parametrize(
    "got",
    [
        torch.tensor([1.0, 2.001, torch.inf]),
        torch.tensor([1.0, torch.nan, torch.inf]),
        torch.tensor([1.0, 2.0, -torch.inf]),
        torch.tensor([1.0, 2.0, 3e38]),
        torch.tensor([[1.0, 2.0, torch.inf]]),
        torch.tensor([1.0, 2.0, torch.inf], dtype=torch.float64),
    ],
)
def test_the_comparison_sees_faults(got):
    eager = torch.tensor([1.0, 2.0, torch.inf])
    assert judging.fault([eager], [eager], [eager.double()]) is None
    assert judging.fault([got], [eager], [eager.double()])
