"""Workloads of models as transformers, timm and diffusers publish them: unmodified, with random weights."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from workloads import F32, Maker, Workload, vision

F16 = torch.float16
Made = tuple[nn.Module, tuple[Tensor, ...]]

IDS = 20000  # every vocabulary here has at least this many tokens
CACHED_TOKENS = 1024

LLAMA_1B = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "tie_word_embeddings": True,
    "max_position_embeddings": 8192,
}
# These are two of the 48 layers of Qwen3-30B-A3B.
QWEN3_MOE = {
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 32000,
}
MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
T5_BASE = {"d_model": 768, "d_ff": 3072, "num_layers": 12, "num_heads": 12}
WHISPER_SMALL_ENCODER = {
    "d_model": 768,
    "encoder_layers": 12,
    "encoder_attention_heads": 12,
    "encoder_ffn_dim": 3072,
    "decoder_layers": 1,
    "decoder_attention_heads": 12,
}


class Call(nn.Module):
    """Calls a model in the way that `how` says, with tensors alone for arguments and results."""

    def __init__(self, model: nn.Module, how: Callable) -> None:
        super().__init__()
        self.model, self.how = model, how

    def forward(self, *args: Tensor) -> Tensor:
        return self.how(self.model, *args)


def transformer(kind: str, dtype: torch.dtype, head: str = "AutoModel", **settings: Any) -> Any:
    with torch.device("cpu"):
        import transformers

        auto = getattr(transformers, head)
    return auto.from_config(transformers.AutoConfig.for_model(kind, **settings), dtype=dtype)


def encode(kind: str, batch: int, tokens: int, **settings: Any) -> Maker:
    """The texts' lengths run from a quarter of `tokens` to all of them, and a mask hides the padding."""

    def make(dtype: torch.dtype) -> Made:
        model = Call(transformer(kind, dtype, **settings), lambda m, ids, mask: m(ids, mask).last_hidden_state)
        mask = torch.arange(tokens) < torch.linspace(tokens // 4, tokens, batch)[:, None]
        return model, (torch.randint(IDS, (batch, tokens)), mask.long())

    return make


def prefill(kind: str, tokens: int, **settings: Any) -> Maker:
    def make(dtype: torch.dtype) -> Made:
        model = transformer(kind, dtype, "AutoModelForCausalLM", **settings)
        last_logits = Call(model, lambda m, ids: m(ids, use_cache=False, logits_to_keep=1).logits)
        return last_logits, (torch.randint(IDS, (1, tokens)),)

    return make


class Decode(nn.Module):
    """Takes one token for each text of a batch. Each text has its own position in a cache."""

    def __init__(self, model: Any, batch: int) -> None:
        import transformers

        super().__init__()
        transformers.AttentionInterface.register("cached", Decode.attend)
        model.set_attn_implementation("cached")
        self.model, config = model, model.config
        shape = (batch, config.num_key_value_heads, CACHED_TOKENS, config.head_dim)
        for layer in range(config.num_hidden_layers):
            self.register_buffer(f"keys{layer}", torch.randn(shape, dtype=model.dtype))
            self.register_buffer(f"values{layer}", torch.randn(shape, dtype=model.dtype))

    @staticmethod
    def attend(layer: Any, q: Tensor, k: Tensor, v: Tensor, _mask: None, **more: Any) -> tuple[Tensor, None]:
        cache, at = more["cache"]
        keys, values = getattr(cache, f"keys{layer.layer_idx}"), getattr(cache, f"values{layer.layer_idx}")
        texts = torch.arange(len(at), device=at.device)
        keys[texts, :, at], values[texts, :, at] = k[:, :, 0], v[:, :, 0]
        is_seen = torch.arange(CACHED_TOKENS, device=at.device) <= at[:, None, None, None]
        rows = q.reshape(*keys.shape[:2], -1, q.shape[-1])  # the heads that share their keys act as rows
        y = F.scaled_dot_product_attention(rows, keys, values, is_seen, scale=more["scaling"])
        return y.reshape(len(at), 1, -1, q.shape[-1]), None

    def forward(self, ids: Tensor, at: Tensor) -> Tensor:
        return self.model(ids[:, None], position_ids=at[:, None], use_cache=False, cache=(self, at)).logits


def decode(kind: str, batch: int, **settings: Any) -> Maker:
    def make(dtype: torch.dtype) -> Made:
        model = Decode(transformer(kind, dtype, "AutoModelForCausalLM", **settings), batch)
        return model, (torch.randint(IDS, (batch,)), CACHED_TOKENS - 1 - torch.arange(batch))

    return make


def listen(kind: str, shape: tuple[int, ...], part: str = "", **settings: Any) -> Maker:
    def make(dtype: torch.dtype) -> Made:
        model = transformer(kind, dtype, **settings).get_submodule(part)
        return Call(model, lambda m, sound: m(sound).last_hidden_state), (torch.randn(shape, dtype=dtype),)

    return make


def sd_unet(dtype: torch.dtype) -> Made:
    with torch.device("cpu"):
        from diffusers import UNet2DConditionModel

    model = Call(UNet2DConditionModel(cross_attention_dim=768), lambda m, *args: m(*args).sample).to(dtype)
    latents, text = torch.randn(2, 4, 64, 64, dtype=dtype), torch.randn(2, 77, 768, dtype=dtype)
    return model, (latents, torch.full((2,), 500), text)


def sd_vae(dtype: torch.dtype) -> Made:
    with torch.device("cpu"):
        from diffusers import AutoencoderKL

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    model = AutoencoderKL(**blocks, block_out_channels=[128, 256, 512, 512], layers_per_block=2)
    return model.decoder.to(dtype), (torch.randn(1, 4, 64, 64, dtype=dtype),)


def lstm(dtype: torch.dtype) -> Made:
    model = Call(nn.LSTM(512, 512, 2, batch_first=True, dtype=dtype), lambda m, x: m(x)[0])
    return model, (torch.randn(64, 100, 512, dtype=dtype),)


def _pass_messages(layers: nn.ModuleList, x: Tensor, source: Tensor, target: Tensor) -> Tensor:
    for layer in layers:
        x = F.relu(layer(x + torch.zeros_like(x).index_add(0, target, x[source])))
    return x


def graph_net(dtype: torch.dtype) -> Made:
    """Three rounds of message passing, on a random graph of the size of ogbn-arxiv."""
    nodes, edges, width = 169343, 1166243, 128
    layers = nn.ModuleList(nn.Linear(width, width, dtype=dtype) for _ in range(3))
    return Call(layers, _pass_messages), (torch.randn(nodes, width, dtype=dtype), *torch.randint(nodes, (2, edges)))


def image_loss(name: str, batch: int, **options: Any) -> Maker:
    def make(dtype: torch.dtype) -> Made:
        model, (images,) = vision(name, batch, **options)(dtype)
        return Call(model, lambda m, x, labels: F.cross_entropy(m(x), labels)), (images, torch.randint(1000, (batch,)))

    return make


def text_loss(kind: str, head: str, batch: int, tokens: int, **settings: Any) -> Maker:
    def make(dtype: torch.dtype) -> Made:
        model = transformer(kind, dtype, head, use_cache=False, **settings)
        return Call(model, lambda m, ids: m(ids, labels=ids).loss), (torch.randint(IDS, (batch, tokens)),)

    return make


PUBLISHED = {
    "bert_1x128": Workload(encode("bert", 1, 128), speedup=2.6),
    "bert_32x384": Workload(encode("bert", 32, 384), speedup=1.5),
    "minilm_f32_64x128": Workload(encode("bert", 64, 128, **MINILM), speedup=1.5, dtype=F32),
    "t5_encoder_8x512": Workload(encode("t5", 8, 512, head="AutoModelForTextEncoding", **T5_BASE), speedup=3.6),
    "llama1b_prefill_2048": Workload(prefill("llama", 2048, **LLAMA_1B), speedup=1.4),
    "llama1b_decode_1": Workload(decode("llama", 1, **LLAMA_1B), speedup=2.0),
    "llama1b_decode_8": Workload(decode("llama", 8, **LLAMA_1B), speedup=1.85),
    "llama1b_decode_64": Workload(decode("llama", 64, **LLAMA_1B), speedup=1.75),
    "qwen3_moe_1x1024": Workload(prefill("qwen3_moe", 1024, **QWEN3_MOE), speedup=1.4),
    "qwen3_moe_1x1": Workload(prefill("qwen3_moe", 1, **QWEN3_MOE), speedup=1.9),
    "whisper_encoder_8": Workload(
        listen("whisper", (8, 80, 3000), "encoder", **WHISPER_SMALL_ENCODER), speedup=1.6, dtype=F16
    ),
    "wav2vec2_8x10s": Workload(listen("wav2vec2", (8, 160000)), speedup=7.0, dtype=F16),
    "resnet50_f32_32": Workload(
        vision("resnet50", 32, torch.contiguous_format, zero_init_last=False), speedup=1.3, dtype=F32
    ),
    "efficientnet_b0_128": Workload(vision("efficientnet_b0", 128), speedup=2.0),
    "swin_tiny_64": Workload(vision("swin_tiny_patch4_window7_224", 64), speedup=2.2),
    "sd_unet": Workload(sd_unet, speedup=1.7, dtype=F16),
    "sd_vae": Workload(sd_vae, speedup=1.5),
    "lstm_64x100": Workload(lstm, speedup=1.5, dtype=F16, is_compilable=False),
    "graph_net": Workload(graph_net, speedup=1.5, dtype=F32),
}

# Each gives a loss, whose gradients are taken through torch.compile, with products in bf16 by autocast.
LOSSES = {
    "train_resnet50_64": Workload(image_loss("resnet50", 64, zero_init_last=False), speedup=1.2, dtype=F32),
    "train_bert_32x128": Workload(text_loss("bert", "AutoModelForMaskedLM", 32, 128), speedup=1.3, dtype=F32),
    "train_llama_2x2048": Workload(
        text_loss("llama", "AutoModelForCausalLM", 2, 2048, **LLAMA_1B | {"num_hidden_layers": 4, "vocab_size": 32000}),
        speedup=1.15,
        dtype=F32,
    ),
}
