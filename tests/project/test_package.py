"""The wheel holds the whole package, and runs away from the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.cpu

ROOT = Path(__file__).parents[2]
SCRIPT = """
import sys; sys.modules["matplotlib"] = None  # It is optional.
import torch, o2grad
from o2grad.backprop.o2model import O2Model
model = O2Model(torch.nn.Linear(1, 1, bias=False), torch.nn.MSELoss())
hessian = model.get_hessian_from_input(torch.full((1, 1), 3.0), torch.ones(1, 1))
print(o2grad.__file__, hessian.item())
"""


def test_wheel(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "o2grad", source / "o2grad")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = f"from setuptools import build_meta; build_meta.build_wheel({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    assert (site / "o2grad/py.typed").exists()
    modules = [{p.relative_to(root) for p in root.glob("o2grad/**/*.py")} for root in (site, ROOT)]
    assert modules[0] == modules[1]

    environment = os.environ | {"PYTHONPATH": str(site)}
    printed = subprocess.check_output(
        [sys.executable, "-c", SCRIPT], cwd=tmp_path, env=environment, text=True
    )
    assert printed.split() == [str(site / "o2grad/__init__.py"), "18.0"]
