"""Attention of f32 on the tensor cores keeps its precision over the whole range of f32."""

import re

import pytest
import torch

from numeric.program import Program
from numeric.test_bf16x6 import LEAST, explain
from numeric.test_skeletons import GPUS


def attention_operands(heads, length, size):
    """Queries, keys and values by name. The scores of each stay moderate."""
    torch.manual_seed(0)
    q, k, v = torch.randn(3, heads, length, size)
    special = v.clone()
    special[0, 3, 1], special[0, 5, 2], special[0, 40, 2], special[1, -1, 0] = (
        torch.inf,
        torch.inf,
        -torch.inf,
        torch.nan,
    )
    return {
        "normal": (q, k, v),
        "peaked": (q * 4, k, v + 10),
        "huge queries, subnormal keys": (q * 2.0**125, k * 2.0**-127, v * 2.0**110),
        "subnormal values": (q, k, v * 2.0**-128),
        "infinities and NaN": (q, k, special),
    }


def attention_errors(y, q, k, v, is_shown):
    """Each finite result's error, in units of 2^-24 of the mean of the values' magnitudes, or of the least f32."""
    probs = (q.double() @ k.double().mT / q.shape[-1] ** 0.5).where(is_shown, -torch.inf).softmax(-1)
    exact = probs @ v.double()
    torch.testing.assert_close(y[~exact.isfinite()], exact.float()[~exact.isfinite()], equal_nan=True)
    return ((y - exact).abs() / (probs @ v.double().abs() * 2.0**-24).clamp(min=LEAST)).where(exact.isfinite(), 0)


def attended(folder, target, heads, length, size):
    cases = attention_operands(heads, length, size)
    inputs = dict(zip("qkv", map(torch.stack, zip(*cases.values(), strict=True)), strict=True))
    kind = f"f32{list(inputs['q'].shape)}"
    source = f"""export def f(q: {kind}, k: {kind}, v: {kind}, shown: bool[1, {length}]) -> (y) {{
        return scaled_dot_product_attention(q, k, v, shown)
    }}"""
    is_shown = torch.arange(length)[None] % 7 != 2
    results = Program(folder, target, source).run({**inputs, "shown": is_shown})["y"]
    assert re.search("attention, .*BF16x6", explain(folder))
    return [(name, (*case, is_shown), y) for (name, case), y in zip(cases.items(), results, strict=True)]


@pytest.mark.parametrize("target", GPUS)
def test_attention_over_the_whole_range(target, tmp_path):
    for name, inputs, y in attended(tmp_path, target, 2, 150, 40):
        assert attention_errors(y, *inputs).max() < (64 if name == "peaked" else 8), name


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(24, 128, 32), (4, 1024, 128)], ids=str)
def test_attention_errs_no_more_than_pytorch(shape, tmp_path):
    """Its fused kernel has a narrower range, so that judges only the ordinary cases, and cuBLAS the rest."""
    worse = []
    for name, inputs, y in attended(tmp_path, "cuda", *shape):
        q, k, v, is_shown = inputs = [x.cuda() for x in inputs]
        results = [y.cuda(), (q @ k.mT / shape[-1] ** 0.5).where(is_shown, -torch.inf).softmax(-1) @ v]
        if name in ("normal", "peaked"):
            results.append(torch.nn.functional.scaled_dot_product_attention(q[None], k[None], v[None], is_shown)[0])
        ours, *theirs = (attention_errors(z, *inputs).mean().item() for z in results)
        print(f"{shape} {name}: mean {ours:.3f} against", *(f"{x:.3f}" for x in theirs))
        worse += [name] * (ours > theirs[-1])
    assert not worse
