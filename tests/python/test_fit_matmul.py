"""The cost model's fit finds the constants that made the timings, and its measurements run what they name."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest

sys.path.append(str(Path(__file__).resolve().parents[2] / "bench"))

import fit_matmul

MEGAHERTZ = 1700
OVERHEAD_CLOCKS = 4000
SIMULATED = ["--target", "cuda-sim"]


@pytest.fixture(scope="module")
def gemms(tmp_path_factory):
    """The default problems with all their candidates, from one program that has an entry for each."""
    source = tmp_path_factory.mktemp("fit") / "all.tg"
    texts = fit_matmul.default_programs()
    source.write_text("".join(text.replace("def run", f"def run{i}") for i, text in enumerate(texts)))
    return list(fit_matmul.list_gemms(source, SIMULATED).values())


def fitted(gemms, times, folder, capsys, *options):
    """Returns the printed constants, and the error, mean regret and worst regret before and after."""
    left = iter(times)
    timed = [g | {"candidates": [c | {"microseconds": next(left)} for c in g["candidates"]]} for g in gemms]
    (folder / "timings.json").write_text(json.dumps({"target": "cuda", "gemms": timed}))
    fit_matmul.main(["fit", str(folder / "timings.json"), *options])
    text = capsys.readouterr().out
    before, after = ([float(x) for x in re.findall(r"\d+\.\d+", line)] for line in text.splitlines()[1:3])
    return {name: float(value) for name, value in re.findall(r"\.(\w+) = (.*),", text)}, before, after


def sampled(gemms):
    return [gemm | {"candidates": fit_matmul.spread_out(gemm["candidates"], 24)} for gemm in gemms]


def planted_rates(model):
    return model.present * np.random.default_rng(1).choice([0.75, 1.3], len(model.present))


def test_the_library_ranks_candidates_as_the_compiler_does(gemms):
    model = fit_matmul.Model(gemms)
    ends = np.cumsum([len(gemm["candidates"]) for gemm in gemms])
    for gemm, clocks in zip(gemms, np.split(model.clocks(model.present), ends[:-1]), strict=True):
        assert np.all(np.diff(clocks) >= -1e-6) and clocks[0] < clocks[-1], gemm["key"]


def test_planted_constants_are_fitted_back(gemms, tmp_path, capsys):
    gemms = sampled(gemms)
    model = fit_matmul.Model(gemms)
    planted = planted_rates(model)
    times = (OVERHEAD_CLOCKS + model.clocks(planted)) / MEGAHERTZ
    rates, before, after = fitted(gemms, times, tmp_path, capsys, "--megahertz", str(MEGAHERTZ))
    expected = dict(zip(model.names, planted, strict=True))
    expected["launch_clocks"] = model.present[model.names.index("launch_clocks")]  # No timing depends on it.
    assert {name: rates[name] for name in expected} == pytest.approx(expected, rel=0.02)
    assert before[0] > 0.05 and after[0] < 0.005
    assert before[1] > 0.5 and after[1] < 0.05


def test_noisy_timings_at_an_unknown_frequency_are_fitted_down_to_the_noise(gemms, tmp_path, capsys):
    gemms, noise = sampled(gemms), 0.02
    model = fit_matmul.Model(gemms)
    times = (OVERHEAD_CLOCKS + model.clocks(planted_rates(model))) / MEGAHERTZ
    times *= np.random.default_rng(2).lognormal(0, noise, len(times))
    _, before, after = fitted(gemms, times, tmp_path, capsys)
    assert after[0] < 1.5 * noise < before[0]
    assert after[1] < before[1]


def test_the_fit_gives_up_accuracy_on_slow_candidates_for_better_choices(gemms, tmp_path, capsys, monkeypatch):
    gemms = sampled(gemms)
    model = fit_matmul.Model(gemms)
    times = (OVERHEAD_CLOCKS + model.clocks(model.present)) / MEGAHERTZ
    times *= [
        1.5 if i >= 8 and c["fields"]["multicast"] > 1 else 1 for g in gemms for i, c in enumerate(g["candidates"])
    ]
    *_, with_regret = fitted(gemms, times, tmp_path, capsys)
    monkeypatch.setattr(fit_matmul, "REGRET_WEIGHT", 0)
    *_, error_alone = fitted(gemms, times, tmp_path, capsys)
    assert with_regret[1] < error_alone[1] / 2


@pytest.mark.parametrize("count", [1, 5, 24, 30, 40])
def test_the_timed_candidates_are_distinct_and_start_with_the_choice(count):
    taken = fit_matmul.spread_out(range(30), count)
    assert taken[0] == 0 and len(set(taken)) == min(count, 30)


def test_each_timing_is_of_the_schedule_that_it_names(tmp_path, capsys, monkeypatch):
    executables, time = [], fit_matmul.kernel_microseconds
    monkeypatch.setattr(
        fit_matmul, "kernel_microseconds", lambda path, name: executables.append(path.read_bytes()) or time(path, name)
    )
    path = tmp_path / "timings.json"
    fit_matmul.main(["measure", str(path), *SIMULATED, "--shape", "64", "48", "128", "--candidates", "3"])
    (gemm,) = json.loads(path.read_text())["gemms"]
    assert gemm["key"].startswith("matmul 1x64x48x128 ")
    assert len({candidate["schedule"] for candidate in gemm["candidates"]}) == len(set(executables)) == 3
    assert all(candidate["microseconds"] > 0 for candidate in gemm["candidates"])
    fit_matmul.main(["fit", str(path), "--starts", "1"])
    assert "3 timings of 1 problems on cuda-sim" in capsys.readouterr().out


def test_a_shape_without_a_gemm_is_refused(tmp_path):
    with pytest.raises(SystemExit, match="no program has a wgmma GEMM"):
        fit_matmul.main(["measure", str(tmp_path / "timings.json"), *SIMULATED, "--shape", "1", "64", "64"])
