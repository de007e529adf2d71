"""The whole models among the workloads, written as their users write them."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WIDTH, HEADS, LAYERS = 768, 12, 12
GPT2_VOCABULARY, GPT2_CONTEXT = 50257, 1024
LLAMA_VOCABULARY, LLAMA_CONTEXT, LLAMA_WIDTH, LLAMA_HIDDEN, LLAMA_LAYERS = 128256, 1024, 2048, 8192, 16
LLAMA_HEAD, LLAMA_QUERY_HEADS, LLAMA_KEY_HEADS = 64, 32, 8


class Block(nn.Module):
    def __init__(self, is_causal: bool) -> None:
        super().__init__()
        self.is_causal = is_causal
        self.ln_1, self.ln_2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.proj = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        batch, tokens, _ = x.shape
        q, k, v = self.qkv(self.ln_1(x)).view(batch, tokens, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=self.is_causal)
        x = x + self.proj(y.transpose(1, 2).reshape(batch, tokens, WIDTH))
        return x + self.down(F.gelu(self.up(self.ln_2(x)), approximate="tanh"))


def blocks(is_causal: bool, layers: int = LAYERS) -> nn.Module:
    return nn.Sequential(*[Block(is_causal) for _ in range(layers)])


class Gpt2(nn.Module):
    def __init__(self, layers: int = LAYERS, vocabulary: int = GPT2_VOCABULARY) -> None:
        super().__init__()
        self.wte, self.wpe = nn.Embedding(vocabulary, WIDTH), nn.Embedding(GPT2_CONTEXT, WIDTH)
        self.h = blocks(is_causal=True, layers=layers)
        self.ln_f = nn.LayerNorm(WIDTH)
        nn.init.normal_(self.wte.weight, std=0.02)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.wte(ids) + self.wpe.weight[: ids.shape[1]]
        return F.linear(self.ln_f(self.h(x)), self.wte.weight)


class LlamaLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attn_norm, self.mlp_norm = nn.RMSNorm(LLAMA_WIDTH, 1e-5), nn.RMSNorm(LLAMA_WIDTH, 1e-5)
        self.qkv = nn.Linear(LLAMA_WIDTH, (LLAMA_QUERY_HEADS + 2 * LLAMA_KEY_HEADS) * LLAMA_HEAD, bias=False)
        self.out = nn.Linear(LLAMA_WIDTH, LLAMA_WIDTH, bias=False)
        self.gate_up = nn.Linear(LLAMA_WIDTH, 2 * LLAMA_HIDDEN, bias=False)
        self.down = nn.Linear(LLAMA_HIDDEN, LLAMA_WIDTH, bias=False)
        self.register_buffer("k", torch.randn(1, LLAMA_KEY_HEADS, LLAMA_CONTEXT, LLAMA_HEAD))
        self.register_buffer("v", torch.randn(1, LLAMA_KEY_HEADS, LLAMA_CONTEXT, LLAMA_HEAD))

    def forward(self, x: Tensor, position: Tensor, cos: Tensor, sin: Tensor, mask: Tensor) -> Tensor:
        def rotate(heads: Tensor) -> Tensor:
            low, high = heads.chunk(2, -1)
            return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

        heads = self.qkv(self.attn_norm(x)).view(1, -1, 1, LLAMA_HEAD)
        q, k, v = heads.split([LLAMA_QUERY_HEADS, LLAMA_KEY_HEADS, LLAMA_KEY_HEADS], 1)
        self.k.index_copy_(2, position, rotate(k))
        self.v.index_copy_(2, position, v)
        # The query heads that share a key head act as rows of one query.
        y = F.scaled_dot_product_attention(rotate(q).view(1, LLAMA_KEY_HEADS, -1, LLAMA_HEAD), self.k, self.v, mask)
        x = x + self.out(y.reshape(1, -1))
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


class LlamaDecode(nn.Module):
    """One token of a model with the shapes of Llama 3.2 1B."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(LLAMA_VOCABULARY, LLAMA_WIDTH)
        self.layers = nn.ModuleList(LlamaLayer() for _ in range(LLAMA_LAYERS))
        self.norm = nn.RMSNorm(LLAMA_WIDTH, 1e-5)
        pairs = LLAMA_HEAD // 2
        angles = torch.outer(torch.arange(float(LLAMA_CONTEXT)), 500000.0 ** (-torch.arange(float(pairs)) / pairs))
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())
        nn.init.normal_(self.embed.weight, std=0.02)

    def forward(self, token: Tensor, position: Tensor) -> Tensor:
        mask = (torch.arange(LLAMA_CONTEXT, device=position.device) <= position).view(1, 1, 1, -1)
        x = self.embed(token)
        for layer in self.layers:
            x = layer(x, position, self.cos[position], self.sin[position], mask)
        return F.linear(self.norm(x), self.embed.weight)
