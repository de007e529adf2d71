"""PyTorch's functional collectives, over two processes."""

import shutil
import sys
from pathlib import Path

import pytest
import tgc
from numeric.program import command


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
def test_collectives_match_gloo(tmp_path, monkeypatch, exhaustive):
    monkeypatch.setenv("PYTHONPATH", str(Path(tgc.__file__).parent.parent))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    launcher = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "2"]
    output = command(*launcher, sys.executable, Path(__file__).with_name("ranks.py"), tmp_path / "meeting")
    assert "the group must hold all 2 ranks in order, but holds [0]" in output
