"""`per_batch`: a batch in pieces, where that is exact."""

import re

import numpy as np
import pytest
import torch
from torch import nn

from o2grad import O2Error, O2Model
from tests.helpers import zoo
from tests.helpers.oracle import assert_exact, loop_hessian
from tests.helpers.zoo import SOUND

pytestmark = pytest.mark.cpu


MSE = nn.MSELoss()


@pytest.mark.parametrize(
    "name",
    [name for name in SOUND if not re.search("train|dice|lstm", name)],
)
def test_per_batch(name):
    net, criterion, inputs, target = zoo.CASES[name]()
    found = O2Model(net, criterion).get_hessian_from_input(inputs, target, per_batch=True)
    assert_exact(found, zoo.reference(name))


def test_per_batch_never_sees_the_whole_batch():
    net, x, y = zoo.mlp(), torch.randn(100, 3), torch.randn(100, 2)
    expected, sizes = loop_hessian(lambda: MSE(net(x), y), net), []
    net.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    blocks = O2Model(net, MSE).get_hessian_from_input_as_dict(x, y, per_batch=True)
    assert_exact(blocks["0"]["2"], expected[:16, 16:])
    assert max(sizes) <= 32


def silent_batch_norm():
    """Its outputs do not show that samples interact, but its Hessian does."""
    norm = nn.BatchNorm1d(4)
    norm.weight.data.zero_()
    return zoo.regression(zoo.mlp(zoo.Net(lambda m, h: h + m.norm(h), norm=norm)))


@pytest.mark.parametrize(
    "case",
    ["batchnorm_train", "dropout_train", "dice_loss", "lstm_sequence_first", silent_batch_norm],
)
def test_per_batch_raises_if_samples_interact(case):
    net, criterion, inputs, target = zoo.CASES.get(case, case)()
    with pytest.raises(O2Error, match="per_batch=True cannot split"):
        O2Model(net, criterion).get_hessian_from_input(inputs, target, per_batch=True)


def with_capacity(_, h):
    """Only the first four rows, or the first half if that is more, get through."""
    return h * (torch.arange(len(h)) < max(4, len(h) // 2)).unsqueeze(1)


LARGER_ONLY = {
    "capacity": (with_capacity, MSE),
    "numpy": (lambda _, h: h * (1 + (np.random.rand() < 0.1)), MSE),
    "hardest": (
        lambda _, h: h,
        lambda o, y: (o - y).square().sum(1).topk(min(len(y), 9))[0].mean(),
    ),
}


@pytest.mark.parametrize("name", LARGER_ONLY)
def test_what_four_samples_may_not_show(name):
    (middle, criterion), x, y = LARGER_ONLY[name], torch.randn(60, 3), torch.randn(60, 2)
    net = zoo.mlp(zoo.Net(middle), nn.Tanh())
    np.random.seed(9)
    found = O2Model(net, criterion, memory_budget="9MB").get_hessian_from_input(x, y)
    assert_exact(found, loop_hessian(lambda: criterion(net(x), y), net))
    with pytest.raises(O2Error, match=r"split|sum or a mean"):
        O2Model(net, criterion).get_hessian_from_input(x, y, per_batch=True)
