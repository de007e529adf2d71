"""The page of `tgc dump --format html`, in a real browser."""

import html
import json
import re
import shutil
from pathlib import Path

import pytest
from numeric.program import command

GPT2 = Path(__file__).resolve().parents[2] / "examples" / "gpt2" / "gpt2.tg"
BROWSER = shutil.which("chromium") or shutil.which("google-chrome")

pytestmark = pytest.mark.skipif(not BROWSER, reason="needs Chromium")

CLICK = """
<script>
[...document.querySelectorAll("#%s .listing div")].find(line => line.textContent.includes(%s)).click();
const litText = pane => [...pane.querySelectorAll(".lit")].map(block => block.textContent).join("");
const found = [...document.querySelectorAll("section")].map(pane => [pane.id, litText(pane)]);
document.body.textContent = JSON.stringify({...Object.fromEntries(found), title: document.title});
</script>
"""


def lit_after_click(folder, page, pane, text):
    path = folder / "page.html"
    path.write_text(page + CLICK % (pane, json.dumps(text)))
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking", "--dump-dom"]
    document = command(BROWSER, *flags, f"--user-data-dir={folder / 'profile'}", path.as_uri())
    return json.loads(html.unescape(re.search(r"<body>(.*)</body>", document, re.DOTALL)[1]))


def test_a_click_lights_up_what_a_line_became(tmp_path):
    page = command("tgc", "dump", GPT2, "--format", "html", "-D", "LAYERS=2", "-D", "DTYPE=bf16")
    lit = lit_after_click(tmp_path, page, "source", "layer_norm(x")
    assert lit["source"].strip() == "return layer_norm(x, [D], p.weight, p.bias)"
    assert [line.count("aten.layer_norm(") for line in lit["aten"].splitlines()] == [1] * 5
    for stage in {"core", "prims", "fused", "plan", "llvm", "ptx"} & lit.keys():
        assert "rsqrt" in lit[stage] or "native_layer_norm" in lit[stage] or "sqrt" in lit[stage], stage
        assert not re.search("matmul|wgmma", lit[stage]), stage


def test_names_and_text_stay_text(tmp_path):
    source = tmp_path / '"><img src=x>&amp;.tg'
    line = "return -x  # </pre></script><script>document.title = 1</script> &lt;"
    source.write_text(f"\nexport def f(x: f32[3]) {{\n{line}\n}}\n")
    page = command("tgc", "dump", source, "--format", "html", "--target", "cpu")
    lit = lit_after_click(tmp_path, page, "aten", "aten.neg")
    assert lit["source"] == line + "\n"
    assert lit["title"] == f"{source.name} - tgc"
