"""The hand-written GPT-2 of the examples, against transformers."""

import copy
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from numeric.program import Program, save

from .architectures import unsettled
from .checks import assert_accurate

SOURCE = Path(__file__).resolve().parents[2] / "examples" / "gpt2" / "gpt2.tg"
CHECKPOINT = "openai-community/gpt2"
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}


@torch.no_grad()
def check(program, wide, dtype, weights, shapes):
    model = wide if dtype == torch.float32 else copy.deepcopy(wide).to(dtype)
    for shape in shapes:
        ids = torch.randint(wide.config.vocab_size, shape)
        exact = wide(ids.to(wide.device)).logits
        eager = exact if model is wide else model(ids.to(wide.device)).logits
        assert_accurate(program.run({"ids": ids}, "--weights", weights)["logits"], eager, exact)


def test_published_weights_on_the_cpu(tmp_path, exhaustive):
    model = transformers.GPT2LMHeadModel.from_pretrained(CHECKPOINT).eval()
    weights = hf_hub_download(CHECKPOINT, "model.safetensors")
    check(Program(tmp_path, "cpu", SOURCE), model, torch.float32, weights, [(1, 1), (3, 77)])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
def test_random_weights_on_the_gpu(dtype, tmp_path):
    with torch.device("cuda"):
        model = unsettled(transformers.GPT2LMHeadModel(transformers.GPT2Config())).eval()
    weights = save(model.transformer.state_dict(), tmp_path / "model.safetensors")
    program = Program(tmp_path, "cuda", SOURCE, "-D", f"DTYPE={dtype}")
    check(program, model, DTYPES[dtype], weights, [(1, 1), (3, 77), (1, 128), (2, 1024)])
