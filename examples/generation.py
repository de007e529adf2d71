"""What the two generate.py scripts share: fetching a model, tokenizing, and one call of the `generate` entry.

They need `pip install huggingface_hub tokenizers safetensors numpy`, and no PyTorch.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

Config = dict[str, Any]
FILES = ["config.json", "generation_config.json", "tokenizer.json", "model*.safetensors", "model*.index.json"]


def parse_arguments(model: str) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        description="Continues a text. Other options go to `tgc run`, such as --target cpu or -D DTYPE=bf16.",
        allow_abbrev=False,
    )
    parser.add_argument("prompt")
    parser.add_argument("--model", default=model, help="a name on Hugging Face, or a folder (default: %(default)s)")
    parser.add_argument("--max-new-tokens", type=int, default=20)
    parser.add_argument("--temperature", type=float, help="0 is greedy, the default unless --top-k or --top-p is given")
    parser.add_argument("--top-k", type=int, default=0, help="draw among this many of the likeliest tokens")
    parser.add_argument("--top-p", type=float, default=1.0, help="draw among the fewest tokens with this probability")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--stop", type=int, nargs="*", help="the tokens that end the text (default: the model's)")
    options, rest = parser.parse_known_args()
    if options.temperature is None:
        options.temperature = float(options.top_k > 0 or options.top_p < 1)
    if min(options.temperature, options.top_k, options.max_new_tokens) < 0 or not 0 < options.top_p <= 1:
        parser.error("--temperature, --top-k and --max-new-tokens cannot be negative, and --top-p is in (0, 1]")
    return options, rest


def fetch(model: str) -> Path:
    try:
        folder = Path(model if Path(model).is_dir() else snapshot_download(model, allow_patterns=FILES))
    except (OSError, ValueError) as error:
        sys.exit(f"error: {model} is not a folder, and could not be fetched: {error}")
    for name in ("config.json", "tokenizer.json"):
        if not (folder / name).is_file():
            sys.exit(f"error: {model} has no {name}")
    return folder


def compiler() -> str:
    built = Path(__file__).resolve().parent.parent / "build" / "bin"
    found = shutil.which(os.environ.get("TGC", "tgc")) or shutil.which("tgc", path=built)
    return found or sys.exit("error: the tgc command was not found; run `make`, or `pip install .`")


def stop_tokens(folder: Path, config: Config) -> list[int]:
    path = folder / "generation_config.json"
    tokens = (config | (json.loads(path.read_text()) if path.is_file() else {})).get("eos_token_id")
    return [] if tokens is None else [tokens] if isinstance(tokens, int) else tokens


def run(words: list[str | Path], inputs: dict[str, np.ndarray]) -> list[int]:
    with tempfile.TemporaryDirectory() as scratch:
        given, result = Path(scratch, "in.safetensors"), Path(scratch, "out.safetensors")
        save_file(inputs, given)
        if status := subprocess.run([*words, "--input", given, "--output", result], check=False).returncode:
            sys.exit(status)
        outputs = load_file(result)
        return outputs["tokens"][: outputs["count"].item()].tolist()


def main(program: Path, model: str, constants_of: Callable[[Config, int], Config]) -> None:
    """`constants_of` takes config.json and the length of the whole text, and gives the program's constants."""
    options, rest = parse_arguments(model)
    folder = fetch(options.model)
    config = json.loads((folder / "config.json").read_text())
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    ids = tokenizer.encode(options.prompt).ids or sys.exit("error: the prompt is empty")
    constants = constants_of(config, len(ids) + options.max_new_tokens)
    if len(ids) + max(options.max_new_tokens - 1, 0) > constants["POSITIONS"]:
        wanted = f"{len(ids)} tokens of prompt and {options.max_new_tokens} new ones"
        sys.exit(f"error: {wanted} do not fit the model's {constants['POSITIONS']} positions")
    stop = stop_tokens(folder, config) if options.stop is None else options.stop
    inputs = {"ids": np.array(ids, np.int64), "stop": np.array(stop, np.int64)}
    inputs |= {name: np.array(getattr(options, name), np.int64) for name in ("max_new_tokens", "top_k", "seed")}
    inputs |= {name: np.array(getattr(options, name), np.float32) for name in ("temperature", "top_p")}
    defines = [word for name, value in constants.items() for word in ("-D", f"{name}={value}")]
    tokens = run([compiler(), "run", program, "generate", *defines, *rest, "--weights", folder], inputs)
    print(tokenizer.decode(ids + tokens, skip_special_tokens=True))
