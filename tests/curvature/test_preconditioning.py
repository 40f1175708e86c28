"""`Hessian.preconditioned`, and products from the left."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector, prune
from torch.optim import SGD, Adam, AdamW, RMSprop

from o2grad import O2Error, O2Model
from tests.helpers.oracle import assert_exact, assert_spectrum_exact, flat, loop_hessian


@pytest.fixture
def model():
    return O2Model(nn.Sequential(nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 3)), F.cross_entropy)


@pytest.fixture
def data():
    return torch.randn(4, 6), torch.randint(3, (4,))


def loss_of(model, data):
    return model.criterion(model(data[0]), data[1])


def scaled(matrix, diagonal):
    return matrix / (diagonal * diagonal[:, None]).sqrt()


def assert_reads(hessian, expected):
    assert_exact(hessian.to_dense(), expected)
    assert_exact(hessian.diagonal(), expected.diagonal())
    assert_exact(hessian @ torch.eye(len(expected)), expected)


def test_products_from_the_left(model, data):
    hessian = model.hessian(loss_of(model, data))
    expected = loop_hessian(lambda: loss_of(model, data), model)
    for v in (torch.randn(43), torch.randn(2, 43), nn.Parameter(torch.randn(43, 2)).T):
        assert_exact(v @ hessian, v.detach() @ expected)
    for v in (torch.randn(43, 2), torch.ones(()), np.ones(43), torch.full((43,), torch.nan)):
        with pytest.raises(O2Error, match="v @ h"):
            v @ hessian


@pytest.mark.parametrize("over_loader", [False, True])
def test_every_read(model, data, over_loader):
    prune.random_unstructured(model.module[2], "weight", 0.3)
    batches = list(zip(data[0].split(2), data[1].split(2), strict=True))
    plain = model.hessian_over(batches) if over_loader else model.hessian(loss_of(model, data))
    matrix, d = loop_hessian(lambda: loss_of(model, data), model), torch.rand(43) + 0.1
    hessian, expected = plain.preconditioned(given := d.clone()), scaled(matrix, d)
    given.fill_(7)
    assert_reads(hessian, expected)
    assert_spectrum_exact(hessian, expected)
    assert "generic" not in hessian.explain()
    assert_exact(hessian.output_block("0"), plain.output_block("0"))
    assert_reads(plain - hessian + plain, 2 * matrix - expected)
    assert_reads(hessian.preconditioned(1 / d), matrix)
    assert_reads(hessian.restrict("2"), expected[28:, 28:])
    part = plain.restrict("0.weight").preconditioned(d[:24])
    assert_reads(part, expected[:24, :24])

    parameters = list(model.parameters())
    gradient = flat(torch.autograd.grad(loss_of(model, data), parameters), parameters) / d.sqrt()
    outer = scaled(plain.gauss_newton() @ torch.eye(43), d)
    for either in (hessian.gauss_newton(), plain.gauss_newton().preconditioned(d)):
        assert_reads(either, outer)
        assert_exact(either.eigvalsh(), torch.linalg.eigvalsh(outer))
        assert_exact(either.gradient, gradient)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Adam, {"betas": (0.0, 0.9)}),
        (Adam, {"betas": (0.0, 0.5), "amsgrad": True, "foreach": True}),
        (AdamW, {"betas": (0.0, 0.99), "weight_decay": 0, "fused": True}),
        (RMSprop, {}),
        (RMSprop, {"centered": True, "alpha": 0.8, "foreach": True}),
    ],
)
def test_the_denominator_is_that_of_the_latest_step(model, data, kind, options):
    first, last = (list(model.module[i].parameters()) for i in (0, 2))
    optimizer = kind([{"params": last, "eps": 1e-2}, {"params": first}], lr=0.1, **options)

    def step():
        before = parameters_to_vector(model.parameters()).detach()
        optimizer.zero_grad()
        loss_of(model, data).backward()
        optimizer.step()
        return before - parameters_to_vector(model.parameters()).detach()

    moved = [step() for _ in range(4)][-1]
    plain = model.hessian()
    whole, part = plain.preconditioned(optimizer), plain.restrict("2").preconditioned(optimizer)
    step()
    expected = scaled(plain.to_dense(), 0.1 * plain.gradient / moved)
    assert_exact(whole.to_dense(), expected)
    assert_exact(part.to_dense(), expected[28:, 28:])


def test_ranks_can_tell_their_diagonals_apart(model, data):
    hessian, d = model.hessian(loss_of(model, data)), torch.rand(43) + 0.1
    first, same, other = (
        hessian.preconditioned(by)._operator.terms[0].changes for by in (d, d.clone(), d.flip(0))
    )
    assert first == same != other


def test_what_is_refused(model, data):
    loss_of(model, data).backward()
    hessian, fresh = model.hessian(), Adam(model.parameters())
    partial = Adam(model.module[0].parameters())
    partial.step()
    for by, message in [
        (torch.ones(42), r"shape \(43,\)"),
        (2.0, "not a float"),
        (torch.ones(43).index_fill(0, torch.tensor(42), 0), "positive.*'2.bias'"),
        (-torch.ones(43), "positive"),
        (torch.full((43,), torch.inf), "finite"),
        (SGD(model.parameters()), "SGD"),
        (fresh, "no step"),
        (partial, "does not have '2.weight'"),
    ]:
        with pytest.raises(O2Error, match=message):
            hessian.preconditioned(by)
    assert not fresh.state
