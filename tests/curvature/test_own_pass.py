"""The reads that make their own forward pass all treat a model and a batch alike."""

import torch
import torch.nn.functional as F
from torch import nn

from o2grad import O2Model
from tests.helpers.oracle import assert_exact, loop_hessian, watched


def test_from_input_undoes_what_the_forward_pass_does_to_parameters():
    table = nn.Embedding(4, 3, max_norm=0.1)
    before = table.weight.detach().clone()
    O2Model(table, nn.MSELoss()).get_hessian_from_input(torch.arange(4), torch.ones(4, 3))
    assert torch.equal(table.weight, before)


def test_a_dictionary_whose_key_is_the_name_of_the_first_argument():
    class Takes(nn.Linear):
        def forward(self, x, scale=1.0):
            return scale * super().forward(x["x"]).sin()

    net, batch, y = Takes(3, 2), {"x": torch.randn(4, 3)}, torch.randn(4, 2)
    model, expected = watched(net, nn.MSELoss(), batch, y)
    assert_exact(model.get_hessian_from_input(batch, y), expected)


def test_a_mapping_still_goes_whole_to_a_net_that_takes_one():
    class Whole(nn.Linear):
        def forward(self, x):
            return super().forward(x["x"])

    net, x, y = Whole(2, 1), {"x": torch.randn(3, 2)}, torch.randn(3, 1)
    expected = loop_hessian(lambda: F.mse_loss(net(x), y), net)
    assert_exact(O2Model(net, F.mse_loss).hessian_over([(x, y)]).to_dense(), expected)
