"""Quantized checkpoints give what the same model gives with their weights multiplied out, and stay quantized."""

import json
import re
from unittest import mock

import pytest
import tgc
import torch
import transformers
from numeric.program import command
from tgc import checkpoint

from ..checks import assert_accurate, device_of, relative_error
from . import packing
from .running import export, logits_of, random_model, run, tokens

FORMATS = {
    "gptq": packing.gptq(),
    "gptq reordered": packing.gptq(4, 32, True),
    "gptq v2": packing.gptq(4, 64, checkpoint_format="gptq_v2"),
    "gptq by channel": packing.gptq(4, -1),
    "gptq 8 bits": packing.gptq(8, 32, True),
    "gptq v2 8 bits": packing.gptq(8, checkpoint_format="gptq_v2"),
    "awq": packing.awq(),
    "w4a16": packing.pack_quantized(),
    "w4a16 with zeros": packing.pack_quantized(4, 128, False, "group"),
    "w4a16 in small groups": packing.pack_quantized(4, 16, False, dtype=torch.float32),
    "w8a16": packing.pack_quantized(8, None),
    "fp8 weights": packing.float_quantized("channel"),
    "fp8 weights by block": packing.float_quantized("block"),
    "fp8 static": packing.float_quantized("tensor", "tensor"),
    "fp8 dynamic": packing.float_quantized("channel", "token"),
    "fp8 by group": packing.float_quantized("block", "group"),
    "fp8 blocks": packing.block_fp8(),
    "fp8 ragged blocks": packing.block_fp8((48, 96), True),
    "fp8 by tensor": packing.static_fp8(),
    "mxfp4": packing.mxfp4_pack_quantized(),
    "mxfp4 experts": ({"quant_method": "mxfp4"}, None),
}
CASES = [(kind, name) for kind in ("llama", "mixtral") for name in FORMATS if name != "mxfp4 experts"]
CASES += [("gpt_oss", "mxfp4 experts"), ("gpt2", "gptq reordered"), ("deepseek_v3", "fp8 blocks"), ("qwen3_moe", "awq")]
USUAL_CASES = [("mixtral", "gptq reordered"), ("llama", "awq"), ("llama", "fp8 blocks"), ("gpt_oss", "mxfp4 experts")]


def reference(path, layers, ids, dtype=torch.float32):
    """The model with whole weights. A layer is known by its first weights, and experts have two layers in one."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        path / "exact", dtype=dtype, experts_implementation="eager"
    )
    known = {tuple(layer.weight[0, :16].to(dtype).tolist()): layer for layer in layers if layer.round_input}
    linear = torch.nn.functional.linear

    def rounding_linear(x, weight, bias=None):
        layer = known.get(tuple(weight[0, :16].tolist()))
        if not layer:
            return linear(x, weight, bias)
        own, rest = weight[: len(layer.weight)], weight[len(layer.weight) :]
        y = linear(layer.round_input(x.float()).to(dtype), own, bias)
        return torch.cat([y, rounding_linear(x, rest)], -1) if len(rest) else y

    with mock.patch.object(torch.nn.functional, "linear", rounding_linear):
        return logits_of(model, ids)


@pytest.mark.parametrize(("kind", "name"), CASES)
def test_logits(kind, name, tmp_path, request):
    if (kind, name) not in USUAL_CASES:
        request.getfixturevalue("exhaustive")
    layers, ids = packing.quantize(random_model(kind), tmp_path, *FORMATS[name]), tokens(6)
    assert relative_error(run(tmp_path / "quantized", ids, tmp_path / "out"), reference(tmp_path, layers, ids)) < 1e-5


@pytest.mark.parametrize("count", [1, 20])
@pytest.mark.parametrize(
    ("kind", "name", "dtype"),
    [
        ("llama", "gptq reordered", torch.float16),
        ("llama", "awq", torch.bfloat16),
        ("llama", "w4a16", torch.bfloat16),
        ("llama", "fp8 weights", torch.bfloat16),
        ("mixtral", "gptq", torch.float16),
        ("llama", "fp8 weights by block", torch.bfloat16),
        ("gpt_oss", "mxfp4 experts", torch.bfloat16),
        ("mixtral", "gptq v2 8 bits", torch.float16),
        ("llama", "fp8 static", torch.bfloat16),
        ("llama", "fp8 dynamic", torch.bfloat16),
        ("llama", "fp8 blocks", torch.bfloat16),
        ("mixtral", "fp8 blocks", torch.bfloat16),
    ],
)
def test_logits_in_16_bits(kind, name, dtype, count, target, tmp_path, exhaustive):
    layers, ids = packing.quantize(random_model(kind, dtype), tmp_path, *FORMATS[name]), tokens(count)
    got = run(tmp_path / "quantized", ids.to(device_of(target)), tmp_path / "out", target)
    assert_accurate(got, reference(tmp_path, layers, ids, dtype), reference(tmp_path, layers, ids))


@pytest.mark.parametrize(("kind", "name", "dtype"), [("llama", "awq", "f16"), ("qwen3_moe", "w4a16", "bf16")])
def test_weights_stay_quantized_and_reach_their_kernels(kind, name, dtype, tmp_path):
    model = random_model(kind, {"f16": torch.float16, "bf16": torch.bfloat16}[dtype])
    packing.quantize(model, tmp_path, *FORMATS[name])
    export(tmp_path / "quantized", tokens(1), tmp_path / "out")
    entry = command("tgc", "explain", tmp_path / "out" / "model.tg", "--target", "cuda-sim").split("== entry")[1]
    kilobytes = float(re.search(r"^  weights +([\d.]+) kB", entry, re.MULTILINE)[1])
    assert 1000 * kilobytes < 1.2 * (tmp_path / "quantized" / "model.safetensors").stat().st_size
    assert entry.count("quantized GEMV") == 4  # q, k and v are one, as are gate and up


@pytest.mark.parametrize("name", ["fp8 dynamic", "fp8 blocks"])
def test_rounded_inputs_reach_the_fp8_tensor_cores(name, tmp_path, request):
    if name != "fp8 blocks":
        request.getfixturevalue("exhaustive")
    packing.quantize(random_model("llama", torch.bfloat16), tmp_path, *FORMATS[name])
    export(tmp_path / "quantized", tokens(20), tmp_path / "out")
    entry = command("tgc", "explain", tmp_path / "out" / "model.tg", "--target", "cuda-sim").split("== entry")[1]
    assert len(re.findall(r"schedule +\w+ GEMM.*fp8", entry)) == 4


def test_experts_that_treat_their_inputs_take_any_number_of_tokens(tmp_path, exhaustive):
    layers = packing.quantize(random_model("mixtral"), tmp_path, *FORMATS["fp8 by tensor"])
    export(tmp_path / "quantized", tokens(5), tmp_path / "out", shapes=({1: torch.export.Dim("T", max=64)},))
    loaded = tgc.load(tmp_path / "out", tmp_path / "quantized", "cpu")
    for ids in map(tokens, (2, 9)):
        assert relative_error(loaded(ids), reference(tmp_path, layers, ids)) < 1e-5


def test_square_experts_are_turned(tmp_path, exhaustive):
    packing.quantize(random_model("gpt_oss", intermediate_size=128), tmp_path, *FORMATS["mxfp4 experts"])
    ids = tokens(6)
    assert relative_error(run(tmp_path / "quantized", ids, tmp_path / "out"), reference(tmp_path, [], ids)) < 1e-5


def test_transformers_reads_the_same_weights_from_fp8_blocks(tmp_path, exhaustive):
    packing.quantize(random_model("mixtral"), tmp_path, *packing.block_fp8((32, 64)))
    load, whole = transformers.AutoModelForCausalLM.from_pretrained, transformers.FineGrainedFP8Config(dequantize=True)
    theirs = load(tmp_path / "quantized", quantization_config=whole).state_dict()
    torch.testing.assert_close(theirs, load(tmp_path / "exact").state_dict(), rtol=0, atol=0)


def with_setting(name, *path):
    settings = json.loads(json.dumps(FORMATS[name][0]))
    place = settings
    for key in path[:-2]:
        place = place[key]
    place[path[-2]] = path[-1]
    return name, settings


GROUP = "config_groups", "group_0"


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        (*with_setting("gptq", "quant_method", "hqq"), "method 'hqq' is not supported"),
        (*with_setting("gptq", "bits", 3), "gptq with bits=3"),
        (*with_setting("gptq", "checkpoint_format", "marlin"), "checkpoint_format='marlin'"),
        (*with_setting("gptq", "group_size", 64), "g_idx does not put 64 inputs in each group"),
        (*with_setting("awq", "version", "gemv"), "awq with version='gemv'"),
        (*with_setting("w4a16", "format", "nvfp4-pack-quantized"), "format='nvfp4-pack-quantized'"),
        (*with_setting("w4a16", "kv_cache_scheme", {"num_bits": 8}), "kv_cache_scheme is not supported"),
        (*with_setting("w4a16", "sparsity_config", {"format": "sparse-bitmask"}), "'sparse-bitmask'"),
        (*with_setting("w4a16", *GROUP, "weights", "symmetric", False), r"lacks \S+weight_zero_point"),
        (*with_setting("fp8 dynamic", *GROUP, "input_activations", "type", "int"), r"\('int', 8\)"),
        (*with_setting("fp8 dynamic", *GROUP, "input_activations", "strategy", "tensor"), r"\(True, 'tensor'\)"),
        (*with_setting("fp8 blocks", "activation_scheme", "static"), r"lacks \S+input_scale"),
        ("awq", FORMATS["fp8 blocks"][0], "lacks weights"),
    ],
)
def test_what_is_unknown_is_refused_by_name(name, settings, message, tmp_path):
    packing.quantize(random_model("llama"), tmp_path, settings, FORMATS[name][1])
    with pytest.raises(tgc.Error, match=message):
        checkpoint.read(tmp_path / "quantized")
