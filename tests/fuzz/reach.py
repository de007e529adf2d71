"""Counts the schedules that programs launch on a GPU, from `tgc explain`, and the kinds of their operands."""

import re
from collections import Counter
from itertools import product

from builder import KINDS

HOPPER_COLUMNS = (32, 48, 64, 96, 112, 128, 144, 160, 176, 192, 224, 256)
HOPPER_TILES = [f"{m}x{n} tiles" for m, n in product((64, 128, 256), HOPPER_COLUMNS) if m * n <= 256 * 192]
SPLITS = [f"split-K by {count}" for count in (2, 4, 8)]
SHARING = ["one consumer", "cooperative", "ping-pong", "multicast", *SPLITS, "stream-K"]
SQUARES = [f"{side}x{side} tiles" for side in (16, 64, 128)]


def rows(*counts):
    return [f"{count}-row tiles" for count in counts]


# What a long run must reach: each subject, with each of its traits.
WANTED = {
    "wgmma GEMM": [
        *HOPPER_TILES,
        *SHARING,
        "gathered rows",
        "convolution",
        "at load",
        "TF32",
        "BF16x6",
        "realigned rows",
    ],
    "multistage GEMM": [*SQUARES, "sliced-K by 2", "sliced-K by 4", "TMA", "convolution", "tf32", "sm_80", "sm_90a"],
    "mma.sync GEMM": ["16x16 tiles", "64x64 tiles", "sm_80"],
    "FMA GEMM": [*SQUARES, "convolution", "at load"],
    "skinny GEMM": ["8 rows", "16 rows", "64 rows", "resident"],
    "mma.sync tall GEMM": rows(16),
    "mma.sync recurrence": rows(8),
    "FMA recurrence": rows(4),
    "deinterleave": ["9 fields"],
    "GEMV": ["sm_80", "sm_90a", "at load"],
    "wgmma attention": [*rows(64, 128, 256), "two to a job", "BF16x6"],
    "wgmma b2b matmul": [*rows(64, 128), "two to a job", "BF16x6"],
    "mma.sync attention": [*rows(64, 128), "2 stages", "tf32", "sm_80"],
    "mma.sync b2b matmul": [*rows(64), "2 stages", "tf32", "sm_80"],
    "FMA attention": ["sm_90a"],
    "FMA b2b matmul": ["sm_90a"],
    "mma.sync flash-decoding": ["split-KV by 2"],
    "flash-decoding": ["merged in a cluster", "merged through memory", "sm_80"],
    "wgmma quantized GEMM": [*rows(32, 64, 128), *SPLITS[:2], "int8", "int4", "f8e4m3", "convolution"],
    "persistent quantized GEMM": ["int8", "int4", "f8e4m3"],
    "mma.sync quantized GEMM": [*rows(16, 32, 64, 128), *SPLITS[:2], "sm_80", "sm_90a"],
    "mma.sync quantized GEMV": ["int8", "int4", "f8e4m3", "sm_80"],
    "matmul": [f"{side} {kind}" for side, kind in product(("left", "right"), KINDS)],
    "convolution": [f"{side} {kind}" for side, kind in product(("image", "filters"), KINDS)],
    "attention": [f"{side} {kind}" for side, kind in product(("query", "key", "value"), KINDS)],
}


def launches(explained, build):
    """Each one's subject and traits."""
    for section in explained.split("\n== ")[1:]:
        for operators, schedule in re.findall(r"  fuses +(.*)\n.*\n  schedule +(.*)", section):
            subject, *traits = schedule.split(", ")
            if subject == "reduction":
                if build.quantize or not re.search("matmul|linear", operators):
                    continue
                subject, traits = "GEMV", []
            traits += ["convolution"] * ("conv2d" in operators) + ["at load"] * section.startswith("once")
            yield subject, [*traits, build.arch, *["tf32"] * build.tf32, *filter(None, [build.quantize])]


def count(programs, explained, build):
    found = Counter(note for program in programs for note in program.notes)
    return found + Counter((subject, trait) for subject, traits in launches(explained, build) for trait in traits)


def missing(counts):
    return [
        f"{subject}, {trait}" for subject, traits in WANTED.items() for trait in traits if not counts[subject, trait]
    ]


def report(counts):
    lines = [
        f"{subject}: {', '.join(f'{x} ({counts[subject, x]})' for x in traits)}" for subject, traits in WANTED.items()
    ]
    return "\n".join([*lines, f"never drawn: {'; '.join(missing(counts)) or 'none'}"])
