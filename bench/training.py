"""Training, with f32 parameters and bf16 products: the gradients of any loss, and a whole step of GPT-2 with AdamW.

For the step, PyTorch runs `models.Gpt2` under autocast with its fused optimizer, and tgc runs
examples/gpt2/train.tg. Both start from the same values.
"""

import collections
import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import models
import torch
import torch.nn.functional as F
from tgc import toolchain
from tgc.library import Context, Library, array_of, view_of
from torch import Tensor

NAME, SPEEDUP = "gpt2_train", 1.35
SOURCE = Path(__file__).resolve().parent.parent / "examples" / "gpt2" / "train.tg"
BATCH, TOKENS, VOCABULARY, LAYERS = 8, 1024, 50304, models.LAYERS
LEARNING_RATE, WEIGHT_DECAY = 3e-4, 0.1
MOMENTS = ("exp_avg", "exp_avg_sq")

# The checkpoint's names for the linear layers, whose matrices it keeps transposed.
LINEAR_NAMES = {"qkv": "attn.c_attn", "proj": "attn.c_proj", "up": "mlp.c_fc", "down": "mlp.c_proj"}

# A deep network of ReLUs is chaotic at its initial values. With this bias in its norms, few inputs are near a kink.
STEADY_BIAS = 2.0


@contextlib.contextmanager
def steadied(model: torch.nn.Module) -> Iterator[None]:
    """Takes away the noise that would hide a wrong gradient: that of dropout, and the chaos."""
    with contextlib.ExitStack() as undo:
        for layer in model.modules():
            if isinstance(layer, torch.nn.Dropout):
                undo.enter_context(mock.patch.object(layer, "p", 0.0))
            elif isinstance(layer, torch.nn.BatchNorm2d):
                undo.callback(layer.bias.detach().copy_, layer.bias.detach().clone())
                layer.bias.detach().fill_(STEADY_BIAS)
        yield


class Gradients:
    def __init__(self, loss: torch.nn.Module, is_narrow: bool = True) -> None:
        self._loss, self._parameters, self._is_narrow = loss, [*loss.parameters()], is_narrow

    @torch.enable_grad()
    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        with torch.autocast(inputs[0].device.type, torch.bfloat16, enabled=self._is_narrow):
            loss = self._loss(*inputs)
        return torch.autograd.grad(loss, self._parameters, materialize_grads=True)

    def by_layer(self, *inputs: Tensor) -> list[Tensor]:
        """A bias goes with its weight, since by itself its gradient may cancel to mere noise."""
        layers = collections.defaultdict(list)
        for (name, _), gradient in zip(self._loss.named_parameters(), self(*inputs), strict=True):
            layers[name.rpartition(".")[0]].append(gradient.flatten())
        return [torch.cat(gradients) for gradients in layers.values()]

    def synchronize(self) -> None:
        if self._parameters[0].is_cuda:
            torch.cuda.synchronize()


def make(device: str) -> tuple[torch.nn.Module, tuple[Tensor]]:
    with torch.device(device):
        return models.Gpt2(LAYERS, VOCABULARY), (torch.randint(VOCABULARY, (BATCH, TOKENS + 1)),)


def _as_in_checkpoint(name: str, tensor: Tensor) -> tuple[str, Tensor]:
    *path, layer, kind = name.split(".")
    if layer not in LINEAR_NAMES:
        return name, tensor
    return ".".join([*path, LINEAR_NAMES[layer], kind]), tensor.t()


class TorchStep:
    """`loss` may be replaced by a compiled form."""

    def __init__(self, model: torch.nn.Module, is_narrow: bool = True) -> None:
        self.model, self._is_narrow = model, is_narrow
        self.loss: Callable = lambda tokens: F.cross_entropy(
            model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()
        )
        matrices, vectors = ([p for p in model.parameters() if p.ndim == rank] for rank in (2, 1))
        groups = [{"params": matrices, "weight_decay": WEIGHT_DECAY}, {"params": vectors, "weight_decay": 0}]
        self._optimizer = torch.optim.AdamW(groups, LEARNING_RATE, fused=True, capturable=model.wte.weight.is_cuda)

    @torch.enable_grad()
    def __call__(self, tokens: Tensor) -> Tensor:
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=self._is_narrow):
            loss = self.loss(tokens)
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.detach()

    def first_moments(self) -> list[Tensor]:
        state = self._optimizer.state
        return [_as_in_checkpoint(name, state[p]["exp_avg"])[1] for name, p in self.model.named_parameters()]


class TgcStep:
    def __init__(self, model: torch.nn.Module, arch: str | None = None) -> None:
        device = model.wte.weight.device
        constants = {"B": BATCH, "T": TOKENS, "VOCABULARY": VOCABULARY, "LAYERS": LAYERS, "MAX_NORM": 0.0}
        constants |= {"LEARNING_RATE": LEARNING_RATE, "WEIGHT_DECAY": WEIGHT_DECAY}
        options = ["--target", device.type, *(f"-D{name}={value}" for name, value in constants.items())]
        options += ["--arch", arch] if arch else []
        with toolchain.shared_library(SOURCE.read_text(), options) as path:
            library = Library(path)
        pairs = [_as_in_checkpoint(name, tensor.detach()) for name, tensor in model.named_parameters()]
        parameters = {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in pairs}
        moments = {f"{kind}.{key}": torch.zeros_like(p) for kind in MOMENTS for key, p in parameters.items()}
        self._first_moments = [moments[f"exp_avg.{key}"] for key in parameters]
        self._stream = 0
        self._context = Context(library, device, {}, parameters | moments)

    def __call__(self, tokens: Tensor) -> Tensor:
        loss = torch.empty((), device=tokens.device)
        self._stream = torch.cuda.current_stream().cuda_stream if tokens.is_cuda else 0
        self._context.run(array_of([view_of(tokens)]), array_of([view_of(loss)]), self._stream)
        return loss

    def synchronize(self) -> None:
        self._context.wait(self._stream)

    def first_moments(self) -> list[Tensor]:
        return self._first_moments


def two_steps(step: TorchStep | TgcStep, tokens: Tensor) -> list[Tensor]:
    """The first loss, and a mean of two gradients, of which the second depends on the first update."""
    loss = step(tokens)
    step(tokens)
    return [loss, torch.cat([moment.flatten() for moment in step.first_moments()])]
