"""The kinds of program, and the options that each batch of them is built with.

All that is drawn for a program follows from its suite and its seed, so it can be run again alone.
"""

import random
from dataclasses import dataclass

from sizes import DIMS

BATCH = 20  # programs whose seeds have the same quotient are built together


@dataclass(frozen=True)
class Build:
    arch: str = "sm_90a"
    draws_schedules: bool = False
    tf32: bool = False
    quantize: str = ""


@dataclass(frozen=True)
class Suite:
    name: str
    builds: tuple  # taken in turn; their number is prime, so that each comes up however the suites alternate
    most_elements: int
    work: range | None = None  # the multiply-adds of a contraction; None where programs don't start from one
    runs: int = 2


AMPERE, DRAWN = Build("sm_80"), Build(draws_schedules=True)
WITH_TMA = Build("sm_90", draws_schedules=True)
TENSOR_BUILDS = (
    *(DRAWN, Build(), AMPERE, DRAWN, Build(quantize="int4"), Build("sm_80", tf32=True), DRAWN),
    *(Build(quantize="int8"), Build(), Build("sm_80", quantize="int4"), DRAWN, Build(quantize="f8e4m3"), WITH_TMA),
    *(DRAWN, Build(tf32=True), Build("sm_80", quantize="int8"), DRAWN, Build(), Build()),
)
SUITES = {
    suite.name: suite
    for suite in (
        Suite("general", (Build(), Build(), Build(), AMPERE, DRAWN), 30_000),
        Suite("products", TENSOR_BUILDS, 1 << 19, range(1 << 25)),
        Suite("large", TENSOR_BUILDS, 1 << 23, range(1 << 26, 1 << 33), runs=1),
    )
}


@dataclass(frozen=True)
class Batch:
    suite: Suite
    seeds: range

    @property
    def number(self):
        return self.seeds[0] // BATCH

    @property
    def build(self):
        return self.suite.builds[self.number % len(self.suite.builds)]

    def gpu_options(self, target):
        build = self.build
        options = ["--arch", build.arch] + ["--tf32"] * build.tf32 if target.startswith("cuda") else []
        options += ["--schedule-seed", str(self.number)] * build.draws_schedules
        return options + ["--quantize", build.quantize] * bool(build.quantize)

    @property
    def dims(self):
        """For each run: anywhere in their ranges, and then at the ends."""
        generator = random.Random(self.number)
        anywhere = {dim: generator.randint(*bounds) for dim, bounds in DIMS.items()}
        return [anywhere, {dim: generator.choice(bounds) for dim, bounds in DIMS.items()}][: self.suite.runs]


def batches(names, seeds):
    """The suites take the batches in turn."""
    for number in range(seeds.start // BATCH, (seeds.stop - 1) // BATCH + 1):
        own = range(max(number * BATCH, seeds.start), min((number + 1) * BATCH, seeds.stop))
        yield Batch(SUITES[names[number % len(names)]], own)
