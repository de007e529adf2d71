"""Products of f32 on the tensor cores keep their precision over the whole range of f32."""

from itertools import product

import pytest
import torch

from numeric.batch import Batch
from numeric.case import Dim, rounded, small
from numeric.program import Program, command
from numeric.test_schedules import schedule_text, tuning_file
from numeric.test_skeletons import GPUS
from numeric.test_table import report

F32 = torch.finfo(torch.float32)
LEAST = 2.0**-149


def explain(folder, *options):
    return command("tgc", "explain", folder / "program.tg", "--target", "cuda-sim", *options)


def operands(m, n, k):
    """Pairs of matrices by name."""
    torch.manual_seed(0)
    a, b = torch.randn(m, k), torch.randn(k, n)
    spread = 2.0 ** torch.randint(-120, 120, (k,))
    near_max = F32.max * (1 - torch.rand(m, k) / 300) * a.sign()
    special, zeros = a.clone(), b * (torch.rand(k, n) < 0.7)
    special[1, 3], special[2, 5], special[2, k - 1], special[m - 1, 7] = torch.inf, torch.inf, -torch.inf, torch.nan
    zeros[3, 1], zeros[3, 2], zeros[9, n - 1] = torch.inf, LEAST, -torch.inf
    return {
        "normal": (a, b),
        "positive": (a.abs(), b.abs()),
        "cancelling": (a.abs() + 100, torch.cat([b[: k // 2].abs(), -b[: k - k // 2].abs()])),
        "alternating": (a + 100, (b + 100) * (-1.0) ** torch.arange(k)[:, None]),
        "log-normal": (a * (4 * torch.randn(m, k)).exp(), b * (4 * torch.randn(k, n)).exp()),
        "every exponent": (a * spread, b / spread[:, None]),
        "large": (a * 2.0**38, b * 2.0**38),
        "huge": (a * 2.0**60, b * 2.0**56),
        "near the greatest": (near_max, b * 2.0**-14),
        "overflowing": (a.abs() * 2.0**70, b.abs() * b[0].sign() * 2.0**70),
        "tiny": (a * 2.0**-120, b * 2.0**60),
        "subnormal left": (a * 2.0**-135, b * 2.0**90),
        "subnormal right": (a * 2.0**90, b * 2.0**-143),
        "subnormal results": (a * 2.0**-70, b * 2.0**-70),
        "infinities and NaN": (special, zeros),
    }


def errors(y, a, b):
    """Each finite result's error, in units of 2^-24 of the sum of its terms' magnitudes, or of the least f32."""
    exact = a.double() @ b.double()
    is_finite = exact.float().isfinite()
    torch.testing.assert_close(y[~is_finite], exact.float()[~is_finite], equal_nan=True)
    unit = (a.double().abs() @ b.double().abs() * 2.0**-24).clamp(min=LEAST)
    return ((y - exact).abs() / unit).where(is_finite, 0)


@pytest.mark.parametrize("target", GPUS)
def test_the_whole_range_of_f32(target, tmp_path):
    pairs = operands(120, 96, 100)
    a, b = map(torch.stack, zip(*pairs.values(), strict=True))
    source = f"export def f(a: f32{list(a.shape)}, b: f32{list(b.shape)}) -> (y) {{ return a @ b }}"
    results = Program(tmp_path, target, source).run({"a": a, "b": b})["y"]
    assert "BF16x6" in explain(tmp_path)
    for (name, pair), y in zip(pairs.items(), results, strict=True):
        assert errors(y, *pair).max() < 8, name


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1024, 512, 64), (512, 512, 384), (64, 32, 16384)], ids=str)
def test_errors_are_no_larger_than_those_of_cublas(shape, tmp_path):
    assert torch.get_float32_matmul_precision() == "highest"
    pairs = operands(*shape)
    inputs = {f"{x}{i}": t.clone() for i, pair in enumerate(pairs.values()) for x, t in zip("ab", pair, strict=True)}
    parameters = ", ".join(f"{name}: f32{list(x.shape)}" for name, x in inputs.items())
    names, products = (", ".join(map(form.format, range(len(pairs)))) for form in ("y{0}", "a{0} @ b{0}"))
    results = Program(tmp_path, "cuda", f"export def f({parameters}) -> ({names}) {{ return {products} }}").run(inputs)
    assert "BF16x6" in explain(tmp_path)
    worse = []
    for i, (name, pair) in enumerate(pairs.items()):
        a, b, y = *(x.cuda() for x in pair), results[f"y{i}"]
        ours, theirs = errors(y.cuda(), a, b), errors(a @ b, a, b)
        figures = [(measure(ours).item(), measure(theirs).item()) for measure in (torch.mean, torch.max)]
        print(f"{shape} {name}: mean, then greatest:", *(f"{x:.3f} against {limit:.3f}" for x, limit in figures))
        worse += [name for x, limit in figures if x > limit]
    assert not worse


@pytest.mark.gpu
def test_the_bias_of_skewed_sums_of_one_sign(tmp_path):
    """The tensor cores cut small terms short beside a large one. Here that makes the mean error exceed cuBLAS's."""
    a, b = operands(512, 512, 384)["normal"]
    a, b = (4 * a).softmax(-1), b + 10
    source = "export def f(a: f32[512, 384], b: f32[384, 512]) -> (y) { return a @ b }"
    y = Program(tmp_path, "cuda", source).run({"a": a, "b": b})["y"]
    ours, theirs = errors(y, a, b), errors((a.cuda() @ b.cuda()).cpu(), a, b)
    assert ours.max() <= theirs.max() and ours.mean() < 3


@pytest.mark.parametrize("target", GPUS)
def test_each_layout_and_schedule_keeps_all_24_bits(target, tmp_path, monkeypatch):
    """Each result is one product that an f32 holds, of 24 bits by 1, of 12 by 12 or of 1 by 24."""
    monkeypatch.setenv("TG_SIM_PROCESSORS", "3")
    torch.manual_seed(0)
    schedules = [(128, 128, 2, 0, 1, 1, 0), (128, 96, 2, 0, 1, 1, 1), (64, 64, 1, 0, 1, 2, 0), (128, 32, 2, 0, 1, 1, 0)]
    n, k = 200, 404
    bits = torch.tensor([24, 12, 1])[torch.arange(k) % 3]
    picks = torch.nn.functional.one_hot(torch.randperm(k)[:n], k).t()
    b = (torch.rand(k, n) * 2 ** (24 - bits[:, None])).ceil() * picks
    parameters, products, lines, inputs, expected = [], [], [], {}, {}
    for i, ((left, right), schedule) in enumerate(zip(product((0, 1), repeat=2), schedules, strict=True)):
        m = 212 + 4 * i
        a = ((2 * torch.rand(m, k) - 1) * 2**bits).ceil()
        inputs |= {f"a{i}": a.t() if left else a, f"b{i}": (b.t() if right else b).clone()}
        parameters += [f"{name}{i}: f32{list(inputs[f'{name}{i}'].shape)}" for name in "ab"]
        products.append(f"a{i}{'.t()' * left} @ b{i}{'.t()' * right}")
        expected[f"y{i}"] = (a.double() @ b.double()).float()
        key = f"matmul 1x{m}x{n}x{k} products=1 gathers=0 panels={1 - right} operations=0 bytes=4 bf16x6"
        lines.append(f"{key} -> {schedule_text(*schedule)}")
    source = f"export def f({', '.join(parameters)}) -> ({', '.join(expected)}) {{ return {', '.join(products)} }}"
    options = ["--tuning", tuning_file(tmp_path / "tuning", lines)]
    torch.testing.assert_close(Program(tmp_path, target, source, *options).run(inputs), expected, rtol=0, atol=0)
    explained = explain(tmp_path, *options)
    for text in (
        "128x128 tiles, cooperative, BF16x6",
        "128x96 tiles, cooperative, BF16x6, stream-K",
        "64x64 tiles, one consumer, BF16x6, split-K by 2",
        "128x32 tiles, cooperative, BF16x6",
    ):
        assert text in explained


@pytest.mark.parametrize("target", GPUS)
def test_convolutions_batches_and_odd_sizes(target, tmp_path):
    """The powers of two send each result the slow way."""
    image, filters = small("f32", 2, 36, 19, 17), small("f32", 84, 36, 3, 3)
    cases = [
        rounded("conv2d(x, w, padding=1).relu()", x=image, w=filters),
        rounded("conv2d(x * 2.0**60, w * 2.0**40, padding=1)", x=image, w=filters),
        rounded("(a @ b).to(bf16)", "(a @ b).bfloat16()", a=small("f32", 9, 131, 128), b=small("f32", 9, 128, 120)),
        rounded("(a * 2.0**100) @ b.t()", a=small("f32", 257, 259), b=small("f32", 255, 259)),
        rounded("a.t() @ b", a=small("f32", (depth := Dim(0, 9999, (0, 1, 70))), 68), b=small("f32", depth, 40)),
    ]
    report(Batch(cases).faults(tmp_path, target))
    assert explain(tmp_path).count("BF16x6") == len(cases)
