"""The prelude's attention over a paged cache, and its sampler."""

import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from numeric.program import Program, command

BUILDS = [("cpu", "x86-64-v3"), ("cuda-sim", "sm_90a"), ("cuda-sim", "sm_80")]
BUILDS += [pytest.param("cuda", arch, marks=pytest.mark.gpu) for arch in ("sm_90a", "sm_80")]
KINDS = ["", "window=40", "chunk=50", "softcap=2.0, scale=0.5", "sinks=sinks"]
ATTENDS = """
dim T in 1..{most}
export def main(q: bf16[T, 6, 32], k: bf16[8, 2, 128, 32], v: bf16[8, 2, 128, 16], tables: i32[3, 3], texts: i64[T],
                positions: i64[T], sinks: bf16[6]) {{
    return {calls}
}}
"""


def attended(given, window=None, chunk=None, softcap=None, scale=32**-0.5, sinks=None):
    rows = []
    for q, text, position in zip(given["q"].double(), given["texts"], given["positions"].tolist(), strict=True):
        first = max(position - window + 1, 0) if window else position // chunk * chunk if chunk else 0
        k, v = (given[name][given["tables"][text]].transpose(0, 1).flatten(1, 2).double() for name in "kv")
        k, v = (x[:, first : position + 1].repeat_interleave(3, 0) for x in (k, v))
        scores = (k @ q[..., None])[..., 0] * scale
        scores = (scores / softcap).tanh() * softcap if softcap else scores
        extra = torch.full((6,), -torch.inf) if sinks is None else sinks
        rows.append((torch.cat([scores, extra[:, None]], 1).softmax(1)[:, None, :-1] @ v)[:, 0])
    return torch.stack(rows)


@pytest.mark.parametrize(("target", "arch"), BUILDS)
@pytest.mark.parametrize("runs", [[(2, 300, 1), (0, 0, 1), (1, 128, 1)], [(1, 200, 1), (2, 100, 95), (0, 0, 43)]])
def test_paged_attention(runs, target, arch, tmp_path):
    """A run is a text, its first position and its number of tokens."""
    torch.manual_seed(0)
    texts = torch.tensor([text for text, _, count in runs for _ in range(count)])
    given = {"texts": texts, "positions": torch.cat([torch.arange(count) + first for _, first, count in runs])}
    shapes = {"q": (len(texts), 6, 32), "k": (8, 2, 128, 32), "v": (8, 2, 128, 16), "sinks": (6,)}
    given |= {name: torch.randn(shape).bfloat16() for name, shape in shapes.items()}
    given["tables"] = torch.tensor([[5, 0, 0], [7, 1, 0], [3, 6, 2]], dtype=torch.int32)
    given["k"][0] = given["k"][5, :, 43:] = torch.nan
    calls = ", ".join(f"paged_attention(q, k, v, tables, texts, positions, {kind})" for kind in KINDS)
    results = Program(tmp_path, target, ATTENDS.format(most=len(texts), calls=calls), "--arch", arch).run(given)
    for number, kind in enumerate(KINDS):
        want = attended(given, **eval(f"dict({kind})", {"sinks": given["sinks"]}))
        error = (results[f"out{number}"] - want).abs() / (want.abs() + want.square().mean(-1, keepdim=True).sqrt())
        assert error.max() < 2**-6, kind


@pytest.mark.parametrize("target", ["cpu", "cuda-sim"])
@pytest.mark.parametrize("rows", [1, 8, 100])
def test_pages_are_read_in_place(rows, target, tmp_path):
    (tmp_path / "model.tg").write_text(f"""
        dim T in 1..{rows}
        state k: bf16[65, 8, 128, 64]
        state v: bf16[65, 8, 128, 64]
        export def main(q: bf16[T, 32, 64], new: bf16[T, 8, 64], tables: i32[8, 8], texts: i64[T], at: i64[T]) {{
            k[tables[texts, at // 128], :, at % 128] = new
            v[tables[texts, at // 128], :, at % 128] = new
            return paged_attention(q, k, v, tables, texts, at)
        }}""")
    fused = command("tgc", "dump", tmp_path / "model.tg", "--stage", "fused", "--target", target)
    (step,) = (line for line in fused.partition("entry main")[2].splitlines() if "attend" in line)
    assert ", k, " in step and ", v, " in step


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [(1.0, 0, 1.0, 0.0), (0.7, 5, 1.0, 0.0), (1.5, 0, 0.6, 0.0), (2.0, 9, 0.8, 0.0), (1.0, 99, 0.95, 0.2)],
)
def test_draws_follow_transformers_distribution(temperature, top_k, top_p, min_p, tmp_path):
    draws, logits = 40000, torch.randn(1, 30, generator=torch.Generator().manual_seed(0))
    logits[0, 7] = logits.topk(5).values[0, -1]
    settings = f"{temperature}, {top_k}, {top_p}, {min_p}"
    source = f"""export def main(logits: f32[1, 30]) {{
        rows, numbers = logits.expand({draws}, 30), arange({draws})
        return sample_tokens(rows, numbers, 3, {settings}), sample_tokens(rows, 3, numbers, {settings})
    }}"""
    results = Program(tmp_path, "cpu", source).run({"logits": logits})
    warpers = TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or 30), TopPLogitsWarper(top_p)
    for warper in (*warpers, MinPLogitsWarper(min_p)):
        logits = warper(None, logits)
    chance = logits[0].softmax(0)
    for tokens in results.values():
        deviations = (draws * chance * (1 - chance)).sqrt()
        assert ((tokens.bincount(minlength=30) - chance * draws).abs() <= 4.5 * deviations).all()


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_draw_does_not_depend_on_how_many_tokens_are_ranked(target, tmp_path):
    """Each setting is tried alone, and beside a row that makes the sampler rank the whole vocabulary."""
    source = """export def f(logits: f32[40, 5000], temperature: f32[40], top_k: i64[40], top_p: f32[40]) -> (tokens) {
        return sample_tokens(logits, arange(40), 3, temperature, top_k, top_p)
    }"""
    program, logits = (
        Program(tmp_path, target, source),
        torch.randn(1, 5000, generator=torch.Generator().manual_seed(0)),
    )
    logits = logits.mul(8).round().div(8).expand(40, -1)  # with many ties
    for setting in [(1.0, 50, 0.9), (0.1, 0, 0.9), (1.0, 0, 1.0), (9.0, 127, 1.0), (9.0, 900, 0.5), (1.0, 0, 0.9)]:
        settings = {
            name: torch.full([40], each) for name, each in zip(["temperature", "top_k", "top_p"], setting, strict=True)
        }
        alone = program.run(settings | {"logits": logits})["tokens"]
        settings["top_k"][0] = 4000
        assert torch.equal(program.run(settings | {"logits": logits})["tokens"][1:], alone[1:]), setting
        assert len(alone.unique()) > 1
