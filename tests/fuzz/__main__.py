"""Compares each target with the interpreter on random programs, and shrinks those that differ."""

import argparse
import multiprocessing
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

from generator import generate
from programs import source_text
from shrinker import shrink
from trial import Trial, Variant, dim_values

BUILD = Path(os.environ.get("TGC_BUILD_DIR") or Path(__file__).resolve().parents[2] / "build")
FUSIONS = {"on": [True], "off": [False], "both": [True, False]}
SHRUNK_PER_BATCH = 2


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--count", type=int, default=100, help="the number of programs")
    parser.add_argument("--seed", type=int, default=0, help="of the first program; each next one has the next")
    parser.add_argument("--targets", default="cpu,cuda-sim", help="separated by commas")
    parser.add_argument("--fusion", choices=FUSIONS, default="both", help="which builds to compare")
    parser.add_argument("--world-size", type=int, default=1, help="the ranks to split the tensors over")
    parser.add_argument("--jobs", type=int, default=1, help="the number of processes")
    parser.add_argument("--batch", type=int, default=25, help="the number of programs in one build")
    parser.add_argument("--tgc", type=os.path.abspath, default=str(BUILD / "bin/tgc"), help="the compiler")
    parser.add_argument("--failures", type=Path, default=BUILD / "fuzz-failures", help="where shrunk programs go")
    parser.add_argument("--print", action="store_true", help="only print the programs")
    return parser.parse_args()


class Investigation:
    """Narrows down one variant's failures in a batch."""

    def __init__(self, options, folder, dims, variant):
        self.options, self.folder, self.dims, self.variant = options, folder, dims, variant

    def failures(self, programs, folder=None):
        trial = Trial(self.options.tgc, folder or self.folder, programs, self.dims, self.options.world_size)
        return trial.failures(self.variant)

    def culprits(self, programs):
        """One failing program where one fails alone, else the fewest that halving finds."""
        middle = len(programs) // 2
        for half in (programs[:middle], programs[middle:]) if middle else ():
            if self.failures(half):
                return self.culprits(half)
        return programs

    def record(self, programs, first_message):
        if len(programs) == 1:
            programs = [shrink(programs[0], lambda program: self.failures([program]))]
        folder = self.options.failures / f"{programs[0].seed}-{self.variant}"
        message = "\n".join(self.failures(programs, folder).values()) or f"only once: {first_message}"
        heading = f"{' '.join(self.variant.options)}: {message}"
        text = source_text(programs, self.options.world_size)
        (folder / "program.tg").write_text(text + "".join(f"# {x}\n" for x in heading.splitlines()))
        return f"{folder / 'program.tg'}\n  {heading}"

    def reports(self, programs, failures):
        if None in failures:
            return [self.record(self.culprits(programs), failures[None])]
        wrong = [program for program in programs if program.seed in failures]
        reports = [
            self.record([program] if self.failures([program]) else self.culprits(programs), failures[program.seed])
            for program in wrong[:SHRUNK_PER_BATCH]
        ]
        return reports + [f"seed {program.seed}: {failures[program.seed]}" for program in wrong[SHRUNK_PER_BATCH:]]


def run_batch(options, seeds):
    programs, dims = list(map(generate, seeds)), dim_values(seeds[0])
    variants = [Variant(target, fusion) for target in options.targets.split(",") for fusion in FUSIONS[options.fusion]]
    reports = []
    with tempfile.TemporaryDirectory(prefix="tgc-fuzz-") as folder:
        trial = Trial(options.tgc, Path(folder, "batch"), programs, dims, options.world_size)
        for variant in variants:
            if failures := trial.failures(variant):
                reports += Investigation(options, Path(folder, "part"), dims, variant).reports(programs, failures)
    return len(programs), reports


def main():
    options = parse_options()
    seeds = range(options.seed, options.seed + options.count)
    if options.print:
        print(source_text(list(map(generate, seeds)), options.world_size), end="")
        return 0
    batches = [seeds[start : start + options.batch] for start in range(0, len(seeds), options.batch)]
    done = failed = 0
    with multiprocessing.Pool(options.jobs) as pool:
        for count, reports in pool.imap_unordered(partial(run_batch, options), batches):
            done, failed = done + count, failed + len(reports)
            for report in reports:
                print(report, flush=True)
            if done % 1000 < count and done < len(seeds):
                print(f"{done} of {len(seeds)} programs so far", file=sys.stderr)
    print(f"{done} programs, {failed} failures")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
