"""Finds the tgc command and runs it."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from .errors import Error

PACKAGE = Path(__file__).resolve().parent
SOURCE_NAME = "model.tg"


def compiler() -> Path:
    """The one that $TGC names, else the package's own, else that of the checkout that holds the package."""
    if named := os.environ.get("TGC"):
        found = shutil.which(named)
        if not found:
            raise Error(f"the environment variable TGC names '{named}', which is not a program")
        return Path(found).absolute()
    for path in (PACKAGE / "bin" / "tgc", PACKAGE.parent.parent / "build" / "bin" / "tgc"):
        if path.is_file():
            return path
    raise Error(
        "the tgc compiler was not found; run `make` in the checkout, or name it in the environment variable TGC"
    )


@contextmanager
def _folder_with(text: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="tgc-") as folder:
        Path(folder, SOURCE_NAME).write_text(text, encoding="utf-8")
        yield Path(folder)


def _run(command: str, folder: Path, options: Sequence[str] = ()) -> subprocess.CompletedProcess[str]:
    words = [str(compiler()), command, SOURCE_NAME, *options]
    return subprocess.run(words, cwd=folder, capture_output=True, text=True, errors="replace", check=False)


def _require_success(result: subprocess.CompletedProcess[str]) -> None:
    if result.returncode != 0:
        how = f"was ended by signal {-result.returncode}" if result.returncode < 0 else "refused the model"
        raise Error(f"tgc {how}:\n{result.stderr.rstrip()}")


def check(text: str) -> None:
    with _folder_with(text) as folder:
        _require_success(_run("check", folder))


def accepts(text: str) -> bool:
    with _folder_with(text) as folder:
        return _run("check", folder).returncode == 0


@contextmanager
def shared_library(text: str, options: Sequence[str]) -> Iterator[Path]:
    """Builds libmodel.so, which lasts until the block ends."""
    with _folder_with(text) as folder:
        _require_success(_run("build", folder, ["--emit", "shared", "-o", "libmodel.so", *options]))
        yield folder / "libmodel.so"
