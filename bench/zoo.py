"""More models as they are published, with the default layout of their weights. None has a target of its own."""

from typing import Any

import torch
from published import F16, IDS, Call, Made, encode, prefill, transformer
from workloads import F32, Maker, Workload, vision

NCHW = torch.contiguous_format

BART_BASE = {"d_model": 768} | {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in {"layers": 6, "attention_heads": 12, "ffn_dim": 3072}.items()
}
DEBERTA_V3_BASE = {
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "relative_attention": True,
    "position_buckets": 256,
    "norm_rel_ebd": "layer_norm",
    "share_att_key": True,
    "pos_att_type": ["p2c", "c2p"],
    "position_biased_input": False,
}
GEMMA3_1B = {
    "hidden_size": 1152,
    "intermediate_size": 6912,
    "num_hidden_layers": 26,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "sliding_window": 512,
}
SAM_BASE: dict[str, Any] = {"vision_config": {"initializer_range": 0.02}}  # by default all weights round to zero
QWEN2_05B = {
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}


def see(kind: str, batch: int, side: int, result: str, head: str = "AutoModel", part: str = "", **more: Any) -> Maker:
    def make(dtype: torch.dtype) -> Made:
        model = transformer(kind, dtype, head, **more).get_submodule(part)
        return Call(model, lambda m, images: m(images)[result]), (torch.randn(batch, 3, side, side, dtype=dtype),)

    return make


def clip(dtype: torch.dtype) -> Made:
    model = Call(transformer("clip", dtype), lambda m, ids, images: m(ids, images).logits_per_image)
    return model, (torch.randint(IDS, (64, 77)), torch.randn(64, 3, 224, 224, dtype=dtype))


def bart(dtype: torch.dtype) -> Made:
    model = transformer("bart", dtype, "AutoModelForSeq2SeqLM", **BART_BASE)
    logits = Call(model, lambda m, text, summary: m(text, decoder_input_ids=summary, use_cache=False).logits)
    return logits, (torch.randint(IDS, (8, 512)), torch.randint(IDS, (8, 128)))


def dit(dtype: torch.dtype) -> Made:
    with torch.device("cpu"):
        from diffusers import DiTTransformer2DModel

    model = Call(DiTTransformer2DModel(out_channels=8), lambda m, *args: m(*args).sample).to(dtype)
    return model, (torch.randn(8, 4, 32, 32, dtype=dtype), torch.full((8,), 500), torch.randint(1000, (8,)))


ZOO = {
    "convnext_tiny_64": Workload(vision("convnext_tiny", 64, NCHW, ls_init_value=0.1)),
    "mobilenetv3_128": Workload(vision("mobilenetv3_large_100", 128, NCHW), dtype=F16),
    "densenet121_32": Workload(vision("densenet121", 32, NCHW), dtype=F16),
    "segformer_b0_8": Workload(see("segformer", 8, 512, "logits", "AutoModelForSemanticSegmentation"), dtype=F32),
    "detr_2": Workload(see("detr", 2, 800, "logits", "AutoModelForObjectDetection"), dtype=F16),
    "dinov2_base_32": Workload(see("dinov2", 32, 224, "last_hidden_state", image_size=518)),
    "sam_base_1": Workload(see("sam", 1, 1024, "last_hidden_state", part="vision_encoder", **SAM_BASE), dtype=F16),
    "clip_64": Workload(clip, dtype=F16),
    "deberta_v3_16x512": Workload(encode("deberta-v2", 16, 512, **DEBERTA_V3_BASE), dtype=F16),
    "modernbert_8x1024": Workload(encode("modernbert", 8, 1024)),
    "bart_8x512": Workload(bart),
    "gemma3_1b_prefill_2048": Workload(prefill("gemma3_text", 2048, **GEMMA3_1B)),
    "qwen2_05b_prefill_512": Workload(prefill("qwen2", 512, **QWEN2_05B)),
    "dit_xl_8": Workload(dit, dtype=F16),
}
