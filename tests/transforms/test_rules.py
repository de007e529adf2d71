"""Checks every rule against torch.autograd and against finite differences, in f64, through the interpreter."""

import pytest
import torch
from numeric.case import Operand
from numeric.program import INTERPRETER, CommandError, Program
from numeric.reference import NAMESPACE

from transforms.cases import BOUNDARIES, SMOOTH, N

CASES_PER_PROGRAM = 16
EXACT = {"rtol": 1e-9, "atol": 1e-11, "equal_nan": True}
DIFFERENCED = {"rtol": 1e-5, "atol": 1e-6}

# `f` takes the list of float operands and that of the others. `v` is a direction, and `w` a cotangent.
CHECKS = """
const STEP = 1e-6

def first_order(f, xs, others, w) { return vjp(lambda xs: f(xs, others), xs)[1](w)[0] }

def differenced(f, xs, v) {
    ahead, behind = [f(tree_map(lambda x, d: x + step * d, xs, v)) for step in [STEP, -STEP]]
    return tree_map(lambda a, b: (a - b) / (2 * STEP), ahead, behind)
}

def all_orders(f, xs, others, w, v, xs2, others2) {
    g = lambda xs: f(xs, others)
    slopes = lambda xs: first_order(f, xs, others, w)
    paired = lambda a, b: tree_map(lambda x, y: stack([x, y]), a, b)
    return {
        gradient: slopes(xs),
        tangent: jvp(g, (xs,), (v,))[1],
        differenced_tangent: differenced(g, xs, v),
        reverse_second: vjp(slopes, xs)[1](v)[0],
        forward_second: jvp(slopes, (xs,), (v,))[1],
        differenced_second: differenced(slopes, xs, v),
        batched: vmap(f)(paired(xs, xs2), paired(others, others2)),
        partly_batched: vmap(lambda x: f([x, *xs[1:]], others))(stack([xs[0], xs2[0]])),
        batched_gradient: first_order(vmap(f), paired(xs, xs2), paired(others, others2), stack([w, w])),
    }
}

def boundary(f, xs, others, w, *unused) {
    return {gradient: first_order(f, xs, others, w),
            batched_gradient: first_order(vmap(f), [x[None] for x in xs], [x[None] for x in others], w[None])}
}
"""


def scan(step, carry, xs, reverse=False):
    ys = []
    for x in xs.flip(0) if reverse else xs:
        carry, y = step(carry, x)
        ys.append(y)
    return carry, torch.stack(ys[::-1] if reverse else ys)


def running(combine, xs):
    results = [[x[0] for x in xs]]
    for i in range(1, len(xs[0])):
        results.append(combine(results[-1], [x[i] for x in xs]))
    return [torch.stack(column) for column in zip(*results, strict=True)]


HELPERS = {"scan": scan, "running": running, "cond": lambda test, f, g: f() if test else g()}


def gradients(outputs, inputs, cotangents):
    total = sum((y * w).sum() for y, w in zip(outputs, cotangents, strict=True))
    if not total.requires_grad:
        return [torch.zeros_like(x) for x in inputs]
    return torch.autograd.grad(total, inputs, create_graph=True, allow_unused=True, materialize_grads=True)


def type_text(operand):
    return f"{operand.dtype}[{', '.join('N' if size is N else str(size) for size in operand.shape)}]"


class Trial:
    """One case with the data of one run."""

    def __init__(self, case, run):
        self.case = case
        self.floats = [name for name, operand in case.operands.items() if operand.dtype == "f64"]
        self.others = [name for name in case.operands if name not in self.floats]
        self.groups = {"xs": self.floats, "others": self.others, "v": self.floats}
        self.groups |= {"xs2": self.floats, "others2": self.others}
        self.data = {group: [self.make(group, name, run) for name in names] for group, names in self.groups.items()}
        self.result = self.call(self.data["xs"], self.data["others"])
        self.w = Operand("f64", self.result.shape).make(run, f"{case} w")

    def make(self, group, name, run):
        operand = self.case.operands[name]
        return (Operand("f64", operand.shape) if group == "v" else operand).make(run, f"{self.case} {group} {name}")

    def call(self, xs, others):
        names = dict(zip(self.floats + self.others, [*xs, *others], strict=True))
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return eval(self.case.reference or self.case.expression, {**NAMESPACE, **HELPERS, **names})

    def first_order(self, xs, others):
        xs = [x.clone().requires_grad_() for x in xs]
        w = self.w.clone().requires_grad_()
        return xs, w, gradients([self.call(xs, others)], xs, [w])

    def boundary(self):
        gradient = self.first_order(self.data["xs"], self.data["others"])[2]
        return {"gradient": gradient, "batched_gradient": [g[None] for g in gradient]}

    def all_orders(self):
        data = self.data
        xs, w, gradient = self.first_order(data["xs"], data["others"])
        other_gradient = self.first_order(data["xs2"], data["others2"])[2]
        expected = {
            "gradient": gradient,
            "batched": torch.stack([self.result, self.call(data["xs2"], data["others2"])]),
            "partly_batched": torch.stack([self.result, self.call(data["xs2"][:1] + data["xs"][1:], data["others"])]),
            "batched_gradient": [torch.stack(pair) for pair in zip(gradient, other_gradient, strict=True)],
        }
        try:
            *second, tangent = gradients(gradient, [*xs, w], data["v"])
        except (NotImplementedError, RuntimeError) as error:
            if "not implemented" not in str(error):
                raise
            return expected
        return expected | {"tangent": tangent, "reverse_second": second, "forward_second": second}


class Suite:
    def __init__(self, cases, check):
        self.check = check
        self.runs = [[Trial(case, run) for case in cases] for run in range(len(N.values))]

    def source(self):
        lines = [CHECKS, f"dim N in {N.low}..{N.high}"]
        parameters, calls = ["size: bool[N]"], []
        for i, trial in enumerate(self.runs[0]):
            for group, names in trial.groups.items():
                types = (type_text(trial.case.operands[name]) for name in names)
                parameters.append(f"{group}_{i}: [{', '.join(types)}]")
            lines.append(f"def case{i}(floats, others) {{")
            lines.append(f"    [{', '.join(trial.floats + trial.others)}] = floats + others")
            lines.append(f"    return {trial.case.expression}\n}}")
            arguments = (
                f"xs_{i}, others_{i}, cotangent(w_{i}, case{i}(xs_{i}, others_{i})), v_{i}, xs2_{i}, others2_{i}"
            )
            parameters.append(f"w_{i}: f64[{max(run[i].w.numel() for run in self.runs)}]")
            calls.append(f"{self.check}(case{i}, {arguments})")
        lines.append("def cotangent(w, y) { return w[arange(y.numel())].view(y.shape) }")
        lines.append(f"export def main({', '.join(parameters)}) -> (found) {{ return [{', '.join(calls)}] }}")
        return "\n".join(lines)

    def inputs(self, trials, size):
        inputs = {"size": torch.zeros(size, dtype=torch.bool)}
        for i, trial in enumerate(trials):
            inputs |= {f"{group}_{i}_{j}": x for group, xs in trial.data.items() for j, x in enumerate(xs)}
            room = max(run[i].w.numel() for run in self.runs) - trial.w.numel()
            inputs[f"w_{i}"] = torch.nn.functional.pad(trial.w.reshape(-1), [0, room])
        return inputs

    def faults(self, folder):
        program = Program(folder, INTERPRETER, self.source())
        for trials, size in zip(self.runs, N.values, strict=True):
            found = program.run(self.inputs(trials, size))
            for i, trial in enumerate(trials):
                for name, got, want, tolerance in comparisons(getattr(trial, self.check)(), found, f"found_{i}_"):
                    if got.shape != want.shape or not torch.allclose(got, want, **tolerance):
                        yield f"{trial.case}\n  {name}: got {got.flatten()[:16]}\n  expected {want.flatten()[:16]}"
                        break


def comparisons(expected, found, prefix):
    for name, want in expected.items():
        items = {name: want} if isinstance(want, torch.Tensor) else {f"{name}_{j}": x for j, x in enumerate(want)}
        for key, value in items.items():
            yield key, found[prefix + key], value.detach(), EXACT
    for key, want in found.items():
        if key.startswith(prefix + "differenced_"):
            exact = key.replace("differenced_tangent", "tangent").replace("differenced_second", "reverse_second")
            yield key, found[exact], want, DIFFERENCED


def faults(cases, check, folder):
    try:
        return list(Suite(cases, check).faults(folder))
    except CommandError as error:
        if len(cases) == 1:
            return [f"{cases[0]}\n{error.message[:600]}"]
        return [fault for case in cases for fault in faults([case], check, folder)]


def programs(cases, check):
    starts = range(0, len(cases), CASES_PER_PROGRAM)
    return [pytest.param(cases[i : i + CASES_PER_PROGRAM], check, id=f"{check}-{i}") for i in starts]


@pytest.mark.parametrize(("cases", "check"), programs(SMOOTH, "all_orders") + programs(BOUNDARIES, "boundary"))
def test_matches_autograd(cases, check, tmp_path):
    if found := faults(cases, check, tmp_path):
        pytest.fail("\n".join(found), pytrace=False)
