"""`tgc.Generator`: a causal language model of transformers, built for continuous batching."""

import functools
import operator
import os
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import torch
import transformers

from .. import checkpoint, files, toolchain
from ..errors import ArgumentError, Error
from ..library import TG_OUTPUT, Context, Library
from ..options import Options
from ..options import Settings as BuildSettings
from ..program import Program
from . import network, source, traces
from .engine import Engine
from .settings import for_texts

Prompt: TypeAlias = str | Sequence[int] | torch.Tensor


def _memory_bytes(device: torch.device, model: torch.nn.Module) -> int:
    """What the module itself leaves of the device's memory."""
    taken = sum(each.nbytes for each in model.parameters() if each.device == device)
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory - taken)
    return int(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") - taken)


def _library(text: str, imports: dict[str, bytes], flags: list[str]) -> Library:
    with toolchain.shared_library(text, flags, imports) as path:
        return Library(path)


def _load_module(program: Program, flags: list[str], device: torch.device) -> Context:
    text, imports, stored = files.split_stored(program)
    library = _library(text, imports, flags)
    weights = {each.key: each.tensor.detach() if device.type == "cuda" else each.tensor.cpu() for each in stored}
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()  # loading reads them on a stream of its own
    return Context(library, device, weights, {})


class Generator:
    """Generates from `model`, which is a model of transformers, or its name or folder. It keeps a copy of the weights.

    Up to `max_texts` texts run at once, and others wait. Each has up to `max_tokens` tokens, its prompt included.
    `cache_tokens` is the size of the KV cache that they share. `dtype` is that of `from_pretrained`, and `tokenizer`
    is by default the model's own. The other options are as for `compile`.
    """

    def __init__(
        self,
        model: transformers.PreTrainedModel | str | os.PathLike,
        target: str = "auto",
        max_texts: int = 8,
        max_tokens: int = 2048,
        *,
        cache_tokens: int | None = None,
        dtype: torch.dtype | None = None,
        tokenizer: transformers.PreTrainedTokenizerBase | None = None,
        quantize: str | None = None,
        tf32: bool | None = None,
        deterministic: bool | None = None,
        tuning: str | os.PathLike | None = None,
        arch: str | None = None,
    ) -> None:
        options = Options(target, tf32, deterministic, tuning, arch, quantize)
        for name, size in {"max_texts": max_texts, "max_tokens": max_tokens, "cache_tokens": cache_tokens}.items():
            if size is not None and operator.index(size) < 1:
                raise ValueError(f"{name} must be positive, not {size}")
        published = None
        if isinstance(model, (str, os.PathLike)):
            published = checkpoint.read(model, dtype)
            self._name, model = os.fspath(model), published.model
            has_gpu = target == "auto" and torch.cuda.is_available()
            device = options.device({torch.device("cuda", torch.cuda.current_device())} if has_gpu else set())
        elif not isinstance(model, transformers.PreTrainedModel):
            raise TypeError(f"expected a model of transformers, or its name or folder, not {type(model).__name__}")
        elif dtype not in (None, model.dtype):
            raise ValueError(f"the model is in {model.dtype}; convert it with model.to({dtype})")
        elif model.device.type == "meta":
            raise Error("the model is on the meta device, and so has no weights; give its name or folder instead")
        else:
            self._name, device = model.name_or_path, options.device({each.device for each in model.parameters()})
        if tokenizer is not None:
            self.tokenizer = tokenizer
        self.max_tokens = min(max_tokens, network.most_positions(model) or max_tokens, cache_tokens or max_tokens)
        self.generation_config = model.generation_config
        step_tokens = source.step_tokens(model, max_texts, device)
        sizes = source.Sizes(max_texts, self.max_tokens, cache_tokens, _memory_bytes(device, model), step_tokens)
        flags = options.flags(device, BuildSettings(*options.settings(device.type == "cuda")), None)
        self._program = functools.cache(functools.partial(source.assemble, model, published, sizes))
        if published:
            library = _library(*traces.remembered(published, sizes, self._program), flags)
            context = Context(library, device, published.folder, {})
        else:
            context = _load_module(self._program(), flags, device)
        (logits,) = context.library.tensors(TG_OUTPUT, context.library.entry_names().index("forward"))
        self._vocabulary = logits.shape[1]
        runs_ahead = device.type == "cuda" or target == "cuda-sim"
        self._engine = Engine(context, device, max_texts, step_tokens, runs_ahead)

    @functools.cached_property
    def tokenizer(self) -> transformers.PreTrainedTokenizerBase:
        if not self._name:
            raise Error("the model has no name to find its tokenizer by; pass token ids, or a tokenizer to Generator")
        return transformers.AutoTokenizer.from_pretrained(self._name)

    def _ids(self, index: int, prompt: Prompt) -> list[int]:
        try:
            ids = self.tokenizer.encode(prompt) if isinstance(prompt, str) else list(map(operator.index, prompt))
        except TypeError:
            raise ArgumentError(f"prompt {index} must be a string or a list of token ids, not {prompt!r:.80}") from None
        if not ids:
            raise ArgumentError(f"prompt {index} has no tokens")
        if (bad := min(ids)) < 0 or (bad := max(ids)) >= self._vocabulary:
            raise ArgumentError(f"prompt {index} has the token {bad}, and the vocabulary has {self._vocabulary}")
        return ids

    def stream(self, prompts: Sequence[Prompt], **settings: Any) -> Iterator[tuple[int, int]]:
        """Gives the number of a prompt and its next token id, as each is made. Closing the stream ends its texts."""
        return self._stream(self._all_ids(prompts), settings)

    def _all_ids(self, prompts: Sequence[Prompt]) -> list[list[int]]:
        if isinstance(prompts, str):
            raise ArgumentError("the prompts must be a list; put a single one in brackets")
        return [self._ids(index, prompt) for index, prompt in enumerate(prompts)]

    def _stream(self, prompts: list[list[int]], given: dict[str, Any]) -> Iterator[tuple[int, int]]:
        settings = for_texts(self.generation_config, given, list(map(len, prompts)), self.max_tokens)
        for index, (ids, own) in enumerate(zip(prompts, settings, strict=True)):
            if len(ids) + own.max_new_tokens > self.max_tokens:
                raise ArgumentError(
                    f"prompt {index} is too long: its {len(ids)} tokens and {own.max_new_tokens} new ones are more "
                    f"than max_tokens, which is {self.max_tokens}"
                )
        return self._engine.stream(prompts, settings)

    def generate(self, prompts: Sequence[Prompt], **settings: Any) -> list[Any]:
        """Gives the new token ids for each list of ids, and the new text for each string.

        The settings have transformers' names, and a list gives each text its own. Decoding is greedy, unless
        `do_sample` or a setting of sampling is given.
        """
        prompts = prompts if isinstance(prompts, str) else list(prompts)
        ids = self._all_ids(prompts)
        made: list[list[int]] = [[] for _ in ids]
        for index, token in self._stream(ids, settings):
            made[index].append(token)
        return [
            self._text(old, new) if isinstance(given, str) else new
            for given, old, new in zip(prompts, ids, made, strict=True)
        ]

    def _text(self, prompt: list[int], new: list[int]) -> str:
        """Some tokenizers drop the space that a text starts with, so it is decoded after its prompt."""
        before, whole, alone = self.tokenizer.decode([prompt, prompt + new, new], skip_special_tokens=True)
        text: str = whole[len(before) :] if whole.startswith(before) else alone
        return text

    def export(self, path: str | os.PathLike) -> None:
        """Writes `path`/model.tg. It loads the checkpoint that was named, and a module gets a file of weights."""
        (settings,) = for_texts(self.generation_config, {"do_sample": True, "seed": 0}, [0], self.max_tokens)
        files.write(source.standalone(self._program(), settings), path)
