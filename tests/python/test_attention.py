"""Attention and its loss, trained through torch.compile."""

import math

import pytest
import torch
from numeric.program import command
from torch.nn.attention import SDPBackend, sdpa_kernel

from .checks import F32_ERROR, relative_error

LENGTH = 37  # no other size of these tests


def masked(q, k, v, mask):
    scores = q @ k.transpose(-2, -1) / math.sqrt(q.shape[-1])
    scores = scores.masked_fill(mask[: q.shape[2], : q.shape[2]] == 0, -math.inf)
    return scores.softmax(-1) @ v


def capped(q, k, v, mask):
    """The gradient of tanh has a factor of the scores' size that needs no gradient to compute."""
    return (torch.tanh(torch.einsum("bhqd,bhkd->bhqk", q, k) / 30) * 30).softmax(-1) @ v


def one_head(q, k, v, mask):
    return (q[0, 0] @ k[0, 0].T).softmax(-1) @ v[0, 0]


def two_layers(q, k, v, mask):
    return masked(masked(q, k, v, mask).tanh(), k, v, mask)


def weights_used_again(q, k, v, mask):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v + weights.amax(-1, keepdim=True)


def train(function, device, is_dynamic=False):
    """Checks the gradients, and tells whether a tensor with an element for each query and key was saved."""
    operands = [torch.randn(2, 3, LENGTH, 16, device=device, requires_grad=True) for _ in range(3)]
    for operand in operands * is_dynamic:
        torch._dynamo.mark_dynamic(operand, 2, min=2, max=50)
    mask, saved = torch.ones(64, 64, device=device).tril(), []

    def loss(*arguments):
        return function(*arguments).sin().sum()

    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        compiled = torch.compile(loss, backend="tgc", fullgraph=True)(*operands, mask)
    got, want = (torch.autograd.grad(result, operands) for result in (compiled, loss(*operands, mask)))
    assert max(map(relative_error, got, want)) < F32_ERROR
    assert saved
    return any(tensor.is_floating_point() and tensor.shape.count(LENGTH) > 1 for tensor in saved)


def count_in_kernels(builds, folder):
    """For each program, how many attentions, back-to-back products and products its kernels have."""
    counts = []
    for text in builds:
        (folder / "part.tg").write_text(text)
        plan = command("tgc", "dump", folder / "part.tg", "--stage", "fused", "--target", "cpu")
        counts.append([plan.count(f" = {scalar}(") for scalar in ("attention", "b2b_matmul", "matmul")])
    return counts


@pytest.mark.parametrize("function, is_dynamic", [(masked, False), (masked, True), (capped, False)])
def test_no_scores_reach_memory(function, is_dynamic, device, builds, tmp_path):
    assert not train(function, device, is_dynamic)
    assert count_in_kernels(builds, tmp_path) == [[1, 0, 1], [1, 3, 5]]


@pytest.mark.parametrize("kind", ["causal", "boolean", "bias", "learned"])
def test_the_backward_program_does_not_attend_again(kind, device, builds, tmp_path):
    """The first row sees nothing, or everything through the lowest bias."""
    mask = torch.randn(3, LENGTH, LENGTH, device=device)
    mask[:, 0] = torch.finfo(mask.dtype).min
    mask = {"causal": None, "boolean": mask > 0}.get(kind, mask.requires_grad_(kind == "learned"))
    operands = [torch.randn(2, 3, LENGTH, 16, device=device, requires_grad=True) for _ in range(3)]

    def loss(q, k, v, mask):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None).sin().sum()

    compiled = torch.compile(loss, backend="tgc", fullgraph=True)(*operands, mask)
    with sdpa_kernel(SDPBackend.MATH):
        eager = loss(*operands, mask)
    got, want = (torch.autograd.grad(each, operands + [mask] * (kind == "learned")) for each in (compiled, eager))
    assert max(map(relative_error, got, want)) < F32_ERROR
    assert count_in_kernels(builds, tmp_path) == [[1, 0, 1], [0, 3, 4 + 2 * (kind == "learned")]]


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_dropout_saves_no_mask(is_dynamic, device):
    def function(x, y):
        return torch.nn.functional.dropout(x.mT, 0.25), torch.nn.functional.dropout(y, 0.5)

    operands, saved = [torch.ones(LENGTH, 40, device=device, requires_grad=True) for _ in range(2)], []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        first, second = torch.compile(function, backend="tgc", fullgraph=True, dynamic=is_dynamic)(*operands)
    gradients = torch.autograd.grad(first.sum() + second.sum(), operands)
    assert torch.equal(gradients[0], first.mT) and torch.equal(gradients[1], second)
    assert 0.2 < (first == 0).float().mean() < 0.3 and (second[first.mT == 0] != 0).any()
    assert all(tensor.numel() == 1 for tensor in saved)


def test_the_result_is_saved_once(device):
    def loss(q, weight):
        y = torch.nn.functional.scaled_dot_product_attention(*[q.transpose(1, 2)] * 3)
        return (y.transpose(1, 2).reshape(-1, 16) @ weight).sum()

    operands = [torch.randn(shape, device=device, requires_grad=True) for shape in [(2, LENGTH, 3, 16), (16, 16)]]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        compiled = torch.compile(loss, backend="tgc", fullgraph=True)(*operands)
    got, want = (torch.autograd.grad(each, operands) for each in (compiled, loss(*operands)))
    assert max(map(relative_error, got, want)) < F32_ERROR
    assert sum(tensor.numel() == operands[0].numel() for tensor in saved) == 2, "the query and the result"


def test_pooling_saves_narrow_positions(device):
    def loss(x):
        return torch.nn.functional.max_pool2d(x, 3, 2, 1).sin().sum()

    x, saved = torch.randn(1, 2, 181, 181, device=device, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        compiled = torch.compile(loss, backend="tgc", fullgraph=True)(x)
    assert relative_error(*(torch.autograd.grad(each, x)[0] for each in (compiled, loss(x)))) < F32_ERROR
    assert [tensor.dtype for tensor in saved if not tensor.is_floating_point()] == [torch.int16]


def test_the_backward_program_makes_masks_and_shared_heads_again(device, builds):
    def loss(q, k, is_token):
        positions = torch.arange(LENGTH, device=device)
        mask = (positions[:, None] >= positions) & is_token[:, None, None].bool()
        k = k[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)
        return torch.nn.functional.scaled_dot_product_attention(q, k, k, mask)[:, 1:, 3].sin().sum()

    operands = [torch.randn(2, heads, LENGTH, 16, device=device, requires_grad=True) for heads in (6, 3)]
    is_token = (torch.arange(LENGTH, device=device) < torch.tensor([[20], [30]], device=device)).long()
    results = torch.compile(loss, backend="tgc", fullgraph=True)(*operands, is_token), loss(*operands, is_token)
    assert max(map(relative_error, *(torch.autograd.grad(each, operands) for each in results))) < F32_ERROR
    saved = builds[1][builds[1].index("export def") : builds[1].index("->")]
    assert f"{LENGTH}, {LENGTH}]" not in saved and "[2, 3, 2," not in saved


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_cross_entropy_saves_its_narrow_logits(reduction, device, builds):
    def loss(x, target, weight):
        return torch.nn.functional.cross_entropy((x @ x.T).float(), target, weight, reduction=reduction).sin().sum()

    x = (torch.randint(-1, 2, (LENGTH, 8), device=device) / 2).bfloat16().requires_grad_()
    target, weight = torch.randint(LENGTH, (LENGTH,), device=device), torch.rand(LENGTH, device=device)
    target[::5] = -100
    results = torch.compile(loss, backend="tgc", fullgraph=True)(x, target, weight), loss(x, target, weight)
    assert relative_error(*(torch.autograd.grad(each, x)[0] for each in results)) < 2**-7
    assert f"f32[{LENGTH}, {LENGTH}]" not in builds[1] and "scatter" not in builds[1]


def test_products_without_a_batch_are_fused_too(device, builds, tmp_path):
    assert not train(one_head, device)
    assert [counts[:2] for counts in count_in_kernels(builds, tmp_path)] == [[1, 0], [1, 3]]


def test_no_layer_saves_its_scores(device, builds):
    assert not train(two_layers, device)


def test_scores_that_are_stored_anyway_are_not_computed_again(device, builds):
    assert train(weights_used_again, device)
    assert "_softmax(" in builds[0] and "_softmax(" not in builds[1]


def test_dropout_has_one_mask_for_both_passes_and_a_new_one_each_call(device, builds, tmp_path):
    """With the identity for values the result shows the weights, and the values' gradient shows them again."""
    attend = torch.compile(torch.nn.functional.scaled_dot_product_attention, backend="tgc")
    q, k = torch.randn(2, 1, 3, 32, 32, device=device)
    v = torch.eye(32, device=device).repeat(1, 3, 1, 1).requires_grad_()
    y = attend(q, k, v, dropout_p=0.5)
    assert relative_error(y, (q @ k.mT / 32**0.5).softmax(-1) * (y != 0) * 2) < F32_ERROR
    assert 0.45 < (y == 0).float().mean() < 0.55
    assert relative_error(torch.autograd.grad(y, v, v.detach())[0].mT, y) < F32_ERROR
    assert not torch.equal(attend(q, k, v, dropout_p=0.5) == 0, y == 0)
    assert count_in_kernels(builds, tmp_path)[0] == [1, 0, 1]
