"""PyTorch's functional collectives, over two processes."""

import sys
from pathlib import Path

import pytest
import tgc
from launchers import THROUGH_NCCL, launch
from numeric.program import command


@pytest.mark.parametrize("started", [launch("cpu", "torchrun", 2), *THROUGH_NCCL])
def test_collectives_match_gloo(started, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(tgc.__file__).parent.parent))
    script = Path(__file__).with_name("ranks.py")
    output = command(*started.before, sys.executable, script, tmp_path / "meeting", started.target)
    assert "the group must hold all 2 ranks in order, but holds [0]" in output
