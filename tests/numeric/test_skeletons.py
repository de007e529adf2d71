"""Paths of the scan, sort, matmul and attention kernels that only certain sizes, masks or options reach."""

import re
from functools import partial
from itertools import product

import pytest
import torch

from numeric import contractions
from numeric.batch import Batch
from numeric.case import Dim, Group, bits, close, rounded, small, tensor
from numeric.program import CommandError, Program, command
from numeric.test_table import programs, report

GPUS = ["cuda-sim", pytest.param("cuda", marks=pytest.mark.gpu)]
COMPILED = ["cpu", *GPUS]
SDPA = "scaled_dot_product_attention"


def scans():
    # Keeps the latest value above 2, so it does not commute, and counts beside it in a wider type.
    latest = "associative_scan(lambda a, b: (where(b[0] > 2, b[0], a[0]), a[1] + b[1]), (x, n), {})"
    for shape, axis in (((2, 70_000), 1), ((550, 150), 0), ((5, 4100), 1), ((300, 6), 1)):
        position = f"torch.arange({shape[axis]}){'[:, None]' if axis == 0 else ''}"
        reference = f"x.gather({axis}, ({position} * (x > 2)).cummax({axis})[0]), n.cumsum({axis})"
        yield bits(latest.format(axis), reference, x=small("i16", *shape), n=small("i64", *shape))
    yield rounded("x.cumsum(dim=1)", x=small("f32", 1, Dim(1, 1 << 28, (140_001, 5, 20_000))))


def sorts():
    length = Dim(0, 200_000, (9000, 0, 2049, 100, 33_000))
    yield bits("argsort(x, dim=1, descending=True, stable=True)", x=small("f64", 2, length))
    yield bits("sort(x, dim=1, stable=True)", x=tensor("i32", 3, 8193))


def radix_sorts():
    length = Dim(0, 1 << 34, (129, 128, 1, 3000, 70_001))
    for dtype in ("f32", "f64", "i64", "bf16", "u8"):
        yield bits("argsort(x, dim=1, stable=True)", x=tensor(dtype, 2, length))
    # Clusters within clusters leave runs of one prefix, both long and short, and some of equal keys.
    high, middle, low = (tensor("i64", 2, length, data=range(-count, count)) for count in (3, 20, 9))
    clusters = "argsort(high * 2**60 + middle * 2**27 + low, dim=1, descending=True, stable=True)"
    yield bits(clusters, high=high, middle=middle, low=low)


def large_products():
    for dtype, layout in product(("f32", "bf16"), contractions.LAYOUTS):
        yield contractions.matmul(dtype, 136, 72, 40, layout, batch=(52,))
    for dtype, layout in zip(("f64", "i64", "i8", "i32"), contractions.LAYOUTS, strict=True):
        yield contractions.matmul(dtype, 70, 66, 130, layout, batch=(9,))


def masked_attention():
    q, k = tensor("bf16", 1, 2, 300, 64), tensor("bf16", 1, 2, 300, 64)
    distance = "(arange(300)[:, None] - arange(300))"
    yield close(f"{SDPA}(q, k, v, attn_mask=({distance} >= 0) & ({distance} < 70))", q=q, k=k, v=k)
    yield close(f"{SDPA}(q, k, v, attn_mask={distance} > 200)", q=q, k=k, v=k)
    one, cache = tensor("bf16", 3, 4, 1, 64), tensor("bf16", 3, 2, 1500, 64)
    for comparison in ("<=", ">"):
        mask = f"arange(1500) {comparison} at[:, None, None, None]"
        at = tensor("i64", 3, data=[-1, 255, 1300])
        yield close(f"{SDPA}(q, k, v, attn_mask={mask}, enable_gqa=True)", q=one, k=cache, v=cache, at=at)
    for heads in (6, 16):
        cache = tensor("f16", 1, 2, Dim(1, 100_000, (1100, 3)), 80)
        yield close(f"{SDPA}(q, k, v, enable_gqa=True)", q=tensor("f16", 1, heads, 1, 80), k=cache, v=cache)


PATHS = [
    Group("scan-paths", list(scans())),
    Group("sort-paths", list(sorts())),
    Group("attention-paths", list(masked_attention())),
    Group("product-paths", list(large_products()), share=3),
]
# Hopper takes other kernels for these.
AMPERE = [*PATHS[2:], *(group for group in contractions.GROUPS if not group.gpu_only)]


def pytest_generate_tests(metafunc):
    for name, subject, groups in (("cases", "paths of kernels", PATHS), ("ampere_cases", "cases for sm_80", AMPERE)):
        if name in metafunc.fixturenames:
            metafunc.parametrize(name, list(programs(metafunc.config, subject, groups)))


@pytest.mark.parametrize("target", COMPILED)
def test_path_matches_pytorch(cases, target, tmp_path):
    report(Batch(cases).faults(tmp_path, target))


@pytest.mark.parametrize("target", GPUS)
def test_ampere_matches_pytorch(ampere_cases, target, tmp_path):
    report(Batch(ampere_cases).faults(tmp_path, target, "--arch", "sm_80"))


@pytest.mark.parametrize("target", GPUS)
def test_tf32_multiplies_in_every_layout(target, tmp_path):
    shapes = ((136, 72, 40), (9, 50, 260))
    cases = [contractions.matmul("f32", *shape, layout) for shape, layout in product(shapes, contractions.LAYOUTS)]
    report(Batch(cases).faults(tmp_path, target, "--tf32"))


@pytest.mark.parametrize("target", GPUS)
def test_tf32_rounds_operands_to_11_bits(target, tmp_path):
    x = torch.randn(40, 24, generator=torch.Generator().manual_seed(0))
    source = "export def main(x: f32[40, 24], w: f32[24, 24]) -> (y) { return x @ w }"
    y = Program(tmp_path, target, source, "--tf32").run({"x": x, "w": torch.eye(24)})["y"]
    assert torch.equal(y.view(torch.int32), (x.view(torch.int32) + 2**12) & -(2**13))


@pytest.mark.parametrize("target", GPUS)
@pytest.mark.parametrize("kind", ["matmul", "conv"])
def test_tf32_for_one_kind_of_product(kind, target, tmp_path):
    source = """export def main(x: f32[1, 24, 8, 5], w: f32[24, 24]) -> (matmul, conv, gradient) {
        convolved, back = vjp(lambda x: conv2d(x, w[..., None, None]), x)
        return (w @ x.view(24, 40)).view(x.shape), convolved, back(x)[0]
    }"""
    x = torch.randn(1, 24, 8, 5, generator=torch.Generator().manual_seed(0))
    results = Program(tmp_path, target, source, f"--tf32-{kind}").run({"x": x, "w": torch.eye(24)})
    rounded = {name for name in ("matmul", "conv", "gradient") if not torch.equal(results[name], x)}
    assert rounded == ({"matmul"} if kind == "matmul" else {"conv", "gradient"})


@pytest.mark.parametrize("target", GPUS)
def test_tf32_convolutions(target, tmp_path):
    """TF32 holds the small integers exactly."""
    cases = [
        rounded(
            f"conv2d(x, w, stride={stride}, padding={side // 2}).relu()",
            x=small("f32", batch, channels, 19, 17),
            w=small("f32", outputs, channels, side, side),
        )
        for batch, channels, outputs, side, stride in [
            (2, 3, 64, 7, 2),
            (2, 36, 72, 3, 1),
            (Dim(1, 9, (1, 3)), 64, 40, 3, 2),
            (2, 40, 264, 1, 1),
            (9, 40, 24, 1, 2),
        ]
    ]
    report(Batch(cases).faults(tmp_path, target, "--tf32-conv"))
    explained = command("tgc", "explain", tmp_path / "program.tg", "--target", "cuda-sim", "--tf32-conv")
    assert re.search("TF32, .*gathered rows", explained) and "FMA GEMM" not in explained


@pytest.mark.parametrize("target", GPUS)
def test_tf32_on_wgmma_rounds_to_the_nearest(target, tmp_path):
    """The tensor cores alone would round toward zero, in a matrix and in gathered patches."""
    source = """export def main(x: f32[300, 32], w: f32[32, 32], filters: f32[32, 32, 3, 3]) -> (plain, gathered) {
        return x @ w.t(), conv2d(x.view(1, 15, 20, 32).permute(0, 3, 1, 2), filters, padding=1).permute(0, 2, 3, 1)
    }"""
    x = (torch.randn(300, 32, generator=torch.Generator().manual_seed(0)).view(torch.int32) | 1).view(torch.float32)
    x[-1, -1] = torch.tensor(2**31 - 1, dtype=torch.int32).view(torch.float32)
    filters = torch.nn.functional.pad(torch.eye(32)[..., None, None], [1] * 4)
    results = Program(tmp_path, target, source, "--tf32").run({"x": x, "w": torch.eye(32), "filters": filters})
    for y in results.values():
        y = y.view(300, 32)
        assert torch.equal(y[:250].view(torch.int32), (x[:250].view(torch.int32) + 2**12) & -(2**13))
        assert y[-1].isnan().all()
    assert command("tgc", "explain", tmp_path / "program.tg", "--target", "cuda-sim", "--tf32").count("TF32") == 2


@pytest.mark.parametrize("target", GPUS)
def test_scatters_add_whole_vectors(target, tmp_path):
    cases = [
        rounded(
            "x.index_add(0, at, y)",
            x=small("f32", 9, width),
            at=tensor("i64", 300, data=range(9)),
            y=small("f32", 300, width),
        )
        for width in (128, 6, 7)
    ]
    report(Batch(cases).faults(tmp_path, target))


def test_long_sorts_on_the_cpu(tmp_path):
    report(Batch(list(radix_sorts())).faults(tmp_path, "cpu"))


SHARED_SCATTERS = {
    "slices": "x.index_add(0, at[:, 0], y)",
    "replaced": "x.index_copy(0, at[:, 0], y)",
    "batches": "y.scatter_add(1, at, y)",
    "rows": "x.scatter_add(0, at, y)",
    "largest": 'x.scatter_reduce(0, at, y, "amax")',
    "anywhere": "x.flatten().index_add(0, at.flatten(), y.flatten())",
    "pages": "x.flatten().repeat(40).index_add(0, at.flatten()[5:] * 2999, y.flatten()[5:])",
}


@pytest.mark.parametrize("width", ["W", 75])
def test_scatters_on_the_cpu_keep_their_order_on_any_number_of_threads(width, tmp_path, monkeypatch, request):
    torch.manual_seed(0)
    inputs = {"x": torch.randn(50, 75), "at": torch.randint(50, (900, 75)), "y": torch.randn(900, 75)}
    parameters = f"x: f32[50, {width}], at: i64[N, {width}], y: f32[N, {width}]"
    results = f"({', '.join(SHARED_SCATTERS)}) {{ return {', '.join(SHARED_SCATTERS.values())} }}"
    dims = "dim N in 0..9999\n" + "dim W in 0..999\n" * (width == "W")
    source = f"{dims}export def f({parameters}) -> {results}"
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # eager's own threads race where updates meet
    want = {name: eval(text, dict(inputs)) for name, text in SHARED_SCATTERS.items()}
    program = Program(tmp_path, "cpu", source)
    for threads in (1, 2, 5):
        monkeypatch.setenv("TG_NUM_THREADS", str(threads))
        torch.testing.assert_close(program.run(inputs), want, rtol=0, atol=0)
    inputs["at"][700, 0] = 50
    with pytest.raises(CommandError, match="out of range"):
        program.run(inputs)


@pytest.mark.parametrize("target", GPUS)
def test_shallow_products(target, tmp_path):
    cases = [
        rounded("(x @ y).relu()", x=small("f32", 40, 20), y=small("f32", 20, Dim(0, 9000, (333, 1)))),
        rounded("x @ y.mT", x=small("f32", 3, 150, 37), y=small("f32", 3, 22, 37)),
    ]
    report(Batch(cases).faults(tmp_path, target))
    explained = command("tgc", "explain", tmp_path / "program.tg", "--target", "cuda-sim")
    assert explained.count("FMA GEMM, 32x64 tiles") == len(cases)
