"""A user's own layer on the fast path."""

import pytest
import torch
from torch import nn

from o2grad import O2Error, O2Model, O2Module
from tests.helpers.oracle import assert_every_read_exact, assert_exact, paths, watched


class Fourier(nn.Module):
    """Mixes the sines and cosines of its input channels, position by position."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.shift = nn.Parameter(torch.randn(outputs))
        self.kernel = nn.Parameter(torch.randn(2 * inputs, outputs))

    def forward(self, signal):
        features = torch.cat([signal.sin(), signal.cos()], 1).mT
        columns = [
            features @ column + shift
            for column, shift in zip(self.kernel.T, self.shift, strict=True)
        ]
        return torch.stack(columns, 1)


class O2Fourier(O2Module):
    def weight(self):
        return self.layer.kernel.T

    def bias(self):
        return self.layer.shift

    def unfold(self, input):
        return torch.cat([input.sin(), input.cos()], 1).mT

    def fold(self, rows, shape):
        return rows.mT


def case(**options):
    twice = Fourier(3, 3)
    net = nn.Sequential(
        Fourier(2, 3), twice, twice, nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(6, 2)
    )
    return watched(net, nn.MSELoss(), torch.randn(5, 2, 2), torch.randn(5, 2), **options)


def test_a_declaration_moves_the_layer_to_the_fast_path(every_strategy):
    model, expected = case()
    assert "generic" in paths(model)["0"]
    assert_every_read_exact(model, expected)

    model, expected = case(custom_layers={Fourier: O2Fourier})
    assert not any("generic" in path for path in paths(model).values())
    for parameter in model.parameters():
        parameter.data.add_(1)
    for _ in every_strategy():
        assert_every_read_exact(model, expected)


def test_the_defaults_describe_a_linear_layer():
    net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2, bias=False))
    x, y = torch.randn(5, 2, 3), torch.randn(5, 2, 2)
    model, expected = watched(net, nn.MSELoss(), x, y, custom_layers={nn.Linear: O2Module})
    assert_exact(model.get_hessian(), expected)
    assert not any(module._forward_hooks for module in net.modules())


@pytest.mark.parametrize(
    ("method", "wrong"),
    [
        ("bias", lambda self: None),
        ("weight", lambda self: self.layer.kernel),
        ("fold", lambda self, rows, shape: rows),
        ("unfold", lambda self, input: torch.cat([input.cos(), input.sin()], 1).mT),
    ],
)
def test_a_wrong_declaration_is_refused(method, wrong):
    model, _ = case(custom_layers={Fourier: type("Wrong", (O2Fourier,), {method: wrong})})
    with pytest.raises(O2Error, match="Wrong does not describe Fourier"):
        model.get_hessian()


def test_a_layer_with_two_inputs_is_refused():
    model = O2Model(nn.Bilinear(2, 2, 2), custom_layers={nn.Bilinear: O2Module})
    with pytest.raises(O2Error, match="first tensor argument"):
        model(torch.ones(1, 2), torch.ones(1, 2, requires_grad=True))
