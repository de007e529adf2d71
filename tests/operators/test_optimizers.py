"""The optimizers and gradient clipping, against torch.optim."""

import pytest
import torch
from numeric.program import CommandError, Program

STEPS = 5
SOURCE = """
export def main(a: f32[3, 4], b: f32[5], grad_a: f32[{steps}, 3, 4], grad_b: f32[{steps}, 5]) {{
    p = {{first: a, rest: [b]}}
    m, v = [tree_map(zeros_like, p)] * 2
    for n in range({steps}) {{
        g = {{first: grad_a[n], rest: [grad_b[n]]}}
        {step}
    }}
    return p.first, p.rest[0]
}}
"""
SGD, ADAMW, clip = torch.optim.SGD, torch.optim.AdamW, torch.nn.utils
CASES = {
    "p = sgd(p, g)": (SGD, {}, None),
    "p = sgd(p, g, lr=tensor(0.1), weight_decay=0.5)": (SGD, {"lr": 0.1, "weight_decay": 0.5}, None),
    "p, m = sgd(p, g, m, 0.1, 0.9)": (SGD, {"lr": 0.1, "momentum": 0.9}, None),
    "p, m = sgd(p, g, m, 0.1, 0.9, nesterov=True)": (SGD, {"lr": 0.1, "momentum": 0.9, "nesterov": True}, None),
    "p, m, v = adamw(p, g, m, v, n + 1)": (ADAMW, {}, None),
    "p, m, v = adamw(p, g, m, v, tensor(n + 1), tensor(0.1), (0.5, 0.7), 0.01, lambda x: 0.3)": (
        ADAMW,
        {"lr": 0.1, "betas": (0.5, 0.7), "eps": 0.01, "weight_decay": 0.3},
        None,
    ),
    "p = sgd(p, clip_grad_norm(g, 4.0)[0], lr=1)": (SGD, {"lr": 1}, lambda ps: clip.clip_grad_norm_(ps, 4.0)),
    "p = sgd(p, clip_grad_norm(g, 1.0, inf)[0], lr=1)": (SGD, {"lr": 1}, lambda ps: clip.clip_grad_norm_(ps, 1, "inf")),
    "p = sgd(p, clip_grad_value(g, 0.5), lr=1)": (SGD, {"lr": 1}, lambda ps: clip.clip_grad_value_(ps, 0.5)),
}


def run(step, folder):
    torch.manual_seed(0)
    inputs = {"a": torch.randn(3, 4), "b": torch.randn(5)}
    inputs |= {f"grad_{name}": torch.randn(STEPS, *x.shape) for name, x in inputs.items()}
    return inputs, Program(folder, "interpreter", SOURCE.format(steps=STEPS, step=step)).run(inputs)


@pytest.mark.parametrize("step", CASES)
def test_steps_are_pytorchs(step, tmp_path):
    inputs, results = run(step, tmp_path)
    make, settings, limit = CASES[step]
    parameters = [inputs["a"].requires_grad_(), inputs["b"].requires_grad_()]
    optimizer = make(parameters, **settings)
    for n in range(STEPS):
        parameters[0].grad, parameters[1].grad = inputs["grad_a"][n], inputs["grad_b"][n]
        if limit:
            limit(parameters)
        optimizer.step()
    torch.testing.assert_close([results["out0"], results["out1"]], parameters, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ("p = sgd(p, g, momentum=0.9)", "needs a momentum_buffer"),
        ("p, m, v = adamw(p, g, m, v, n)", "counts from 1"),
        ("p = sgd(p, {first: b, rest: [b]})", r"shape of the parameter f32\[3, 4\]"),
    ],
)
def test_misuse_is_named(step, message, tmp_path):
    with pytest.raises(CommandError, match=message):
        run(step, tmp_path)
