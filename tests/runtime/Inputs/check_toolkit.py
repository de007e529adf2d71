"""check_toolkit.py ROOT SCRATCH: compares runtime/cuda/driver.h with cuda.h, and assembles the runtime's PTX."""

import ast
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

root, scratch = Path(sys.argv[1]), Path(sys.argv[2])
homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
ptxas = shutil.which("ptxas", path=os.pathsep.join([*(f"{home}/bin" for home in homes if home), os.environ["PATH"]]))
include = Path(ptxas).resolve().parent.parent / "include"
subprocess.run(["cc", "-fsyntax-only", f"-I{root}", f"-I{include}", Path(__file__).with_name("layouts.c")], check=True)

for name in ("gather", "control"):
    literals = re.findall(r'^    (".*");?$', (root / f"runtime/cuda/{name}.c").read_text(), re.MULTILINE)
    scratch.write_text("".join(map(ast.literal_eval, literals)))
    assert ".entry" in scratch.read_text()
    subprocess.run([ptxas, "-arch=sm_90", "-o", f"{scratch}.cubin", scratch], check=True)
