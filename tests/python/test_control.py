"""PyTorch's higher-order operators."""

import torch
from torch._higher_order_ops.associative_scan import associative_scan_op
from torch._higher_order_ops.map import map as map_rows
from torch._higher_order_ops.scan import scan
from torch._higher_order_ops.while_loop import while_loop
from torch.export import Dim

from .checks import assert_call_matches, assert_matches


def test_cond_on_a_value_and_on_a_size(target):
    def function(x, w):
        y, count = torch.cond(x.sum() > 0, lambda x: (x @ w, x.sum()), lambda x: (x.sin(), w.sum()), (x,))
        return torch.cond(x.shape[0] > 3, lambda: y + count, lambda: y - count, ())

    w = torch.randn(4, 4)
    compiled = assert_matches(function, (torch.rand(5, 4), w), target, ({0: Dim("B", min=2, max=9)}, None))
    assert_call_matches(compiled, function, (-torch.rand(2, 4), w))


def test_while_loop_with_a_counter_that_indexes(target):
    def function(rows, limit):
        def step(index, total):
            return index + 1, total + rows[index[None]][0]

        start = torch.zeros_like(limit), torch.zeros_like(rows[0])
        return while_loop(lambda index, _: index < limit, step, start)

    rows = torch.randn(6, 3)
    compiled = assert_matches(function, (rows, torch.tensor(4)), target)
    assert_call_matches(compiled, function, (rows, torch.tensor(0)))


def test_while_loop_that_carries_an_integer(target):
    def function(x):
        return while_loop(lambda count, x: x.sum() < 100, lambda count, x: (count + 1, x * 2 + count), (0, x))

    assert_matches(function, (torch.rand(3),), target)


def test_scan_and_map(target):
    def function(inputs, w):
        def step(hidden, x):
            hidden = (hidden @ w + x).tanh()
            return hidden, (hidden * 2, hidden.sum())

        scanned = scan(step, torch.zeros_like(w[0]), inputs, reverse=True)
        return scanned, map_rows(lambda row, w: w @ row, inputs, w)

    assert_matches(function, (torch.randn(5, 3), torch.randn(3, 3)), target)


def test_associative_scan_of_a_tuple(target):
    def function(gain, shift):
        return associative_scan_op(lambda a, b, c, d: [a * c, b * c + d], [gain, shift], ())[1]

    assert_matches(function, (torch.rand(131, 3), torch.randn(131, 3)), target)
