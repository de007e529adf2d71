"""The fused gradients of attention, against PyTorch's in f64."""

import pytest
import torch

from numeric.case import DTYPES
from numeric.program import Program, command

TOLERANCE = {"bf16": 0.02, "f16": 0.003}  # of the norm of each row, and of the mean one

# Type, heads, heads of keys, queries, keys, size, mask, and whether the lengths are dynamic.
CASES = {
    "causal": ("bf16", 2, 2, 300, 300, 64, "causal", False),
    "many-tiles": ("f16", 68, 68, 136, 136, 16, "causal", False),
    "grouped": ("f16", 4, 2, 70, 133, 128, "none", False),
    "boolean": ("bf16", 2, 2, 65, 150, 40, "boolean", True),
    "additive": ("bf16", 1, 1, 3, 77, 64, "additive", False),
}


def mask_for(kind, dtype, queries, keys, generator):
    """The first row sees nothing, or everything through the lowest bias."""
    if kind == "boolean":
        return (torch.rand(queries, keys, generator=generator) < 0.6) & (torch.arange(queries) > 0)[:, None]
    bias = torch.randn(queries, keys, generator=generator).to(dtype)
    bias[0] = torch.finfo(dtype).min
    return bias


def source_for(dtype, heads, own, queries, keys, size, kind, is_dynamic):
    m, n = ("M", "N") if is_dynamic else (queries, keys)
    query, key = f"{dtype}[{heads}, {m}, {size}]", f"{dtype}[{own}, {n}, {size}]"
    mask = {"boolean": f", mask: bool[{m}, {n}]", "additive": f", mask: {dtype}[{m}, {n}]"}.get(kind, "")
    options = f"{'mask' if mask else None}, is_causal={kind == 'causal'}, enable_gqa={heads != own}"
    return f"""
dim M in 1..500
dim N in 1..500
export def main(q: {query}, k: {key}, v: {key}, g: {query}{mask}) -> (dq, dk, dv) {{
    dq, dk, dv = vjp(lambda q, k, v: scaled_dot_product_attention(q, k, v, {options}), q, k, v)[1](g)
    return dq, dk, dv
}}
"""


def expected_gradients(inputs, kind):
    q, k, v = (inputs[name].double().requires_grad_() for name in "qkv")
    repeats = q.shape[0] // k.shape[0]
    scores = q @ k.repeat_interleave(repeats, 0).mT / q.shape[-1] ** 0.5
    visible = inputs["mask"] if kind == "boolean" else torch.ones(scores.shape[1:], dtype=torch.bool)
    visible = visible.tril() if kind == "causal" else visible
    scores = scores + inputs["mask"].double() if kind == "additive" else scores
    weights = scores.masked_fill(~visible, -1e300).softmax(-1) * visible
    gradients = torch.autograd.grad(weights @ v.repeat_interleave(repeats, 0), (q, k, v), inputs["g"].double())
    return dict(zip(("dq", "dk", "dv"), gradients, strict=True))


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
@pytest.mark.parametrize("target", ["cuda-sim", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", CASES)
def test_gradients_match_pytorch(name, target, arch, tmp_path):
    dtype, heads, own, queries, keys, size, kind, _ = CASES[name]
    generator = torch.Generator().manual_seed(0)
    shapes = dict.fromkeys("qg", (heads, queries, size)) | dict.fromkeys("kv", (own, keys, size))
    inputs = {key: torch.randn(shape, generator=generator).to(DTYPES[dtype]) for key, shape in shapes.items()}
    if kind in ("boolean", "additive"):
        inputs["mask"] = mask_for(kind, DTYPES[dtype], queries, keys, generator)
    got = Program(tmp_path, target, source_for(*CASES[name]), "--arch", arch).run(inputs)
    for key, want in expected_gradients(inputs, kind).items():
        norms = want.norm(dim=-1)
        assert ((got[key] - want).norm(dim=-1) <= TOLERANCE[dtype] * (norms + norms.mean())).all(), key
    plan = command("tgc", "dump", tmp_path / "program.tg", "--stage", "fused", "--target", target, "--arch", arch)
    assert (plan.count(" = chain("), plan.count(" = product(")) == (3, 5)
