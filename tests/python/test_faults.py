"""The kinds of program that tensor compilers tend to get wrong."""

import math

import pytest
import tgc
import torch
import torch.nn.functional as F
from torch import tensor
from torch._higher_order_ops.associative_scan import associative_scan
from torch.export import Dim

from .checks import assert_call_matches, assert_matches, assert_same, device_of, moved

NAN, INF = math.nan, math.inf
F16, BF16, F64, I32 = torch.float16, torch.bfloat16, torch.float64, torch.int32


def counting(*shape, dtype=torch.float32):
    return torch.arange(math.prod(shape)).view(shape).to(dtype)


def extremes(x, y):
    pairwise = x.maximum(y), x.minimum(y), x.clamp(min=2.0), x.clamp(max=y), x.relu(), x.fmax(y)
    return pairwise, x.amax(), y.amin(), x.argmax(), x.cummax(0).values, F.max_pool1d(x[None], 2), x.sort().values


def divisions(n, d):
    whole = -(-n // d), n // d, n.div(d, rounding_mode="trunc"), n % d, n.fmod(d), -(-n // 4), (n - 7) % 3
    return whole, n.float() % d.float(), n.float() // d.float(), (torch.arange(6, device=n.device) - 4) // 3


def promotions(vector, wide, whole, byte):
    tiers = vector + wide, whole * 0.5, whole * wide, whole / (whole + 1), vector.half() * wide, whole + True
    return tiers, byte + byte, byte * 2 > 250, byte.sum(), -byte, torch.where(whole > 1, byte, 0.5)


def accumulations(brain, half):
    return brain.sum(), brain.mean(), brain.softmax(0)[:1], brain.cumsum(0)[-1], half @ half.t(), half.norm()


def masked_attention(q, v, keep):
    bias = torch.where(keep, 0.0, -INF)
    return [F.scaled_dot_product_attention(q, q, v, mask) for mask in (keep, bias)], bias.softmax(-1)


def empties(x):
    return x.sum(), x.sum(0), x.amax(1), x.prod(0), x.mean(), x.t() @ x, x.cumsum(0), x.bool().all(), x.softmax(0)


def written_then_mirrored(buffer, slot, row):
    buffer[slot] = row
    buffer.sub_(buffer.flip(0))
    return buffer * 1


def written_from_own_transpose(square):
    before = square.sum(0)
    square.copy_(square.t() * 2)
    return before, square.sum(0)


def written_through_views(x):
    row, column = x[1], x[:, 2]
    row.mul_(2)
    column.add_(100)
    x[1:] = x[:-1].clone()
    return row + 0, x.roll(1, 0)


def scatters(base, at, values):
    added = base.index_put((at,), values, accumulate=True), base.index_add(0, at, values, alpha=2)
    reductions = ("amax", "prod", "mean")
    return added, [base.scatter_reduce(0, at, -values, how, include_self=False) for how in reductions]


def affine_scans(gain, shift):
    def compose(earlier, later):
        return earlier[0] * later[0], earlier[1] * later[0] + later[1]

    return [associative_scan(compose, (gain, shift), 0, reverse, "generic")[1] for reverse in (False, True)]


def ragged_pools(x):
    average = F.avg_pool1d(x, 2, 2, 1, ceil_mode=True), F.avg_pool1d(x[..., :4], 3, 2, 1, ceil_mode=True)
    return average, F.avg_pool1d(x, 3, 2, 1, True, False), F.max_pool1d(-x, 2, 2, 1, ceil_mode=True)


def ties(x):
    crossed = x.view(30, 70).t()
    return x.argmax(), x.argmin(), x.max(0).indices, crossed.argmax(), crossed.argmax(1), x.argsort(stable=True)


STEPS = torch.arange(131)
CASES = {
    "nan_in_extremes": (extremes, tensor([1.0, NAN, 5.0, -2.0]), tensor([NAN, 3.0, 4.0, -INF])),
    "identities_that_do_not_hold": (
        lambda x: (x * 0, x + 0, x - x, x / x, 0 - x, x == x, x * 1),
        tensor([INF, NAN, -3.0, 3.0, -0.0, 0.0]),
    ),
    "saturated_activations": (
        lambda x: (F.gelu(x, approximate="tanh"), x.tanh(), x.sigmoid(), F.softplus(x), F.silu(x), x.logsumexp(0)),
        tensor([-1000.0, -60.0, -15.0, 15.0, 60.0, 1000.0]),
    ),
    "signs_in_division": (
        divisions,
        tensor([-9, 9, -9, -8, 13, 1], dtype=I32),
        tensor([4, -4, -4, 4, 4, 4], dtype=I32),
    ),
    "division_by_a_scalar_tensor": (lambda n, d: -(-n // d), tensor([1, 4, 5, 13], dtype=I32), tensor(4, dtype=I32)),
    "promotion_and_wrapping": (
        promotions,
        tensor([1.0, 2.0]),
        tensor(0.25, dtype=F64),
        tensor([1, 3]),
        tensor([127, 200], dtype=torch.uint8),
    ),
    "casts_round": (
        lambda x: (x.bfloat16().float() - x, x.half().float() * 0.5, x.int().float(), x.half().bfloat16()),
        tensor([257.0, 2049.0, 70000.0, -2.5]),
    ),
    "narrow_accumulators": (accumulations, torch.ones(1024, dtype=BF16), torch.ones(1, 4096, dtype=F16)),
    "variance_around_a_large_mean": (
        lambda x: (x.var(-1, correction=0), x.std(-1), F.layer_norm(x, [4])),
        tensor([[30001.0, 29999.0, 29999.0, 30001.0], [7777.0] * 4]),
    ),
    "recomputed_values_agree": (
        lambda x, gain: ((x * gain).softmax(-1), (x * gain).log_softmax(-1).amax(-1), x * gain - x * gain),
        tensor([[1.1, 2.3, 0.7], [3.7, 0.3, 1.9]]),
        tensor([3.3e11]),
    ),
    "fully_masked_row": (masked_attention, torch.zeros(1, 1, 2, 2), counting(1, 1, 2, 2), tensor([[1, 1], [0, 0]]) > 0),
    "empty_tensors": (empties, torch.zeros(0, 3)),
    "squeeze_of_a_wide_axis": (lambda x: (x.squeeze(1) + 1, x.squeeze(0) + 1, x.squeeze((0, 1))), counting(1, 3)),
    "stride_of_a_unit_axis": (
        lambda x, w: (x[:, -1] @ w.t(), x[:, :, :1].mT @ x, x[:, 1:2].expand(2, 5, 4) @ w.t()),
        counting(1, 3, 4),
        counting(2, 4),
    ),
    "written_then_mirrored": (written_then_mirrored, counting(4, 2), tensor([0]), tensor([[10.0, 20.0]])),
    "written_from_own_transpose": (written_from_own_transpose, counting(67, 67)),
    "written_through_views": (written_through_views, counting(4, 5)),
    "negative_indices": (
        lambda x, at: (x[at], x[:, [-1]], x[at, -1], x[-2:, -5:], x.index_put((at,), x[:1] * 9)),
        counting(3, 2),
        tensor([-1, 0, -3]),
    ),
    "first_of_ties": (ties, torch.zeros(2100).index_fill(0, tensor([37, 1030, 2099]), 4.0)),
    "repeated_scatter_indices": (scatters, torch.full((3,), 100.0), tensor([2, 0, 2, 2]), tensor([1.0, 2, 4, 8])),
    "type_of_a_running_sum": (
        lambda x: (x.cumsum(0), torch.ones_like(x).cumsum(0, dtype=F16), x.to(torch.int8).cumprod(0), x.sum()),
        tensor([True, False, True]),
    ),
    "scan_that_does_not_commute": (affine_scans, torch.where(STEPS % 3 == 1, -1.0, 1.0), STEPS % 5 + 1.0),
    "windows_past_the_edge": (ragged_pools, counting(1, 1, 5) + 6),
    "axis_past_65535": (
        lambda x, taps: (F.conv1d(x, taps), x.view(-1, 1, 1) @ taps[0], x.view(-1, 1).expand(-1, 2).softmax(1)),
        counting(1, 1, 70001) + 1,
        tensor([[[-1.0, 1.0]]]),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_matches_eager(name, target):
    function, *inputs = CASES[name]
    assert_matches(function, inputs, target)


def test_one_build_serves_batches_of_zero_and_one(target):
    def function(rows, bias):
        return (rows + bias).sum(0), rows * bias, rows.t() @ rows, torch.cat([rows, rows])[1:]

    shapes = ({0: Dim("B", min=0, max=8)}, None)
    compiled = assert_matches(function, (counting(3, 4), counting(4)), target, shapes)
    for batch in (0, 1, 2, 8):
        assert_call_matches(compiled, function, (counting(batch, 4), counting(4)), device_of(target))


LAYOUTS = [
    counting(16, 4).t(),
    counting(65)[1:].view(4, 16),
    counting(8, 32)[::2, 1::2],
    counting(16).expand(4, 16),
    counting(19).unfold(0, 16, 1),
]


def test_inputs_may_lie_otherwise_than_the_example(target):
    def function(x, halves):
        return (x * halves[1:17]).sum(-1), x * 2, halves[1:9] + 1

    halves = counting(19, dtype=F16)
    compiled = assert_matches(function, (counting(4, 16), halves[:18].clone()), target)
    for x in LAYOUTS:
        assert_call_matches(compiled, function, (x, halves[1:]), device_of(target))


def test_written_inputs_may_lie_otherwise_than_the_example(target):
    compiled = assert_matches(lambda x: x.mul_(2).sum(0), (counting(4, 16),), target)
    for x in LAYOUTS[:3]:
        assert_call_matches(compiled, lambda x: x.mul_(2).sum(0), (x,), device_of(target))


def test_a_written_input_may_share_storage_but_not_elements(target):
    def function(left, right):
        left.add_(10)
        return right * 2

    compiled = assert_matches(function, (counting(3), counting(3)), target)
    shared = counting(6)
    assert_call_matches(compiled, function, (shared[:3], shared[3:]), device_of(target))
    shared = moved(shared, device_of(target))
    with pytest.raises(tgc.UnsupportedError, match="writes to the input 'left', which overlaps 'right'"):
        compiled(shared[:3], shared[1:4])
    assert_same(shared, counting(6))


def test_inputs_that_were_one_tensor_in_the_example_stay_apart(target):
    x = moved(counting(5), device_of(target))
    compiled = tgc.compile(lambda a, b: a - 2 * b, (x, x), target)
    assert_call_matches(compiled, lambda a, b: a - 2 * b, (counting(5), counting(5).flip(0)), device_of(target))


def test_gradients_at_saturation_and_ties(target):
    def function(far, tied):
        ends = far.sigmoid().sum() + far.tanh().sum() + F.softplus(far).sum() + far.relu().sum() + far.abs().sum()
        return ends + tied.amax() + 3 * tied.maximum(tied.flip(0)).sum() + 7 * tied.max(0).values

    inputs = tensor([-200.0, 0.0, 200.0]), tensor([5.0, 1.0, 5.0])
    ours, theirs = ([x.requires_grad_() for x in moved(inputs, device)] for device in (device_of(target), "cpu"))
    compiled = torch.compile(function, backend="tgc", options={"target": target}, fullgraph=True)
    assert_same(torch.autograd.grad(compiled(*ours), ours), torch.autograd.grad(function(*theirs), theirs))
