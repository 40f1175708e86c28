"""Each experiment runs and resumes, and the notebooks run."""

import copy
import csv
import json
import math
import re
import runpy
import sys
from dataclasses import replace
from pathlib import Path

import matplotlib
import pytest
import torch
import torch.nn.functional as F
from matplotlib import pyplot

from experiments import runner
from experiments.__main__ import EXPERIMENTS, main
from experiments.data import Data, Split
from experiments.runner import Settings
from experiments.subspace import Snapshots
from experiments.training import Training, classifier, minibatch
from experiments.twins import Twins
from tests.helpers.oracle import loop_hessian

pytestmark = pytest.mark.cpu

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"


@pytest.fixture(autouse=True)
def as_a_user_starts(tmp_path, monkeypatch):
    torch.set_default_dtype(torch.float32)
    monkeypatch.chdir(tmp_path)


def quick(name, folder, *options):
    options += ("--horizon", "5") if "horizon" in EXPERIMENTS[name].defaults else ()
    return main([name, "--quick", "--steps", "6", "--batch-size", "8", "--out", folder, *options])


@pytest.fixture
def skip_rendering(monkeypatch):
    """Rendering a figure takes longer than a quick run does."""
    monkeypatch.setattr(pyplot.Figure, "savefig", lambda figure, path, **_: path.touch())


def summary(folder):
    return json.loads(Path(folder, "summary.json").read_text())


def tiny(**more):
    torch.manual_seed(0)
    split = Split(torch.randn(32, 1, 16, 16), torch.randint(10, (32,)))
    return Settings("", 0, 4, 0.1, 8, 1, "", "mlp", "tanh", **more), Data(split, split)


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_an_interrupted_run_ends_with_the_same_results(name, monkeypatch, capsys, request):
    assert quick(name, "whole") == 0
    assert "100%" in capsys.readouterr().err
    assert json.loads(Path("whole/settings.json").read_text())["seed"] == 0
    assert Path("whole/figure.png").read_bytes().startswith(b"\x89PNG")
    with Path("whole/results.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert {row["step"] for row in rows} == set(map(str, range(1, 7)))
    if name == "rates":
        for row in summary("whole").values():
            assert row["top twin"] == pytest.approx(row["TangentMap"], rel=1e-3)
            assert row["random twin"] < row["top twin"]

    bar, taken = runner.trange, []

    def interrupting(*args, **options):
        for number in bar(*args, **options):
            if number == 3 and number > options["initial"]:
                raise KeyboardInterrupt
            taken.append(number)
            yield number

    request.getfixturevalue("skip_rendering")
    monkeypatch.setattr(runner, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(runner, "trange", interrupting)
    assert quick(name, "resumed") == 130
    while status := quick(name, "resumed"):
        assert status == 130
    assert len(taken) == len(rows)
    for result in ("results.csv", "summary.json"):
        assert Path("whole", result).read_text() == Path("resumed", result).read_text()


def test_the_seed_matters_and_a_folder_keeps_its_run(capsys, skip_rendering):
    assert quick("pruning", "both", "--seed", "0", "1", "--k", "2", "--steps", "4") == 0
    losses = [summary(f"both/seed{seed}")["SGD"]["final loss"] for seed in (0, 1)]
    spread = json.loads(Path("both/spread.json").read_text())
    expected = {"mean": sum(losses) / 2, "min": min(losses), "max": max(losses)}
    assert spread["SGD"]["final loss"] == expected and len(set(losses)) == 2
    assert spread["pos"]["mean pruned"]["max"] == 2

    assert quick("pruning", "a") == 0
    results = Path("a/results.csv").read_text()
    assert quick("pruning", "a", "--seed", "1") == 1
    assert "seed = 0, not 1" in capsys.readouterr().err
    Path("a/checkpoints/pos.pt").write_bytes(b"half")
    assert quick("pruning", "a") == 1
    assert "pos.pt is damaged" in capsys.readouterr().err
    assert Path("a/results.csv").read_text() == results


def test_momentum_narrows_the_chaotic_subspace():
    settings, data = tiny(momentum=0.9)
    net, (x, y) = classifier(settings), minibatch(data.train, settings, 0)
    top = torch.linalg.eigvalsh(loop_hessian(lambda: F.cross_entropy(net(x), y), net))[-1].item()
    sizes = [
        Snapshots(replace(settings, lr=share * 3.8 / top), data)._chaotic_subspace(0).shape[1]
        for share in (1e-3, 0.99, 1.01)
    ]
    assert sizes[0] == sizes[1] == sizes[2] - 1


def test_twins_get_the_same_noise_and_momentum():
    def run(**more):
        twins = Twins(
            *tiny(horizon=3, **more), {"max_chaos": torch.full((277,), 1e-30)}, prune_set="pos"
        )
        assert [twins.step(number)["max_chaos"] for number in range(3)] == [0, 0, 0]
        return tuple(twins.base.position().tolist())

    assert len({run(), run(momentum=0.9), run(noise=True), run(noise=True, noise_fac=0.5)}) == 4


def test_subspace_similarity_against_dense_hessians():
    settings, data = tiny()
    task, projectors = Snapshots(settings, data), []
    for number in range(settings.steps):
        x, y = minibatch(data.train, settings, number)
        net = copy.deepcopy(task.model.module).double()
        values, vectors = torch.linalg.eigh(
            loop_hessian(lambda net=net, x=x, y=y: F.cross_entropy(net(x.double()), y), net)
        )
        chaotic = vectors[:, (1 - settings.lr * values).abs() > 1 + 1e-9]
        projectors.append(chaotic @ chaotic.T)
        task.step(number)
    expected = [[(p * q).sum() / min(p.trace(), q.trace()) for p in projectors] for q in projectors]
    found = task.findings()["tables"]["each step's minibatch"]
    torch.testing.assert_close(found, torch.tensor(expected).float(), atol=1e-3, rtol=0)


def test_runs_that_diverge_report_nan(skip_rendering):
    assert quick("gan", "gan", "--lr", "1e18") == 0
    assert math.isnan(summary("gan")["SGD together"]["smallest resolved"])
    assert quick("pruning", "pruning", "--lr", "1e18", "--hidden", "12") == 0
    found = summary("pruning")["neg"]
    assert math.isnan(found["train accuracy"]) and 1 < found["diverged at step"] <= 6
    training = Training(*tiny())
    training.move_to(training.position() * math.nan)
    assert all(map(math.isnan, [*training.step(0).values(), *training.findings().values()]))


def test_the_cnn(skip_rendering):
    assert quick("figure2a", "cnn", "--model", "cnn", "--activation", "relu", "--steps", "4") == 0
    assert "CGD from 2" in json.loads(Path("cnn/summary.json").read_text())


@pytest.mark.parametrize(
    ("arguments", "status", "shown"),
    [
        (["--help"], 0, "figure2a"),
        (["twins", "--help"], 0, "--horizon"),
        (["gan", "--lr", "nan"], 2, "finite"),
        (["pruning", "--momentum", "1"], 2, "below 1"),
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
