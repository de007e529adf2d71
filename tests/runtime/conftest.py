"""Builds a program once for all tests that use it, and runs it in the test's own folder."""

import functools
import os
import subprocess

import pytest


class Executable:
    def __init__(self, path):
        self.path = path

    def start(self, *words, launcher=(), env=None, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        command = [*launcher, self.path, *words]
        return subprocess.Popen(list(map(str, command)), text=True, env={**os.environ, **(env or {})}, **options)

    def run(self, *words, status=0, **options):
        """Standard output on success, else standard error."""
        with self.start(*words, **options) as process:
            try:
                output, errors = process.communicate(timeout=120)
            finally:
                process.kill()
        assert process.returncode == status, errors
        return errors if status else output


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    @functools.cache
    def build_once(source, *options, target="cpu"):
        folder = tmp_path_factory.mktemp("program")
        (folder / "model.tg").write_text(source)
        subprocess.run(
            ["tgc", "build", "model.tg", "-o", "model", "--target", target, *options], cwd=folder, check=True
        )
        return Executable(folder / "model")

    return build_once


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
