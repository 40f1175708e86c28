import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from o2grad import O2Error, O2Model, influence
from o2grad.inference import influence as module
from tests.curvature.test_fisher import dense
from tests.curvature.test_sample_gradients import gradients_of
from tests.helpers import zoo
from tests.helpers.oracle import assert_exact
from tests.inference.test_posterior import STRUCTURES, classifier


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("structure", STRUCTURES)
def test_against_dense_matrices(structure, reduction, monkeypatch):
    monkeypatch.setattr(module, "_SOLVED_BYTES", 3 * 67 * 8)
    model, x, y, batches = classifier(reduction)
    h = O2Model(model.module, nn.CrossEntropyLoss()).hessian_over([(x, y)]).gauss_newton()
    matrix = {
        "kronecker": dense(h.kronecker()),
        "diagonal": h.diagonal().diag(),
        "full": h.to_dense(),
    }
    rows = gradients_of(F.cross_entropy(model(x), y, reduction="none"), model)
    expected = rows @ torch.linalg.solve(matrix[structure] + 0.1 * torch.eye(67), rows.T)
    options = {"damping": 0.1, "structure": structure}
    assert_exact(influence(model, batches, **options), expected.diagonal())
    assert_exact(influence(model, batches, batches[:2], **options), expected[:10])


def test_a_penalty_is_part_of_each_own_loss():
    net, criterion, (x,), y = zoo.penalty_in_loss()
    model = O2Model(net, criterion)
    rows = gradients_of([criterion(net(a), b) for a, b in zip(x, y, strict=True)], net)
    expected = rows @ model.hessian_over([(x, y)]).kronecker().solve(rows.T, 0.1)
    assert_exact(influence(model, (x, y), damping=0.1), expected.diagonal())
    assert_exact(influence(model, (x, y), (x, y), damping=0.1), expected)


def test_against_retraining_without_a_sample():
    x, decay = torch.randn(1001, 4), 0.05
    y = (x[:, :3] + torch.randn(1001, 3)).argmax(1)
    model = O2Model(net := nn.Linear(4, 3), nn.CrossEntropyLoss())

    def test_loss_after_training(weights):
        def closure():
            optimizer.zero_grad()
            loss = F.cross_entropy(net(x[1:]), y[1:], reduction="none") @ weights / 1000
            (loss := loss + decay / 2 * sum(p.square().sum() for p in net.parameters())).backward()
            return loss

        tolerances = {"tolerance_grad": 1e-10, "tolerance_change": 0}
        (optimizer := torch.optim.LBFGS(net.parameters(), max_iter=50, **tolerances)).step(closure)
        return F.cross_entropy(net(x[:1]), y[:1]).item()

    before = test_loss_after_training(torch.ones(1000))
    scores = influence(model, (x[1:], y[1:]), (x[:1], y[:1]), damping=decay, structure="full")[0]
    for index in (scores.argmax(), scores.argmin()):
        change = test_loss_after_training((torch.arange(1000) != index).double()) - before
        assert change == pytest.approx(scores[index].item() / 1000, rel=0.05)


def test_bad_input():
    model, x, y, batches = classifier()
    with pytest.raises(O2Error, match="shuffle=False"):
        influence(model, DataLoader(TensorDataset(x, y), 4, shuffle=True), damping=1)
    with pytest.raises(O2Error, match="above zero"):
        influence(model, batches, damping=0)


@pytest.mark.parametrize("tests", [1, 30])
def test_pairs_are_the_same_whichever_side_changes_its_basis(tests):
    """Few test samples are taken back from the eigenbasis; with many, the others go there."""
    net = nn.Sequential(nn.Linear(20, 30), nn.Tanh(), nn.Linear(30, 4))
    model, x, y = O2Model(net, nn.CrossEntropyLoss()), torch.randn(30, 20), torch.randint(4, (30,))
    parameters, losses = list(net.parameters()), nn.CrossEntropyLoss(reduction="none")(net(x), y)
    rows = [torch.autograd.grad(loss, parameters, retain_graph=True) for loss in losses]
    rows = torch.stack([torch.cat([part.flatten() for part in row]) for row in rows])
    identity = torch.eye(rows.shape[1])
    damped = model.hessian_over([(x, y)]).kronecker() @ identity + 0.1 * identity
    found = influence(model, (x, y), (x[:tests], y[:tests]), damping=0.1)
    assert_exact(found, rows[:tests] @ torch.linalg.solve(damped, rows.T))


def test_a_loader_of_ready_batches_must_not_shuffle_them():
    batches = [(torch.randn(2, 3), torch.randn(2, 1))] * 2
    loader = torch.utils.data.DataLoader(batches, batch_size=None, shuffle=True)
    with pytest.raises(O2Error, match="shuffles"):
        influence(O2Model(nn.Linear(3, 1), nn.MSELoss()), loader, damping=1)
