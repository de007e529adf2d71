"""Shapes from real models, and odd ones, to show that speed does not depend on a lucky size."""

import dataclasses
import functools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
import workloads
from report import DYNAMIC_SUFFIX
from torch import Tensor
from torch.export import Dim
from workloads import Function, Workload, on_random

LEAST_SPEEDUP = 0.8
LONGEST = 32768

# Rows, output features, input features.
LINEARS = [
    # BERT-base and GPT-2, at one short text and at a batch.
    *[(rows, n, k) for rows in (128, 4096) for n, k in ((2304, 768), (768, 768), (3072, 768), (768, 3072))],
    # Llama 3 8B, decoding and reading a prompt.
    *[(rows, n, k) for rows in (1, 32, 2048) for n, k in ((6144, 4096), (4096, 14336))],
    (8, 128256, 2048),  # Llama 3.2 1B's last layer
    (256, 28672, 4096),
    (512, 11008, 4096),  # Llama 2 7B
    (1024, 18944, 3584),  # Qwen2 7B
    (64, 4864, 896),  # Qwen2 0.5B
    (1576, 3072, 768),  # ViT-B, 8 images
    (4112, 1024, 4096),  # ViT-L/14, 16 images
    (1500, 1536, 384),  # Whisper tiny
    (448, 51865, 384),
    (8192, 384, 1536),  # MiniLM
    (512, 30522, 768),  # BERT's last layer
    (154, 320, 768),  # Stable Diffusion's cross-attention
    (8192, 2560, 320),
    (200704, 64, 256),  # a 1x1 convolution of ResNet-50
    (64, 1000, 2048),
    # Odd sizes.
    (77, 1000, 520),
    (1000, 1000, 1000),
    (1023, 1025, 1027),
    (3001, 4999, 1024),
    (4097, 4097, 4096),
    (333, 777, 8200),
    (128, 128, 65536),
]
# Batch, rows, columns, depth.
BATCHED = [(96, 512, 512, 64), (96, 512, 64, 512), (768, 197, 197, 64), (8, 1024, 4096, 1024)]
SINGLE_PRECISION = [(128, 3072, 768), (2048, 2048, 2048)]

SOFTMAXES = [(196608, 128), (151296, 197), (32768, 1000), (4096, 30522), (1024, 50257), (32, 128256)]
LAYER_NORMS = [(200704, 96), (65536, 384), (12608, 768), (8192, 5120), (16384, 1001)]
RMS_NORMS = [(16384, 2048), (8192, 3584), (64, 8192)]
# A shape and the axes to sum over.
SUMS = [
    ((8192, 8192), (1,)),
    ((8192, 8192), (0, 1)),
    ((1000003, 33), (0,)),
    ((1000003, 33), (1,)),
    ((64, 512, 768), (1,)),
    ((64, 256, 56, 56), (0, 2, 3)),
    ((256, 2048, 7, 7), (2, 3)),
]

# Batch, query heads, key heads, queries, keys, head size, mask.
ATTENTIONS = [
    (1, 12, 12, 128, 128, 64, "causal"),
    (32, 12, 12, 512, 512, 64, "full"),
    (16, 12, 12, 384, 384, 64, "padded"),
    (64, 12, 12, 128, 128, 32, "padded"),
    (64, 12, 12, 197, 197, 64, "full"),
    (16, 16, 16, 257, 257, 80, "full"),
    (4, 6, 6, 1500, 1500, 64, "full"),
    (8, 8, 8, 512, 512, 64, "biased"),
    (2, 8, 8, 4096, 77, 40, "full"),
    (2, 10, 10, 4096, 4096, 64, "full"),
    (1, 32, 8, 2048, 2048, 128, "causal"),
    (1, 32, 8, 8192, 8192, 128, "causal"),
    (2, 32, 32, 1000, 1000, 96, "causal"),
    (2, 16, 8, 2048, 2048, 256, "causal"),
    (3, 7, 7, 777, 777, 128, "causal"),
    (16, 32, 8, 1, 4096, 128, "full"),
]

# These are also built with the size below left open, as `NAME_dynamic`: for each input, the axis.
DYNAMIC_AXES = {
    "linear_128x3072x768": (0, None),
    "linear_4096x3072x768": (0, None),
    "linear_32x6144x4096": (0, None),
    "linear_1576x3072x768": (0, None),
    "softmax_32768x1000": (1,),
    "layer_norm_12608x768": (0, None, None),
    "attention_32x12x12x512x512x64_full": (2, 2, 2),
    "attention_1x32x8x2048x2048x128_causal": (2, 2, 2),
}


def _label(sizes: tuple[int, ...]) -> str:
    return "x".join(map(str, sizes))


def _attention(batch: int, heads: int, key_heads: int, queries: int, keys: int, size: int, mask: str) -> Callable:
    def make(dtype: torch.dtype) -> tuple[torch.nn.Module, tuple[Tensor, ...]]:
        shapes = [(batch, heads, queries, size), *[(batch, key_heads, keys, size)] * 2]
        inputs = [torch.randn(shape, dtype=dtype) for shape in shapes]
        if mask == "padded":
            inputs.append(torch.arange(keys) < torch.randint(keys // 2, keys + 1, (batch, 1, 1, 1)))
        if mask == "biased":
            inputs.append(torch.randn(1, heads, queries, keys, dtype=dtype))
        options = {"is_causal": mask == "causal", "enable_gqa": heads != key_heads}
        return Function(functools.partial(F.scaled_dot_product_attention, **options)), tuple(inputs)

    return make


def _matmuls() -> Iterator[tuple[str, Workload]]:
    for m, n, k in LINEARS:
        yield f"linear_{_label((m, n, k))}", Workload(on_random(F.linear, (m, k), (n, k)))
    for b, m, n, k in BATCHED:
        yield f"bmm_{_label((b, m, n, k))}", Workload(on_random(torch.bmm, (b, m, k), (b, k, n)))
    for m, n, k in SINGLE_PRECISION:
        yield f"linear_f32_{_label((m, n, k))}", Workload(on_random(F.linear, (m, k), (n, k)), dtype=torch.float32)


def _reductions() -> Iterator[tuple[str, Workload]]:
    for shape in SOFTMAXES:
        yield f"softmax_{_label(shape)}", Workload(on_random(workloads.softmax, shape))
    for shape in LAYER_NORMS:
        yield f"layer_norm_{_label(shape)}", Workload(on_random(workloads.layer_norm, shape, shape[1:], shape[1:]))
    for shape in RMS_NORMS:
        yield f"add_rms_norm_{_label(shape)}", Workload(on_random(workloads.add_rms_norm, shape, shape, shape[1:]))
    for sizes, axes in SUMS:
        maker = on_random(functools.partial(torch.sum, dim=axes), sizes)
        yield f"sum_{_label(sizes)}_over_{_label(axes)}", Workload(maker, dtype=torch.float32)


def _attentions() -> Iterator[tuple[str, Workload]]:
    for case in ATTENTIONS:
        yield f"attention_{_label(case[:-1])}_{case[-1]}", Workload(_attention(*case))


def _with_dynamic(cases: Iterator[tuple[str, Workload]]) -> dict[str, Workload]:
    found = {}
    for name, workload in cases:
        found[name] = dataclasses.replace(workload, speedup=LEAST_SPEEDUP)
        if name in DYNAMIC_AXES:
            size = Dim("N", min=1, max=LONGEST)
            shapes = tuple(None if axis is None else {axis: size} for axis in DYNAMIC_AXES[name])
            found[name + DYNAMIC_SUFFIX] = dataclasses.replace(found[name], dynamic_shapes=(shapes,))
    return found


GROUPS = {
    "matmul": _with_dynamic(_matmuls()),
    "reduction": _with_dynamic(_reductions()),
    "attention": _with_dynamic(_attentions()),
}
SWEEP = {name: workload for group in GROUPS.values() for name, workload in group.items()}
