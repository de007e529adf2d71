"""Hand-written kernels give their bodies' results, on the GPU by running and elsewhere by standing aside."""

import shutil
from pathlib import Path

import numpy
import pytest
import tgc
import torch
from numeric.program import TARGETS, CommandError, Program, command

INPUTS = Path(__file__).with_name("Inputs")
EXAMPLE = Path(__file__).resolve().parents[2] / "examples/own_kernel/model.tg"

SCALE = f"""
def scale(x, k) {{
    n = x.numel()
    return cuda_kernel(lambda x: x * k, "{INPUTS}/kernels.cu", "scale", (n + 63) // 64, 64,
                       args=lambda x, y: [x, y, k, n])(x)
}}"""
KINDS = f"""
{SCALE}
const FILE = "{INPUTS}/kernels.cu"
const NUMBERS = [0.1, -1e300, 1.5, 3, True, -7, 4000000000, -(2 ** 40), None]
dim N in 0..200
state calls: f32[]

def mirror(x) {{
    return cuda_kernel(lambda x: x.flip(-1), FILE, "rows::flip<__nv_bfloat16>", [1, 5, 3],
                       x.shape[2], 60000 + 2 * x.shape[2])(x)
}}
def count(ids) {{
    return cuda_kernel(lambda ids: one_hot(ids, 7).sum(0).int(), FILE, "count", ids.shape[0], 1, zeroed=True)(ids)
}}
def listed() {{
    return tensor([0.10000000149011612, -1e300, 1.5, 3], dtype=f64), tensor([1, -7, 4000000000, -(2 ** 40), 1])
}}

export def f(x: f32[N, 3], ids: i64[N], images: bf16[3, N + 1, 5]) -> (
    scaled, looped, slope, mapped, flipped, counts, values, integers, total
) {{
    values, integers = cuda_kernel(listed, FILE, "numbers", 1, 1, args=lambda *results: [*results, *NUMBERS])()
    calls = scale(calls + 1, 2.0)
    looped = while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, scale(x, 2.0)), (0, x))[1]
    slope = grad(lambda x: scale(x, 3.0).square().sum())(x)
    mapped = vmap(lambda row: scale(row, 4.0))(x)
    return scale(x.t(), 0.5), looped, slope, mapped, mirror(images.mT), count(ids), values, integers, calls
}}
"""


@pytest.mark.parametrize("target", TARGETS)
def test_every_kind_of_argument_and_launch(target, tmp_path):
    program = Program(tmp_path, target, KINDS)
    for n in (0, 70):
        x, ids, images = torch.randn(n, 3), torch.randint(7, (n,)), torch.randn(3, n + 1, 5).bfloat16()
        want = {
            "scaled": x.t() / 2,
            "looped": x * 8,
            "slope": x * 3 * 2 * 3,
            "mapped": x * 4,
            "flipped": images.mT.flip(-1),
            "counts": ids.bincount(minlength=7).int(),
            "values": torch.tensor([torch.tensor(0.1).item(), -1e300, 1.5, 3], dtype=torch.float64),
            "integers": torch.tensor([1, -7, 4000000000, -(2**40), 1]),
            "total": torch.tensor(14.0),
        }
        got = program.run({"x": x, "ids": ids, "images": images}, "--repeat", "3")
        torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs the CUDA Toolkit")
def test_the_cache_follows_what_a_file_includes(tmp_path):
    (tmp_path / "k.cu").write_bytes(b'\xef\xbb\xbf#include "type.h"\r\n__global__ void k(T *x, T *y) { *y = *x; }\r\n')
    (tmp_path / "f.tg").write_text('export def f(x: f32[]) { return cuda_kernel(clone, "k.cu", "k", 1, 1)(x) }')
    words = ["tgc", "run", tmp_path / "f.tg", "--target", "cuda", "--describe"]
    (tmp_path / "type.h").write_text("typedef float T;")
    assert "f32[]" in command(*words)
    (tmp_path / "type.h").write_text("typedef double T;")
    with pytest.raises(CommandError, match=r"is double \*, but gets the input f32"):
        command(*words)


@pytest.mark.parametrize("target", TARGETS[1::2])
def test_the_assertions_of_a_body_hold(target, tmp_path):
    source = f"""
        dim N in 1..8
        def body(x) {{ assert N % 2 == 0, "pairs"; assert (x > 0).all(), "signs"; return x * 2 }}
        export def f(x: f32[N]) {{ return cuda_kernel(body, "{INPUTS}/twice.ptx", grid=N, block=1)(x) }}"""
    program = Program(tmp_path, target, source)
    assert program.run({"x": torch.ones(2)})["out0"].tolist() == [2, 2]
    for x, message in ((torch.ones(3), "pairs"), (-torch.ones(2), "signs")):
        with pytest.raises(CommandError, match=message):
            program.run({"x": x})


@torch.library.custom_op("tgc_tests::scale_by_kernel", mutates_args=())
def scale_by_kernel(x: torch.Tensor, k: float) -> torch.Tensor:
    return x * k


scale_by_kernel.register_fake(lambda x, k: torch.empty_like(x))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_custom_operator_gets_its_kernel(device, monkeypatch):
    monkeypatch.setattr(tgc.translate.custom, "BODIES", {})
    with monkeypatch.context() as inside:
        inside.chdir(INPUTS)
        tgc.define(torch.ops.tgc_tests.scale_by_kernel, SCALE.replace(f"{INPUTS}/", ""))
    x = torch.randn(100, device=device)
    compiled = tgc.compile(lambda x: scale_by_kernel(x + 1, 3.0), (x,))
    assert f'"{INPUTS}/kernels.cu"' in compiled.source
    torch.testing.assert_close(compiled(x), (x + 1) * 3)


@pytest.mark.gpu
def test_the_example_is_verified_and_profiled(tmp_path):
    command("tgc", "run", EXAMPLE, "--random", "--dim", "B=70", "--verify")
    lines = command("tgc", "run", EXAMPLE, "--random", "--profile").splitlines()
    assert lines[0].split()[8:10] == ["registers", "occupancy"]
    registers, occupancy = next(line for line in lines if "l1_distances" in line).split()[8:10]
    explained = command("tgc", "explain", EXAMPLE).split("hand-written, in")[1]
    assert f"resources  {registers} registers" in explained.splitlines()[2]
    assert abs(int(explained.splitlines()[3].split()[1][:-2]) - int(occupancy[:-1])) <= 1

    shutil.copy(EXAMPLE, tmp_path)
    (tmp_path / "tiled.cu").write_text(EXAMPLE.with_name("tiled.cu").read_text().replace("fabsf", ""))
    with pytest.raises(CommandError, match=r"kernel l1_distances\w+, step \d+ of 'forward', differs"):
        command("tgc", "run", tmp_path / "model.tg", "--random", "--verify")


@pytest.mark.gpu
def test_a_launch_that_the_dims_spoil_says_why(tmp_path):
    source = f"""
        dim N in 1..4096
        export def f(x: f32[N]) {{
            return cuda_kernel(neg, "{INPUTS}/kernels.cu", "scale", 1, N,
                               args=lambda x, y: [x, y, -1, N + N // 2000 * 2 ** 31])(x)
        }}"""
    program = Program(tmp_path, "cuda", source)
    for n, message in ((1500, r"a block of \[1500, 1, 1\]"), (2000, "argument 4 does not fit")):
        with pytest.raises(CommandError, match=message):
            program.run({"x": torch.ones(n)})


def triton_softmax():
    triton = pytest.importorskip("triton")
    tl = triton.language

    @triton.jit(do_not_specialize=["width"])
    def softmax(x, y, width, scale, BLOCK: tl.constexpr):
        at = tl.arange(0, BLOCK)
        row = tl.load(x + tl.program_id(0) * width + at, at < width, -float("inf")) * scale
        tl.store(y + tl.program_id(0) * width + at, tl.softmax(row), at < width)

    x = torch.ones(1, 9, device="cuda")
    kernel = softmax[(1,)](x, x.clone(), 9, 0.5, BLOCK=512)
    launch = f"block={32 * kernel.metadata.num_warps}, shared={kernel.metadata.shared}"
    return kernel.asm["ptx"], f"{launch}, args=lambda x, y: [x, y, W, 0.5, None, None]"


def numba_softmax():
    cuda = pytest.importorskip("numba.cuda")
    import math

    from numba import types

    def softmax(x, y, width, scale):
        start, total = cuda.blockIdx.x * width, types.float32(0)
        for i in range(start, start + width):
            total += math.exp(x[i] * scale)
        for i in range(start, start + width):
            y[i] = math.exp(x[i] * scale) / total

    pointer = types.CPointer(types.float32)
    ptx = cuda.compile_ptx(softmax, types.void(pointer, pointer, types.int32, types.float32), cc=(8, 0))[0]
    return ptx, "block=1, args=lambda x, y: [x, y, W, 0.5]"


@pytest.mark.gpu
@pytest.mark.parametrize("make", [triton_softmax, numba_softmax])
def test_ptx_from_other_compilers(make, tmp_path, monkeypatch):
    monkeypatch.setattr("numpy.row_stack", numpy.vstack, raising=False)  # Numba needs it, and NumPy 2.5 dropped it
    ptx, launch = make()
    (tmp_path / "softmax.ptx").write_text(ptx)
    (tmp_path / "model.tg").write_text(f"""
        dim N in 1..64
        dim W in 1..512
        export def f(x: f32[N, W]) {{
            return cuda_kernel(lambda x: softmax(x / 2, -1), "softmax.ptx", grid=N, {launch})(x + 1)
        }}""")
    x = torch.randn(7, 300, device="cuda")
    torch.testing.assert_close(tgc.load(tmp_path / "model.tg")(x), ((x + 1) / 2).softmax(-1))
    assert "hand-written" in command("tgc", "explain", tmp_path / "model.tg")
