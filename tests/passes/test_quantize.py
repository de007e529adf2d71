"""A product with quantized weights is the product with the weights that the documented format holds."""

import itertools
import math

import pytest
import shares
import torch
from numeric.program import Program, command, save
from torch.nn.functional import conv2d, linear, rms_norm, silu

TYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}

# Relative to the norm of a row of the result. For 16 bits that is a few roundings, which the reference lacks.
TOLERANCES = {"f32": 1e-5, "bf16": 8e-3, "f16": 1e-3}

# The inputs make groups of 128, 64 and 32, and end inside a span. The outputs end inside a tile.
SHAPES = {"even": (48, 256), "odd": (77, 96), "gate": (200, 576), "up": (200, 576), "filters": (24, 32, 3, 3)}

WEIGHTS = "\n".join(f"weight {name}: DTYPE{list(shape)}" for name, shape in SHAPES.items())

SOURCE = f"""
const DTYPE = f32
dim T in 0..300
{WEIGHTS}
weight turned: DTYPE[96, 77]

def gated(x) {{ return silu(linear(x, gate)) * linear(x, up) }}

export def fixed(one: DTYPE[1, 256], row: DTYPE[1, 576], short: DTYPE[1, 96], three: DTYPE[3, 96],
                 image: DTYPE[1, 32, 5, 6]) {{
    return (linear(one, even), gated(rms_norm(row, [576], eps=1e-6)), linear(short, odd), three @ turned,
            conv2d(image, filters, padding=1), linear(row, gate) + linear(row.abs(), up))
}}

export def dynamic(x: DTYPE[T, 576]) {{ return gated(x) }}
"""

MACHINES = [("cpu", None), *itertools.product(["cuda-sim", "cuda"], ["sm_90a", "sm_80"])]
FORMS = ["int8", "int4", "f8e4m3"]

# The rest of the builds for the host run with --exhaustive.
USUAL_BUILDS = [
    ("cuda-sim", "sm_90a", "int4", "bf16"),
    ("cuda-sim", "sm_90a", "int8", "f32"),
    ("cuda-sim", "sm_80", "int4", "f32"),
    ("cuda-sim", "sm_80", "f8e4m3", "f16"),
    ("cpu", None, "int4", "f32"),
    ("cpu", None, "int8", "bf16"),
]


def pytest_generate_tests(metafunc):
    if "arch" in metafunc.fixturenames:
        builds = [(*machine, form, dtype) for machine, form, dtype in itertools.product(MACHINES, FORMS, TYPES)]
        on_gpu = [pytest.param(*build, marks=pytest.mark.gpu) for build in builds if build[0] == "cuda"]
        on_host = [build for build in builds if build[0] != "cuda"]
        chosen = on_host if metafunc.config.getoption("exhaustive") else USUAL_BUILDS
        shares.note("builds of quantized products", "", len(chosen), len(on_host))
        metafunc.parametrize(("target", "arch", "form", "dtype"), chosen + on_gpu)


def dequantized(weights, form):
    """Filters are quantized along their channels, tap by tap."""
    if weights.ndim == 4:
        turned = weights.permute(0, 2, 3, 1)
        return dequantized(turned.flatten(1), form).view(turned.shape).permute(0, 3, 1, 2)
    half = torch.float16 if weights.dtype == torch.float16 else torch.bfloat16
    weights = weights.float()
    if form == "int4":
        groups = weights.reshape(len(weights), -1, math.gcd(weights.shape[1], 128))
        low, high = groups.amin(-1, True).clamp_max(0), groups.amax(-1, True).clamp_min(0)
        scale = ((high - low) / 15).clamp_min(2**-24 if half == torch.float16 else 2**-126).to(half).float()
        zero = (-low / scale).round()
        return ((((groups / scale).round() + zero).clamp(0, 15) - zero) * scale).view(weights.shape).double()
    scale = (weights.abs().amax(1, True) / (127 if form == "int8" else 448)).clamp_min(2**-126)
    codes = (weights / scale).round() if form == "int8" else (weights / scale).to(torch.float8_e4m3fn)
    return codes.double() * scale


def random_weights(dtype):
    weights = {name: torch.randn(shape) / math.prod(shape[1:]) ** 0.5 for name, shape in SHAPES.items()}
    even = weights["even"] = weights["even"] * torch.logspace(-1, 1, 48)[:, None]
    even[3], even[4] = 0, even[4].abs()
    return {name: tensor.to(dtype) for name, tensor in weights.items()}


def worst_error(found, expected):
    found, expected = found.double().flatten(1), expected.flatten(1)
    assert found.shape == expected.shape
    return ((found - expected).norm(dim=1) / expected.norm(dim=1)).max().item() if len(found) else 0


def test_products_use_the_nearest_codes(target, arch, form, dtype, tmp_path):
    torch.manual_seed(0)
    weights = random_weights(TYPES[dtype])
    given = ["--weights", save(weights | {"turned": weights["odd"].T}, tmp_path / "weights.safetensors")]
    options = ["--quantize", form, "-D", f"DTYPE={dtype}", *(["--arch", arch] if arch else [])]
    program = Program(tmp_path, target, SOURCE, *options)
    w = {name: dequantized(tensor, form) for name, tensor in weights.items()}

    def gated(x):
        return silu(linear(x, w["gate"])) * linear(x, w["up"])

    shapes = {"one": (1, 256), "row": (1, 576), "short": (1, 96), "three": (3, 96), "image": (1, 32, 5, 6)}
    inputs = {name: torch.randn(shape).to(TYPES[dtype]) for name, shape in shapes.items()}
    one, row, short, three, image = (tensor.double() for tensor in inputs.values())
    expected = [linear(one, w["even"]), gated(rms_norm(row, [576], eps=1e-6)), linear(short, w["odd"])]
    expected += [linear(three, w["odd"]), conv2d(image, w["filters"], padding=1)]
    expected += [linear(row, w["gate"]) + linear(row.abs(), w["up"])]
    found = program.run(inputs, "fixed", *given)
    for number, result in enumerate(expected):
        assert worst_error(found[f"out{number}"], result) < TOLERANCES[dtype], number
    for rows in (0, 1, 19, 300):
        x = torch.randn(rows, 576).to(TYPES[dtype])
        assert worst_error(program.run({"x": x}, "dynamic", *given)["out0"], gated(x.double())) < TOLERANCES[dtype], (
            rows
        )


TALL = """
weight w: bf16[1500, 256]
export def forward(x: bf16[1000, 256]) { return mm(x, w.t(), f32) }
"""

SPECIAL = """
weight w: f32[16, 64]
export def forward(one: f32[1, 64], many: f32[5, 64]) { return linear(one, w), linear(many, w) }
"""

GPUS = ["cuda-sim", pytest.param("cuda", marks=pytest.mark.gpu)]


MANY_ROWS = """
weight gate: bf16[N, K]
weight up: bf16[N, K]
export def forward(x: bf16[M, K], residual: bf16[M, N]) {
    return (silu(linear(x, gate)) * linear(x, up) if IS_GATED else linear(x, gate)) + residual
}
"""


@pytest.mark.parametrize("target", GPUS)
@pytest.mark.parametrize(
    ("form", "sizes", "is_gated", "tile"),
    [("int4", (1000, 1800, 160), True, "256x64"), ("int8", (1000, 1401, 352), False, "64x192")],
)
def test_persistent_kernel(form, sizes, is_gated, tile, target, tmp_path, monkeypatch):
    """The sizes end inside tiles and spans, and each block of the simulation takes many tiles."""
    monkeypatch.setenv("TG_SIM_PROCESSORS", "5")
    torch.manual_seed(0)
    m, n, k = sizes
    weights = {name: (torch.randn(n, k) / k**0.5).bfloat16() for name in ("gate", "up")}
    inputs = {"x": torch.randn(m, k).bfloat16(), "residual": torch.randn(m, n).bfloat16()}
    text = f"const M = {m}\nconst N = {n}\nconst K = {k}\nconst IS_GATED = {is_gated}{MANY_ROWS}"
    program = Program(tmp_path, target, text, "--quantize", form)
    explained = command("tgc", "explain", tmp_path / "program.tg", "--target", "cuda-sim", "--quantize", form)
    assert f"persistent quantized GEMM, {tile} tiles" in explained
    found = program.run(inputs, "--weights", save(weights, tmp_path / "weights.safetensors"))["out0"]
    gate, up = (linear(inputs["x"].double(), dequantized(matrix, form)) for matrix in weights.values())
    assert worst_error(found, (silu(gate) * up if is_gated else gate) + inputs["residual"]) < TOLERANCES["bf16"]


NORMED = """
weight first: bf16[1024, 64]
weight second: bf16[704, 1024]
weight gain: bf16[1024]
export def forward(x: bf16[900, 64], residual: bf16[900, 1024]) {
    total = linear(x, first) + residual
    return total, linear(rms_norm(total, [1024], gain), second)
}
"""


@pytest.mark.parametrize("target", GPUS)
def test_persistent_kernels_take_in_the_norm_between_them(target, tmp_path, monkeypatch):
    monkeypatch.setenv("TG_SIM_PROCESSORS", "5")
    torch.manual_seed(0)
    shapes = {"first": (1024, 64), "second": (704, 1024), "gain": (1024,), "x": (900, 64), "residual": (900, 1024)}
    given = {name: torch.randn(shape).bfloat16() for name, shape in shapes.items()}
    inputs = {name: given.pop(name) * torch.logspace(-1, 1, 900).bfloat16()[:, None] for name in ("x", "residual")}
    program = Program(tmp_path, target, NORMED, "--quantize", "int8")
    explained = command("tgc", "explain", tmp_path / "program.tg", "--target", "cuda-sim", "--quantize", "int8")
    entry = explained.split("== entry")[1]
    assert entry.count("persistent quantized GEMM") == entry.count("  schedule ") == 2
    found = program.run(inputs, "--weights", save(given, tmp_path / "weights.safetensors"))
    total = linear(inputs["x"].double(), dequantized(given["first"], "int8")) + inputs["residual"]
    result = linear(rms_norm(total, [1024], given["gain"].double()), dequantized(given["second"], "int8"))
    assert worst_error(found["out0"], total) < TOLERANCES["bf16"]
    assert worst_error(found["out1"], result) < TOLERANCES["bf16"]


@pytest.mark.parametrize("target", GPUS)
def test_many_rows_take_the_largest_tile(target, tmp_path):
    torch.manual_seed(0)
    w, x = torch.randn(1500, 256).bfloat16(), torch.randn(1000, 256).bfloat16()
    program = Program(tmp_path, target, TALL, "--quantize", "int8")
    found = program.run({"x": x}, "--weights", save({"w": w}, tmp_path / "weights.safetensors"))
    assert worst_error(found["out0"], linear(x.double(), dequantized(w, "int8"))) < TOLERANCES["bf16"]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("target", ["cpu", *GPUS])
def test_infinities_and_nans_get_through(target, form, tmp_path):
    torch.manual_seed(0)
    w, many = torch.randn(16, 64), torch.randn(5, 64)
    w[2, 40], many[0, 7], many[1, 9], many[2, 11] = math.nan, math.inf, -math.inf, math.nan
    inputs = {"one": many[:1].clone(), "many": many}
    program = Program(tmp_path, target, SPECIAL, "--quantize", form)
    found = program.run(inputs, "--weights", save({"w": w}, tmp_path / "weights.safetensors"))
    for name, x in zip(("out0", "out1"), inputs.values(), strict=True):
        expected = linear(x.double(), dequantized(w, form)).float()
        torch.testing.assert_close(found[name], expected, equal_nan=True)
