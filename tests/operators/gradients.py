"""Turns a written sample into a case for its gradient, with torch.autograd's as the right answer."""

import dataclasses

import torch

from operators.samples import precise_results, results_of
from operators.spelling import spell

# The results are summed with weights that are the same in both languages.
LOSS = "sum([(y * arange(y.numel(), dtype=f32).cos().reshape(y.shape)).sum() for y in ys if y.dtype.kind == 'float'])"
# PyTorch's gradients for these are not their derivatives: it ignores the statistics, and the overwritten elements.
UNSOUND = {"native_layer_norm", "as_strided_scatter"}


def loss_of(results):
    floats = [y for y in results if y.is_floating_point()]
    return sum((y * torch.arange(y.numel(), dtype=torch.float32).cos().reshape(y.shape)).sum() for y in floats)


def gradient_function(function, chosen):
    @torch.enable_grad()
    def gradients(*inputs):
        wanted = [inputs[i].requires_grad_() for i in chosen]
        return torch.autograd.grad(loss_of(function(*inputs)), wanted, materialize_grads=True)

    return gradients


def differentiate(sample):
    """For every f32 input if PyTorch can, else for the first. None if it cannot do that either."""
    floats = [i for i, x in enumerate(sample.inputs) if x.dtype == torch.float32]
    case = spell(sample) if floats and sample.operator not in UNSOUND else None
    for chosen in (floats, floats[:1]) if case and not case.is_random else ():
        gradients = gradient_function(sample.function, chosen)
        try:
            eager = results_of(gradients, sample.inputs)
        except Exception:
            continue
        names = ", ".join(case.inputs)
        body = [f"def results({names}) {{", *case.body, "}", f"def loss(ys) {{ return {LOSS} }}"]
        body.append(f"return grad(lambda {names}: loss(results({names})), {chosen})({names})")
        return dataclasses.replace(case, eager=eager, precise=precise_results(gradients, sample.inputs), body=body)
    return None
