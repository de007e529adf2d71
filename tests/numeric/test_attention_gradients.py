"""Fused attention and its gradients, against PyTorch's in f64."""

from typing import NamedTuple

import pytest
import torch

from numeric.case import DTYPES
from numeric.program import Program, command

TOLERANCE = {"bf16": 0.02, "f16": 0.003, "f32": 4e-6, "tf32": 0.003}  # of the norm of each row, and of the mean one

BY_HAND = {
    "by-hand": "(q @ k.mT / 8).masked_fill(arange(q.shape[1])[:, None] < arange(k.shape[1]), -inf).softmax(-1) @ v",
    "learned-by-hand": "((q @ k.mT).float() / 8 + mask).softmax(-1).to(v.dtype) @ v",
    "capped": "((q @ k.mT * 0.125).tanh() * 2).float().softmax(-1).to(v.dtype) @ v",
}


# The first 70 rows see nothing, and nor do those past the last key's window.
WINDOW = "(arange(q.shape[1])[:, None] - arange(k.shape[1]) - 80).abs() <= 10"


class Case(NamedTuple):
    dtype: str
    heads: int
    key_heads: int
    queries: int
    keys: int
    size: int
    kind: str
    is_dynamic: bool = False


CASES = {
    "causal": Case("bf16", 2, 2, 300, 300, 64, "causal"),
    "many-tiles": Case("f16", 68, 68, 136, 136, 8, "causal"),
    "odd-head": Case("bf16", 2, 1, 70, 70, 20, "causal"),
    "grouped": Case("f16", 4, 2, 70, 133, 128, "none"),
    "boolean": Case("bf16", 2, 2, 65, 150, 40, "boolean", True),
    "late-window": Case("f16", 2, 2, 300, 200, 32, "window"),
    "additive": Case("bf16", 1, 1, 19, 77, 64, "additive"),
    "learned": Case("bf16", 3, 3, 70, 136, 32, "learned"),
    "learned-odd": Case("f16", 4, 2, 49, 49, 32, "learned", True),
    "learned-by-hand": Case("bf16", 3, 3, 49, 49, 32, "learned-by-hand"),
    "wide": Case("bf16", 1, 1, 70, 70, 256, "causal"),
    "by-hand": Case("bf16", 2, 2, 140, 140, 64, "by-hand"),
    "f32": Case("f32", 2, 1, 70, 133, 128, "boolean", True),
    "f32-many-tiles": Case("f32", 68, 68, 136, 136, 8, "causal"),
    "f32-wide": Case("f32", 1, 1, 40, 70, 200, "additive"),
    "f32-by-hand": Case("f32", 2, 2, 70, 90, 40, "capped", True),
    "tf32": Case("tf32", 2, 2, 70, 70, 64, "causal"),
}

BUILDS = [("cpu", None), *((target, arch) for target in ("cuda-sim", "cuda") for arch in ("sm_90a", "sm_80"))]


def mask_for(kind, dtype, queries, keys, generator):
    """The first row sees nothing, or everything through the lowest bias."""
    if kind == "boolean":
        return (torch.rand(queries, keys, generator=generator) < 0.6) & (torch.arange(queries) > 0)[:, None]
    bias = torch.randn(queries, keys, generator=generator).to(dtype)
    bias[0] = torch.finfo(dtype).min
    return bias


def source_for(case, dtype):
    m, n = ("M", "N") if case.is_dynamic else (case.queries, case.keys)
    query, key = f"{dtype}[{case.heads}, {m}, {case.size}]", f"{dtype}[{case.key_heads}, {n}, {case.size}]"
    mask = {"boolean": f", mask: bool[{m}, {n}]", "additive": f", mask: {dtype}[{m}, {n}]"}
    mask = mask.get("additive" if "learned" in case.kind else case.kind, "")
    primals = "q, k, v, mask" if "learned" in case.kind else "q, k, v"
    gradients = ", ".join(f"d{name}" for name in primals.split(", "))
    options = f"is_causal={case.kind == 'causal'}, enable_gqa={case.heads != case.key_heads}"
    given = "mask" if mask else WINDOW if case.kind == "window" else None
    body = BY_HAND.get(case.kind, f"scaled_dot_product_attention(q, k, v, {given}, {options})")
    return f"""
dim M in 1..500
dim N in 1..500
export def main(q: {query}, k: {key}, v: {key}, g: {query}{mask}) -> (y, {gradients}) {{
    y, back = vjp(lambda {primals}: {body}, {primals})
    {gradients} = back(g)
    return y, {gradients}
}}
"""


def expected_results(inputs, kind):
    q, k, v = (inputs[name].double().requires_grad_() for name in "qkv")
    repeats = q.shape[0] // k.shape[0]
    scores = q @ k.repeat_interleave(repeats, 0).mT / (8 if kind in BY_HAND else q.shape[-1] ** 0.5)
    visible = inputs["mask"] if kind == "boolean" else torch.ones(scores.shape[1:], dtype=torch.bool)
    visible = visible.tril() if kind in ("causal", "by-hand") else visible
    visible = eval(WINDOW, {"arange": torch.arange, "q": q, "k": k}) if kind == "window" else visible
    bias = inputs["mask"].double().requires_grad_() if "mask" in inputs and kind != "boolean" else 0
    scores = scores + bias
    scores = scores.tanh() * 2 if kind == "capped" else scores
    y = (scores.masked_fill(~visible, -1e300).softmax(-1) * visible) @ v.repeat_interleave(repeats, 0)
    gradients = torch.autograd.grad(y, (q, k, v, *[bias] * ("learned" in kind)), inputs["g"].double())
    return dict(zip(("y", "dq", "dk", "dv", "dmask"), (y, *gradients), strict=False))


@pytest.mark.parametrize(
    ("target", "arch"), [pytest.param(*build, marks=[pytest.mark.gpu] * (build[0] == "cuda")) for build in BUILDS]
)
@pytest.mark.parametrize("name", CASES)
def test_gradients_match_pytorch(name, target, arch, tmp_path):
    case = CASES[name]
    dtype = case.dtype.replace("tf32", "f32")
    generator = torch.Generator().manual_seed(0)
    shapes = dict.fromkeys("qg", (case.heads, case.queries, case.size))
    shapes |= dict.fromkeys("kv", (case.key_heads, case.keys, case.size))
    inputs = {key: torch.randn(shape, generator=generator).to(DTYPES[dtype]) for key, shape in shapes.items()}
    if case.kind in ("boolean", "additive") or "learned" in case.kind:
        inputs["mask"] = mask_for(case.kind, DTYPES[dtype], case.queries, case.keys, generator)
    options = ["--arch", arch] * bool(arch) + ["--tf32"] * (case.dtype == "tf32")
    got = Program(tmp_path, target, source_for(case, dtype), *options).run(inputs)
    for key, want in expected_results(inputs, case.kind).items():
        norms = want.norm(dim=-1)
        assert ((got[key] - want).norm(dim=-1) <= TOLERANCE[case.dtype] * (norms + norms.mean())).all(), key
    plan = command("tgc", "dump", tmp_path / "program.tg", "--stage", "fused", "--target", target, *options)
    counts = [plan.count(f" = {scalar}(") for scalar in ("attention", "b2b_matmul", "matmul")]
    widest_paired = 64 if (case.dtype, arch) == ("f32", "sm_90a") else 128
    assert counts[:2] == [1, 3]
    assert case.size % 8 or counts == [1, 3, (6 if case.size > widest_paired else 5) + 2 * ("learned" in case.kind)]
