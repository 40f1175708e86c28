"""What a released o2grad stored still opens whole, and gives the results that it gave then.

Each folder in tests/stored is named for the commit that wrote it, and is never rewritten. The
pickles name o2grad's classes by their import paths, so those classes must stay importable there.
"""

import csv
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

from experiments.__main__ import main
from o2grad import CGD, Lyapunov, O2Model, Reshape, Residual, Spectrum

pytestmark = pytest.mark.cpu

FOLDERS = [path.parent for path in (Path(__file__).parents[1] / "stored").glob("*/expected.pt")]
X = torch.arange(20, dtype=torch.float64).sin().view(5, 2, 2)
Y = torch.arange(5) % 3


@pytest.fixture(params=FOLDERS, ids=lambda folder: folder.name)
def folder(request):
    return request.param


def test_there_are_stored_files():
    assert FOLDERS


def new_model():
    blocks = [Residual(nn.Linear(6, 6), nn.Tanh()) for _ in range(6)]
    net = nn.Sequential(Reshape(4), nn.Linear(4, 6), *blocks, nn.Linear(6, 3))
    return O2Model(net, nn.CrossEntropyLoss())


def hessian_of(model):
    model.criterion(model(X), Y).backward()
    return model.hessian()


def assert_as_stored(found, folder, key):
    expected = torch.load(folder / "expected.pt")[key]
    torch.testing.assert_close(found, expected, rtol=1e-7, atol=1e-9)


def test_a_state_dict_and_a_spectrum(folder):
    model = new_model()
    model.load_state_dict(torch.load(folder / "model-state.pt"))
    assert_as_stored(model(X), folder, "output")
    spectrum = Spectrum.load(folder / "spectrum.npz")
    assert_as_stored(spectrum.apply(lambda v: v, hessian_of(model).gradient), folder, "product")


def test_a_pickled_model(folder):
    model = torch.load(folder / "model.pickle", weights_only=False)
    h = hessian_of(model)
    assert_as_stored(h @ h.gradient, folder, "product")
    assert_as_stored(model.get_hessian_from_input(X, Y) @ h.gradient, folder, "product")
    model.clear_cache()


def test_a_pickled_recomputed_module(folder):
    lean = torch.load(folder / "recomputed.pickle", weights_only=False)
    assert "recomputed" in lean.explain()
    h = hessian_of(O2Model(lean, nn.CrossEntropyLoss()))
    assert_as_stored(h @ h.gradient, folder, "product")


@pytest.mark.parametrize(("kind", "k"), [("adam", "all"), ("adam", 3), ("cgd", 3)])
def test_a_run_resumes(folder, kind, k):
    model = new_model()
    if kind == "cgd":
        optimizer = CGD(model.parameters(), lr=0.1, momentum=0.5, k=2, prune_k="rand")
    else:
        optimizer = torch.optim.Adam(model.parameters(), 0.01, eps=1e-3)
    with Lyapunov(model, optimizer, k=k, directions=torch.eye(303, 3)) as lyapunov:
        states = torch.load(folder / f"run-{kind}-{k}.pt")
        for part, state in zip((model, optimizer, lyapunov), states, strict=True):
            part.load_state_dict(state)
        for _ in range(3):
            optimizer.zero_grad()
            h = hessian_of(model)
            optimizer.step(**({"hessian": h} if kind == "cgd" else {}))
    assert_as_stored(lyapunov.exponents(), folder, f"{kind}-{k}")


def test_a_finished_experiment_keeps_its_results(folder, tmp_path):
    torch.set_default_dtype(torch.float32)
    out = shutil.copytree(folder / "pruning-run", tmp_path / "run")
    main(["pruning", "--quick", "--out", str(out)])
    old, new = (
        list(csv.DictReader((run / "results.csv").read_text().splitlines()))
        for run in (folder / "pruning-run", out)
    )
    assert old and all(a.items() <= b.items() for a, b in zip(old, new, strict=True))
