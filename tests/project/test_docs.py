"""The examples in the README and the docs run, and the demo does."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.cpu

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_examples_run(page, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.set_default_dtype(torch.float32)
    exec(compile("\n".join(blocks(page, "python")), str(page), "exec"), {"__name__": "example"})
    printed = capsys.readouterr().out
    for shown in blocks(page, "text"):
        assert shown in printed or not shown.startswith("layer")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_demo(tmp_path, monkeypatch, capsys):
    picture, script = tmp_path / "hessian.png", str(ROOT / "examples/demo.py")
    options = ["--epochs", "1", "--batch", "16", "--repeats", "1", "--output", str(picture)]
    monkeypatch.setattr(sys, "argv", [script, *options])
    torch.set_default_dtype(torch.float32)
    runpy.run_path(script, run_name="__main__")
    printed = capsys.readouterr().out
    errors = [float(error) for error in re.findall(r"against autograd: (\S+)", printed)]
    assert len(errors) == 2
    assert max(errors) < 1e-5
    assert re.search(r"eigenvalues of 31 layers took [\d.]+ s\n$", printed)
    for each in (picture, tmp_path / "hessian-spectra.png"):
        assert each.read_bytes().startswith(b"\x89PNG")
