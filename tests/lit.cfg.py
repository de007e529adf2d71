"""Configures lit for every .tg and .test file under tests/.

Parameters: -Dbuild=FOLDER names the CMake build to test, and -Dupdate=1 regenerates goldens.
"""

import os
import re
import runpy
import shutil
import sys
from pathlib import Path

import lit.formats

TESTS = Path(__file__).resolve().parent
ROOT = TESTS.parent
BUILD = Path(lit_config.params.get("build") or os.environ.get("TGC_BUILD_DIR") or ROOT / "build").resolve()
PYTHON = os.environ.get("TGC_PYTHON") or sys.executable
# Sanitizers exit with 1 by default, which `not` would take for the error that a test expects.
SANITIZER_OPTIONS = "abort_on_error=1"


def cache_entry(name):
    cache = BUILD / "CMakeCache.txt"
    if not cache.exists():
        lit_config.fatal(f"{BUILD} holds no build; run make first")
    match = re.search(rf"^{name}:\w+=(.*)$", cache.read_text(), re.MULTILINE)
    return match[1] if match else ""


def has_ptxas():
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    return shutil.which("ptxas") or any(home and Path(home, "bin/ptxas").exists() for home in homes)


config.name = "tgc"
config.test_format = lit.formats.ShTest(execute_external=False)
config.suffixes = [".tg", ".test"]
config.excludes = ["Inputs"]
config.test_source_root = str(TESTS)
config.test_exec_root = str(BUILD / "lit")

llvm_tools = cache_entry("TGC_LLVM_TOOLS") or "/usr/lib/llvm-22/bin"
config.environment["PATH"] = os.pathsep.join([str(BUILD / "bin"), llvm_tools, os.environ["PATH"]])
config.environment["TGC_CACHE_DIR"] = str(BUILD / "lit" / "cache")
config.environment["ASAN_OPTIONS"] = SANITIZER_OPTIONS
config.environment["UBSAN_OPTIONS"] = SANITIZER_OPTIONS + ":print_stacktrace=1"
for name in ("HOME", "CUDA_HOME", "CUDA_PATH", "CUDA_VISIBLE_DEVICES"):
    if name in os.environ:
        config.environment[name] = os.environ[name]

sanitized = cache_entry("TGC_SANITIZE").upper() in ("ON", "1", "TRUE", "YES")
config.substitutions += [
    ("%python", PYTHON),
    ("%root", str(ROOT)),
    ("%build", str(BUILD)),
    ("%cc", "cc -fsanitize=address,undefined" if sanitized else "cc"),
]
if lit_config.params.get("update"):
    config.substitutions.append((r"\bFileCheck\b", f"{sys.executable} {TESTS / 'update_golden.py'}"))

has_gpu = runpy.run_path(str(TESTS / "gpu_probe.py"))["has_gpu"]
features = {"gpu": has_gpu(), "ptxas": has_ptxas(), "sanitizers": sanitized}
config.available_features.update(name for name, present in features.items() if present)
