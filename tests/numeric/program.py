"""Builds .tg text for a target and runs it on PyTorch tensors, through the command and files."""

import os
import shlex
import subprocess

import pytest
from safetensors.torch import load_file, save_file

INTERPRETER = "interpreter"
HOST_TARGETS = [INTERPRETER, "cpu", "cuda-sim"]
TARGETS = [*HOST_TARGETS, pytest.param("cuda", marks=pytest.mark.gpu)]

SECONDS_ALLOWED = 600


class CommandError(Exception):
    def __init__(self, result):
        output = result.stdout[-2000:] + result.stderr[:4000]
        super().__init__(f"{shlex.join(map(str, result.args))} ended with status {result.returncode}:\n{output}")
        self.status = result.returncode
        self.message = result.stderr


def command(*words):
    result = subprocess.run(words, capture_output=True, text=True, timeout=SECONDS_ALLOWED, check=False)
    if result.returncode != 0:
        raise CommandError(result)
    return result.stdout


def save(tensors, path):
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path)
    return path


class Program:
    """TGC_CUDA_WRAPPER is a command to run each cuda executable under, such as compute-sanitizer."""

    def __init__(self, folder, target, source, *options):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        if isinstance(source, str):
            text, source = source, folder / "program.tg"
            source.write_text(text)
        if target == INTERPRETER:
            self.words = ["tgc", "run", source, "--interpret", *options]
            return
        command("tgc", "build", source, "-o", folder / "program", "--target", target, *options)
        wrapper = shlex.split(os.environ.get("TGC_CUDA_WRAPPER", "")) if target == "cuda" else []
        self.words = [*wrapper, folder / "program"]

    def run(self, inputs, *arguments, launcher=()):
        output = self.folder / "output.safetensors"
        given = ["--input", save(inputs, self.folder / "input.safetensors")] if inputs else []
        command(*launcher, *self.words, *arguments, *given, "--output", output)
        results = {name: tensor.clone() for name, tensor in load_file(output).items()}
        output.unlink()
        return results
