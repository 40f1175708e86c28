"""A read's own pass is in full precision, even if the net switches autocast on itself."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from o2grad import O2Model
from o2grad.state.autocast import autocast_ignored
from tests.curvature.test_own_pass import READS, read
from tests.helpers import zoo
from tests.helpers.oracle import assert_exact, loop_hessian

pytestmark = pytest.mark.cpu

MSE = nn.MSELoss()


@torch.autocast("cpu")
def mixed(m, x):
    # The first product has no graph, so its rounding would go unnoticed.
    return m.body(x @ x.new_ones(3, 3).triu()).float()


@pytest.mark.parametrize("name", READS)
@pytest.mark.parametrize("run", [mixed, lambda m, x: checkpoint(mixed, m, x, use_reentrant=False)])
def test_an_autocast_within_forward(name, run):
    net, x, y = zoo.Net(run, body=zoo.mlp()).float(), torch.randn(6, 3), torch.randn(6, 2)
    wide, enter = copy.deepcopy(net.body).double(), torch.autocast.__enter__
    expected = loop_hessian(lambda: MSE(wide(x.cumsum(1)), y), wide)
    assert_exact(read(name, net, MSE, x.float(), y.float()).double(), expected, 1e-5)
    assert torch.autocast.__enter__ is enter


def test_other_threads_keep_their_autocast():
    @torch.autocast("cpu")
    def dtype():
        return (torch.eye(2).float() @ torch.eye(2).float()).dtype

    with autocast_ignored(), ThreadPoolExecutor() as pool:
        assert (dtype(), pool.submit(dtype).result()) == (torch.float32, torch.bfloat16)
    assert dtype() == torch.bfloat16


def test_a_frozen_part_in_half_precision_keeps_its_autocast():
    stem, head = nn.Linear(3, 3).bfloat16().requires_grad_(False), zoo.mlp().float()
    features = torch.autocast("cpu")(lambda x: stem(x).float())
    net = zoo.Net(lambda m, x: m.head(features(x)), stem=stem, head=head)
    x, y = torch.randn(6, 3).float(), torch.randn(6, 2).float()
    expected = loop_hessian(lambda: MSE(net(x), y), head)
    assert_exact(O2Model(net, MSE).get_hessian_from_input(x, y), expected, 1e-5)
