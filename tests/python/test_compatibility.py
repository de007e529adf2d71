"""A script that was written for release 0.1 still runs."""

import runpy
from pathlib import Path

SCRIPT = Path(__file__).resolve().parents[1] / "compatibility" / "Inputs" / "0.1" / "script.py"


def test_the_script_of_release_0_1(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(SCRIPT))
