"""cond, while_loop and scan against plain Python loops, on every target."""

import pytest
import torch
from numeric.program import TARGETS, CommandError, Program

SOURCE = """
dim T in 0..9
state rounds: i64[]

def collatz(n, visited) {
    rounds = rounds + 1
    return cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), visited + n
}

export def nested(n: i64[]) -> (visited, count) {
    return while_loop(lambda n, visited: n != 1, collatz, (n, 0))[1], rounds
}

export def swapping(a: f32[3], b: f32[3], n: i64[]) -> (first, second) {
    return while_loop(lambda i, a, b: i < n, lambda i, a, b: (i + 1, b, a + b), (0, a, b))[1:]
}

export def scanned(xs: f32[2, T]) -> (last, earlier) {
    return scan(lambda h, x: (h * 2 + x, h), ones([2]), xs, dim=1, reverse=True)
}

export def chasing(links: i64[4]) -> (end) {
    return while_loop(lambda i: i != 3, lambda i: links[i], (0,))[0]
}
"""


@pytest.fixture(scope="module", params=TARGETS)
def program(request, tmp_path_factory):
    return Program(tmp_path_factory.mktemp("control"), request.param, SOURCE)


@pytest.mark.parametrize("start", [1, 27])
def test_a_branch_and_a_state_inside_a_loop(program, start):
    visited, n = [], start
    while n != 1:
        visited.append(n)
        n = 3 * n + 1 if n % 2 else n // 2
    found = program.run({"n": torch.tensor(start)}, "nested", "--repeat", "2")
    assert (found["visited"].item(), found["count"].item()) == (sum(visited), 2 * len(visited))


def test_carried_values_change_together(program):
    a, b = torch.tensor([0.0, 1, 2]), torch.tensor([1.0, 3, -1])
    found = program.run({"a": a, "b": b, "n": torch.tensor(5)}, "swapping")
    assert found["first"].equal(3 * a + 5 * b)
    assert found["second"].equal(5 * a + 8 * b)


@pytest.mark.parametrize("length", [0, 4])
def test_scan_along_a_later_axis_in_reverse(program, length):
    xs = torch.arange(2.0 * length).view(2, length)
    carry, earlier = torch.ones(2), torch.empty(2, length)
    for t in reversed(range(length)):
        earlier[:, t], carry = carry, carry * 2 + xs[:, t]
    found = program.run({"xs": xs}, "scanned")
    assert found["last"].equal(carry)
    assert found["earlier"].equal(earlier)


def test_a_bad_index_ends_the_loop_and_names_its_line(program):
    with pytest.raises(CommandError, match=r"(?s)program\.tg:23.*out of range"):
        program.run({"links": torch.tensor([2, 0, 9, 3])}, "chasing")
