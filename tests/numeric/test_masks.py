"""Attention and its gradients under masks that hide every key from some rows, some blocks or all."""

from itertools import product

import pytest
import shares
import torch

from numeric.batch import Batch
from numeric.case import Dim, close, close_by_row, tensor
from numeric.program import Program, command
from numeric.test_skeletons import GPUS
from numeric.test_table import CASES_PER_PROGRAM, report

ROW, KEY = "arange(q.shape[-2])[:, None]", "arange(k.shape[-2])"
ROWS, KEYS = "q.shape[-2]", "k.shape[-2]"

# The compiler proves that these hide everything, and so its kernels have no product of queries and keys.
PROVED = [
    f"{ROW} >= {KEY} + 1000",
    f"zeros([{ROWS}, {KEYS}], dtype=bool)",
    f"({KEY} < 0)[None]",
    f"({ROW} >= {KEY}) & ({ROW} > {KEY} + 1000)",
    f"~({ROW} + {KEY} >= 0)",
    f"ones([{ROWS}, {KEYS}], dtype=bool).tril(-1000)",
]
# Only LLVM, or only the run, finds that these hide everything.
UNPROVED = [
    f"{ROW} >= {KEY} + {ROWS}",
    f"({ROW} > {KEY}) & ({ROW} < {KEY})",
    f"{ROW}.to(i32) >= {KEY}.to(i32) + 1000",
    f"({KEY}.float() < 0)[None]",
    f"({KEY} > at + 1000)[None]",
    f"full([{ROWS}, {KEYS}], -inf, dtype=q.dtype)",
    f"where({ROW} >= {KEY} + 1000, 0.0, -inf).to(q.dtype)",
]
PARTIAL = [
    f"({ROW} - {KEY}).abs() < 9",
    f"({ROW} - {KEY}).abs() > 70",
    f"({ROW} >= {KEY}) & ({KEY} < at + 100)",
    f"~(({ROW} + 20 < {KEY}) | ({KEY} % 7 == at))",
    f"{ROW} >= {KEY} + 130",
    f"{ROW} + 3 < {KEY} - 64",
    f"({ROW} >= {KEY} + 65) & ({ROW} < {KEY} + 70)",
    f"{ROW} % 3 == 1",
    f"arange(2)[:, None, None] > {KEY} // 500",
]
OPERATOR = "scaled_dot_product_attention(q, k, v, {})"
# Written out, a row that sees nothing is NaN, or else the mean of the values.
BY_HAND = [f"softmax((q @ k.mT).masked_fill(~({{}}), {hidden}), -1) @ v" for hidden in ("-inf", "-1e4")]

LENGTH = Dim(1, 300, (140, 1, 3))
SIZES = [(140, 150), (1, 200), (LENGTH, LENGTH)]
BUILDS = [("cpu", None), *product(("cuda-sim", "cuda"), ("sm_90a", "sm_80"))]
SHARE = 16


def case(body, dtype, sizes, has_gradients):
    # By hand the scores are rounded to the element type, so they must be exact in it.
    q, k = (tensor(dtype, 2, length, 16, data=range(-1, 2)) for length in sizes)
    operands = {"q": q, "k": k, "v": k, "g": q, "at": tensor("i64", data=range(1))}
    if has_gradients:
        return close(f"(lambda y, back: (y, *back(g)))(*vjp(lambda q, k, v: {body}, q, k, v))", **operands)
    return close_by_row(body, **operands)


def cases(masks, dtypes):
    for mask, dtype, sizes in product(masks, dtypes, SIZES):
        yield case(OPERATOR.format(mask), dtype, sizes, False)
        # test_attention_gradients.py judges those that are neither 0 nor of f32.
        if mask not in PARTIAL or dtype == "f32":
            yield case(OPERATOR.format(mask), dtype, sizes, True)
        for body in BY_HAND if "-inf" not in mask else ():
            yield case(body.format(mask), dtype, sizes, False)
        if mask in PROVED:
            yield case(BY_HAND[1].format(mask), dtype, sizes, True)


@pytest.mark.parametrize(
    ("target", "arch"), [pytest.param(*build, marks=[pytest.mark.gpu] * (build[0] == "cuda")) for build in BUILDS]
)
def test_hidden_keys_match_pytorch(target, arch, tmp_path, request):
    others = list(cases(PROVED + UNPROVED + PARTIAL, ("f16", "bf16", "f32")))
    chosen = [
        *cases(PROVED[:1], ["bf16"]),
        *shares.choose(request.config, "cases of masks, over their builds", f"masks {arch}", others, SHARE),
    ]
    for start in range(0, len(chosen), CASES_PER_PROGRAM):
        batch = Batch(chosen[start : start + CASES_PER_PROGRAM])
        report(batch.faults(tmp_path, target, *["--arch", arch] * bool(arch)))


@pytest.mark.parametrize("target", GPUS)
def test_hidden_scores_that_are_not_fused(target, tmp_path):
    """On Hopper the softmax of so few keys would be in the epilogue of the product, which nothing reads."""
    q = tensor("bf16", 12, 64, 16)
    scores = f"(q @ k.mT).float().masked_fill(~({PROVED[0]}), 2.0)"
    report(Batch([close(f"softmax({scores}, -1)", q=q, k=q)]).faults(tmp_path, target))


PADDED = """
dim B in 1..512
const R = 70
export def main(q: bf16[B, 2, R, 16], k: bf16[B, 2, 520, 16], v: bf16[B, 2, 520, 16], mask: i64[B, 520]) -> (y) {
    return scaled_dot_product_attention(q, k, v, (mask != 0)[:, None, None])
}"""


@pytest.mark.parametrize("rows", [1, 70])
@pytest.mark.parametrize("target", GPUS)
def test_keys_outside_the_bounds_of_padding_are_skipped(target, rows, tmp_path):
    """The texts are whole, padded on either side or both, of one key, and empty. The values of far keys are NaN."""
    bounds = torch.tensor([[0, 520], [0, 129], [383, 520], [130, 256], [519, 520], [0, 0]])
    first, end, key = bounds[:, :1], bounds[:, 1:], torch.arange(520)
    mask = (first <= key) & (key < end) & ((key % 7 != 3) | (key == first) | (key == end - 1))
    is_far = ((key // 128 < first // 128 - 1) | (key // 128 > end // 128 + 1))[:, None, :, None]
    program = Program(tmp_path, target, PADDED, "-D", f"R={rows}")
    q, k, v = (torch.randn(len(bounds), 2, length, 16).bfloat16() for length in (rows, 520, 520))
    wanted = torch.nn.functional.scaled_dot_product_attention(q.float(), k.float(), v.float(), mask[:, None, None])
    found = program.run({"q": q, "k": k, "v": v.masked_fill(is_far, torch.nan), "mask": mask.long()})["y"]
    torch.testing.assert_close(found.float(), wanted, rtol=2**-6, atol=2**-7)


@pytest.mark.parametrize("target", GPUS)
def test_padding_is_bounded_at_a_length_that_may_be_zero(target, tmp_path):
    source = """dim T in 0..2048
    export def main(x: bf16[2, 2, T, 16], mask: bool[2, T]) -> (y) {
        return scaled_dot_product_attention(x, x, x, mask[:, None, None])
    }"""
    program = Program(tmp_path, target, source)
    assert "reduce[maximum]" in command("tgc", "dump", tmp_path / "program.tg", "--target", target, "--stage", "plan")
    for length in (0, 1, 300):
        x, key = torch.randn(2, 2, length, 16).bfloat16(), torch.arange(length)
        mask = torch.stack([key >= length // 2, key <= length // 3])
        wanted = torch.nn.functional.scaled_dot_product_attention(*[x.float()] * 3, mask[:, None, None])
        torch.testing.assert_close(program.run({"x": x, "mask": mask})["y"].float(), wanted, rtol=2**-6, atol=2**-7)
