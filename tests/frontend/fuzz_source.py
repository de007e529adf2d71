"""fuzz_source.py FOLDER SECONDS: builds the libFuzzer target in the folder, seeds its corpus, and runs it."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FLAGS = "-g -O1 -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all"
LONGEST_SEED = 3000

folder, seconds = Path(sys.argv[1]).resolve(), int(sys.argv[2])
subprocess.run(
    ["cmake", "-S", ROOT, "-B", folder, "-DCMAKE_C_COMPILER=clang-22", f"-DCMAKE_C_FLAGS={FLAGS}"], check=True
)
subprocess.run(["cmake", "--build", folder, "--target", "tgc_frontend"], check=True)
parts = [ROOT / "tests/frontend/fuzz_source.c", folder / "frontend/libtgc_frontend.a", folder / "ir/libtgc_ir.a"]
flags = [*FLAGS.replace("-no-link", "").split(), "-D_GNU_SOURCE", f"-I{ROOT}"]
subprocess.run(["clang-22", *flags, *parts, "-lm", "-o", folder / "fuzz_source"], check=True)

corpus = folder / "corpus"
corpus.mkdir(exist_ok=True)
files = [*ROOT.glob("tests/**/*.tg"), *ROOT.glob("examples/**/*.tg"), *ROOT.glob("tests/*/*errors.test")]
texts = [re.sub(r"(?m)^#.*\n", "", part) for path in files for part in path.read_text().split("\n#--- ")]
for number, text in enumerate(text for text in texts if len(text) <= LONGEST_SEED):
    (corpus / f"seed{number}").write_text(re.sub(r"\A\S+\.tg\n", "", text))

prelude = "".join(path.read_text() for path in ROOT.glob("frontend/prelude/**/*.tg"))
words = {word for text in [prelude, *texts] for word in re.findall(r"\b[a-zA-Z]\w*[(=]?", re.sub("#.*", "", text))}
(folder / "words").write_text("".join(f'"{word}"\n' for word in sorted(words)))
options = [
    f"-max_total_time={seconds}",
    f"-max_len={LONGEST_SEED}",
    "-timeout=120",
    "-rss_limit_mb=4096",
    "-dict=words",
]
sys.exit(subprocess.run([folder / "fuzz_source", corpus, *options], cwd=folder, check=False).returncode)
