"""The workloads on which tgc's speed is judged, and their targets on an H100."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import models
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._higher_order_ops.associative_scan import associative_scan, associative_scan_op

# Given the type to compute in, makes the module and its inputs with random values on the default device.
Maker = Callable[[torch.dtype], tuple[nn.Module, tuple[Tensor, ...]]]


@dataclass(frozen=True)
class Workload:
    maker: Maker
    speedup: float | None = None  # the target, over the faster of eager and torch.compile
    share: float | None = None  # or as a share of the streaming ceiling, moving each input and result once
    dtype: torch.dtype = torch.bfloat16
    dynamic_shapes: Any = None
    stand_in: Callable | None = None  # computes the same, where eager PyTorch cannot
    is_compilable: bool = True  # else TorchDynamo leaves all of it to eager PyTorch

    def make(self, device: str) -> tuple[nn.Module, tuple[Tensor, ...]]:
        """On the CPU everything is f32."""
        with torch.device(device):
            module, inputs = self.maker(torch.float32 if device == "cpu" else self.dtype)
        return module.eval(), inputs


class Function(nn.Module):
    def __init__(self, function: Callable) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Tensor) -> Any:
        return self.function(*args)


def on_random(function: Callable, *shapes: tuple[int, ...]) -> Maker:
    return lambda dtype: (Function(function), tuple(torch.randn(shape, dtype=dtype) for shape in shapes))


def softmax(x: Tensor) -> Tensor:
    return x.softmax(-1)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return total, F.rms_norm(total, weight.shape, weight, 1e-5)


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(F.linear(x, weight, bias))


def swiglu(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def log_mel(waveform: Tensor, filters: Tensor) -> Tensor:
    """This is Whisper's front end."""
    window = torch.hann_window(400, dtype=waveform.dtype, device=waveform.device)
    spectrum = torch.stft(waveform, len(window), 160, window=window, return_complex=True)
    levels = (filters.abs() @ spectrum[:, :-1].abs().square()).clamp(min=1e-10).log10()
    return (levels.maximum(levels.max() - 8) + 4) / 4


def cross_entropy(rows: int, classes: int) -> Maker:
    module = Function(lambda logits, labels: F.cross_entropy(logits.float(), labels))
    return lambda dtype: (module, (torch.randn(rows, classes, dtype=dtype), torch.randint(classes, (rows,))))


def scaled_mm(side: int, rows: tuple[int, ...], columns: tuple[int, ...], is_fast: bool = False) -> Maker:
    """The scales lie in the shapes `rows` and `columns`. Operands of a wider type get the plain arithmetic."""

    def times(codes: Tensor, scales: Tensor) -> Tensor:
        height, width = torch.atleast_2d(scales).shape
        return (codes.view(height, side // height, width, -1) * scales.reshape(height, 1, width, 1)).view(side, side)

    def product(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
        if a.dtype != torch.float8_e4m3fn:
            return times(a, scale_a.t()) @ times(b, scale_b).t()
        return torch._scaled_mm(a, b.t(), scale_a.t(), scale_b.t(), out_dtype=torch.bfloat16, use_fast_accum=is_fast)

    def make(dtype: torch.dtype) -> tuple[nn.Module, tuple[Tensor, ...]]:
        codes = [torch.randn(side, side).to(dtype if dtype == torch.float32 else torch.float8_e4m3fn) for _ in range(2)]
        return Function(product), (*codes, 1 + torch.rand(rows), 1 + torch.rand(columns))

    return make


def _chain(earlier: tuple[Tensor, ...], later: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


def _recurrence(a: Tensor, b: Tensor) -> Tensor:
    """h[t] = a[t] * h[t - 1] + b[t], the scan inside state-space models."""
    if a.is_cuda:
        return associative_scan(_chain, (a, b), dim=2)[1]
    # PyTorch's wrapper insists on a GPU. This is what it would call.
    scanned = associative_scan_op(lambda *x: _chain(x[:2], x[2:]), [a.movedim(2, 0), b.movedim(2, 0)], ())
    return scanned[1].movedim(0, 2)


def _recurrence_by_doubling(a: Tensor, b: Tensor) -> Tensor:
    a, b = a.clone(), b.clone()
    step = 1
    while step < a.shape[2]:
        a[..., step:], b[..., step:] = _chain((a[..., :-step], b[..., :-step]), (a[..., step:], b[..., step:]))
        step *= 2
    return b


def recurrence(*shape: int) -> Maker:
    return lambda dtype: (Function(_recurrence), (torch.rand(shape, dtype=dtype), torch.randn(shape, dtype=dtype)))


def gpt2(batch: int, tokens: int, layers: int = models.LAYERS) -> Maker:
    return lambda dtype: (models.Gpt2(layers).to(dtype), (torch.randint(models.GPT2_VOCABULARY, (batch, tokens)),))


def encoder(batch: int, tokens: int) -> Maker:
    shape = (batch, tokens, models.WIDTH)
    return lambda dtype: (models.blocks(is_causal=False).to(dtype), (torch.randn(shape, dtype=dtype),))


def vision(name: str, batch: int, layout: torch.memory_format = torch.channels_last, **options: Any) -> Maker:
    def make(dtype: torch.dtype) -> tuple[nn.Module, tuple[Tensor, ...]]:
        with torch.device("cpu"):
            import timm

        model = timm.create_model(name, **options).to(dtype=dtype, memory_format=layout)
        return model, (torch.randn(batch, 3, 224, 224, dtype=dtype).contiguous(memory_format=layout),)

    return make


def resnet50(batch: int) -> Maker:
    # By default every residual branch starts as zero, and would go unchecked.
    return vision("resnet50", batch, zero_init_last=False)


def llama_decode(dtype: torch.dtype) -> tuple[nn.Module, tuple[Tensor, ...]]:
    return models.LlamaDecode().to(dtype), (torch.tensor([17]), torch.tensor([models.LLAMA_CONTEXT - 1]))


F32 = torch.float32
OPERATORS = {
    # Bound by memory.
    "bias_gelu": Workload(on_random(lambda x, b: F.gelu(x + b), (32768, 4096), (4096,)), share=0.90),
    "transpose_add": Workload(on_random(lambda x, y: x + y.t(), (8192, 8192), (8192, 8192)), share=0.95, dtype=F32),
    "softmax": Workload(on_random(softmax, (32768, 4096)), share=0.92),
    "softmax_wide": Workload(on_random(softmax, (2048, 131072)), share=0.85),
    "layer_norm": Workload(on_random(layer_norm, (131072, 768), (768,), (768,)), share=0.95, dtype=F32),
    "add_rms_norm": Workload(on_random(add_rms_norm, (32768, 4096), (32768, 4096), (4096,)), share=0.95),
    "column_sum": Workload(on_random(lambda x: x.sum(0), (32768, 4096)), share=0.92, dtype=F32),
    "cross_entropy": Workload(cross_entropy(8192, 50257), share=0.85),
    "cumsum": Workload(on_random(lambda x: x.cumsum(0), (1 << 27,)), share=0.92, dtype=F32),
    "recurrence": Workload(recurrence(8, 1536, 4096), share=0.92, dtype=F32, stand_in=_recurrence_by_doubling),
    "linear_skinny": Workload(on_random(F.linear, (16, 4096), (28672, 4096)), speedup=1.0),
    # Bound by the tensor cores.
    "linear_4096": Workload(on_random(F.linear, (4096, 4096), (4096, 4096)), speedup=1.0),
    "fp8_tensor_4096": Workload(scaled_mm(4096, (), ()), speedup=1.0),
    "fp8_row_4096": Workload(scaled_mm(4096, (1, 4096), (4096, 1)), speedup=1.0),
    "fp8_row_fast_4096": Workload(scaled_mm(4096, (1, 4096), (4096, 1), is_fast=True), speedup=1.0),
    "fp8_block_4096": Workload(scaled_mm(4096, (32, 4096), (32, 32)), speedup=1.0),
    "matmul_8192": Workload(on_random(torch.matmul, (8192, 8192), (8192, 8192)), speedup=1.0),
    "linear_vocab": Workload(on_random(F.linear, (8192, 768), (50257, 768)), speedup=1.05),
    "linear_gelu": Workload(on_random(linear_gelu, (8192, 768), (3072, 768), (3072,)), speedup=1.45),
    "swiglu": Workload(on_random(swiglu, (4096, 2048), (8192, 2048), (8192, 2048), (2048, 8192)), speedup=1.1),
    "attention_64": Workload(on_random(causal_attention, *[(8, 12, 1024, 64)] * 3), speedup=1.2),
    "attention_128": Workload(on_random(causal_attention, *[(4, 32, 4096, 128)] * 3), speedup=1.2),
    # Bound by latency.
    "log_mel": Workload(on_random(log_mel, (480000,), (80, 201)), speedup=1.0, dtype=F32),
}
MODELS = {
    "gpt2_1x128": Workload(gpt2(1, 128), speedup=2.4),
    "gpt2_8x1024": Workload(gpt2(8, 1024), speedup=1.35),
    "encoder_1x128": Workload(encoder(1, 128), speedup=2.15),
    "encoder_32x512": Workload(encoder(32, 512), speedup=1.4),
    "vit_64": Workload(vision("vit_base_patch16_224", 64), speedup=1.55),
    "resnet50_1": Workload(resnet50(1), speedup=2.4),
    "resnet50_64": Workload(resnet50(64), speedup=1.85),
    "llama1b_decode": Workload(llama_decode, speedup=1.8),
}
WORKLOADS = OPERATORS | MODELS

CPU_SPEEDUPS = {"gpt2_1x128": 0.8, "resnet50_1": 0.8}
