"""The shortcuts of tracing give the program that PyTorch's longer way does."""

import gc
import re

import pytest
import tgc
import torch
import torch.nn.functional as F
from tgc.capture import repeats
from tgc.capture.source import capture
from tgc.decompose import distinct
from tgc.decompose.tables import decompose
from tgc.layout import storage_identity
from tgc.translate.trace import of_export
from tgc.translate.translator import program_of
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental import proxy_tensor
from torch.utils import _pytree as pytree

from .checks import Model, assert_matches


def exported(function, **buffers):
    with torch.no_grad():
        return torch.export.export(Model(function, buffers), (torch.randn(4, 4),))


def renumbered(trace):
    """The text, with its values named in order. A whole trace also spends numbers on nodes that it then drops."""
    text = program_of(trace, False, {}).text
    numbers = {name: f"v{number}" for number, name in enumerate(re.findall(r"^ +(\w+) = ", text, re.MULTILINE))}
    return re.sub(r"(?<![.\w])\w+", lambda word: numbers.get(word[0], word[0]), text)


def layers(count):
    def forward(self, x):
        for _ in range(count):
            x = F.dropout(x.t().reshape(2, 8).double().float(), training=False).reshape(4, 4).sin().relu_()
        return x

    return forward


def calls_that_look_alike(self, x):
    y, whole = x.cos(), x.long()
    layouts = x.reshape(-1), x.t().reshape(-1), x[:2].flatten(), x[2:].flatten()
    constants = (
        whole.clone().add_(1),
        x.clone().fill_(0.0),
        x.clone().fill_(-0.0),
        whole.multiply(1),
        whole.multiply(1.0),
    )
    return *layouts, *constants, x.multiply(x), x.multiply(y), *x.chunk(2), *y.chunk(2)


def writes_buffer_and_argument(self, x):
    before = self.total.sin()
    self.total.add_(x).mul_(2)
    x.relu_()
    return before + self.total.t() + x


@pytest.mark.parametrize("function", [layers(3), calls_that_look_alike, writes_buffer_and_argument])
def test_distinct_calls_give_the_text_of_the_whole(function):
    program = exported(function, total=torch.zeros(4, 4))
    code = str(program.graph)
    ours = renumbered(distinct.decomposed(program, decompose))
    assert str(program.graph) == code
    assert ours == renumbered(of_export(decompose(program)))


def repeats_calls(self, x):
    results = []
    for _ in range(2):
        y = x.cos()
        y[1:].t().add_(1)
        with torch.autocast("cpu"):
            results.append(x @ y)
        results += [x @ y, x.contiguous(), x.t().contiguous(), *x.sort(), x.expand(2, 4, 4), torch.tensor(2) + 1]
        results += [*calls_that_look_alike(self, x), torch.ones(2), x.long() * True, x.bool() * 1, x.bool() * True]
    return results


def traced_values(program):
    """The layout of each tensor, with a number for its storage."""
    tensors = [each for node in program.graph.nodes for each in pytree.tree_leaves(node.meta.get("val"))]
    tensors = [each for each in tensors if isinstance(each, torch.Tensor)]
    storages = list(map(storage_identity, tensors))
    return [(t.shape, t.stride(), t.storage_offset(), t.dtype, storages.index(storage_identity(t))) for t in tensors]


def test_remembered_calls_give_the_same_trace():
    plain = exported(repeats_calls)
    with repeats.remembered():
        first, second = exported(repeats_calls), exported(repeats_calls)
    for ours in (first, second):
        assert ours.graph_module.code == plain.graph_module.code
        assert traced_values(ours) == traced_values(plain)
        assert len({node.meta["val"].fake_mode for node in ours.graph.nodes if is_fake(node.meta.get("val"))}) == 1


def test_more_layers_leave_only_their_writes_to_trace(monkeypatch):
    calls, original = [], proxy_tensor.proxy_call
    monkeypatch.setattr(proxy_tensor, "proxy_call", lambda *args: calls.append(args[1]) or original(*args))
    counts = []
    for count in (2, 5):
        calls.clear()
        with repeats.remembered():
            exported(layers(count))
        counts.append(sum(call is not torch.ops.aten.relu_.default for call in calls))
    assert counts[0] == counts[1] > 0


def follows_sizes(self, x):
    for _ in range(2):
        x = F.pad(x.t().reshape(-1, 2), (0, 0, 0, 2)).unflatten(0, (x.shape[0] + 1, 2)).flatten(1).float()
    return x.reshape(x.shape[0] * 2, 2).narrow(0, 1, x.shape[0]).roll(1).T.contiguous(), torch.zeros_like(x).diag()[:2]


def test_distinct_calls_of_dynamic_sizes_give_the_text_of_the_whole():
    texts = []
    for decomposed in (distinct.decomposed, lambda program, _: of_export(decompose(program))):
        shapes = torch.export.ShapesCollection()
        shapes[x := torch.randn(6, 4)] = {0: torch.export.Dim("N", min=4, max=99)}
        with torch.no_grad():
            program = torch.export.export(
                Model(follows_sizes), (x,), dynamic_shapes=shapes, prefer_deferred_runtime_asserts_over_guards=True
            )
        texts.append(renumbered(decomposed(program, decompose)))
    assert texts[0] == texts[1]


def test_more_layers_leave_no_more_to_decompose(monkeypatch):
    sizes, original = [], torch.export.ExportedProgram.run_decompositions

    def counting(program, table):
        sizes.append(len(program.graph.nodes))
        return original(program, table)

    monkeypatch.setattr(torch.export.ExportedProgram, "run_decompositions", counting)
    for count in (2, 6):
        capture(Model(layers(count)), torch.randn(4, 4), None, None)
    assert sizes == [sizes[0]] * 2


def earlier_view(x):
    y = x.sin()
    row = y[0]
    y.add_(1)
    return row


def through_view(x):
    y = x.sin()
    y[0].add_(1)
    return y


def through_reshape(x):
    y = x.sin()
    y.reshape(-1).relu_()
    return y + 1


def part_of_argument(x):
    return x[1:].mul_(2).sum()


def transposes_in_place(x):
    return x.sin().t_().reshape(-1)


def hidden_write(x):
    mean, variance = x[0].sin(), x[1].exp()
    return F.batch_norm(x, mean, variance, training=True), mean, variance


@pytest.mark.parametrize(
    "function", [earlier_view, through_view, through_reshape, part_of_argument, transposes_in_place, hidden_write]
)
def test_a_write_that_another_tensor_sees(function):
    assert_matches(function, (torch.randn(4, 3),))


@pytest.mark.parametrize("collects", [False, True])
def test_the_garbage_collector_is_left_as_it_was(collects):
    (gc.enable if collects else gc.disable)()
    try:
        with pytest.raises(tgc.UnsupportedError):
            tgc.compile(lambda x: x.no_such_method(), (torch.randn(3),))
        assert gc.isenabled() == collects
    finally:
        gc.enable()


def test_gradient_mode_is_still_set():
    def function(x):
        with torch.no_grad(), torch.enable_grad(), torch.no_grad():
            inner = torch.is_grad_enabled()
        with torch.enable_grad():
            return x + inner + 2 * torch.is_grad_enabled()

    assert_matches(function, (torch.randn(3),))


def test_a_sample_does_not_keep_the_value_of_a_tensor():
    def function(x):
        return [x.tensor_split(torch.tensor([at]))[1][0] + 1 for at in (0, 1, 2)]

    assert_matches(function, (torch.randn(5),))


def test_equal_random_calls_draw_apart():
    def function(x):
        return F.dropout(x, training=True), F.dropout(x, training=True)

    first, second = tgc.compile(function, (torch.ones(256),))(torch.ones(256))
    assert not torch.equal(first, second)
