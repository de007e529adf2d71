"""tgc.export: the files that it writes are readable, and build to the same model."""

import inspect
import os

import pytest
import tgc
import torch
import torch.nn.functional as F
from numeric.program import Program
from safetensors.torch import load_file
from torch import nn
from torch.export import Dim

from .checks import assert_same


def attend(x):
    return F.scaled_dot_product_attention(x, x, x, is_causal=True)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 8)
        self.layers = nn.ModuleList([nn.LayerNorm(8)])
        self.head = nn.Linear(8, 11, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("calls", torch.tensor(5))

    def forward(self, ids):
        self.calls += 1
        return {"logits": self.head(attend(self.layers[0](self.embed(ids)))), "calls": self.calls * 1}


def line_of(function, offset):
    return f"test_export.py:{inspect.getsourcelines(function)[1] + offset}"


def test_the_files_build_to_the_same_model(tmp_path):
    model, folder = Tied(), tmp_path / "a folder"
    tgc.export(model, (torch.randint(11, (2, 3)),), folder, {"ids": {0: Dim("B", max=4), 1: Dim("T", min=1, max=9)}})
    text, weights = (folder / "model.tg").read_text(), folder / "weights.safetensors"
    for part in ("dim T in 1..9", "ids: i64[B, T]", "state calls", "aten.linear(", "aten.layer_norm("):
        assert part in text
    assert f"is_causal=True)  # {line_of(attend, 1)}" in text
    assert load_file(weights).keys() == {"embed.weight", "layers.0.weight", "layers.0.bias", "calls"}
    ids = torch.randint(11, (4, 1))
    results = Program(tmp_path / "built", "cpu", folder / "model.tg").run({"ids": ids}, "--weights", weights)
    assert_same({name: results[name] for name in ("logits", "calls")}, model(ids))


def test_the_umask_decides_who_can_read_the_files(tmp_path):
    before = os.umask(0o027)
    try:
        tgc.export(nn.Linear(2, 2), (torch.ones(2),), tmp_path)
    finally:
        os.umask(before)
    modes = {path.name: path.stat().st_mode & 0o777 for path in tmp_path.iterdir()}
    assert modes == {"model.tg": 0o640, "weights.safetensors": 0o640}


def test_an_exported_program_or_its_file_will_do(tmp_path):
    model, x = nn.Linear(4, 3), torch.randn(5, 4)
    program = torch.export.export(model, (x[:2],), dynamic_shapes=({0: Dim("B", max=8)},))
    torch.export.save(program, tmp_path / "model.pt2")
    assert_same(tgc.compile(tmp_path / "model.pt2")(x), model(x))
    tgc.export(program, tmp_path / "out")
    assert_same(load_file(tmp_path / "out" / "weights.safetensors")["bias"], model.bias)
    with pytest.raises(FileNotFoundError):
        tgc.compile(tmp_path / "missing.pt2")


def test_unsupported_operators_are_listed_together_and_old_files_stay(tmp_path):
    def function(x):
        inverse = torch.linalg.cholesky(x)
        spectrum = torch.fft.rfft(x).abs()
        return inverse + 1, spectrum, x.unique()

    (tmp_path / "model.tg").write_text("old")
    with pytest.raises(tgc.UnsupportedError) as raised:
        tgc.export(function, (torch.eye(3),), tmp_path)
    for offset, name in enumerate(["cholesky", "fft", "unique"], 1):
        assert any(line_of(function, offset) in line and name in line for line in str(raised.value).splitlines())
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("model.tg", "old")]


def test_names_that_the_language_reserves_or_cannot_spell(tmp_path):
    class Awkward(nn.Module):
        def __init__(self):
            super().__init__()
            names = ["f32", "0", "größe", "a #b", "a_b", "aten"]
            self.table = nn.ParameterDict({name: nn.Parameter(torch.randn(2)) for name in names})
            self.scan = nn.Parameter(torch.randn(2))

        def forward(self, inf):
            return sum(index * inf * weight for index, weight in enumerate(self.parameters(), 1))

    model, x = Awkward(), torch.randn(2)
    assert_same(tgc.compile(model, (x,))(x), model(x))
    tgc.export(model, (x,), tmp_path)
    assert load_file(tmp_path / "weights.safetensors").keys() == model.state_dict().keys()
