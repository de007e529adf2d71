"""Colour appears only on a terminal."""

import os
import subprocess

import pytest


@pytest.mark.parametrize(
    ("is_terminal", "variables", "has_colour"),
    [(True, {}, True), (True, {"NO_COLOR": "1"}, False), (True, {"TERM": "dumb"}, False), (False, {}, False)],
)
def test_colour(is_terminal, variables, has_colour, tmp_path):
    source = tmp_path / "wrong.tg"
    source.write_text("const A = )\n")
    reader, writer = os.openpty() if is_terminal else os.pipe()
    environment = {"PATH": os.environ["PATH"], "TERM": "xterm"} | variables
    subprocess.run(["tgc", "check", source], stderr=writer, env=environment, check=False)
    os.close(writer)
    message = os.read(reader, 4096)
    os.close(reader)
    assert b"error" in message
    assert (b"\033[" in message) == has_colour
