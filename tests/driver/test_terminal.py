"""Colour and progress appear only on a terminal."""

import os
import re
import subprocess
import time

import numpy as np
import pytest
import safetensors.numpy

PAST_THE_QUIET_SECOND = 1.1
MODEL = b"weight w: f32[500, 1000]\nweight v: f32[500, 1000]\nexport def f(x: f32[1000]) { return w @ x, v.sum(0) }\n"


def standard_error(words, is_terminal, variables=None, meanwhile=None):
    reader, writer = os.openpty() if is_terminal else os.pipe()
    environment = {"PATH": os.environ["PATH"], "TERM": "xterm"} | (variables or {})
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=writer, env=environment):
        if meanwhile:
            meanwhile()
    os.write(writer, b".")
    message = b""
    while not message.endswith(b"."):
        message += os.read(reader, 65536)
    os.close(writer)
    os.close(reader)
    return message[:-1]


def slow_file(path, contents):
    """Makes a pipe, and gives the function that fills it."""
    os.mkfifo(path)

    def fill():
        with path.open("wb") as pipe:
            time.sleep(PAST_THE_QUIET_SECOND)
            pipe.write(contents)

    return fill


@pytest.mark.parametrize(
    ("is_terminal", "variables", "has_colour"),
    [(True, {}, True), (True, {"NO_COLOR": "1"}, False), (True, {"TERM": "dumb"}, False), (False, {}, False)],
)
def test_colour(is_terminal, variables, has_colour, tmp_path):
    source = tmp_path / "wrong.tg"
    source.write_text("const A = )\n")
    message = standard_error(["tgc", "check", source], is_terminal, variables)
    assert b"error" in message
    assert (b"\033[" in message) == has_colour


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_of_a_long_build_and_a_long_load(is_terminal, tmp_path):
    source, model, weights = tmp_path / "model.tg", tmp_path / "model", tmp_path / "weights"
    words = ["tgc", "build", source, "--target", "cpu", "-o", model]
    building = standard_error(words, is_terminal, meanwhile=slow_file(source, MODEL))
    contents = safetensors.numpy.save({name: np.ones((500, 1000), np.float32) for name in "wv"})
    words = [model, "--random", "--weights", weights]
    loading = standard_error(words, is_terminal, meanwhile=slow_file(weights, contents))
    if is_terminal:
        assert building.startswith(b"tgc: frontend done, in ")
        assert re.search(rb"\rtgc: compiled (\d+) of \1 kernels\r\n$", building)
        assert loading.startswith(b"\rloaded 2 of 4 MB of weights")
        assert loading.endswith(b"\rloaded 4 of 4 MB of weights\r\n")
    else:
        assert building == loading == b""
