"""Slices of an axis whose size is known only at run time."""

import itertools

import pytest
import torch
from numeric.program import Program

BOUNDS = ["", "0", "2", "-1", "-3", "20", "-20"]
SLICES = [f"x[{start}:{end}:{step}]" for start, end, step in itertools.product(BOUNDS, BOUNDS, [1, 3])]
SHIFTS = ["x[1:] - x[:-1]", "x[2:] * x[:-2]", "x[1:-1] + x[2:]", "x.diff(3)"]


@pytest.mark.parametrize("target", ["interpreter", "cpu"])
def test_slices_are_pythons_at_every_size(target, tmp_path):
    expressions = SHIFTS + (SLICES if target == "interpreter" else SLICES[::5])
    source = f"dim N in 0..9\nexport def main(x: f32[N]) {{ return {', '.join(expressions)} }}"
    program = Program(tmp_path, target, source)
    for size in (0, 1, 2, 3, 4, 9):
        x = torch.arange(size) ** 3.0
        results = program.run({"x": x})
        for number, expression in enumerate(expressions):
            assert torch.equal(results[f"out{number}"], eval(expression, {"x": x})), f"{expression} at {size}"
