"""Times the entries of examples/llama/llama.tg for each format of its weights, and prints a Markdown table in µs."""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parent.parent / "python"))

import torch
from safetensors.torch import save_file
from tgc.toolchain import compiler

SOURCE = Path(__file__).resolve().parent.parent / "examples/llama/llama.tg"
FORMATS = {name: ["--quantize", name] for name in ("none", "int8", "f8e4m3", "int4")}
FORMATS |= {"fp8-token": ["-D", "FP8_BLOCK=1"], "fp8-block": ["-D", "FP8_BLOCK=128"]}  # these round activations too
TYPICAL_CODE = 100  # of fp8
PROMPTS = (8, 32, 128, 1024)
NEW_TOKENS = 256


def output_of(*command: str | Path) -> str:
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    if result.returncode:
        sys.exit(result.returncode)
    return result.stdout


def build(path: Path, form: str, flags: Sequence[str]) -> Path:
    output_of(compiler(), "build", SOURCE, "-o", path, "-D", "DTYPE=bf16", *FORMATS[form], *flags)
    return path


def random_weights(description: str) -> dict[str, torch.Tensor]:
    """One file for many runs, since `--random` takes seconds for a billion weights."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    shapes = {name: json.loads(shape) for name, shape in re.findall(r"^weight (\S+): \w+(\[.*\])", description, re.M)}
    weights = {
        name: (torch.randn(shape, device=device) / shape[-1] ** 0.5 + (len(shape) == 1)).bfloat16().cpu()
        for name, shape in shapes.items()
    }
    for name in [name for name in shapes if "_scale" in name]:
        owner = name.partition("_scale")[0]
        factor = TYPICAL_CODE * shapes[owner][-1] ** 0.5
        weights[name] = torch.full(shapes[name], 1 / factor)
        weights[owner] = (weights[owner].to(device) * factor).clamp(-448, 448).to(torch.float8_e4m3fn).cpu()
    return weights


def microseconds(program: Path, entry: str, inputs: Mapping[str, object], length: int = 0) -> float:
    folder = program.parent
    save_file({name: torch.as_tensor(value) for name, value in inputs.items()}, folder / "inputs")
    save_file({"length": torch.tensor(length)}, folder / "state")
    files = ["--weights", f"{folder}/weights", "--weights", f"{folder}/state", "--input", f"{folder}/inputs"]
    (median,) = re.findall(r"([\d.]+) us median", output_of(program, entry, *files, "--bench"))
    return float(median)


def per_new_token(program: Path, count: int) -> float:
    greedy = {"temperature": 0.0, "top_k": 0, "top_p": 1.0, "seed": 0, "stop": torch.arange(0), "ids": [0]}
    few, many = (microseconds(program, "generate", greedy | {"max_new_tokens": 1 + more}) for more in (0, count))
    return (many - few) / count


def measure(program: Path, positions: int) -> dict[str, float]:
    times = {
        f"`decode` after {length:,}": microseconds(program, "decode", {"token": 0}, length)
        for length in (0, positions - 1)
    }
    times["`generate`, a token"] = per_new_token(program, min(NEW_TOKENS, positions // 2))
    for length in (length for length in PROMPTS if length <= positions):
        times[f"`prefill` of {length:,}"] = microseconds(program, "prefill", {"ids": torch.arange(length)})
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options, such as -D, go to `tgc build`.")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    options, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor() as pool:
        folder = Path(name)
        programs = list(pool.map(lambda form: build(folder / form, form, flags), options.formats))
        saved: list[str] = []
        for program in programs:
            description = output_of(program, "--describe")
            if saved != (declared := re.findall(r"^weight .*", description, re.M)):
                save_file(random_weights(description), folder / "weights")
                saved = declared
            (positions,) = re.findall(r"^dim T in 1\.\.(\d+)", description, re.M)
            times = measure(program, int(positions))
            if program == programs[0]:
                print(f"| Format | {' | '.join(times)} |\n|---|{'---:|' * len(times)}")
            print(f"| `{program.name}` | {' | '.join(f'{time:.0f}' for time in times.values())} |", flush=True)


if __name__ == "__main__":
    main()
