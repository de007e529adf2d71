"""Prints a language model's perplexity on a text file, with its weights whole and in each quantized format."""

from __future__ import annotations

import argparse
import math
import subprocess
import tempfile
from pathlib import Path

import tgc
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

FORMATS = ("none", "int8", "f8e4m3", "int4")
WINDOW = 512


class Loss(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        logits = self.model(ids, use_cache=False).logits
        return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def perplexity(folder: Path, form: str) -> float:
    files = ["--weights", f"{folder}/weights.safetensors", "--input", f"{folder}/ids.safetensors"]
    output = folder / "loss.safetensors"
    subprocess.run(["tgc", "run", folder / "model.tg", "--quantize", form, *files, "--output", output], check=True)
    (loss,) = load_file(output).values()
    return math.exp(loss.item())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name on Hugging Face, or a folder")
    parser.add_argument("text", type=Path)
    parser.add_argument("--windows", type=int, default=4, help=f"how many windows of {WINDOW} tokens to read")
    options = parser.parse_args()
    tokens = AutoTokenizer.from_pretrained(options.model).encode(options.text.read_text(), verbose=False)
    if len(tokens) < options.windows * WINDOW:
        parser.error(f"{options.text} has {len(tokens)} tokens, fewer than {options.windows} windows")
    ids = torch.tensor(tokens[: options.windows * WINDOW]).view(-1, WINDOW)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tgc.export(Loss(model).eval(), (ids,), folder)
        save_file({"ids": ids}, folder / "ids.safetensors")
        for form in FORMATS:
            print(f"{form:8} {perplexity(folder, form):.2f}", flush=True)


if __name__ == "__main__":
    main()
