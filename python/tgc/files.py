"""Writes a Program to a folder, as model.tg and weights.safetensors."""

import os
import shutil
import tempfile
import warnings
from pathlib import Path

import safetensors.torch
import torch
from torch._subclasses.fake_tensor import is_fake

from . import toolchain
from .program import Program

WEIGHTS_NAME = "weights.safetensors"


def write(program: Program, path: str | os.PathLike) -> None:
    """A model on the meta device has no values, and gets no weights file. A failure leaves the old files."""
    toolchain.check(program.text)
    if program.guards:
        conditions = " and ".join(map(program.guard_text, program.guards))
        warnings.warn(
            f"the exported program holds only for sizes where {conditions}, and does not check that", stacklevel=3
        )
    folder = Path(path)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as staging:
        Path(staging, toolchain.SOURCE_NAME).write_text(program.text, encoding="utf-8")
        if not any(stored.tensor.is_meta or is_fake(stored.tensor) for stored in program.stored):
            # safetensors refuses tensors that share memory, so each gets its own.
            tensors = {
                stored.key: stored.tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
                for stored in program.stored
            }
            safetensors.torch.save_file(tensors, Path(staging, WEIGHTS_NAME))
            # safetensors makes its file private, whatever the umask.
            shutil.copymode(Path(staging, toolchain.SOURCE_NAME), Path(staging, WEIGHTS_NAME))
        for file in Path(staging).iterdir():
            file.replace(folder / file.name)
