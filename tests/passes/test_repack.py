"""Weights that come quantized keep their own codes and scales, and reach the quantized kernels where they fit."""

import re

import pytest
import torch
from numeric.program import INTERPRETER, CommandError, Program, command, save
from torch.nn.functional import linear

TYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16, "f8e8m0": torch.float8_e8m0fnu}
TOLERANCES = {"f32": 1e-5, "bf16": 8e-3, "f16": 1e-3}  # as for --quantize
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
N, K, E = 72, 384, 3

# The format, the type of the scales, the block, whether there are zeros, and whether the quantized kernels take it.
KINDS = {
    "int4 by 32": ("int4", "bf16", (1, 32), True, True),
    "int4 by 192": ("int4", "f16", (1, 192), True, True),
    "int4 by row": ("int4", "f16", (1, K), False, True),
    "int4 by 16": ("int4", "f32", (1, 16), True, False),
    "int8 by row": ("int8", "f32", (1, K), False, True),
    "int8 by 128": ("int8", "f16", (1, 128), True, True),
    "f8 by matrix": ("f8e4m3", "bf16", (N, K), False, True),
    "f8 by block": ("f8e4m3", "f32", (32, 160), False, True),
    "f8 by 128": ("f8e4m3", "f8e8m0", (128, 128), False, True),
    "int8 by 64": ("int8", "bf16", (1, 64), False, True),
    "f8 by 48": ("f8e4m3", "f32", (16, 48), False, False),
    "f4": ("f4e2m1", "f8e8m0", (1, 32), False, True),
}
MACHINES = [(INTERPRETER, None), ("cpu", None), ("cuda-sim", "sm_90a"), ("cuda-sim", "sm_80")]
MACHINES += [pytest.param("cuda", arch, marks=pytest.mark.gpu) for arch in ("sm_90a", "sm_80")]
USUAL = [("int4 by 192", "f32", "sm_80"), ("int4 by 32", "f16", "sm_90a"), ("f4", "f32", None)]
USUAL += [("f8 by 128", "bf16", "sm_90a")]


def source(kind, dtype):
    form, scale_type, block, has_zeros, _ = KINDS[kind]
    grid = [E, -(-N // block[0]), -(-K // block[1])]
    zeros = "zeros[at]" if has_zeros else None
    return f"""
dim T in 1..40
weight codes: {"f8e4m3" if form == "f8e4m3" else "i8"}[{E}, {N}, {K}]
weight scales: {scale_type}{grid}
weight zeros: i8{grid}

def matrices(at) {{
    return dequantize_blocks("{form}", codes[at], scales[at], {list(block)}, {zeros}, {dtype})
}}

export def plain(one: {dtype}[1, {K}], many: {dtype}[T, {K}]) {{
    return linear(one, matrices(0)), linear(many, matrices(1))
}}

export def stack(rows: {dtype}[T, {K}], ends: i32[{E}], picks: i64[2]) {{
    every = matrices(...)
    return aten._grouped_mm(rows, every.mT, ends), rows[:1].expand(2, 1, {K}) @ every[picks].mT
}}
"""


def random_weights(kind):
    form, scale_type, (height, width), has_zeros, _ = KINDS[kind]
    low, high = (-128, 128) if form == "int8" else (0, 16)
    grid = E, -(-N // height), -(-K // width)
    codes, zeros = (torch.randint(low, high, shape, dtype=torch.int8) for shape in ((E, N, K), grid))
    codes = (100 * torch.randn(E, N, K)).clamp(-448, 448).to(torch.float8_e4m3fn) if form == "f8e4m3" else codes
    values = torch.cat([E2M1, -E2M1])[codes.long()] if form == "f4e2m1" else codes.float()
    scales = (4 ** torch.randn(grid) / 1000).to(TYPES[scale_type])

    def spread(x):
        return x.double().repeat_interleave(height, 1).repeat_interleave(width, 2)[:, :N, :K]

    return {"codes": codes, "scales": scales, "zeros": zeros}, (values - has_zeros * spread(zeros)) * spread(scales)


def assert_product(found, product, exact, dtype):
    """A kernel may round the dequantized weights to their type, or use them as they are."""
    errors = []
    for expected in map(product, (exact, exact.to(TYPES[dtype]).double())):
        assert found.shape == expected.shape
        errors.append(((found.double() - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
    assert min(errors) < TOLERANCES[dtype]


@pytest.mark.parametrize(("target", "arch"), MACHINES)
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("kind", KINDS)
def test_products(kind, dtype, target, arch, tmp_path, request):
    if (kind, dtype, arch) not in USUAL and not request.config.getoption("exhaustive"):
        pytest.skip("runs with --exhaustive")
    torch.manual_seed(0)
    weights, exact = random_weights(kind)
    given = "--weights", save(weights, tmp_path / "weights.safetensors")
    program = Program(tmp_path, target, source(kind, dtype), *(["--arch", arch] if arch else []))
    x = torch.randn(37, K).to(TYPES[dtype])
    wide = x.double()
    found = program.run({"one": x[:1].clone(), "many": x}, "plain", *given)
    assert_product(found["out0"], lambda w: linear(wide[:1], w[0]), exact, dtype)
    assert_product(found["out1"], lambda w: linear(wide, w[1]), exact, dtype)
    found = program.run(
        {"rows": x, "ends": torch.tensor([20, 20, 37]).int(), "picks": torch.tensor([2, 1])}, "stack", *given
    )
    assert_product(found["out0"], lambda w: torch.cat([wide[:20] @ w[0].T, wide[20:] @ w[2].T]), exact, dtype)
    assert_product(found["out1"], lambda w: wide[:1] @ w[[2, 1]].mT, exact, dtype)


def explained(text, target, path, *options):
    """The text for the entries, and the bytes of their weights and of each one's workspace."""
    path.write_text(text)
    entries = command("tgc", "explain", path, "--target", target, *options).split("== entry", 1)[1]
    lines = re.findall(r"^  (?:weights|workspace) +([\d.]+) (\w+)", entries, re.MULTILINE)
    sizes = [float(number) * {"B": 1, "kB": 1e3, "MB": 1e6}[unit] for number, unit in lines]
    return entries, sizes[0], sizes[1::2]


@pytest.mark.parametrize("target", ["cpu", "cuda-sim"])
@pytest.mark.parametrize("kind", KINDS)
def test_no_dequantized_copy_is_in_memory(kind, target, tmp_path, request):
    if kind not in ("int4 by 32", "f8 by matrix", "f4") and not request.config.getoption("exhaustive"):
        pytest.skip("runs with --exhaustive")
    text = source(kind, "bf16")
    whole = re.sub(r"return dequantize_blocks.*", "return whole[at]", text) + f"weight whole: bf16[{E}, {N}, {K}]"
    entries, weights, workspaces = explained(text, target, tmp_path / "model.tg")
    bits = 4 if KINDS[kind][0] in ("int4", "f4e2m1") else 8
    assert weights < (E + 2) * N * K * (bits + 3) / 8
    # As the quantized GEMM does, Ampere's reads a copy of the rows that is padded to tiles.
    arch = [] if target == "cpu" else ["--arch", "sm_80"]
    for ours, theirs in zip(workspaces, explained(whole, target, tmp_path / "whole.tg", *arch)[2], strict=True):
        assert ours < theirs + N * K
    is_fast = KINDS[kind][-1] and target != "cpu"
    assert ("quantized GEMV" in entries, "quantized GEMM" in entries) == (is_fast, is_fast)


EXPERTS = """
const E = 4
const ROWS = 2
weight codes: u8[E, 1536, 96]
weight scales: f8e8m0[E, 1536, 3]
export def f(rows: bf16[ROWS, 96], ends: i32[E]) {
    matrices = dequantize_blocks("f4e2m1", codes, scales, [1, 32], dtype=bf16)
    gate, up = aten._grouped_mm(rows, matrices.mT, ends).chunk(2, -1)
    return gate * up
}
"""


@pytest.mark.parametrize("target", ["cuda-sim", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("ends", "kernel"), [([0, 1, 1, 2], "quantized GEMV"), ([300, 300, 370, 600], "persistent quantized GEMM")]
)
def test_gated_experts_take_the_quantized_kernels(ends, kernel, target, tmp_path, monkeypatch):
    monkeypatch.setenv("TG_SIM_PROCESSORS", "5")
    torch.manual_seed(0)
    codes, exponents = torch.randint(16, (4, 1536, 96), dtype=torch.uint8), torch.randint(-3, 3, (4, 1536, 3))
    exact = (torch.cat([E2M1, -E2M1])[codes.long()] * 2.0 ** exponents.repeat_interleave(32, -1)).double()
    weights = save({"codes": codes, "scales": (2.0**exponents).to(TYPES["f8e8m0"])}, tmp_path / "weights.safetensors")
    rows, text = torch.randn(ends[-1], 96).bfloat16(), EXPERTS.replace("ROWS = 2", f"ROWS = {ends[-1]}")
    found = Program(tmp_path, target, text).run({"rows": rows, "ends": torch.tensor(ends).int()}, "--weights", weights)
    groups = rows.double().tensor_split(ends[:-1])
    gate, up = torch.cat([group @ matrix.T for group, matrix in zip(groups, exact, strict=True)]).chunk(2, -1)
    assert_product(found["out0"], lambda _: gate * up, exact, "bf16")
    assert explained(text, "cuda-sim", tmp_path / "model.tg")[0].count(kernel) == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ('dequantize_blocks("nf4", codes, scales, [1, 32])', "knows no format 'nf4'"),
        ('dequantize_blocks("int4", codes, scales, [1, 16])', r"does not have an element for each block of \[1, 16\]"),
        ('dequantize_blocks("f4e2m1", codes, scales, [1, 32], 8)', "f4e2m1 has no zeros"),
        ("unpack_bits(codes, 4, -1, [0, 0])", "must list each of 2 fields once"),
    ],
)
def test_bad_arguments(call, message, tmp_path):
    with pytest.raises(CommandError, match=message):
        Program(tmp_path, "cpu", f"export def f(codes: u8[4, 64], scales: f32[4, 2]) {{ return {call} }}")


@pytest.mark.parametrize("target", [INTERPRETER, "cpu"])
def test_inputs_are_dequantized_as_they_come_and_scales_have_a_gradient(target, tmp_path):
    text = """export def f(words: u8[4, 32], scales: f32[4, 2]) {
        def total(s) { return dequantize_blocks("int4", unpack_bits(words, 4), s, [1, 32], 8).square().sum() }
        return grad(total)(scales)
    }"""
    words, scales = torch.randint(256, (4, 32), dtype=torch.uint8), torch.rand(4, 2)
    steps = torch.stack([words & 15, words >> 4], -1).view(4, 2, 32) - 8.0
    found = Program(tmp_path, target, text).run({"words": words, "scales": scales})
    torch.testing.assert_close(found["out0"], 2 * scales * steps.square().sum(-1))
