"""The benchmark tells a wrong result, and one workload's failure costs no other."""

import contextlib
import os
import sys
import time
import types
from pathlib import Path

import pytest
import torch

sys.path.append(str(Path(__file__).resolve().parents[2] / "bench"))

import accuracy
import llama
import measure
import pool
import published
import report
from workloads import Workload


def crashes(link):
    link.report(found=1)
    yield
    os._exit(3)


def hangs(link):
    yield
    time.sleep(60)


def raises(link):
    raise ValueError("no")


def succeeds(link):
    yield
    link.report(found=2)


def is_usable():
    return True


def test_each_job_fails_alone(exhaustive):
    jobs = {job.__name__: job for job in (crashes, hangs, raises, succeeds)}
    findings = dict(pool.run(jobs, pool.Settings(1, prepare_seconds=120, turn_seconds=2, is_usable=is_usable)))
    assert findings["crashes"] == {"found": 1, "failure": "the process ended with status 3"}
    assert findings["hangs"] == {"failure": "it took more than 2 s"}
    assert findings["raises"]["failure"] == "ValueError: no"
    assert findings["succeeds"] == {"found": 2}


@pytest.mark.parametrize("stray, is_right", [(0.0, True), (0.5, False), (torch.nan, False)])
def test_one_stray_element_makes_a_result_wrong(stray, is_right):
    exact = torch.randn(1 << 16)
    result = exact.bfloat16()
    result[7] += stray
    assert accuracy.compare(result, exact.bfloat16(), [exact])["correct"] == is_right


@pytest.mark.parametrize(
    "time_us, correct, verdict", [(50, True, "met"), (51, True, "tie"), (60, True, "missed"), (1, False, "WRONG")]
)
def test_the_verdict_is_against_the_faster_peer(time_us, correct, verdict):
    row = {"tgc_us": time_us, "eager_us": 200, "compiled_us": 100, "correct": correct}
    report.judge(row, speedup=2.0, share=None, ceiling=None)
    assert row["verdict"] == verdict


def test_llama_is_timed_in_each_format(exhaustive, capsys, monkeypatch):
    sizes = {"LAYERS": 1, "D": 128, "HIDDEN": 128, "HEADS": 2, "KEY_HEADS": 1, "VOCABULARY": 100, "POSITIONS": 8}
    flags = [word for name, size in sizes.items() for word in ("-D", f"{name}={size}")]
    monkeypatch.setattr(sys, "argv", ["llama.py", "--formats", "none", "int8", "--target", "cpu", *flags])
    llama.main()
    heading, _, *rows = (line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines())
    assert heading[1:] == ["`decode` after 0", "`decode` after 7", "`generate`, a token", "`prefill` of 8"]
    assert [row[0] for row in rows] == ["`none`", "`int8`"]
    assert all(float(row[1]) > 0 for row in rows)


def test_the_check_of_gradients_sees_one_wrong_among_many():
    exact = [torch.full((4,), 10.0**power) for power in range(-3, 4)]
    eager = [1.1 * each for each in exact]
    assert accuracy.compare_gradients([0.85 * each for each in exact], eager, exact)["correct"]
    assert not accuracy.compare_gradients([0 * exact[0], *exact[1:]], eager, exact)["correct"]
    assert not accuracy.compare_gradients(exact, [2 * each for each in exact], exact)["correct"], "only noise"


@pytest.mark.parametrize("trains", [False, True])
def test_a_published_model_is_checked_and_timed(trains, exhaustive, monkeypatch):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    maker = published.text_loss("bert", "AutoModelForMaskedLM", 2, 16, **sizes)
    workload = Workload(maker if trains else published.encode("bert", 2, 16, **sizes))
    for table in measure.EVERYTHING, measure.LOSSES if trains else measure.WHOLE_MODELS:
        monkeypatch.setitem(table, "small", workload)
    monkeypatch.setattr(measure.timing, "CPU_SECONDS", 0)
    monkeypatch.setattr(torch._functorch.config, "force_non_lazy_backward_lowering", False)
    row = {}
    link = types.SimpleNamespace(report=row.update, much_memory=contextlib.nullcontext)
    list(measure.measure(link, "small", "cpu", ["eager"], profile=False))
    assert row["correct"] and row["tgc_us"] > 0 and row["eager_us"] > 0 and ("live_us" in row) != trains
