"""A quick run of the random programs, and proof that a wrong result would be found and shrunk."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from launchers import needs_mpi

PROGRAMS = 50

# Builds each program with `minimum` in place of `maximum`.
FAULTY_COMPILER = """#!/bin/sh
[ "$1" = build ] || exec tgc "$@"
sed 's/maximum(/minimum(/' "$2" >faulty.tg
shift 2
exec tgc build faulty.tg "$@"
"""


def fuzz(*options):
    words = [sys.executable, Path(__file__).parent, *map(str, options)]
    return subprocess.run(words, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("target", ["cpu", "cuda-sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_random_programs(target, tmp_path):
    result = fuzz("--count", PROGRAMS, "--targets", target, "--tgc", shutil.which("tgc"), "--failures", tmp_path)
    assert result.stdout == f"{PROGRAMS} programs, 0 failures\n", result.stdout + result.stderr


@needs_mpi
def test_random_programs_with_split_tensors(tmp_path):
    options = ("--targets", "cpu", "--fusion", "on", "--world-size", 2)
    result = fuzz("--count", PROGRAMS, *options, "--tgc", shutil.which("tgc"), "--failures", tmp_path)
    assert result.stdout == f"{PROGRAMS} programs, 0 failures\n", result.stdout + result.stderr


def test_a_planted_fault_is_found_and_shrunk(tmp_path):
    compiler = tmp_path / "faulty"
    compiler.write_text(FAULTY_COMPILER)
    compiler.chmod(0o755)
    options = ("--targets", "cpu", "--fusion", "on", "--tgc", compiler, "--failures", tmp_path / "found")
    assert fuzz("--count", 25, *options).returncode == 1
    shrunk = min((path.read_text() for path in tmp_path.glob("found/*/program.tg")), key=len)
    assert "maximum(" in shrunk
    assert shrunk.count("\n    p") <= 2
