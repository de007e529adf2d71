"""Puts a traced model and the .tg files of this folder together as one program."""

import dataclasses
import fnmatch
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

from ..checkpoint import Checkpoint
from ..program import Program
from ..syntax import dtype_text
from ..translate.nodes import value_of
from ..translate.stored import File, Pool
from ..translate.trace import Trace
from ..translate.translator import entry_of
from . import attention, network, padded
from .settings import Settings

PAGE = 128
PROMPT_ROWS = 512  # of a step, beside a row for each text that decodes
GPU_STEP_ROWS = 2048  # at which a GPU's matmuls reach their full rate
PADDED_PROMPT_ROWS = 64  # where each row may need a copy of its keys
CACHE_SHARE = 0.8  # of the memory that the weights leave
COMMON_WORLD_SIZE = 8  # a vocabulary that it does not divide stays whole
# The axis of a weight that each style of transformers' tp_plan splits. Other styles stay whole, which is also right.
SPLIT_AXES = {"colwise": -2, "packed_colwise": -2, "rowwise": -1, "embedding_rowwise": 0, "colwise_gather_output": -2}


def _text(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def _constants(values: Mapping[str, object]) -> str:
    return "".join(f"const {name} = {value!r}\n" for name, value in values.items())


def _shards(model: transformers.PreTrainedModel) -> dict[str, int]:
    axes, vocabulary = {}, model.config.get_text_config(decoder=True).vocab_size
    for key, tensor in model.named_parameters():
        owner = key.rpartition(".")[0]
        styles = [style for pattern, style in model.tp_plan.items() if fnmatch.filter([key, owner], pattern)]
        axis = SPLIT_AXES.get(styles[0]) if styles else None
        if vocabulary % COMMON_WORLD_SIZE and vocabulary in tensor.shape:
            continue
        if axis is not None and tensor.ndim > 1 and not key.endswith("bias"):
            axes[key] = axis % tensor.ndim
        elif axis == SPLIT_AXES["colwise"] and tensor.ndim:
            axes[key] = tensor.ndim - 1
    return axes


def _cached(trace: Trace) -> list[list[torch.Tensor]]:
    """The keys and the values of each layer."""
    places = {attention.cached_attention: slice(2, 4), padded.padded_cache: slice(1, 3)}
    calls = sorted((node for node in trace.graph.nodes if node.target in places), key=lambda node: node.args[0])
    return [list(map(value_of, node.args[places[node.target]])) for node in calls]


def _cache_state(layers: list[list[torch.Tensor]], is_split: bool) -> str:
    def pages(x: torch.Tensor) -> str:
        return f"Pages({x.shape[1]}, {x.shape[2]}, {dtype_text(x.dtype)})"

    types = [f"{{keys: {pages(keys)}, values: {pages(values)}}}" for keys, values in layers]
    listed = f"{types[0]}; {len(types)}" if len(set(types)) == 1 else ", ".join(types)
    return f"state kv_cache: [{listed}]{' shard(1)' * is_split}\n"


class Sizes(NamedTuple):
    max_texts: int
    max_tokens: int
    cache_tokens: int | None  # by default all texts have room at their longest, if the memory allows
    memory_bytes: int
    step_tokens: int

    def pages(self, weight_bytes: int, token_bytes: int) -> int:
        text_pages = math.ceil(self.max_tokens / PAGE)
        fitting = int(CACHE_SHARE * (self.memory_bytes - weight_bytes)) // (token_bytes * PAGE)
        wanted = math.ceil(self.cache_tokens / PAGE) if self.cache_tokens else min(self.max_texts * text_pages, fitting)
        return max(wanted, text_pages)


def step_tokens(model: transformers.PreTrainedModel, max_texts: int, device: torch.device) -> int:
    if network.has_own_attention(model):
        return max_texts + PADDED_PROMPT_ROWS
    return max(max_texts + PROMPT_ROWS, GPU_STEP_ROWS if device.type == "cuda" else 0)


def assemble(model: transformers.PreTrainedModel, checkpoint: Checkpoint | None, sizes: Sizes) -> Program:
    """The program has the entries for a caller who takes the steps."""
    captured = network.trace(model, sizes.step_tokens, sizes.max_tokens)
    trace, shards = captured.trace, _shards(model)
    layers = _cached(trace)
    constants = {"TEXTS": sizes.max_texts, "MAX_TOKENS": sizes.max_tokens, "CACHE_TOKENS": PAGE, "PAGE": PAGE}
    constants |= {"STEP_TOKENS": sizes.step_tokens, "VOCABULARY": value_of(trace.results[-1][1]).shape[1]}
    cache = [_constants(constants), _text("cache.tg"), _cache_state(layers, bool(shards))]
    library = "".join([*cache, _text("steps.tg"), _text("batch.tg")])
    declared = set(re.findall(r"^(?:export def|def|const|dim|type|state) (\w+)", library, re.MULTILINE))
    file = File(Pool([trace]), declared, inner=set(re.findall(r"\w+", library)), given=cache)
    file.shards = {} if checkpoint else shards
    program = entry_of(trace, False, captured.dim_names, "forward", file)
    program.declarations.insert(len(cache), _text("steps.tg"))
    if checkpoint:
        checkpoint.declare(program, shards)
    # Only now is the size of quantized weights known.
    token_bytes = sum(x.shape[1] * x.shape[2] * x.itemsize for layer in layers for x in layer)
    pages = sizes.pages(sum(stored.tensor.nbytes for stored in program.stored), token_bytes)
    program.declarations[0] = _constants(constants | {"CACHE_TOKENS": pages * PAGE})
    return program


def standalone(program: Program, settings: Settings) -> Program:
    """Adds the entry `generate`, as the first, with the settings that it has no inputs for."""
    names = ("eos_token_id", "min_new_tokens", "repetition_penalty", "top_k", "top_p", "min_p")
    constants = _constants({name.upper(): getattr(settings, name) for name in names})
    return dataclasses.replace(program, declarations=[constants, _text("batch.tg"), *program.declarations])
