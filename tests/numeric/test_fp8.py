"""Matmuls of 8-bit floats, which Hopper runs on its fp8 tensor cores and other targets by their usual kernels."""

import re

import pytest
import torch

from numeric.program import INTERPRETER, CommandError, Program, command, save
from numeric.test_schedules import schedule_text, tuning_file
from numeric.test_skeletons import GPUS

TYPES = {"f8e4m3": torch.float8_e4m3fn, "f8e5m2": torch.float8_e5m2}
N, K = 256, 384
# The rows or columns that share a scale of each operand, and the part of K that does.
SCALES = {"tensor": (0, 0, K), "row": (1, 1, K), "block": (1, 128, 128), "rows of blocks": (128, 1, 128)}


@pytest.fixture(autouse=True)
def few_processors(monkeypatch):
    monkeypatch.setenv("TG_SIM_PROCESSORS", "3")


def schedules(source, *options):
    entries = command("tgc", "explain", source, "--target", "cuda-sim", *options).split("== entry", 1)[1]
    return re.findall(r"^  schedule +(.*)", entries, re.MULTILINE)


def scaled_source(kind, rows, types=("f8e4m3", "f8e4m3"), is_fast=False, result="product", columns=N):
    height, width, depth = SCALES[kind]
    shapes = [
        f"[{f'({size} + {side - 1}) // {side}' if side else 1}, {K // depth}]"
        for size, side in ((rows, height), (columns, width))
    ]
    return f"""
{"dim M in 1..1 << 31" * (rows == "M")}
export def f(a: {types[0]}[{rows}, {K}], b: {types[1]}[{columns}, {K}], sa: f32{shapes[0]}, sb: f32{shapes[1]}) {{
    product = aten._scaled_mm(a, b.t(), sa, sb.t(), None, None, f32, {is_fast})
    return {result}
}}"""


def exact_case(kind, rows, types=("f8e4m3", "f8e4m3"), columns=N):
    """Small integers and powers of two, of which no sum is rounded on any target."""
    *sides, depth = SCALES[kind]
    inputs, factors = {}, []
    for name, size, side, dtype in zip("ab", (rows, columns), sides, types, strict=True):
        codes = torch.randint(-4, 5, (size, K)).float()
        scales = 2.0 ** torch.randint(-2, 3, (-(-size // (side or size)), K // depth))
        inputs |= {name: codes.to(TYPES[dtype]), f"s{name}": scales}
        factors.append(codes * scales.repeat_interleave(side or size, 0)[:size].repeat_interleave(depth, 1))
    return inputs, factors[0] @ factors[1].T


@pytest.mark.parametrize("target", GPUS)
@pytest.mark.parametrize(
    ("kind", "types", "is_fast", "schedule"),
    [
        ("tensor", ("f8e4m3", "f8e5m2"), True, (128, 256, 2, 0, 2, 1, 0)),
        ("row", ("f8e5m2", "f8e4m3"), False, (256, 128, 2, 0, 1, 1, 0)),
        ("block", ("f8e4m3", "f8e4m3"), False, (128, 256, 2, 0, 2, 1, 0)),
        ("block", ("f8e4m3", "f8e4m3"), False, (128, 96, 2, 1, 1, 1, 0)),
        ("rows of blocks", ("f8e4m3", "f8e4m3"), True, (64, 64, 1, 0, 1, 2, 0)),
    ],
)
def test_scales_and_schedules(kind, types, is_fast, schedule, target, tmp_path):
    rows, promotes = 150, not is_fast or "block" in kind
    operations = 0 if "block" in kind else 2
    key = f"matmul 1x{rows}x{N}x{K} products=1 gathers=0 panels=0 operations={operations} bytes=4 fp8"
    tuning = tuning_file(tmp_path / "tuning", [f"{key}{' promotes' * promotes} -> {schedule_text(*schedule)}"])
    program = Program(tmp_path, target, scaled_source(kind, rows, types, is_fast), "--tuning", tuning)
    (found,) = schedules(tmp_path / "program.tg", "--tuning", tuning)
    assert f"{schedule[0]}x{schedule[1]} tiles" in found
    assert "fp8" in found
    assert bool(re.search("promoted|block scales", found)) == promotes
    inputs, want = exact_case(kind, rows, types)
    assert torch.equal(program.run(inputs)["out0"], want)


@pytest.mark.parametrize("target", GPUS)
@pytest.mark.parametrize(("height", "width"), [(128, 176), (256, 128)])
def test_scales_of_columns_that_wait_spread_over_the_lanes(height, width, target, tmp_path):
    key = f"matmul 1x70x300x{K} products=1 gathers=0 panels=0 operations=3 bytes=2 fp8 promotes"
    tuning = tuning_file(tmp_path / "tuning", [f"{key} -> {schedule_text(height, width, 2, 0, 1, 1, 0)}"])
    text = scaled_source("row", 70, result="product.to(bf16)", columns=300)
    program = Program(tmp_path, target, text, "--tuning", tuning)
    assert f"{height}x{width} tiles" in schedules(tmp_path / "program.tg", "--tuning", tuning)[0]
    inputs, want = exact_case("row", 70, columns=300)
    assert torch.equal(program.run(inputs)["out0"], want.bfloat16())


@pytest.mark.parametrize(("target", "options"), [(INTERPRETER, []), ("cpu", []), ("cuda-sim", ["--arch", "sm_80"])])
def test_other_targets(target, options, tmp_path):
    inputs, want = exact_case("block", 9)
    assert torch.equal(Program(tmp_path, target, scaled_source("block", 9), *options).run(inputs)["out0"], want)


@pytest.mark.parametrize("target", GPUS)
def test_dynamic_rows_and_a_transposed_result(target, tmp_path):
    program = Program(tmp_path, target, scaled_source("block", "M", result="product.t().contiguous()"))
    for rows in (1, 70, 300):
        inputs, want = exact_case("block", rows)
        assert torch.equal(program.run(inputs)["out0"], want.T)


@pytest.mark.parametrize("target", GPUS)
@pytest.mark.parametrize(("kind", "rows", "is_fast"), [("block", 13, False), ("block", 50, False), ("row", 5, True)])
def test_few_rows(kind, rows, is_fast, target, tmp_path):
    types = "f8e5m2", "f8e4m3"
    program = Program(tmp_path, target, scaled_source(kind, rows, types, is_fast, columns=720))
    (found,) = schedules(tmp_path / "program.tg")
    assert re.match("skinny GEMM.*fp8", found)
    inputs, want = exact_case(kind, rows, types, columns=720)
    assert torch.equal(program.run(inputs)["out0"], want)


@pytest.mark.parametrize("target", ["cpu", *GPUS])
def test_rows_that_data_choose(target, tmp_path):
    text = """export def f(a: f8e4m3[40, 128], b: f8e4m3[32, 128], scales: f32[40, 1], keeps: bool[40]) {
        x = dequantize_blocks("f8e4m3", a[keeps], scales[keeps], [1, 128], dtype=bf16)
        return mm(x, dequantize_blocks("f8e4m3", b, ones(1, 1), [1, 1], dtype=bf16).t(), f32).sum(0)
    }"""
    a, b = (torch.randint(-4, 5, (rows, 128)).float() for rows in (40, 32))
    inputs = {"a": a.to(TYPES["f8e4m3"]), "b": b.to(TYPES["f8e4m3"]), "scales": 2.0 ** torch.randint(3, (40, 1))}
    keeps = torch.rand(40) < 0.5
    found = Program(tmp_path, target, text).run(inputs | {"keeps": keeps})["out0"]
    assert torch.equal(found, ((a * inputs["scales"])[keeps] @ b.T).sum(0))


@pytest.mark.parametrize("target", GPUS)
def test_promotion_keeps_what_fast_accumulation_drops(target, tmp_path):
    """After a product of 2^16, the tensor cores cut off all below 2^3."""
    text = """export def f(a: f8e4m3[8, 512], b: f8e4m3[16, 512], one: f32[]) {
        return [aten._scaled_mm(a, b.t(), one, one, None, None, f32, fast) for fast in [False, True]]
    }"""
    line = torch.cat([torch.tensor([256.0]), torch.zeros(127), torch.ones(384)]).to(torch.float8_e4m3fn)
    key = "matmul 1x8x16x512 products=1 gathers=0 panels=0 operations=2 bytes=4 fp8"
    tuning = tuning_file(tmp_path / "tuning", [f"{key} -> {schedule_text(64, 32, 1, 0, 1, 1, 0)}"])
    inputs = {"a": line.repeat(8, 1), "b": line.repeat(16, 1), "one": torch.tensor(1.0)}
    found = Program(tmp_path, target, text, "--tuning", tuning).run(inputs)
    assert (found["out0"] == 2**16 + 384).all()
    assert (found["out1"] == 2**16).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a, a, s, s", "cannot multiply"),
        ("a.float(), a.t().float(), s, s", "needs matrices of f8e4m3 or f8e5m2"),
        ("a, a.t(), s.half(), s", "needs f32 scales"),
        ("a, a.t(), s.expand(4, 3), s", "does not have an element for each block"),
        ("a, a.t(), s.expand(3, 1), s", "does not have an element for each block"),
    ],
)
def test_bad_arguments(arguments, message, tmp_path):
    with pytest.raises(CommandError, match=message):
        Program(
            tmp_path, "cpu", f"export def f(a: f8e4m3[4, 32], s: f32[1, 1]) {{ return aten._scaled_mm({arguments}) }}"
        )


MLP = """
const GROUP = 0
const ROWS = 40
type Dense(I, O) = { codes: f8e4m3[O, I], scales: f32[O // (GROUP or 1), I // (GROUP or I)] }
weight norm: bf16[128]
weight gate: Dense(128, 256)
weight up: Dense(128, 256)
weight down: Dense(256, 128)

def dense(p, x) {
    groups = x.float().view(x.shape[0], -1, GROUP or x.shape[1])
    scales = groups.abs().amax(-1, keepdim=True) / 448
    codes = (groups / scales).to(f8e4m3).view(x.shape)
    x = dequantize_blocks("f8e4m3", codes, scales[..., 0], [1, groups.shape[2]], dtype=bf16)
    return linear(x, dequantize_blocks("f8e4m3", p.codes, p.scales, [GROUP or 1] * 2, dtype=bf16))
}

def mlp(x) {
    x = rms_norm(x, [128], norm)
    hidden = silu(dense(gate, x)) * dense(up, x)
    return x, hidden, dense(down, hidden)
}

export def many(x: bf16[ROWS, 128]) { return mlp(x) }
export def one(x: bf16[1, 128]) { return mlp(x) }
"""


def mlp_weights(group):
    weights = {"norm": (1 + torch.rand(128)).bfloat16()}
    for name, (outputs, inputs) in {"gate": (256, 128), "up": (256, 128), "down": (128, 256)}.items():
        weights[f"{name}.codes"] = (100 * torch.randn(outputs, inputs)).to(torch.float8_e4m3fn)
        weights[f"{name}.scales"] = (1 + torch.rand(outputs // (group or 1), inputs // (group or inputs))) / 1500
    return weights


def dense(weights, name, x, group):
    codes, scales = weights[f"{name}.codes"].float(), weights[f"{name}.scales"]
    matrix = codes * scales.repeat_interleave(group or 1, 0).repeat_interleave(group or codes.shape[1], 1)
    groups = x.float().view(len(x), -1, group or x.shape[1])
    steps = groups.abs().amax(-1, keepdim=True) / 448
    return ((groups / steps).to(torch.float8_e4m3fn).float() * steps).view(x.shape) @ matrix.T


def assert_rows_close(found, want):
    """As for other quantized weights, in bf16."""
    assert ((found.float() - want).norm(dim=-1) / want.norm(dim=-1)).max() < 8e-3


@pytest.mark.parametrize("target", GPUS)
@pytest.mark.parametrize("group", [0, 128])
def test_weights_and_activations_in_fp8(group, target, tmp_path):
    """Each layer is checked from its own input, since a last bit of that can change a code."""
    torch.manual_seed(0)
    weights, x, options = mlp_weights(group), torch.randn(40, 128).bfloat16(), ("-D", f"GROUP={group}")
    given = "--weights", save(weights, tmp_path / "weights.safetensors")
    program = Program(tmp_path, target, MLP, *options)
    for entry, rows in ("many", 40), ("one", 1):
        found = program.run({"x": x[:rows]}, entry, *given)
        assert_rows_close(found["out0"], torch.rms_norm(x[:rows].float(), [128], weights["norm"].float()))
        gate, up = (dense(weights, name, found["out0"], group) for name in ("gate", "up"))
        assert_rows_close(found["out1"], torch.nn.functional.silu(gate) * up)
        assert_rows_close(found["out2"], dense(weights, "down", found["out1"], group))
    found = schedules(tmp_path / "program.tg", *options)
    assert sum("fp8" in each for each in found) == sum("quantized GEMV" in each for each in found) == 2
    first, second = (number for number, each in enumerate(found) if "fp8" in each)
    assert second - first == (1 if group else 2)  # only a scale for a whole token needs a kernel between the GEMMs
    plan = command("tgc", "dump", tmp_path / "program.tg", "--stage", "plan", "--target", "cuda-sim", *options)
    many, one = (set(re.findall(r"tg\.derived\.\d+", text)) for text in plan.split("\nentry ")[1:])
    assert len(many & one) == 3  # one copy of the codes serves both
