"""Runs PyTorch's operator samples and reports the pass rates. From tests/, with python/ on PYTHONPATH:

python -m operators.survey --target cpu -j 2                 # all of them
python -m operators.survey --only 'conv|pool' --limit 10 -v  # some, listing the refusals too

Its status is 1 if a value is wrong, or if too few of the samples that export to Core ATen pass.
"""

import argparse
import collections
import functools
import itertools
import multiprocessing
import re
import sys
import tempfile
from pathlib import Path

import torch

from operators import lowering, running, samples, spelling
from operators.running import Outcome

WRITTEN = "written"
ROUTES = [*lowering.ROUTES, WRITTEN]
SAMPLES_PER_EXPORT = 100
OPERATORS_PER_TASK = 12
LEAST_CORE_RATE = 0.98


def cases_of(chosen, route):
    if route == WRITTEN:
        return list(filter(None, map(spelling.spell, chosen)))
    starts = range(0, len(chosen), SAMPLES_PER_EXPORT)
    return [case for start in starts for case in lowering.lower(chosen[start : start + SAMPLES_PER_EXPORT], route)]


def survey_operators(options, names):
    kinds = itertools.product(names, samples.DTYPES)
    chosen = [sample for name, dtype in kinds for sample in samples.samples(name, dtype, options.limit)]
    with tempfile.TemporaryDirectory() as folder:
        return [
            (route, verdict.outcome, str(verdict))
            for route in options.routes
            for verdict in running.run(cases_of(chosen, route), options.target, Path(folder))
        ]


def tally(count):
    return ", ".join(f"{count[outcome]} {outcome.value}" for outcome in Outcome)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", default="interpreter", choices=["interpreter", "cpu", "cuda-sim", "cuda"])
    parser.add_argument("--routes", nargs="+", default=ROUTES, choices=ROUTES)
    parser.add_argument("--only", default="", help="a regular expression for the operators' names")
    parser.add_argument("--limit", type=int, help="the most samples of one operator and element type")
    parser.add_argument("-j", "--jobs", type=int, default=1)
    parser.add_argument("-v", "--verbose", action="store_true", help="list the refusals too")
    return parser.parse_args()


def main():
    options = parse_arguments()
    names = [name for name in samples.operators() if re.search(options.only, name)]
    tasks = [names[start : start + OPERATORS_PER_TASK] for start in range(0, len(names), OPERATORS_PER_TASK)]
    counts = collections.defaultdict(collections.Counter)
    # A forked process could not use CUDA, which PyTorch's test library starts where there is a GPU.
    with multiprocessing.get_context("spawn").Pool(options.jobs, torch.set_num_threads, [1]) as pool:
        for done, verdicts in enumerate(pool.imap_unordered(functools.partial(survey_operators, options), tasks), 1):
            for route, outcome, text in verdicts:
                counts[route][outcome] += 1
                if outcome == Outcome.WRONG or (options.verbose and outcome != Outcome.PASSED):
                    print(f"[{route}] {text}", flush=True)
            so_far = tally(sum(counts.values(), collections.Counter()))
            print(f"{done} of {len(tasks)} groups of operators: {so_far}", file=sys.stderr)
        pool.close()
        pool.join()
    if not counts:
        sys.exit("no sample could be run")
    rates = {route: count[Outcome.PASSED] / count.total() for route, count in counts.items()}
    for route, count in counts.items():
        print(f"{route}: {rates[route]:.2%} of {count.total()} ({tally(count)})")
    return int(any(count[Outcome.WRONG] for count in counts.values()) or rates.get("core", 1) < LEAST_CORE_RATE)


if __name__ == "__main__":
    sys.exit(main())
