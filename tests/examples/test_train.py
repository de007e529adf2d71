"""The examples that train."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from numeric.program import TARGETS, Program, command, save
from safetensors.torch import load_file

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
LAYERS, WIDTH, HEADS, VOCABULARY, LENGTH, BATCH = 2, 32, 2, 50, 16, 4
LEARNING_RATE = 3e-3
SIZES = {"LAYERS": LAYERS, "D": WIDTH, "HEADS": HEADS, "VOCABULARY": VOCABULARY, "POSITIONS": LENGTH, "B": BATCH}


def small_gpt():
    import transformers

    torch.manual_seed(0)
    sizes = {"n_layer": LAYERS, "n_embd": WIDTH, "n_head": HEADS, "vocab_size": VOCABULARY, "n_positions": LENGTH}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=None, eos_token_id=None)).eval()


def counting_rows(count):
    """Each row counts up from a random start by a random step, which can be learnt."""
    start, step = torch.randint(VOCABULARY, (count, 1)), torch.randint(1, 4, (count, 1))
    return (start + step * torch.arange(LENGTH + 1)) % VOCABULARY


def pytorch_losses(model, tokens):
    groups = [
        {"params": [p for p in model.parameters() if (p.ndim > 1) == is_matrix], "weight_decay": 0.1 * is_matrix}
        for is_matrix in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, LEARNING_RATE)
    for batch in tokens.split(BATCH):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(batch[:, :-1]).logits.flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        yield loss.item()


class Training:
    def __init__(self, folder, target, steps, *options):
        self.model, self.tokens = small_gpt(), counting_rows(steps * BATCH)
        defines = [f"-D{name}={value}" for name, value in {**SIZES, "LEARNING_RATE": LEARNING_RATE}.items()]
        self.words = Program(folder, target, EXAMPLES / "gpt2" / "train.tg", *defines, *options).words
        self.words += ["--weights", save(self.model.transformer.state_dict(), folder / "start.safetensors")]
        self.words += ["--data", save({"tokens": self.tokens}, folder / "data.safetensors"), "--log-every", "1"]

    def losses(self, *arguments):
        return torch.tensor([float(line.split()[-1]) for line in command(*self.words, *arguments).splitlines()])


@pytest.mark.parametrize("target", TARGETS[1:])
@pytest.mark.parametrize(("dtype", "tolerance"), [("f32", 1e-3), ("bf16", 0.1)])
def test_a_small_gpts_loss_follows_pytorchs(target, dtype, tolerance, tmp_path, request):
    if (target, dtype) in [("cuda-sim", "f32"), ("cpu", "bf16")] and not request.config.getoption("exhaustive"):
        pytest.skip("needs --exhaustive")
    steps = 3 if target == "cuda-sim" else 100
    training = Training(tmp_path, target, steps, f"-DDTYPE={dtype}")
    expected = torch.tensor(list(pytorch_losses(training.model, training.tokens)))
    assert steps < 100 or expected[-1] < expected[0] / 2
    torch.testing.assert_close(training.losses(), expected, rtol=0, atol=tolerance)


def test_a_resumed_run_with_dropout_ends_with_the_same_bits(tmp_path):
    training = Training(tmp_path, "cpu", 12, "-DDTYPE=f32", "-DDROPOUT=0.1", "--deterministic")
    whole, parts = tmp_path / "whole.safetensors", tmp_path / "parts.safetensors"
    expected = training.losses("--save-state", whole)
    first = training.losses("--save-state", parts, "--steps", "5")
    assert torch.equal(torch.cat([first, training.losses("--save-state", parts, "--resume")]), expected)
    torch.testing.assert_close(load_file(parts), load_file(whole), rtol=0, atol=0)
    trained = {name: x for name, x in load_file(whole).items() if name in training.model.transformer.state_dict()}
    training.model.transformer.load_state_dict(trained, strict=True)


def test_the_classifier_learns_digits(tmp_path):
    pytest.importorskip("sklearn")
    subprocess.run([sys.executable, EXAMPLES / "digits" / "prepare.py"], cwd=tmp_path, check=True)
    program = Program(tmp_path, "cpu", EXAMPLES / "digits" / "digits.tg")
    state = tmp_path / "run.safetensors"
    accuracy = lambda: program.run(load_file(tmp_path / "test.safetensors"), "evaluate", "--weights", state)["accuracy"]
    command(*program.words, "initialize", "--save-state", state)
    assert accuracy() < 0.3
    data = ["--data", tmp_path / "train.safetensors", "--steps", "1000"]
    command(*program.words, "train", "--weights", state, *data, "--save-state", state)
    assert accuracy() > 0.97
