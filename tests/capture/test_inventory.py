"""A step notices each change to the net, although it keeps its list of modules and parameters."""

from types import MappingProxyType

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune

from o2grad import O2Error, O2Model
from tests.helpers.oracle import assert_exact, loop_hessian
from tests.helpers.zoo import Net, mlp


def rename(net):
    net.add_module("head", net[2])
    delattr(net, "2")


CHANGES = {
    "new layer": lambda net: net.append(nn.Linear(2, 2)),
    "other layer": lambda net: net.__setitem__(0, nn.Linear(3, 4)),
    "fewer layers": lambda net: net.__delitem__(1),
    "other parameter": lambda net: setattr(net[0], "bias", nn.Parameter(torch.randn(4))),
    "no bias": lambda net: setattr(net[0], "bias", None),
    "renamed": rename,
    "pruned": lambda net: prune.l1_unstructured(net[0], "weight", 0.5),
    "parametrized": lambda net: parametrizations.weight_norm(net[0]),
    "frozen": lambda net: net[0].requires_grad_(False),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_steps(name):
    net, x, y = mlp(nn.Tanh()), torch.randn(5, 3), torch.randn(5, 2)
    model = O2Model(net, nn.MSELoss())
    model.criterion(model(x), y).backward()
    CHANGES[name](net)
    model.criterion(model(x), y).backward()
    h = model.hessian()
    assert list(h.unflatten(h.gradient)) == [
        n for n, p in net.named_parameters() if p.requires_grad
    ]
    if name == "parametrized":  # Its double backward is wrong in PyTorch.
        assert_exact(h.to_dense(), O2Model(net, nn.MSELoss()).get_hessian_from_input(x, y))
    else:
        assert_exact(h.to_dense(), loop_hessian(lambda: F.mse_loss(net(x), y), net))


def test_a_frozen_layer_that_was_cast_still_reports_an_unwatched_backward():
    net, x, y = mlp(nn.Tanh()), torch.randn(5, 3), torch.randn(5, 2)
    net[0].requires_grad_(False)
    model = O2Model(net, nn.MSELoss())
    for dtype in (torch.float64, torch.float32):
        net.to(dtype)
        model.criterion(model(x.to(dtype)), y.to(dtype)).backward()
    net[0].requires_grad_(True)
    assert model.hessian().layers == ["2"]
    net[0](x.float()).sum().backward()
    with pytest.raises(O2Error, match="did not watch"):
        model.hessian()


def test_fast_weights_in_a_functional_call():
    net, x, y = mlp(nn.Tanh()), torch.randn(5, 3), torch.randn(5, 2)
    model = O2Model(net, nn.MSELoss())

    def output(module, prefix):
        fast = {f"{prefix}2.weight": net[2].weight.sin()}
        return torch.func.functional_call(module, fast, (x,))

    expected = loop_hessian(lambda: F.mse_loss(output(net, ""), y), net)
    for _ in range(3):
        model.criterion(output(model, "module."), y).backward()
        assert_exact(model.get_hessian(), expected)


def test_results_in_a_mapping_that_is_no_dict():
    body, x, y = mlp(nn.Tanh()), torch.randn(5, 3), torch.randn(5, 2)
    net = Net(lambda m, x: MappingProxyType({"output": m.body(x)}), body=body)
    model = O2Model(
        net, lambda found, y: MappingProxyType({"loss": F.mse_loss(found["output"], y)})
    )
    body[0].requires_grad_(False)
    expected = loop_hessian(lambda: F.mse_loss(body(x), y), body)
    (loss := model.criterion(model(x), y)["loss"]).backward()
    assert_exact(model.get_hessian(), expected)
    body.requires_grad_(True)
    with pytest.raises(O2Error, match="was frozen"):
        model.hessian(loss)
