"""The multistage GEMM and attention of GPUs without wgmma, fed by cp.async and by TMA."""

import re
from itertools import cycle

import pytest

from numeric import contractions
from numeric.batch import Batch
from numeric.case import Dim, close, rounded, small, tensor
from numeric.program import command
from numeric.test_schedules import tuning_file
from numeric.test_skeletons import SDPA
from numeric.test_table import report

# Hopper has the features of sm_120 as sm_90.
BUILDS = [("cuda-sim", "sm_80"), ("cuda-sim", "sm_120")]
BUILDS += [pytest.param("cuda", arch, marks=pytest.mark.gpu) for arch in ("sm_80", "sm_90")]

# The rows and columns of a tile and of a warp's part, then the slices of K and the bytes of each.
TILES = [
    (256, 128, 64, 64, 1, 64),
    (128, 128, 64, 64, 1, 128),
    (128, 64, 64, 32, 1, 64),
    (64, 64, 32, 32, 1, 128),
    (64, 32, 32, 32, 2, 128),
    (32, 32, 32, 32, 4, 128),
    (16, 32, 16, 32, 4, 128),
    (16, 16, 16, 16, 4, 128),
]


def check(cases, folder, target, arch, *options):
    """Compares the results, and gives the schedules."""
    batch = Batch(cases)
    report(batch.faults(folder, target, "--arch", arch, *options))
    (folder / "explained.tg").write_text(batch.source())
    explained = command("tgc", "explain", folder / "explained.tg", "--target", "cuda-sim", "--arch", arch, *options)
    schedules = re.findall(r"  schedule +(.*)", explained)
    assert any("TMA" in schedule for schedule in schedules) == (arch != "sm_80")
    return schedules


@pytest.mark.parametrize(("target", "arch"), BUILDS)
def test_each_kind_of_tile(target, arch, tmp_path):
    """Every size ends within a tile, and K outlasts the stages."""
    cases, lines = [], []
    layouts = cycle(contractions.LAYOUTS if arch == "sm_80" else contractions.LAYOUTS[::-1])
    for rows, columns, warp_rows, warp_columns, slices, size in TILES:
        m, n, k = rows + 8, columns + 24 if columns < 64 else columns - 8, slices * size * 9 // 2 - 8
        cases.append(contractions.matmul("bf16", m, n, k, next(layouts)))
        schedule = f"tile={rows}x{columns} warp={warp_rows}x{warp_columns} slices={slices} bytes={size}"
        lines.append(f"multistage {arch} 1x{m}x{n}x{k} bf16 products=1 sources=2 arguments=3 -> {schedule}")
    schedules = check(cases, tmp_path, target, arch, "--tuning", tuning_file(tmp_path / "tuning", lines))
    assert [schedule.split(", ")[:2] for schedule in schedules] == [
        ["multistage GEMM", f"{rows}x{columns} tiles"] for rows, columns, *_ in TILES
    ]


@pytest.mark.parametrize(("target", "arch"), BUILDS)
def test_epilogues_and_dynamic_sizes(target, arch, tmp_path):
    x, w = (tensor("f16", rows, 136, data=range(-1, 2)) for rows in (Dim(0, 4096, (70, 0, 9, 2200)), 72))
    depth = Dim(0, 600, (75, 0, 1, 130))
    image, filters = tensor("f16", 2, 16, 9, 9, data=range(-1, 2)), tensor("f16", 24, 16, 3, 3, data=range(-1, 2))
    cases = [
        rounded("relu(linear(x, w, b)) * linear(x, v)", x=x, w=w, v=w, b=small("f16", 72)),
        rounded("a.t() @ b + r", a=small("bf16", depth, 40), b=small("bf16", depth, 24), r=small("f32", 40, 24)),
        rounded("conv2d(x, w, padding=1)", x=image, w=filters),
        contractions.matmul("f32", 40, 72, 132, (True, True)),
        rounded("a[:, :75] @ b[:75, :37]", a=small("bf16", 40, 80), b=small("bf16", 80, 40)),
    ]
    schedules = check(cases, tmp_path, target, arch, "--tf32")
    assert sum(schedule.startswith("multistage GEMM") for schedule in schedules) >= len(cases)


@pytest.mark.parametrize(("target", "arch"), BUILDS)
def test_attention_in_stages(target, arch, tmp_path):
    """The scores of the third case grow along the keys, so that a row's max must rise late."""
    q, wide, odd = (tensor("bf16", 1, 2, 200, head) for head in (64, 128, 40))
    paged, pages = "pages[table].transpose(0, 1).flatten(1, 2)[None]", tensor("bf16", 5, 2, 64, 64)
    cache = tensor("bf16", 22, 1, 140, 128)
    cases = [
        close(f"{SDPA}(q, {paged}, {paged})", q=q, pages=pages, table=tensor("i64", 2, data=range(5))),
        close(f"{SDPA}(q, k, v, is_causal=True)", q=q, k=q, v=q),
        close(f"{SDPA}(q, k, v, attn_mask=(arange(200)[None] // 64 * 32).to(q.dtype))", q=wide, k=wide, v=wide),
        close(f"{SDPA}(q, k, v)", q=odd, k=odd, v=odd),
        close(f"{SDPA}(q, k, v, enable_gqa=True)", q=tensor("bf16", 22, 8, 1, 128), k=cache, v=cache),
    ]
    schedules = check(cases, tmp_path, target, arch)
    assert sum("attention" in schedule and "stages" in schedule for schedule in schedules) == 4
    assert any("mma.sync flash-decoding" in schedule for schedule in schedules) == (arch != "sm_80")
