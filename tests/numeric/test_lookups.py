"""Matmuls and attention whose operands are matrices that a run-time index picks from a table."""

from itertools import product

import pytest
import torch

from numeric.batch import Batch
from numeric.case import Dim, close, close_by_row, literal, rounded, small, tensor
from numeric.program import CommandError, Program, command, save
from numeric.test_skeletons import SDPA
from numeric.test_table import report

BUILDS = [("cpu", "x86-64-v3"), *product(("cuda-sim", "cuda"), ("sm_90a", "sm_80"))]
pytestmark = pytest.mark.parametrize(
    ("target", "arch"), [pytest.param(*build, marks=[pytest.mark.gpu] * (build[0] == "cuda")) for build in BUILDS]
)

ONE, THREE = tensor("i64", data=range(3, 4)), literal("i64", [4, -4, 4])


@pytest.fixture(autouse=True)
def few_sms(monkeypatch):
    """Makes each block of the simulation take tiles of several batch elements."""
    monkeypatch.setenv("TG_SIM_PROCESSORS", "3")


def test_matmuls(target, arch, tmp_path):
    w, x, xs = small("bf16", 5, 72, 136), small("bf16", 70, 136), small("bf16", 3, 70, 136)
    batch, experts = Dim(1, 9, (1, 4)), Dim(1, 9, (5, 4))
    cases = [
        rounded("x @ w[e].mT", x=x, w=w, e=ONE),
        rounded("x @ w[e]", x=small("f16", 70, 72), w=small("f16", 5, 72, 136), e=ONE),
        rounded("w[e] @ x.mT", x=x, w=w, e=ONE),
        rounded("x @ w[e].mT", x=xs, w=w, e=THREE),
        rounded("x @ w[e].mT", x=x, w=w, e=literal("i32", [2, 0])),
        rounded("w[e] @ w[e - 1].mT", w=w, e=THREE),
        rounded("x @ w[e, f].mT", x=xs, w=small("bf16", 5, 4, 24, 136), e=THREE, f=ONE),
        rounded("x @ w[e][8:40].mT", x=x, w=w, e=ONE),
        rounded("x @ w[s.argmax(1)].mT", x=xs, w=w, s=tensor("f32", 3, 5)),
        rounded("x @ w[e].mT", x=small("bf16", batch, 70, 136), w=w, e=tensor("i64", batch, data=range(5))),
        rounded("x @ w[e].mT", x=x, w=small("bf16", experts, 72, 136), e=ONE),
        rounded("x @ w[e].mT", x=small("bf16", 1, 136), w=w, e=ONE),
        rounded("x @ w[e].mT", x=small("bf16", 16, 8192), w=small("bf16", 4, 16, 8192), e=ONE),
        rounded("x @ w[e].mT", x=small("bf16", 70, 35), w=small("bf16", 5, 72, 35), e=ONE),
        rounded("x @ w[e].mT", x=small("f32", 3, 70, 40), w=small("f32", 5, 72, 40), e=THREE),
    ]
    report(Batch(cases).faults(tmp_path, target, "--arch", arch))


def test_drawn_schedules(target, arch, tmp_path):
    if arch != "sm_90a":
        pytest.skip("only the wgmma kernels have schedules to draw")
    signs = range(-1, 2)
    w = tensor("bf16", 5, 200, 520, data=signs)
    cases = [
        rounded("x @ w[e].mT", x=tensor("bf16", *batch, rows, 520, data=signs), w=w, e=THREE if batch else ONE)
        for batch, rows in product(([], [3]), (130, 270, 300))
    ]
    for seed in "12":
        report(Batch(cases).faults(tmp_path / seed, target, "--arch", arch, "--schedule-seed", seed))


def test_attention(target, arch, tmp_path):
    cases = []
    for dtype, rows in (("bf16", 140), ("f16", 1), ("f32", 40)):
        q, cache = tensor(dtype, 3, 2, rows, 32), tensor(dtype, 5, 2, 140, 32)
        cases.append(close_by_row(f"{SDPA}(q, k[e], v[e])", q=q, k=cache, v=cache, e=THREE))
    q, cache = tensor("bf16", 4, 140, 32), tensor("bf16", 5, 2, 140, 32)
    cases += [
        close_by_row(f"{SDPA}(q, k[e], v[e], is_causal=True, enable_gqa=True)", q=q, k=cache, v=cache, e=ONE),
        close_by_row(f"{SDPA}(q, q, q, attn_mask=b[e][:, :140])", q=q, b=tensor("bf16", 5, 140, 144), e=ONE),
    ]
    q, cache = tensor("f32", 3, 70, 16), tensor("f32", 5, 70, 16)
    gradient = f"vjp(lambda q: {SDPA}(q, k[e], v[e]), q)[1](g)[0]"
    cases.append(close(gradient, f"torch.func.{gradient}", q=q, k=cache, v=cache, g=q, e=THREE))
    report(Batch(cases).faults(tmp_path, target, "--arch", arch))


def test_attention_over_pages(target, arch, tmp_path):
    """Hopper's kernel takes the pages that hold whole blocks of keys, and the portable one the others."""
    keys, values = (f"{name}[t].transpose(1, 2).flatten(2, 3)" for name in "kv")
    table, cases = literal("i32", [[4, 0, 2], [1, 1, -2]]), []
    for dtype, rows, lines in (("bf16", 70, 128), ("f16", 70, 64), ("bf16", 70, 24), ("bf16", 3, 128), ("f32", 20, 32)):
        q, pages = tensor(dtype, 2, 2, rows, 32), tensor(dtype, 5, 2, lines, 32)
        cases.append(close_by_row(f"{SDPA}(q, {keys}, {values})", q=q, k=pages, v=pages, t=table))
    q, pages = tensor("bf16", 2, 2, 1, 32), tensor("bf16", 5, 2, 24, 32)
    keys_apart = ", ".join(f"{name}[i, :, j].transpose(1, 2)" for name in "kv")
    page, line = tensor("i64", 2, 70, data=range(5)), tensor("i64", 2, 70, data=range(24))
    cases.append(close_by_row(f"{SDPA}(q, {keys_apart})", q=q, k=pages, v=pages, i=page, j=line))
    report(Batch(cases).faults(tmp_path, target, "--arch", arch))
    explained = command("tgc", "explain", tmp_path / "program.tg", "--target", target, "--arch", arch)
    assert explained.count("\nkernel ") == len(cases)
    assert explained.count("wgmma attention") == 2 * (arch == "sm_90a")
    q, pages = tensor("bf16", 2, 2, 70, 32), tensor("bf16", 5, 2, 128, 32)
    gradient = f"vjp(lambda q: {SDPA}(q, {keys}, {values}), q)[1](g)[0]"
    case = close(gradient, f"torch.func.{gradient}", q=q, k=pages, v=pages, g=q, t=table)
    report(Batch([case]).faults(tmp_path / "gradient", target, "--arch", arch))


CHECKED = f"""weight w: bf16[4, 64, 64]
weight odd: bf16[4, 64, 63]
weight only: bf16[1, 64, 64]
state cache: bf16[4, 64, 64]

export def expert(x: bf16[64, 64], e: i64[2]) -> (y) {{
    picked = w[e.sum()]
    return x @ picked
}}

export def padded(x: bf16[64, 64], e: i64[2]) -> (y) {{
    picked = odd[e.sum()]
    return x @ picked
}}

export def batched(x: bf16[64, 64], e: i64[2]) -> (y) {{
    picked = w[e.cumsum(0)]
    return (x @ picked)[1]
}}

export def single(x: bf16[64, 64], e: i64[2]) -> (y) {{
    picked = only[e.sum() - 3]
    return x @ picked
}}

export def attended(x: bf16[64, 64], e: i64[2]) -> (y) {{
    picked = cache[e.sum()]
    return {SDPA}(x, x, picked)
}}
"""


def test_weights_and_bad_indices(target, arch, tmp_path):
    shapes = {"w": (4, 64, 64), "odd": (4, 64, 63), "only": (1, 64, 64), "x": (64, 64)}
    given = {name: small("bf16", *shape).make(0, name) for name, shape in shapes.items()}
    x = given.pop("x")
    program = Program(tmp_path, target, CHECKED, "--arch", arch)
    weights = ["--weights", save(given, tmp_path / "weights.safetensors")]
    w, odd, only = (given[name][-1].float() for name in ("w", "odd", "only"))
    picked = {"expert": w, "padded": odd, "batched": w, "single": only, "attended": torch.zeros(64, 64)}
    for number, (entry, matrix) in enumerate(picked.items()):
        got = program.run({"x": x, "e": torch.tensor([1, 2])}, entry, *weights)["y"]
        torch.testing.assert_close(got, (x.float() @ matrix).bfloat16(), rtol=0, atol=0)
        # The last would be valid if it were cut to 32 bits, as TMA's coordinates are.
        for wrong in (4, -5, 2**40 + 3):
            with pytest.raises(CommandError) as failure:
                program.run({"x": x, "e": torch.tensor([1, wrong - 1])}, entry, *weights)
            assert failure.value.status == 1
            assert f"program.tg:{5 * number + 7}:" in failure.value.message


def test_biases_that_data_gathers(target, arch, tmp_path):
    """As in DeBERTa, one is gathered along the keys, and the other along the queries."""
    bias = "(a.gather(-1, i.expand(3, 70, 72)) + b.gather(-1, j.expand(3, 72, 70)).mT)"
    operands = {"a": small("f16", 3, 70, 40), "b": small("f16", 3, 72, 40)}
    operands |= {"i": tensor("i64", 70, 72, data=range(40)), "j": tensor("i64", 72, 70, data=range(40))}
    q, k = tensor("f16", 3, 70, 32, data=range(-1, 2)), tensor("f16", 3, 72, 32, data=range(-1, 2))
    case = close_by_row(f"(q @ k.mT + {bias}).softmax(-1) @ v", q=q, k=k, v=tensor("f16", 3, 72, 32), **operands)
    report(Batch([case]).faults(tmp_path, target, "--arch", arch))
