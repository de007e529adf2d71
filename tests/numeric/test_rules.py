"""The rules on numerics that take state, a failed call or several runs to check. rules.py has the others."""

import pytest
import torch
from safetensors.torch import load_file

from numeric.program import INTERPRETER, TARGETS, CommandError, Program, save

pytestmark = pytest.mark.parametrize("target", TARGETS)

OVERWRITES = """
state a: f32[70, 70]
state b: f32[70, 70]
state c: f32[70, 70]
state d: f32[70, 70]
state e: f32[5000]
state f: f32[5000]

export def step(i: i64[3]) -> (old, before, after) {
    old = a
    a, b = b, a
    c = c.t() + c.flip(0)
    d = (d @ d) % 5
    e[1:] = e[:-1]
    before = f * 2
    after = before
    after[i] = 7
    f[i] = f[i + 1] + f.sum() % 3
    return old, before, after
}
"""


def step_in_pytorch(state, i):
    a, b, c, d, e, f = (state[name].clone() for name in "abcdef")
    results = {"old": a, "before": f * 2, "after": (f * 2).index_fill(0, i, 7)}
    e[1:] = e[:-1].clone()
    f[i] = f[i + 1] + f.sum() % 3
    return dict(a=b, b=a, c=c.t() + c.flip(0), d=(d @ d) % 5, e=e, f=f), results


def test_a_write_goes_in_place_only_when_nothing_reads_the_old_value(target, tmp_path):
    generator = torch.Generator().manual_seed(0)
    shapes = dict.fromkeys("abcd", (70, 70)) | dict.fromkeys("ef", (5000,))
    state = {name: torch.randint(5, shape, generator=generator).float() for name, shape in shapes.items()}
    i = torch.tensor([4, 5, 4000])
    program = Program(tmp_path, target, OVERWRITES)
    weights, saved = save(state, tmp_path / "first.safetensors"), tmp_path / "last.safetensors"
    got = program.run({"i": i}, "--weights", weights, "--repeat", "3", "--save-state", saved)
    for _ in range(3):
        state, results = step_in_pytorch(state, i)
    torch.testing.assert_close(got | load_file(saved), results | state, rtol=0, atol=0)


# Each with the lowest index that PyTorch takes.
INDEXING = {
    "x[i]": -6,
    "x[i].sum(dim=0)": -6,
    "x[i] @ x.t()": -6,
    "embedding(i, x)": 0,
    "x.gather(0, i[:, None])": 0,
    "x.index_put([i], x[:2], accumulate=True)": -6,
    "x.scatter(0, i[:, None], x)": 0,
}


def test_a_run_time_index_is_always_checked(target, tmp_path):
    entries = (f"export def f{n}(x: f32[6, 8], i: i64[2]) {{\n    return {e}\n}}\n" for n, e in enumerate(INDEXING))
    program = Program(tmp_path, target, "".join(entries))
    x = torch.ones(6, 8)
    for n, (expression, lowest) in enumerate(INDEXING.items()):
        program.run({"x": x, "i": torch.tensor([lowest, 5])}, f"f{n}")
        # The last would be valid if it were cut to 32 bits, and would crash if it were used.
        for wrong in (lowest - 1, 6, 2**40 + 1):
            with pytest.raises(CommandError) as failure:
                program.run({"x": x, "i": torch.tensor([1, wrong])}, f"f{n}")
            assert failure.value.status == 1
            for part in (f"program.tg:{3 * n + 2}:", expression, str(wrong)):
                assert part in failure.value.message


def test_the_same_inputs_give_the_same_bits(target, tmp_path, monkeypatch):
    source = """
    export def main(x: f32[40, 3000]) {
        return x.sum(), x.sum(dim=0), x.t().reshape(-1, 4).sum(dim=0), softmax(x, dim=1), x[:4] @ x.t()
    }
    """
    program = Program(tmp_path, target, source)
    x = torch.randn(40, 3000, generator=torch.Generator().manual_seed(0))
    runs = []
    for seed in range(3):
        monkeypatch.setenv("TG_SIM_SEED", str(seed))
        runs.append(program.run({"x": x}))
    for later in runs[1:]:
        torch.testing.assert_close(later, runs[0], rtol=0, atol=0)


def test_deterministic_scatters_apply_updates_in_order(target, tmp_path):
    source = """
    export def main(x: f32[7, 40], i: i64[300], y: f32[300, 40]) -> (rows, elements, replaced) {
        return x.index_add(0, i, y), x[:, 0].index_add(0, i, y[:, 0]), x.index_put([i], y)
    }
    """
    generator = torch.Generator().manual_seed(0)
    x, y = torch.randn(7, 40, generator=generator), torch.randn(300, 40, generator=generator)
    i = torch.randint(7, (300,), generator=generator)
    got = Program(tmp_path, target, source, "--deterministic").run({"x": x, "i": i, "y": y})
    # The interpreter sums in f64.
    rows, replaced = x.to(torch.float64 if target == INTERPRETER else torch.float32, copy=True), x.clone()
    for position, update in zip(i, y, strict=True):
        rows[position] += update
        replaced[position] = update
    expected = {"rows": rows.float(), "elements": rows[:, 0].float(), "replaced": replaced}
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def test_an_index_is_not_checked_again_after_it_is_overwritten(target, tmp_path):
    source = """
    state at: i64[]
    export def main(x: f32[2]) -> (y) {
        y = x[at]
        at = at + 100
        return y
    }
    """
    assert Program(tmp_path, target, source).run({"x": torch.tensor([3.0, 4.0])})["y"] == 3
