"""Hessians through other models."""

import pytest
import torch
from torch import nn

from o2grad import O2Error, O2Model, Reshape
from tests.helpers.oracle import assert_exact, loop_hessian, paths

BCE = nn.BCELoss()


def generator(noise=3, hidden=4, pixels=6):
    layers = Reshape(noise), nn.Linear(noise, hidden), nn.ReLU(), nn.Linear(hidden, pixels)
    return O2Model(nn.Sequential(*layers), nn.MSELoss())


def discriminator(pixels=6, hidden=5):
    layers = (
        Reshape(pixels),
        nn.Linear(pixels, hidden),
        nn.ReLU(),
        nn.Linear(hidden, 1),
        nn.Sigmoid(),
    )
    return O2Model(nn.Sequential(*layers), nn.BCELoss())


@pytest.fixture
def gan():
    return generator(), discriminator(), torch.randn(8, 3), torch.randn(8, 6), torch.ones(8, 1)


def test_full_size_generator_through_its_discriminator():
    G, D = generator(30, 50, 256).float(), discriminator(256, 30).float()
    z, y = torch.randn(32, 30).float(), torch.ones(32, 1).float()
    G.criterion(D(G(z)), y).backward()
    hessian = G.get_hessian()
    assert set(paths(G).values()) == {"fast, per sample"}

    parameters = list(G.double().parameters())
    loss = nn.functional.mse_loss(D.double()(G(z.double())), y.double())
    gradient = torch.cat(
        [g.flatten() for g in torch.autograd.grad(loss, parameters, create_graph=True)]
    )
    rows = torch.arange(0, len(gradient), 97)
    products = [torch.autograd.grad(gradient[row], parameters, retain_graph=True) for row in rows]
    expected = torch.stack([torch.cat([p.flatten() for p in product]) for product in products])
    assert_exact(hessian[rows], expected, 1e-5)


@pytest.mark.parametrize("plain", [False, True])
def test_generator_through_discriminator(gan, plain):
    G, D, z, _, ones = gan
    D = D.module if plain else D
    expected = loop_hessian(lambda: (D(G(z)) - ones).square().mean(), G)
    G.criterion(D(G(z)), ones).backward()
    assert_exact(G.get_hessian(), expected)


def test_plain_discriminator_with_fused_attention(gan):
    G, _, z, _, ones = gan
    block = nn.TransformerEncoderLayer(2, 1, 4, 0.0, batch_first=True)
    D = nn.Sequential(Reshape(3, 2), block, Reshape(6), nn.Linear(6, 1))
    expected = loop_hessian(lambda: (D(G(z)) - ones).square().mean(), G)
    G.criterion(D(G(z)), ones).backward()
    assert_exact(G.get_hessian(), expected)


def test_real_and_detached_fake(gan):
    G, D, z, x, ones = gan
    fake = G(z).detach()
    expected = loop_hessian(lambda: BCE(D(x), ones) + BCE(D(fake), 0 * ones), D)
    (D.criterion(D(x), ones) + D.criterion(D(fake), 0 * ones)).backward()
    assert_exact(D.get_hessian(), expected)

    D.criterion(D(x), ones).backward()
    first = D.hessian()
    D.criterion(D(fake), 0 * ones).backward()
    assert_exact((first + D.hessian()).to_dense(), expected)
    assert_exact(D.get_hessian(), loop_hessian(lambda: BCE(D(fake), 0 * ones), D))


def test_a_whole_round_of_training(gan):
    G, D, z, x, ones = gan
    steps = [torch.optim.Adam(model.parameters(), 0.1, fused=True) for model in (G, D)]
    own = loop_hessian(lambda: BCE(D(x), ones), D)
    D.criterion(D(x), ones).backward()
    steps[1].step()
    by_g, by_d = (loop_hessian(lambda: (D(G(z)) - ones).square().mean(), m) for m in (G, D))
    loss = G.criterion(D(G(z)), ones)
    loss.backward()
    for optimizer in steps:
        optimizer.step()
    assert_exact(G.get_hessian(), by_g)
    assert_exact(D.hessian(loss).to_dense(), by_d)
    assert_exact(D.get_hessian(), own)


@pytest.mark.parametrize("how", ["retain_graph", "inputs"])
def test_two_backwards_share_the_generators_graph(gan, how):
    G, D, z, _, ones = gan
    by_d = loop_hessian(lambda: BCE(D(G(z)), 0 * ones), D)
    by_g = loop_hessian(lambda: (D(G(z)) - ones).square().mean(), G)
    fake = G(z)
    options = {"retain_graph": True} if how == "retain_graph" else {"inputs": list(D.parameters())}
    D.criterion(D(fake), 0 * ones).backward(**options)
    assert_exact(D.get_hessian(), by_d)
    D.clear_cache()
    G.criterion(D(fake), ones).backward()
    assert_exact(G.get_hessian(), by_g)


def test_discriminator_frozen_for_the_generators_step(gan):
    G, D, z, x, ones = gan
    own = loop_hessian(lambda: BCE(D(x), ones), D)
    by_g = loop_hessian(lambda: (D(G(z)) - ones).square().mean(), G)
    D.criterion(D(x), ones).backward()
    D.requires_grad_(False)
    G.criterion(D(G(z)), ones).backward()
    assert_exact(D.get_hessian(), own)
    D.requires_grad_(True)
    assert_exact(G.get_hessian(), by_g)


def test_three_models_deep(gan):
    G, D, z, _, ones = gan
    middle = O2Model(nn.Sequential(nn.Linear(6, 6), nn.Tanh()))
    expected = [
        loop_hessian(lambda: (D(middle(G(z))) - ones).square().mean(), m) for m in (G, middle, D)
    ]
    loss = G.criterion(D(middle(G(z))), ones)
    loss.backward()
    assert_exact(G.get_hessian(), expected[0])
    assert_exact(middle.hessian(loss).to_dense(), expected[1])
    assert_exact(D.hessian(loss).to_dense(), expected[2])
    with pytest.raises(O2Error, match="no watched backward"):
        D.get_hessian()


def test_joint_model_has_cross_blocks(gan):
    G, D, z, _, ones = gan
    joint = O2Model(nn.Sequential(G, D), BCE)
    expected = loop_hessian(lambda: BCE(D(G(z)), ones), joint)
    joint.criterion(joint(z), ones).backward()
    size = sum(p.numel() for p in G.parameters())
    assert_exact(joint.get_hessian(), expected)
    assert_exact(joint.hessian().block("0", "1"), expected[:size, size:])


def test_gradient_penalty(gan):
    _, D, _, x, ones = gan

    def loss(criterion):
        point = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(D(point).sum(), point, create_graph=True)
        return criterion(D(x), ones) + (slope.square().sum(1) - 1).square().mean()

    expected = loop_hessian(lambda: loss(BCE), D)
    loss(D.criterion).backward()
    assert_exact(D.get_hessian(), expected)


def test_gradient_penalty_of_a_sample_whose_units_are_all_dead(gan):
    _, D, _, x, _ = gan
    x[0] = -torch.linalg.pinv(D.module[1].weight.detach()) @ torch.full((5,), 9.0)

    def loss(skip_dead):
        (slope,) = torch.autograd.grad(D(x.requires_grad_()).sum(), x, create_graph=True)
        assert not slope[0].any()
        return ((slope[slope.any(1)] if skip_dead else slope).norm(dim=1) - 1).square().sum()

    # Such a sample adds a constant to the loss, and NaN to autograd's Hessian.
    assert_exact(D.hessian(loss(False)).to_dense(), loop_hessian(lambda: loss(True), D))


@pytest.mark.parametrize("length", [lambda g: g.norm(dim=1), lambda g: g.square().sum(1).sqrt()])
@pytest.mark.parametrize("activation", [nn.ReLU, nn.ReLU6])
@pytest.mark.parametrize("dead_layer", [0, 2])
def test_gradient_penalty_behind_either_dead_layer(dead_layer, activation, length):
    layers = nn.Linear(3, 3), activation(), nn.Linear(3, 3), activation(), nn.Linear(3, 1)
    net, x = nn.Sequential(*layers, nn.Tanh()), torch.rand(4, 3) + 1
    for parameter in net[:3].parameters():
        parameter.data.uniform_(0.1, 0.3)
    net[dead_layer].bias.data.fill_(-0.25)
    x[0] = -9 if dead_layer == 0 else -0.1

    def loss(x):
        (slope,) = torch.autograd.grad(net(x.requires_grad_()).sum(), x, create_graph=True)
        assert slope.any(1).sum() == 3
        return (length(slope) - 1).square().sum()

    assert_exact(O2Model(net).hessian(loss(x)).to_dense(), loop_hessian(lambda: loss(x[1:]), net))
