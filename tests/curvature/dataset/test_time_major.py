"""Batches that have their samples on the second axis."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from o2grad import O2Error, O2Model
from tests.helpers.oracle import assert_exact, loop_hessian
from tests.helpers.zoo import Net


def recurrent(after=lambda output: output, **options):
    def run(m, x):
        return after(m.head(m.dropout(m.rnn(x)[0])))

    return Net(run, rnn=nn.RNN(2, 2, **options), dropout=nn.Dropout(), head=nn.Linear(2, 2))


def batches(x, y, size, axis=1):
    return list(zip(x.split(size, axis), y.split(size, axis), strict=True))


def summed(o, y):
    return (o - y).square().flatten(1).sum(1).mean()


CASES = {
    "own": (lambda o: o, summed),
    "two axes": (lambda o: o[..., 0], lambda o, y: summed(o, y[..., 0])),
    "batchmean": (lambda o: o.log_softmax(-1), nn.KLDivLoss(reduction="batchmean")),
    "flattened": (
        lambda o: o.flatten(0, 1),
        lambda o, y: F.mse_loss(o, y.flatten(0, 1), reduction="sum") / len(y),
    ),
    "flattened, mean over the samples": (
        lambda o: o.flatten(0, 1),
        lambda o, y: F.mse_loss(o, y.flatten(0, 1), reduction="sum") / y.shape[1],
    ),
}


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize(("size", "budget"), [(3, None), (1, None), (3, "20MB")])
@pytest.mark.parametrize("name", CASES)
def test_a_mean_over_only_one_of_the_axes_is_refused(name, size, budget):
    (after, criterion), (x, y) = CASES[name], torch.rand(2, 5, 6, 2)
    model = O2Model(net := recurrent(after), criterion, memory_budget=budget)
    with pytest.raises(O2Error, match="time-major"):
        model.hessian_over(batches(x, y, size))
    assert net.training
    net.eval()
    expected = loop_hessian(lambda: criterion(net(x), y), net)
    assert_exact(model.get_hessian_from_input(x, y), expected)


def test_the_remedy():
    net, (x, y) = recurrent().eval(), torch.rand(2, 3, 7, 2)
    total = O2Model(net, lambda o, y: (o - y).square().sum()).hessian_over(batches(x, y, 3))
    assert_exact((total * (1 / 3)).to_dense(), loop_hessian(lambda: summed(net(x), y), net))


@pytest.mark.parametrize(
    ("criterion", "axis"), [(nn.MSELoss(), 1), (nn.MSELoss(reduction="sum"), 1), (summed, 0)]
)
def test_other_reductions_and_batch_first_sequences_are_right(criterion, axis):
    net, (x, y) = recurrent(batch_first=not axis).eval(), torch.rand(2, 6, 6, 2)
    found = O2Model(net, criterion).hessian_over(batches(x, y, 4, axis)).to_dense()
    assert_exact(found, loop_hessian(lambda: criterion(net(x), y), net))


def test_sequences_that_end_as_they_begin_are_recognised():
    x, y = torch.rand(2, 5, 6, 2)
    x[0] = x[-1] = 0
    with pytest.raises(O2Error, match="time-major"):
        O2Model(recurrent(), summed).hessian_over(batches(x, y, 3))
