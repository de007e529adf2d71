"""The examples: their dumps are programs, and GPT-2 is transformers' GPT-2."""

import copy
import subprocess
from pathlib import Path

import pytest
import torch
from numeric.program import INTERPRETER, Program, command, save

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
GPT2 = EXAMPLES / "gpt2" / "gpt2.tg"
CHECKPOINT = "openai-community/gpt2"

# Small sizes for those that need them: the compiler's options, and the executable's.
SMALL = "-D LAYERS=1 -D D=32 -D HEADS=2 -D VOCABULARY=37 -D POSITIONS=8"
SETTINGS = {
    "digits.tg": ("-D BATCH=2 -D CHANNELS=2 -D HIDDEN=8", "train"),
    "generate.tg": (SMALL, "prefill --dim T=5"),
    "llama.tg": (f"{SMALL} -D KEY_HEADS=1 -D HIDDEN=32", "prefill --dim T=5"),
    "train.tg": (f"{SMALL} -D B=2 -D DTYPE=f32", ""),
    "gpt2.tg": ("-D LAYERS=2 -D D=64 -D HEADS=2 -D VOCABULARY=101 -D POSITIONS=32", "forward --dim B=2 --dim T=9"),
    "mlp.tg": ("", "--dim B=3"),
    "model.tg": ("-D INPUTS=12 -D D=8 -D PROTOTYPES=5", "--dim B=3"),
    "smooth.tg": ("", "--dim N=5"),
}

# Whisper's program imports an export, and the golden suite runs under lit, so each has a test of its own.
APART = {EXAMPLES / "whisper" / "transcribe.tg", *EXAMPLES.glob("golden/*.tg")}
SOURCES = sorted(set(EXAMPLES.glob("*/*.tg")) - APART)


def without_comments(text):
    return [code for line in text.splitlines() if (code := line.split("#")[0].rstrip())]


@pytest.mark.parametrize("stage", ["aten", "core", "prims"])
@pytest.mark.parametrize("source", SOURCES, ids=lambda path: path.name)
def test_a_dump_builds_runs_and_dumps_again(source, stage, tmp_path):
    options, arguments = (words.split() for words in SETTINGS[source.name])
    dump = command("tgc", "dump", source, "--stage", stage, *options)
    rebuilt = Program(tmp_path / "dump", "cpu", dump)
    again = command("tgc", "dump", rebuilt.folder / "program.tg", "--stage", stage)
    assert without_comments(again) == without_comments(dump)

    want = Program(tmp_path / "source", INTERPRETER, source, *options).run({}, *arguments, "--random")
    assert all(result.isfinite().all() and result.count_nonzero() for result in want.values())
    torch.testing.assert_close(rebuilt.run({}, *arguments, "--random"), want, rtol=1e-4, atol=1e-5)


def logits_of(model, ids):
    with torch.no_grad():
        return model(ids.to(model.device)).logits.cpu()


def token_ids(shapes):
    return [torch.randint(50_257, shape, generator=torch.Generator().manual_seed(0)) for shape in shapes]


def relative_error(got, want):
    assert got.shape == want.shape
    return float((got.float() - want).abs().max() / want.abs().max())


def test_gpt2_with_its_published_weights_matches_transformers(tmp_path):
    import huggingface_hub
    import transformers

    try:
        weights = huggingface_hub.hf_hub_download(CHECKPOINT, "model.safetensors")
    except OSError as error:
        pytest.skip(f"cannot fetch {CHECKPOINT}: {error}")
    model = transformers.GPT2LMHeadModel.from_pretrained(CHECKPOINT).eval()
    program = Program(tmp_path, "cpu", GPT2)
    for ids in token_ids([(1, 1), (3, 77)]):
        got = program.run({"ids": ids}, "forward", "--weights", weights)["logits"]
        assert relative_error(got, logits_of(model, ids)) < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_gpt2_on_the_gpu_matches_transformers(dtype, tmp_path):
    """The weights are random, since a GPU machine may have no network."""
    import transformers

    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config()).eval()
    for vector in (parameter for parameter in model.parameters() if parameter.ndim == 1):
        vector.data += 0.1 * torch.randn_like(vector)
    weights = save(model.transformer.state_dict(), tmp_path / "weights.safetensors")
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    narrow = copy.deepcopy(model).bfloat16()
    program = Program(tmp_path, "cuda", GPT2, "-D", f"DTYPE={dtype}")
    for ids in token_ids([(1, 1), (3, 77), (1, 128), (2, 513)]):
        want = logits_of(model, ids)
        allowed = 1e-4 if dtype == "f32" else 2 * relative_error(logits_of(narrow, ids), want)
        got = program.run({"ids": ids}, "forward", "--weights", weights)["logits"]
        assert relative_error(got, want) <= allowed


def test_gpt2_for_cuda_is_small_and_needs_only_the_c_library(tmp_path):
    binary = tmp_path / "gpt2"
    words = ["tgc", "build", GPT2, "-o", binary, "--target", "cuda", "-D", "DTYPE=bf16"]
    result = subprocess.run(words, capture_output=True, text=True, check=False)
    if "Install the CUDA Toolkit" in result.stderr:
        pytest.skip("needs the CUDA Toolkit")
    assert result.returncode == 0, result.stderr
    assert binary.stat().st_size < 2_000_000
    libraries = {Path(line.split()[0]).name.split(".")[0] for line in command("ldd", binary).splitlines()}
    assert libraries <= {"linux-vdso", "ld-linux-x86-64", "libc", "libm", "libmvec", "libdl", "libpthread"}
