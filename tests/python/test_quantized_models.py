"""Models that compute with integer codes and 8-bit floats, or that train for them."""

import copy

import pytest
import tgc
import torch
import torch.ao.quantization.fx._decomposed  # defines PT2E's operators
from torch.ao import quantization

from .checks import Model, assert_accurate, assert_call_matches, assert_matches, assert_same, device_of

pytestmark = pytest.mark.usefixtures("builds")
ops = torch.ops.quantized_decomposed


def test_shifts_unpack_codes(target):
    def function(words, bytes):
        shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=words.device)
        moved = words.clone()
        moved >>= 3
        return (words[:, None] >> shifts) & 15, words << 5, 1 << (bytes % 8), bytes >> 4, moved

    inputs = torch.randint(-(2**31), 2**31, (9,)).int(), torch.randint(256, (9,)).byte()
    assert_matches(function, inputs, target)


def test_weights_with_scales_that_are_exponents(target):
    def forward(self, x):
        weight = self.codes.float().view(4, 2, 8) * self.scales.float()[..., None]
        return x @ weight.flatten(1).T, x.to(torch.float8_e5m2).float()

    buffers = {"codes": torch.randn(4, 16).to(torch.float8_e5m2), "scales": torch.rand(4, 2).to(torch.float8_e8m0fnu)}
    model, x = Model(forward, buffers).to(device_of(target)), torch.randn(3, 16, device=device_of(target))
    for freeze in (False, True):
        assert_same(tgc.compile(model, (x,), target, freeze=freeze)(x), model(x))


def test_matmuls_of_codes(target, exhaustive):
    def function(x, codes, scales):
        a, b = x.to(torch.float8_e5m2), codes.to(torch.float8_e4m3fn).T
        scaled = torch._scaled_mm(a, b, scales[0], scales[1], bias=scales, out_dtype=torch.float32)
        return scaled, torch._int_mm(x.char(), codes.T), torch._weight_int8pack_mm(x, codes, scales)

    inputs = torch.randint(-9, 9, (32, 16)).float(), torch.randint(-128, 128, (16, 16)).char(), 2.0 ** -torch.arange(16)
    assert_matches(function, inputs, target)


@pytest.mark.parametrize(("height", "width"), [(1, 128), (1, 1), (128, 1)])
@pytest.mark.parametrize("depth", [128, 304])
def test_scaled_mm_by_block(height, width, depth, target, request):
    """Eager has it only on Hopper, so the reference is the sum of the blocks' products."""
    if (height, width, depth) != (1, 128, 304):
        request.getfixturevalue("exhaustive")
    a, b = (torch.randn(rows, depth).to(torch.float8_e4m3fn) for rows in (200, 144))
    scale_a, scale_b = (torch.rand(-(-depth // 128), -(-len(x) // side)) for x, side in ((a, height), (b, width)))
    bias, want = torch.randn(144).bfloat16(), 0
    for left, right, rows, columns in zip(a.split(128, 1), b.split(128, 1), scale_a, scale_b, strict=True):
        factors = rows.repeat_interleave(height)[:200, None] * columns.repeat_interleave(width)[:144]
        want += left.double() @ right.double().T * factors

    def function(a, b, scale_a, scale_b, bias):
        operands = a, b.T, scale_a.T, scale_b
        return torch._scaled_mm(*operands, out_dtype=torch.float32), torch._scaled_mm(*operands, bias, None, bias.dtype)

    inputs = [each.to(device_of(target)) for each in (a, b, scale_a, scale_b, bias)]
    # Hopper's fp8 tensor cores take whole blocks, and cut their sums short. The next test is for those.
    options = {"arch": "sm_80"} if target != "cpu" and depth % 128 == 0 else {}
    wide, narrow = tgc.compile(function, inputs, target, **options)(*inputs)
    torch.testing.assert_close(wide.cpu(), want.float(), rtol=1e-5, atol=1e-4)
    torch.testing.assert_close(narrow.cpu(), (want + bias).bfloat16())


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "columns", "is_fast"),
    [
        ((), (), False),
        ((), (), True),
        ((1, 256), (384, 1), False),
        ((1, 256), (384, 1), True),
        ((8, 256), (3, 8), False),
    ],
)
def test_scaled_mm_is_as_accurate_as_eager_on_hopper(rows, columns, is_fast):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs the fp8 tensor cores of Hopper")
    a, b = (torch.randn(size, 1024, device="cuda").to(torch.float8_e4m3fn) for size in (256, 384))
    scale_a, scale_b = (1 + torch.rand(shape, device="cuda") for shape in (rows, columns))

    def function(a, b, scale_a, scale_b):
        return torch._scaled_mm(a, b.t(), scale_a.t(), scale_b.t(), out_dtype=torch.float32, use_fast_accum=is_fast)

    def scaled(codes, scales):
        scales = torch.atleast_2d(scales)
        for axis in (0, 1):
            scales = scales.repeat_interleave(codes.shape[axis] // scales.shape[axis], axis)
        return codes.double() * scales

    inputs = a, b, scale_a, scale_b
    exact = scaled(a, scale_a.t()) @ scaled(b, scale_b).T
    assert_accurate(tgc.compile(function, inputs, "cuda")(*inputs), function(*inputs), exact)


def fake_quantized(x, scales, zeros):
    return (
        torch.fake_quantize_per_tensor_affine(x, 0.25, 3, 0, 15),
        torch.fake_quantize_per_tensor_affine(x, scales[:1], zeros[:1], -8, 7),
        torch.fake_quantize_per_channel_affine(x, scales, zeros, 0, -8, 7),
        torch.fake_quantize_per_channel_affine(x.T, scales, zeros + 0.25, 1, -8, 7),
    )


def test_fake_quantization_rounds_to_even_and_passes_gradients_in_range(target):
    inputs = (torch.arange(96.0).view(3, 32) - 40) / 8, torch.tensor([0.25, 0.1, 0.5]), torch.tensor([1, 0, -3]).int()
    assert_matches(fake_quantized, inputs, target)
    x, *others = (each.to(device_of(target)) for each in inputs)
    compiled = torch.compile(fake_quantized, backend="tgc", options={"target": target})
    got, want = (f(x.requires_grad_(), *others) for f in (compiled, fake_quantized))
    assert_same(*([*results, *torch.autograd.grad(sum(y.cos().sum() for y in results), x)] for results in (got, want)))


@pytest.mark.parametrize("kind", ["activation", "weight"])
def test_quantization_aware_training_observes_as_eager(kind, exhaustive):
    eager = getattr(quantization.get_default_qat_qconfig("x86"), kind)()
    eager(torch.randn(4, 9))
    ours = copy.deepcopy(eager)
    compiled = torch.compile(torch._dynamo.dont_skip_tracing(lambda x: ours(x)), backend="tgc", fullgraph=True)
    for step, size in enumerate([3, 50, 0.1, 2]):
        x = (torch.randn(4, 9) * size).requires_grad_()
        for module in (eager, ours):
            module.enable_observer(step != 2)
            module.enable_fake_quant(step != 3)
        got, want = compiled(x), eager(x)
        assert_same(*([y, *torch.autograd.grad(y.sum(), x)] for y in (got, want)))
        assert_same(ours.state_dict(), eager.state_dict())
    for module in (eager, ours):
        module.enable_fake_quant()
    assert_same(tgc.compile(ours, (x,))(x), eager(x))


def test_the_operators_of_pt2e(target):
    def function(x, scales, zeros):
        signed, results = (-128, 127, torch.int8), []
        chosen = [ops.choose_qparams.tensor(x, -128, 127, 1e-7, torch.int8), (0.05, 2)]
        chosen.append(ops.choose_qparams_symmetric.tensor(x, -128, 127, 1e-7, torch.int8))
        for parameters in chosen:
            codes = ops.quantize_per_tensor(x, *parameters, *signed)
            results += [*parameters, codes, ops.dequantize_per_tensor(codes, *parameters, *signed)]
        codes = ops.quantize_per_channel(x, scales, zeros, 0, *signed)
        results += [codes, ops.dequantize_per_channel(codes, scales, None, 0, *signed)]
        parameters = ops.choose_qparams_per_token_asymmetric(x, torch.int8)
        codes = ops.quantize_per_token(x, *parameters, *signed)
        results += [codes, ops.dequantize_per_token(codes, *parameters, *signed, torch.float32)]
        parameters = scales[:, None].expand(3, 2), zeros[:, None].expand(3, 2)
        codes = ops.quantize_per_channel_group(x, *parameters, *signed, 4)
        return [*results, codes, ops.dequantize_per_channel_group(codes, *parameters, *signed, 4, torch.float32)]

    inputs = torch.randn(3, 8) * 3, torch.tensor([0.01, 0.1, 0.03]), torch.tensor([1, 0, -3])
    assert_matches(function, inputs, target)
    compiled = torch.compile(function, backend="tgc", fullgraph=True, options={"target": target})
    assert_call_matches(compiled, function, inputs, device_of(target))
