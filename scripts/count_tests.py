"""Prints the totals of JUnit reports. A report that is missing counts as one failure."""

import sys
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree


def outcome(case: ElementTree.Element) -> str:
    tags = {child.tag for child in case}
    if tags & {"failure", "error"}:
        return "failed"
    return "skipped" if "skipped" in tags else "passed"


def main() -> None:
    totals: Counter[str] = Counter()
    for report in map(Path, sys.argv[1:]):
        totals.update(map(outcome, ElementTree.parse(report).iter("testcase")) if report.exists() else ["failed"])
    print(", ".join(f"{totals[name]} {name}" for name in ("passed", "failed", "skipped")))


if __name__ == "__main__":
    main()
