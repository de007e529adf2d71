"""A build that is interrupted leaves nothing behind, and ends by the signal that it got."""

import os
import shutil
import signal
import subprocess

import pytest

MODEL = "export def f(x: f32[4]) { return x + 1 }\n"

# It says that the folder is full, and waits to be told to go on.
SLOW_LINKER = '#!/bin/sh\necho linking >&2\nread -r _ && exec {cc} "$@"\n'


def start(folder, command, *words, ignored=None):
    """Gives tgc's process once that is waiting for the linker."""
    for name in ("bin", "temporary", "cache"):
        (folder / name).mkdir(mode=0o700)
    (folder / "model.tg").write_text(MODEL)
    (folder / "bin" / "cc").write_text(SLOW_LINKER.format(cc=shutil.which("cc")))
    (folder / "bin" / "cc").chmod(0o700)
    variables = {"TMPDIR": str(folder / "temporary"), "TGC_CACHE_DIR": str(folder / "cache")}

    def set_signals():
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN if number == ignored else signal.SIG_DFL)

    process = subprocess.Popen(
        ["tgc", command, "model.tg", "--target", "cpu", *words],
        cwd=folder,
        env=os.environ | variables | {"PATH": f"{folder / 'bin'}:{os.environ['PATH']}"},
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=set_signals,
    )
    assert process.stderr.readline() == b"linking\n"
    assert list(folder.glob("temporary/tgc-*/*.o"))
    return process


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP], ids=lambda number: number.name)
@pytest.mark.parametrize("words", [["build"], ["run", "--random"]], ids=lambda words: words[0])
def test_a_signal_removes_the_temporary_folder(words, number, tmp_path):
    with start(tmp_path, *words) as process:
        process.send_signal(number)
        assert process.wait() == -number
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["bin", "cache", "cc", "model.tg", "temporary"]


def test_a_signal_that_is_ignored_stays_so(tmp_path):
    with start(tmp_path, "build", ignored=signal.SIGHUP) as process:
        process.send_signal(signal.SIGHUP)
        process.communicate(b"\n")
    assert process.returncode == 0
    assert (tmp_path / "model").exists()
    assert not list(tmp_path.glob("temporary/*"))
