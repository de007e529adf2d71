"""The `tgc` command of the installed package. It lies outside the package so as not to import PyTorch."""

import os
import sys
from pathlib import Path


def main() -> None:
    os.execv(Path(__file__).parent / "tgc" / "bin" / "tgc", ["tgc", *sys.argv[1:]])
