"""`explain` for each read. benchmarks/layers.py compares its seconds with the clock."""

import re

import pytest
import torch
from torch import nn

from benchmarks.real_size import GPT, resnet
from o2grad import O2Error, O2Model
from o2grad.backprop.sweep import Sweep
from o2grad.curvature import explain
from o2grad.timing import pace
from tests.helpers import zoo
from tests.helpers.oracle import assert_exact

CE = nn.CrossEntropyLoss()


@pytest.fixture(autouse=True)
def steady_machine(monkeypatch):
    monkeypatch.setattr(pace, "_rate", lambda *_: pace._USUAL_RATE)


def hessian_of(net, x, y):
    model = O2Model(net, CE)
    return model.hessian(model.criterion(model(x), y))


def seconds(text):
    return float(re.search(r"about ([\d,.]+) seconds", text.splitlines()[-1])[1].replace(",", ""))


def row(text, name):
    return next(line for line in text.splitlines() if line.startswith(name + " "))


@pytest.fixture
def sweeps(monkeypatch):
    """The sweeps that have run."""
    found, run = [], Sweep.run

    def recording(self, *arguments, **options):
        found.append(self)
        return run(self, *arguments, **options)

    monkeypatch.setattr(Sweep, "run", recording)
    return found


@pytest.mark.parametrize("name", zoo.SOUND[::4])
def test_every_read_is_explained_and_stays_exact(name):
    hessian = zoo.after_backward(name)[0].hessian()
    for read in explain.READS:
        text = hessian.explain(read)
        assert seconds(text) < 10 and "peak memory" in text and "slow" not in text
    assert_exact(hessian.to_dense(), zoo.reference(name))


def test_an_unknown_read_is_refused():
    with pytest.raises(O2Error, match="eigvalsh"):
        hessian_of(zoo.mlp(), torch.randn(2, 3), torch.tensor([0, 1])).explain("eigenvalues")


def test_a_large_net_is_explained_without_a_sweep(sweeps):
    x, y = torch.randn(8, 3, 32, 32), torch.arange(8)
    hessian = hessian_of(resnet([16, 32, 64], 1), x, y)
    dense, own, whole = map(hessian.explain, ["to_dense", "by_layer", "eigvalsh"])
    assert "slow, per parameter" in row(dense, "3.body.0") and "h.top(k)" in dense
    assert "fast, at the curvature" in row(own, "3.body.0") and "h.top(k)" not in own
    assert row(own, "total").split()[2] == "10" and seconds(dense) > 100 * seconds(own)
    assert "would be refused" in whole
    assert "80 × 80 Gram matrix" in hessian.gauss_newton().explain("eigh")
    assert not sweeps


def test_a_dear_probe_is_guessed_for_the_forecast_alone(sweeps, tune):
    net = GPT(words=5, width=4, layers=1, context=3, heads=2)
    hessian = hessian_of(net, torch.randint(5, (6, 3)), torch.randint(5, (18,)))
    tune(output_seeds=True, forecast_dry_run_cost=0)
    tested = hessian.explain()
    assert sweeps and "per sample" in tested
    sweeps.clear()
    tune(forecast_probe_cost=0)
    assert row(hessian.explain(), "layers.0.qkv") == row(tested, "layers.0.qkv") and not sweeps


def test_a_wrong_guess_never_reaches_a_read(tune):
    class Mixing(nn.Module):
        def forward(self, x):
            return (x + x.roll(1, 0)).tanh()

    net = nn.Sequential(nn.Linear(3, 4), Mixing(), nn.Linear(4, 2))
    hessian = hessian_of(net, torch.randn(5, 3), torch.randint(2, (5,)))
    expected = hessian @ torch.eye(hessian.shape[0])
    tune(output_seeds=True, forecast_probe_cost=0)
    assert "per sample" in row(hessian.explain(), "0")
    assert_exact(hessian.to_dense(), expected)
    assert_exact(hessian.diagonal(), expected.diagonal())


def test_a_loader_is_judged_by_its_first_batch():
    net, calls = nn.Sequential(nn.Linear(40, 30), nn.ReLU(), nn.Linear(30, 2)), []
    batch = torch.randn(2, 40), torch.tensor([0, 1])
    hessian = O2Model(net, CE).hessian_over([batch] * 9)
    net.register_forward_hook(lambda *_: calls.append(1))
    assert row(hessian.explain(), "total").split()[2] == str(9 * (30 + 2))
    assert len(calls) == 1
    assert f"{hessian._exact.rank:,} × " in hessian.explain("eigh")


@pytest.mark.parametrize("case", ["apart", "batch norm", "contrastive"])
def test_the_seeds_of_a_frame_are_those_that_it_takes(case, tune):
    tune(curvature_seeds=True)
    net = resnet([3], 1).train(case == "batch norm")
    criterion = (lambda out, y: CE(out @ out.T, y)) if case == "contrastive" else CE
    model = O2Model(net, criterion)
    loss = model.criterion(model(torch.randn(4, 3, 4, 4)), torch.arange(4))
    part = model.hessian(loss).gauss_newton()
    seeds = int(row(part.explain("eigh"), "the").split()[-2])
    assert (seeds == 10) == (case == "apart")
    samples = {len(rows.left) for rows, _, _ in part.eigh()._basis.placed()}
    assert samples == {part._exact.frames.plan.rank // seeds}


def test_a_layer_knows_of_the_passes_that_it_shares(tune):
    tune(curvature_seeds=True)
    layers = hessian_of(resnet([3], 1), torch.randn(4, 3, 4, 4), torch.arange(4)).by_layer()
    assert row(layers["0"].explain("trace"), "total").split()[2] == "10"
    layers["1"].eigvalsh()
    assert row(layers["0"].explain("trace"), "total").split()[2] == "0"
