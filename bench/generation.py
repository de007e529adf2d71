"""Times whole generations by tgc.Generator and by transformers' compiled `generate`, with random weights.

Everything compiles side by side, and is then timed one at a time. Exits with 1 if any of it fails.
"""

import argparse
import functools
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

sys.path.insert(1, str(Path(__file__).resolve().parent.parent / "python"))

import pool
import tgc
import timing
import torch

LLAMA = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131072}
MODELS: dict[str, dict[str, Any]] = {
    "1b": LLAMA
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "8b": LLAMA | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    "small": LLAMA | {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2},
}
HEADER = "| Model | Texts | transformers, ms | tgc, ms | Ratio | A step of decoding, µs | Of the streaming rate |"
RING_ELEMENTS = 5 << 28  # fifty times what an L2 cache holds
LINE_ELEMENTS = 64
WARM_UP_TOKENS = 5  # enough to compile a step of decoding, and to make its CUDA graph


def random_model(name: str, device: str) -> Any:
    """Its matrices are laid around a ring, so that all the processes fit on one GPU and yet no cache holds one."""
    import transformers

    config = transformers.LlamaConfig(**MODELS[name], eos_token_id=None)
    with torch.device("meta"):
        model: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    ring = torch.empty(min(model.num_parameters(), RING_ELEMENTS), dtype=model.dtype, device=device)
    ring.normal_(std=config.initializer_range)
    state: dict[str, torch.Tensor] = {}
    start = 0
    for key, like in model.named_parameters():
        start = start if start + like.numel() <= len(ring) else len(state) * LINE_ELEMENTS  # no two coincide
        state[key] = ring[start : start + like.numel()].view(like.shape)
        start += like.numel()
        if like.ndim == 1:
            state[key] = torch.ones_like(state[key])
    state.setdefault("lm_head.weight", state["model.embed_tokens.weight"])
    model.load_state_dict(state, assign=True)
    model.tie_weights()
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(device)
    return model.requires_grad_(False)


def random_prompts(name: str, texts: int, options: argparse.Namespace) -> torch.Tensor:
    return torch.randint(MODELS[name]["vocab_size"], (texts, options.prompt), generator=torch.manual_seed(0))


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def step_bytes(model: Any, tokens: float) -> float:
    """What a step must read: the matrices, and the keys and values of so many tokens."""
    config = model.config
    table = 0 if config.tie_word_embeddings else model.get_input_embeddings().weight.nbytes
    per_token = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * model.dtype.itemsize
    return float(sum(each.nbytes for each in model.parameters()) - table + tokens * per_token)


def time_stream(generator: Any, prompts: list[list[int]], new: int) -> tuple[float, float, float]:
    """Gives the seconds of the whole generation and of a step of decoding, and the tokens that such a step sees."""
    stamps: list[list[float]] = [[] for _ in prompts]
    start = time.perf_counter()
    for index, _ in generator.stream(prompts, max_new_tokens=new):
        stamps[index].append(time.perf_counter())
    whole = time.perf_counter() - start
    assert all(len(each) == new for each in stamps), "a text has ended early"
    # From the last text's first token to the first text's last, every step decodes all the texts.
    begin, end = max(each[0] for each in stamps), min(each[-1] for each in stamps)
    steps = sum(begin < stamp <= end for stamp in stamps[-1])
    assert steps, "the first text ends before the last one has begun; give more new tokens"
    seen = sum(len(prompts[0]) + sum(stamp <= (begin + end) / 2 for stamp in each) for each in stamps)
    return whole, (end - begin) / steps, seen


def time_machine(link: pool.Link, options: argparse.Namespace) -> Iterator[None]:
    """The streaming rate is that at which PyTorch sums a tensor that no cache holds."""
    is_cuda = options.device == "cuda"
    link.report(device=torch.cuda.get_device_name() if is_cuda else "The CPU")
    data = torch.ones(2**29 if is_cuda else 2**24, device=options.device)
    yield
    link.report(rate=1e6 * data.nbytes / (timing.gpu_time if is_cuda else timing.cpu_time)(data.sum))


def time_tgc(link: pool.Link, options: argparse.Namespace, name: str) -> Iterator[None]:
    """One generator serves every number of texts."""
    model = random_model(name, options.device)
    generator = tgc.Generator(model, max_texts=max(options.texts), max_tokens=options.prompt + options.new)
    batches = [random_prompts(name, texts, options).tolist() for texts in options.texts]
    for prompts in batches:
        generator.generate(prompts, max_new_tokens=min(WARM_UP_TOKENS, options.new))
    yield
    for prompts in batches:
        runs = [time_stream(generator, prompts, options.new) for _ in range(options.repeats)]
        whole, step, seen = map(statistics.median, zip(*runs, strict=True))
        link.report(**{str(len(prompts)): {"whole": whole, "step": step, "bytes": step_bytes(model, seen)}})


def time_transformers(link: pool.Link, options: argparse.Namespace, name: str, texts: int) -> Iterator[None]:
    """On a GPU, a static cache makes `generate` compile its step of decoding, and replay that from a CUDA graph."""
    model, ids = random_model(name, options.device), random_prompts(name, texts, options).to(options.device)
    settings = {"attention_mask": torch.ones_like(ids), "max_new_tokens": options.new, "cache_implementation": "static"}

    def is_warm(tokens: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return torch.full([texts], tokens.shape[1] >= options.prompt + WARM_UP_TOKENS, device=tokens.device)

    for _ in range(2):
        model.generate(ids, **settings, stopping_criteria=[is_warm])
    yield
    times = [seconds(lambda: model.generate(ids, **settings).cpu()) for _ in range(options.repeats)]
    link.report(whole=statistics.median(times))


def time_second_start(link: pool.Link, options: argparse.Namespace, name: str, folder: str) -> Iterator[None]:
    """From a saved checkpoint to the first token, with the build cache filled and CUDA started."""
    model = random_model(name, options.device)
    for parameter in model.parameters():
        parameter.data = parameter.data.to("cpu", copy=True)
    model.save_pretrained(folder)
    del model

    def start() -> None:
        next(tgc.Generator(folder).stream([[1, 2, 3]]))

    start()
    yield
    link.report(seconds=seconds(start))


def row(name: str, texts: int, ours: dict[str, float] | None, theirs: float | None, rate: float | None) -> str:
    cells = [name, texts, theirs and f"{theirs * 1e3:.0f}"]
    if ours:
        cells += [f"{ours['whole'] * 1e3:.0f}", theirs and f"{theirs / ours['whole']:.2f}", f"{ours['step'] * 1e6:.0f}"]
        cells += [rate and f"{ours['bytes'] / ours['step'] / rate:.0%}"]
    return "".join(f"| {cell or ''} " for cell in cells) + "|"


def list_jobs(options: argparse.Namespace, folder: str) -> dict[str, pool.Job]:
    """They are timed in this order, so that each of transformers' completes a row."""
    bind = functools.partial
    jobs: dict[str, pool.Job] = {"machine": bind(time_machine, options=options)}
    jobs["start"] = bind(time_second_start, options=options, name=options.models[0], folder=folder)
    for name in options.models:
        jobs[f"tgc {name}"] = bind(time_tgc, options=options, name=name)
        for texts in [] if options.no_peer else options.texts:
            jobs[f"transformers {name} {texts}"] = bind(time_transformers, options=options, name=name, texts=texts)
    return jobs


def print_findings(options: argparse.Namespace, findings: Iterable[tuple[str, dict[str, Any]]]) -> bool:
    """Prints each row once its jobs have ended. Tells whether they all succeeded."""
    found: dict[str, dict[str, Any]] = {}
    waiting = [(name, texts) for name in options.models for texts in options.texts]
    for job, own in findings:
        found[job] = own
        if "failure" in own:
            print(f"{job} failed: {own['failure']}\n{own.get('traceback', '')}", file=sys.stderr)
        elif job == "machine":
            print(f"{own['device']} streams {own['rate'] / 1e9:.0f} GB/s.")
        elif job == "start":
            print(f"A second start of {options.models[0]} gives its first token in {own['seconds']:.2f} s.")
        for name, texts in list(waiting):
            ours, theirs = found.get(f"tgc {name}"), found.get(f"transformers {name} {texts}")
            if ours is None or (theirs is None and not options.no_peer):
                continue
            if len(waiting) == len(options.models) * len(options.texts):
                print("", HEADER, "|---|" + "---:|" * 6, sep="\n")
            waiting.remove((name, texts))
            rate = found.get("machine", {}).get("rate")
            print(row(name, texts, ours.get(str(texts)), (theirs or {}).get("whole"), rate))
        sys.stdout.flush()
    return not any("failure" in own for own in found.values())


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["1b", "8b"])
    parser.add_argument("--texts", nargs="+", type=int, default=[1, 8, 64])
    parser.add_argument("--prompt", type=int, default=768, help="the tokens of each prompt")
    parser.add_argument("--new", type=int, default=256, help="the new tokens of each text")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--no-peer", action="store_true", help="leave transformers out")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="how many processes prepare")
    parser.add_argument("--prepare-seconds", type=float, default=600, help="limit on compiling one job")
    parser.add_argument("--turn-seconds", type=float, default=120, help="limit on timing one job")
    return parser.parse_args()


def main() -> int:
    options = parse_arguments()
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    settings = pool.Settings(options.jobs, options.prepare_seconds, options.turn_seconds, timing.is_usable)
    with tempfile.TemporaryDirectory() as folder:
        return 0 if print_findings(options, pool.run(list_jobs(options, folder), settings)) else 1


if __name__ == "__main__":
    sys.exit(main())
