"""Each experiment runs and resumes, and the notebooks run."""

import csv
import json
import re
import runpy
import sys
from pathlib import Path

import matplotlib
import pytest
import torch
from matplotlib import pyplot

from experiments import runner
from experiments.__main__ import EXPERIMENTS, main

pytestmark = pytest.mark.cpu

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"


@pytest.fixture(autouse=True)
def as_a_user_starts(tmp_path, monkeypatch):
    torch.set_default_dtype(torch.float32)
    monkeypatch.chdir(tmp_path)


def quick(name, folder, *options):
    return main([name, "--quick", "--steps", "12", "--out", folder, *options])


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_an_interrupted_run_ends_with_the_same_results(name, monkeypatch, capsys):
    assert quick(name, "whole") == 0
    assert "100%" in capsys.readouterr().err
    assert json.loads(Path("whole/settings.json").read_text())["seed"] == 0
    assert Path("whole/figure.png").read_bytes().startswith(b"\x89PNG")
    with Path("whole/results.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len({row["run"] for row in rows}) >= 3

    bar, taken = runner.trange, []

    def interrupting(*args, **options):
        for number in bar(*args, **options):
            if number == 7 and number > options["initial"]:
                raise KeyboardInterrupt
            taken.append(number)
            yield number

    monkeypatch.setattr(runner, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(runner, "trange", interrupting)
    assert quick(name, "resumed") == 130
    while status := quick(name, "resumed"):
        assert status == 130
    assert len(taken) == len(rows)
    for result in ("results.csv", "summary.json"):
        assert Path("whole", result).read_text() == Path("resumed", result).read_text()


def test_the_seed_matters_and_a_folder_keeps_its_run(capsys):
    assert quick("pruning", "a") == quick("pruning", "b", "--seed", "1") == 0
    results = Path("a/results.csv").read_text()
    assert results != Path("b/results.csv").read_text()
    assert quick("pruning", "a", "--seed", "1") == 1
    assert "seed = 0, not 1" in capsys.readouterr().err
    Path("a/checkpoints/pos.pt").write_bytes(b"half")
    assert quick("pruning", "a") == 1
    assert "pos.pt is damaged" in capsys.readouterr().err
    assert Path("a/results.csv").read_text() == results


def test_the_cnn():
    assert quick("figure2a", "cnn", "--model", "cnn", "--activation", "relu", "--steps", "4") == 0
    assert "CGD from 2" in json.loads(Path("cnn/summary.json").read_text())


@pytest.mark.parametrize(
    ("arguments", "status", "shown"),
    [
        (["--help"], 0, "figure2a"),
        (["twins", "--help"], 0, "--horizon"),
        (["gan", "--lr", "nan"], 2, "finite"),
    ],
)
def test_usage(arguments, status, shown, capsys):
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    assert stop.value.code == status and shown in "".join(capsys.readouterr())


@pytest.mark.parametrize("name", ["layer_hessians", "nested_gan", "chaos"])
def test_notebook(name):
    matplotlib.use("agg")
    cells = json.loads((NOTEBOOKS / f"{name}.ipynb").read_text())["cells"]
    namespace = {}
    for number, cell in enumerate(cells):
        if cell["cell_type"] == "code":
            exec(compile("".join(cell["source"]), f"{name}, cell {number}", "exec"), namespace)
    assert pyplot.get_fignums()
    pyplot.close("all")


@pytest.mark.parametrize("package", ["matplotlib", "sklearn"])
def test_a_missing_package_is_named(package, monkeypatch, capsys):
    for name in [name for name in sys.modules if name.startswith(("experiments", package))]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.setattr(sys, "argv", ["experiments", "pruning", "--quick"])
    with pytest.raises(SystemExit) as ended:
        runpy.run_module("experiments", run_name="__main__")
    assert ended.value.code
    assert re.search(rf"{package}.*\[demo\]", f"{ended.value.code}{capsys.readouterr().err}")
