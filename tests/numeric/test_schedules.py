"""Every form of Hopper's matmul, attention and reduction kernels, most of which small sizes would never be given."""

import subprocess

import pytest

from numeric.batch import Batch
from numeric.case import Dim, close, rounded, small, tensor
from numeric.program import command
from numeric.test_skeletons import GPUS, SDPA
from numeric.test_table import report

# The tile's rows and columns, then consumers, alternates, pair, splits and relays.
SCHEDULES = [
    (64, 48, 1, 0, 1, 1, 0),
    (64, 64, 1, 0, 1, 2, 0),
    (128, 64, 2, 0, 1, 4, 0),
    (128, 256, 2, 0, 2, 1, 0),
    (256, 96, 2, 0, 1, 1, 0),
    (128, 192, 2, 1, 2, 1, 0),
    (128, 160, 2, 1, 1, 1, 0),
    (64, 128, 2, 1, 1, 1, 0),
    (128, 96, 2, 0, 1, 1, 1),
    (256, 128, 2, 0, 2, 1, 1),
]


@pytest.fixture(autouse=True)
def few_processors(monkeypatch):
    """Makes each block of the simulation take several tiles."""
    monkeypatch.setenv("TG_SIM_PROCESSORS", "3")


def schedule_text(rows, columns, consumers, alternates, pair, splits, relays):
    text = f"tile={rows}x{columns} consumers={consumers} alternates={alternates} pair={pair} splits={splits}"
    return f"{text}{' relays=1' * relays}"


def tuning_file(path, lines):
    path.write_text("".join(f"{line}\n" for line in ["tgc tuning 1", *lines]))
    return path


# With a depth of one step, a loop of the consumers runs just once, and ptxas treats it differently.
@pytest.mark.parametrize("depth", [56, 456])
@pytest.mark.parametrize("target", GPUS)
def test_each_matmul_schedule(target, depth, tmp_path):
    cases, keys, lines = [], [], []
    for number, schedule in enumerate(SCHEDULES):
        *_, splits, relays = schedule
        if depth < 64 and (splits > 1 or relays):
            continue
        m = 300 + number
        a, b = (tensor("bf16", size, depth, data=range(-1, 2)) for size in (m, 264))
        cases.append(rounded("a @ b.t() + r", a=a, b=b, r=small("bf16", m, 264)))
        keys.append(f"matmul 1x{m}x264x{depth} products=1 gathers=0 panels=0 operations=2 bytes=4")
        lines.append(f"{keys[-1]} -> {schedule_text(*schedule)}")
    batch = Batch(cases)
    report(batch.faults(tmp_path, target, "--tuning", tuning_file(tmp_path / "tuning", lines)))

    # Each key was asked for, and each schedule exists.
    for given, warnings in (([f"{key} -> none" for key in keys], len(keys)), (lines, 0)):
        words = ["tgc", "dump", tmp_path / "program.tg", "--target", "cuda-sim", "--stage", "llvm"]
        words += ["--tuning", tuning_file(tmp_path / "probe", given)]
        assert subprocess.run(words, capture_output=True, text=True, check=True).stderr.count("warning") == warnings


@pytest.mark.parametrize("target", GPUS)
def test_attention_with_two_consumers_and_paired_tiles(target, tmp_path):
    q, k = tensor("f16", 1, 45, 300, 16), tensor("f16", 1, 45, 300, 16)
    window = "(arange(300)[:, None] >= arange(300)) & (arange(300)[:, None] < arange(300) + 100)"
    cases = [close(f"{SDPA}(q, k, k, {mask})", q=q, k=k) for mask in ("is_causal=True", f"attn_mask={window}")]
    report(Batch(cases).faults(tmp_path, target))


@pytest.mark.parametrize("target", GPUS)
def test_hopper_kernels_take_sizes_that_have_no_useful_bound(target, tmp_path):
    """The portable kernels are left with an empty K, and with sizes that no test can reach."""
    size = Dim(0, 2**36 - 1, (150, 0, 1))
    a, q = small("bf16", size, 72), tensor("bf16", size, 20, 64)
    cases = [
        rounded("a @ b.t()", a=a, b=small("bf16", 72, 72)),
        rounded("a.t() @ a", a=tensor("bf16", size, 72, data=range(-1, 2))),
        close(f"{SDPA}(q, q, q, is_causal=True)", q=q),
    ]
    report(Batch(cases).faults(tmp_path, target))
    for length, kind, other in (1024, "wgmma", "mma.sync"), (2**30, "mma.sync", "wgmma"):
        kernels = command("tgc", "explain", tmp_path / "program.tg", "--target", "cuda-sim", "--dim", f"N0={length}")
        assert f"{kind} attention" in kernels and kernels.count(f"{kind} GEMM") == 2 and other not in kernels


@pytest.mark.parametrize("target", GPUS)
def test_rows_that_are_short_clustered_or_of_any_length(target, tmp_path):
    length = Dim(1, 100_000, (1, 256, 257, 1001, 16_385))
    cases = [
        close("softmax(x, dim=1)", x=tensor("bf16", 3, length)),
        close("x - x.mean(dim=1, keepdim=True), x.argmax(dim=1)", x=tensor("f32", 2, 40_003)),
        close("log_softmax(x, dim=1)", x=tensor("bf16", Dim(1, 4096, (2,)), 20_001)),
        rounded("x.sum(dim=1)", x=small("i32", 5, length)),
        rounded("x.sum(dim=1), x - x.amax(dim=1, keepdim=True)", x=small("f32", 17_001, 33)),
    ]
    report(Batch(cases).faults(tmp_path, target))


@pytest.mark.parametrize("target", ["cpu", *GPUS])
def test_groups_of_channels_that_lie_last(target, tmp_path):
    grouped = "x.view(2, -1, 8, 4).permute(0, 2, 3, 1)"
    cases = [
        rounded(f"{grouped}.sum(dim=(2, 3)), {grouped}.amax(dim=(2, 3))", x=small("f32", 2, 16_500, 32)),
        close("group_norm(x.permute(0, 3, 1, 2), 4)", x=tensor("bf16", 1, 130, 129, 24)),
    ]
    report(Batch(cases).faults(tmp_path, target))


@pytest.mark.parametrize("target", GPUS)
def test_rows_whose_columns_are_totalled_in_the_same_pass(target, tmp_path):
    lowered = "(x - x.amax(dim=1, keepdim=True))"
    both = f"{lowered}, {lowered}.sum(dim=0), (x * y).sum(dim=0), (x * y).sum(dim=1)"
    shapes = [(520, 768), (2200, 132), (23_000, 3), (515, 2051), (Dim(0, 100_000, (0, 1, 33, 700)), 40)]
    cases = [rounded(both, x=small("f32", *shape), y=small("bf16", *shape)) for shape in shapes]
    cases.append(rounded(f"{lowered}, x.amin(dim=0), (x > 7).any(dim=0)", x=small("i32", 601, 200)))
    cases.append(rounded("x.sum(dim=2), x.sum(dim=(0, 1))", x=small("f64", 3, 201, 136)))
    report(Batch(cases).faults(tmp_path, target))
    words = ["tgc", "dump", tmp_path / "program.tg", "--target", "cuda-sim", "--stage", "plan"]
    plan = subprocess.run(words, capture_output=True, text=True, check=True).stdout
    assert sum("in partials of" in kernel for kernel in plan.split("\nkernel ")) == len(cases)


@pytest.mark.parametrize("target", ["cpu", *GPUS])
def test_products_that_are_stored_side_by_side(target, tmp_path):
    rows = Dim(1, 500, (1, 130))
    cases = [
        rounded(
            "cat([a @ b, relu(a @ c), a @ d], 1)",
            a=small("bf16", m, 24),
            b=small("bf16", 24, 40),
            c=small("bf16", 24, 72),
            d=small("bf16", 24, 32),
        )
        for m in (70, rows)
    ]
    cases.append(rounded("cat([a @ c, b @ c])", a=small("f32", rows, 9), b=small("f32", 67, 9), c=small("f32", 9, 20)))
    cases.append(
        rounded(
            "stack([a @ c, b @ c], 2)", a=small("f16", 3, 65, 16), b=small("f16", 3, 65, 16), c=small("f16", 3, 16, 48)
        )
    )
    report(Batch(cases).faults(tmp_path, target))


@pytest.mark.parametrize("target", GPUS)
def test_stream_k_with_many_counters_on_several_streams(target, tmp_path, monkeypatch):
    """Each stream then has a small buffer of counters and a large one."""
    monkeypatch.delenv("TG_SIM_PROCESSORS")
    cases = [rounded("a @ b.t()", a=small("bf16", m, 4032), b=small("bf16", 64, 4032)) for m in range(3, 7)]
    key = "matmul 1x{}x64x4032 products=1 gathers=0 panels=0 operations=1 bytes=2"
    lines = [f"{key.format(m)} -> tile=256x128 consumers=2 alternates=0 pair=2 splits=1 relays=1" for m in range(3, 7)]
    options = ["--tuning", tuning_file(tmp_path / "tuning", lines)]
    report(Batch(cases).faults(tmp_path, target, *options))
    assert command("tgc", "explain", tmp_path / "program.tg", "--target", target, *options).count("clusters of 2") == 4
