"""Stands in for FileCheck under `lit -Dupdate=1`: rewrites a golden's check lines, then checks them.

A test asks for generated checks with a last line `# GOLDEN:`, or `# GOLDEN(PREFIX):` for --check-prefix=PREFIX.
A regular expression after the colon keeps only the lines of output that match it. Other tests stay as written.
"""

import argparse
import re
import subprocess
import sys
from pathlib import Path


def pattern_for(line, path):
    """A FileCheck pattern that matches this line wherever the checkout lies."""
    line = re.sub(r"\{\{|\[\[", lambda match: "{{" + re.escape(match[0]) + "}}", line)
    return line.replace(f"{path.parent}/", "{{.*}}")


def check_lines(output, prefix, keep, path):
    checks = []
    for line in output.splitlines():
        if keep:
            if re.search(keep, line):
                checks.append(f"# {prefix}: {pattern_for(line.strip(), path)}")
        elif line.strip():
            checks.append(f"# {prefix}{'-NEXT' if checks else ''}: {pattern_for(line.rstrip(), path)}")
        elif checks:
            checks.append(f"# {prefix}-EMPTY:")
    return checks


def rewrite(path, prefix, output):
    name = r"(?:\(CHECK\))?" if prefix == "CHECK" else rf"\({re.escape(prefix)}\)"
    old_checks = rf"(?:# {re.escape(prefix)}(?:-[A-Z]+)?:.*\n?)*"
    text = path.read_text()
    golden = re.search(rf"^(# GOLDEN{name}:(.*))\n?{old_checks}", text, re.MULTILINE)
    if not golden:
        return
    lines = [golden[1], *check_lines(output, prefix, golden[2].strip(), path), ""]
    path.write_text(text[: golden.start()] + "\n".join(lines) + text[golden.end() :])


def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--check-prefix", "-check-prefix", default="CHECK")
    parser.add_argument("--input-file", "-input-file", type=Path)
    options, others = parser.parse_known_args()
    output = options.input_file.read_bytes() if options.input_file else sys.stdin.buffer.read()
    path = next(Path(argument) for argument in others if Path(argument).is_file())
    if "# GOLDEN" in path.read_text(errors="replace"):
        rewrite(path, options.check_prefix, output.decode())
    return subprocess.run(["FileCheck", *sys.argv[1:]], input=output, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
