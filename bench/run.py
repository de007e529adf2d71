"""Times tgc beside PyTorch, and checks its results. Exits with 1 if a workload fails or gives wrong values."""

import argparse
import fnmatch
import functools
import json
import os
import sys
import time
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parent.parent / "python"))

import measure
import pool
import report
import timing
import training
from published import LOSSES, PUBLISHED
from sweep import GROUPS, SWEEP
from workloads import CPU_SPEEDUPS, MODELS, WORKLOADS
from zoo import ZOO

PEERS = ("eager", *measure.INDUCTOR_MODES, "none")
ROWS = [*PUBLISHED, *LOSSES, *WORKLOADS, training.NAME]
TARGETS: dict[str, dict[str, tuple[float | None, float | None]]] = {
    "cuda": {name: (each.speedup, each.share) for name, each in measure.EVERYTHING.items()}
    | {training.NAME: (training.SPEEDUP, None)},
    "cpu": {name: (speedup, None) for name, speedup in CPU_SPEEDUPS.items()},
}
DEVICES = ("cuda", "cpu")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="names or patterns such as 'gpt2*'; commas work too")
    parser.add_argument("--sweep", action="store_true", help="the many shapes of matmul, reduction and attention")
    parser.add_argument("--zoo", action="store_true", help="more published models, which have no targets")
    parser.add_argument("--all", action="store_true", help="the workloads, the zoo and the sweep")
    parser.add_argument("--device", choices=DEVICES, default="cuda")
    parser.add_argument("--arch", help="what tgc builds for, such as sm_80; by default this machine's")
    parser.add_argument(
        "--peers", help="none, or some of eager,compiled,freezing; by default all on cuda, and eager on cpu"
    )
    parser.add_argument("--profile", action="store_true", help="also list the time of each of tgc's kernels")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write all findings here, after each workload")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="how many processes prepare")
    parser.add_argument(
        "--prepare-seconds", type=float, default=240, help="limit on building and checking one workload"
    )
    parser.add_argument("--turn-seconds", type=float, default=60, help="limit on timing one workload")
    parser.add_argument("--write-sources", type=Path, metavar="DIR", help="only write DIR/NAME.tg; needs no GPU")
    options = parser.parse_args()
    options.peers = (options.peers or ("eager,compiled,freezing" if options.device == "cuda" else "eager")).split(",")
    if not set(options.peers) <= set(PEERS):
        parser.error(f"--peers takes {', '.join(PEERS)}")
    if options.profile and options.device != "cuda":
        parser.error("--profile needs --device cuda")
    chosen = [*(ZOO if options.zoo else ()), *(SWEEP if options.sweep else ())]
    options.names = list(chosen or (CPU_SPEEDUPS if options.device == "cpu" else ROWS))
    if options.all:
        options.names = [*ROWS, *ZOO, *SWEEP]
    if options.only:
        options.names = []
        for pattern in ",".join(options.only).split(","):
            known = chosen or (ROWS if "*" in pattern else [*ROWS, *ZOO, *SWEEP])
            options.names += fnmatch.filter(known, pattern) or parser.error(f"no workload matches '{pattern}'")
    return options


def write_sources(names: list[str], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name in (name for name in names if name in measure.EVERYTHING and name not in LOSSES):
        (folder / f"{name}.tg").write_text(measure.source_text(name))


def run_all(options: argparse.Namespace) -> bool:
    # The workloads already fill the cores, and a pool of compiling processes for each would only crowd them.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    start = time.monotonic()
    settings = {"device": options.device, "peers": options.peers, "profile": options.profile, "arch": options.arch}
    jobs = {"machine": functools.partial(measure.describe_machine, device=options.device)}
    # Those that take longest to prepare go first.
    names = sorted(
        options.names, key=lambda name: (name not in [*LOSSES, training.NAME], name not in measure.WHOLE_MODELS)
    )
    jobs |= {name: functools.partial(measure.measure, name=name, **settings) for name in names}
    findings = pool.run(
        jobs, pool.Settings(options.jobs, options.prepare_seconds, options.turn_seconds, timing.is_usable)
    )
    _, machine = next(findings)
    if options.arch and "device" in machine:
        machine["device"] += f", built for {options.arch}"
    if "failure" in machine:
        sys.exit(f"cannot use the device {options.device}: {machine['failure']}")
    print(f"prepared in {time.monotonic() - start:.0f} s", file=sys.stderr)
    width = max(map(len, options.names))
    print(report.heading(machine, width), flush=True)
    rows = {}
    for name, row in findings:
        targets = TARGETS[options.device].get(name, (None, None))
        report.judge(row, *targets, machine.get("ceiling_bytes_per_us"))
        rows[name] = row
        print(report.lines(name, row, width), flush=True)
        if options.json:
            in_order = {name: rows[name] for name in options.names if name in rows}
            options.json.write_text(json.dumps({"machine": machine, "workloads": in_order}, indent=1))
    groups = {"published models": PUBLISHED, "training": LOSSES, "own models": MODELS, "zoo": ZOO}
    print(report.summaries(rows, {**groups, **GROUPS}))
    return not any(row.get("verdict") in report.FAULTS for row in rows.values())


if __name__ == "__main__":
    arguments = parse_arguments()
    if arguments.write_sources:
        write_sources(arguments.names, arguments.write_sources)
    else:
        sys.exit(0 if run_all(arguments) else 1)
