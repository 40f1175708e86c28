"""The routes that only float32 takes on the CPU: oneDNN's LSTM and its matrix product."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from o2grad import O2Model, internals
from o2grad.linalg import kernels
from tests.helpers.jacobians import batched_hessian
from tests.helpers.oracle import assert_exact, loop_hessian
from tests.helpers.tapes import generic_parameters
from tests.helpers.zoo import Net, bumpy, frozen, last_state, shake


def assert_float32_exact(net, x, strategies):
    expected = loop_hessian(lambda: bumpy(net(x), None), net)
    model = O2Model(copy.deepcopy(net).float(), bumpy)
    model.criterion(model(x.float()), None).backward()
    for _ in strategies:
        assert_exact(model.get_hessian().double(), expected, 1e-5)
    assert_exact(model.hessian() @ torch.eye(len(expected)).float(), expected, 1e-5)
    return model


def with_states(m, x):
    output, (h, c) = m.rnn(m.f(x), (m.h.tanh(), m.c))
    return torch.cat([output.flatten(), h.flatten(), c.flatten()])


FUSED = {
    "last state": lambda: last_state(nn.LSTM(2, 3)),
    "cell alone": lambda: Net(lambda m, x: m.rnn(x)[1][1], rnn=nn.LSTM(2, 3)),
    "two layers, both ways, no bias": lambda: Net(
        lambda m, x: m.rnn(x.transpose(0, 1))[0],
        rnn=nn.LSTM(2, 2, 2, bias=False, batch_first=True, bidirectional=True),
    ),
    "frozen but for one bias": lambda: last_state(
        frozen(nn.LSTM(2, 2), "weight_ih_l0", "weight_hh_l0", "bias_ih_l0")
    ),
    "learned states": lambda: Net(
        with_states,
        rnn=nn.LSTM(2, 2, bidirectional=True),
        **{name: nn.Parameter(torch.randn(2, 3, 2)) for name in "hc"},
        f=nn.Linear(2, 2),
    ),
}


@pytest.mark.cpu
@pytest.mark.parametrize("steps", [1, 6])
@pytest.mark.parametrize("name", FUSED)
def test_lstm_in_float32(name, steps, every_strategy):
    net, x = shake(FUSED[name]()), torch.randn(steps, 3, 2)
    turn = list(FUSED).index(name) + (steps == 1)
    model = assert_float32_exact(net, x, every_strategy(turn))
    generic = generic_parameters(bumpy(model(x.float()), None), model.module)
    assert not any(name.startswith("rnn.") for name in generic)


@pytest.mark.cpu
@pytest.mark.parametrize(("least", "turn"), [(0, 2), (math.inf, 1)], ids=["oneDNN", "BLAS"])
def test_float32_by_either_library(least, turn, tune, every_strategy, monkeypatch):
    monkeypatch.setattr(kernels, "_is_intel", lambda: False)
    tune(onednn_multiplications=least, onednn_huge_entries=least)
    net = nn.Sequential(
        *(nn.Conv2d(2, 5, 2), nn.BatchNorm2d(5), nn.ReLU(), nn.Conv2d(5, 6, 1), nn.Tanh()),
        *(nn.ConvTranspose2d(6, 5, 2, 2), nn.MaxPool2d(3, 2), nn.Conv2d(5, 2, 2, padding=1)),
        *(nn.AvgPool2d(2, 1), nn.Softmax(1), nn.Flatten(), nn.Linear(8, 3)),
    )
    assert_float32_exact(shake(net), torch.randn(3, 2, 4, 4), every_strategy(turn))


@pytest.mark.cpu
def test_intels_cpus_multiply_by_mkl(tune, monkeypatch):
    assert isinstance(torch.cpu.get_capabilities()["cpu_name"], str)  # An undocumented key
    tune(onednn_multiplications=0, onednn_huge_entries=0)
    monkeypatch.setattr(kernels, "_is_intel", kernels._is_intel.__wrapped__)
    matrix = torch.ones(2, 2, dtype=torch.float32)
    for name, is_mkl in (("Intel Xeon", True), ("AMD EPYC", not internals.has_onednn_matmul())):
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda name=name: {"cpu_name": name})
        assert (kernels.multiplier(matrix, matrix) is torch.mm) == is_mkl


def test_float32_kernels_agree_with_float64():
    net = shake(
        nn.Sequential(nn.Linear(40, 12), nn.Tanh(), nn.Linear(12, 30), nn.Tanh(), nn.Linear(30, 4))
    )
    x, y = torch.randn(70, 40), torch.randint(4, (70,))
    expected = batched_hessian(lambda: F.cross_entropy(net(x), y), net)
    actual = O2Model(net.float(), F.cross_entropy).get_hessian_from_input(x.float(), y)
    assert actual.dtype == torch.float32
    assert_exact(actual, expected, 1e-5)
