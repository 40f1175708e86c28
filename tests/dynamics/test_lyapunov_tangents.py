"""Tangent maps against finite differences of whole training runs."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW, lr_scheduler

from o2grad import CGD, Lyapunov, O2Model
from tests.helpers import zoo
from tests.helpers.dynamics import (
    Point,
    classifier,
    descend,
    loss_at,
    run_jacobian,
    tangent_map,
    train,
)
from tests.helpers.oracle import assert_exact
from tests.helpers.zoo import SOUND


def assert_followed(build, loop, tolerance=1e-7):
    expected = run_jacobian(build, loop)
    models, optimizers = build()
    start = torch.linalg.qr(torch.randn(len(expected), 3)).Q
    whole = Lyapunov(models, optimizers, k="all")
    rates = Lyapunov(models, optimizers, k=3, directions=start)
    loop(*models, *optimizers)
    assert_exact(tangent_map(whole), expected, tolerance)
    q, r = torch.linalg.qr(expected @ start)
    gains, order = r.diagonal().abs().sort(descending=True)
    assert_exact((rates.exponents() * rates.steps).exp(), gains, tolerance)
    assert_exact((rates.directions("now").T @ q[:, order]).abs(), torch.eye(3), 100 * tolerance)
    assert_exact(rates.directions("start"), start[:, order])


def single(make, **options):
    def build():
        model = classifier(**options)
        return [model], [make(list(model.parameters()))]

    return build


OPTIMIZERS = {
    "sgd": partial(SGD, lr=0.9),
    "momentum": partial(SGD, lr=0.5, momentum=0.9, dampening=0.3, weight_decay=0.1),
    "nesterov": partial(SGD, lr=0.5, momentum=0.8, nesterov=True, foreach=True),
    "ascent": partial(SGD, lr=torch.tensor(0.25), maximize=True, weight_decay=0.2),
    "fused": partial(SGD, lr=0.5, momentum=0.5, fused=True),
    "groups": lambda p: SGD(
        [{"params": p[2:], "momentum": 0.7}, {"params": p[1::-1], "lr": 0.2}], lr=0.6
    ),
    "head only": lambda p: SGD(p[2:], lr=0.5),
    "adam": partial(Adam, lr=0.05, weight_decay=0.1),
    "adamw": partial(AdamW, lr=0.05, weight_decay=0.5, maximize=True, fused=True),
    "amsgrad": partial(Adam, lr=0.05, betas=(0.5, 0.6), amsgrad=True, eps=1e-3),
    "fixed directions": partial(CGD, lr=0.5, momentum=0.5, prune_global=torch.ones(17), gamma=0.7),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers(name):
    assert_followed(single(OPTIMIZERS[name]), train)


@pytest.mark.parametrize("name", ["sgd", "momentum"])
def test_the_factored_hessian(name, tune):
    tune(identity_product_size=0)
    assert_followed(single(OPTIMIZERS[name], widths=(9, 2, 2)), train)


@pytest.mark.parametrize("name", ["momentum", "adam"])
def test_schedules_of_rate_and_momentum(name):
    def loop(model, optimizer):
        scheduler = lr_scheduler.OneCycleLR(optimizer, 0.3, total_steps=8)
        for step in range(7):
            train(model, optimizer, [step])
            scheduler.step()

    assert_followed(single(OPTIMIZERS[name]), loop)


def test_adam_at_a_dead_unit():
    def build():
        model = classifier(nn.ReLU)
        model.module[0].bias.data[0] = -50
        return [model], [Adam(model.parameters(), lr=0.05)]

    assert_followed(build, train)


def test_adam_where_only_the_gradients_tangent_is_not_zero():
    model = O2Model(Point([0.0]))
    optimizer = Adam(model.parameters(), lr=1e-3, eps=1e-8)
    run = Lyapunov(model, optimizer, k="all")
    descend(model, optimizer, lambda: model.module.value.square().sum() / 2, 1)
    assert tangent_map(run).item() == pytest.approx(1 - 1e-3 / 1e-8)


def accumulate(model, optimizer):
    for step in range(3):
        loss_at(model, 50).backward()
        optimizer.zero_grad(set_to_none=False)
        (loss_at(model, step) / 2).backward()
        loss_at(model, step + 10).backward(torch.tensor(0.3))
        loss_at(model, step + 20).backward(inputs=list(model.module[2].parameters()))
        nn.utils.clip_grad_norm_(model.parameters(), 1e6)
        optimizer.step()


def with_closure(model, optimizer):
    def closure(step):
        optimizer.zero_grad()
        loss_at(model, step).backward()

    optimizer.step(partial(closure, 0))
    optimizer.step(closure=partial(closure, 1))


def skipping_a_layer(model, optimizer):
    for step in range(4):
        optimizer.zero_grad()
        loss_at(model, step).backward()
        if step % 2:
            model.module[0].zero_grad(set_to_none=step == 1)
        model.clear_cache()
        optimizer.step()


@pytest.mark.parametrize("loop", [accumulate, with_closure, skipping_a_layer])
def test_habits(loop):
    assert_followed(single(OPTIMIZERS["momentum"]), loop)


def gan(make):
    def build():
        torch.manual_seed(2)
        nets = [nn.Sequential(nn.Linear(1, 2), nn.Tanh(), nn.Linear(2, 1)) for _ in range(2)]
        players = [O2Model(net, nn.BCEWithLogitsLoss()) for net in nets]
        return players, [make(player.parameters()) for player in players]

    return build


def losses(generator, critic, step):
    """Both losses as functions, on one forward pass of the generator."""
    z, real = torch.randn(
        2, 6, 1, generator=torch.Generator(torch.get_default_device()).manual_seed(step)
    )
    fake, ones = generator(z), torch.ones(6, 1)
    return (
        lambda: generator.criterion(critic(fake), ones),
        lambda: critic.criterion(critic(real + 1), ones) + critic.criterion(critic(fake), 0 * ones),
    )


def together(generator, critic, opt_g, opt_d):
    for step in range(4):
        for player, loss in zip((generator, critic), losses(generator, critic, step), strict=True):
            player.zero_grad()
            loss().backward(inputs=list(player.parameters()), retain_graph=True)
        opt_g.step()
        opt_d.step()


def in_turn(generator, critic, opt_g, opt_d):
    for step in range(4):
        loss_g, loss_d = losses(generator, critic, step)
        opt_d.zero_grad()
        loss_d().backward(inputs=list(critic.parameters()))
        opt_d.step()
        opt_g.zero_grad()
        loss_g().backward()
        opt_g.step()


def two_critic_steps_that_leak_into_the_generator(generator, critic, opt_g, opt_d):
    for step in range(9):
        optimizer = opt_d if step % 3 else opt_g
        opt_d.zero_grad()
        losses(generator, critic, step)[bool(step % 3)]().backward()
        optimizer.step()
        optimizer.zero_grad()


def gradients_put_aside(generator, critic, opt_g, opt_d):
    for step in range(3):
        opt_g.zero_grad()
        losses(generator, critic, step)[0]().backward()
        aside = [p.grad.clone() for p in generator.parameters()]
        opt_d.zero_grad()
        losses(generator, critic, step)[1]().backward()
        for parameter, gradient in zip(generator.parameters(), aside, strict=True):
            parameter.grad = gradient
        opt_d.step()
        opt_g.step()


@pytest.mark.parametrize(
    ("loop", "name"),
    [
        (together, "sgd"),
        (together, "adam"),
        (in_turn, "adam"),
        (two_critic_steps_that_leak_into_the_generator, "momentum"),
        (gradients_put_aside, "sgd"),
    ],
)
def test_games(loop, name, tune):
    # QR after every step, so that it also falls between the steps of one round.
    tune(tangent_spread=1e-9)
    assert_followed(gan(OPTIMIZERS[name]), loop)


@pytest.mark.parametrize(("prune_set", "gamma"), [("chaotic", 1), ("pos", 0.6)])
def test_cgd_follows_the_hessian_without_its_pruned_eigenvalues(prune_set, gamma):
    model = classifier()
    optimizer = CGD(model.parameters(), lr=0.5, prune_set=prune_set, gamma=gamma, prune_start=1)
    run, expected = Lyapunov(model, optimizer, k="all"), torch.eye(17)
    for step in range(5):
        optimizer.zero_grad()
        loss_at(model, step).backward()
        values, vectors = torch.linalg.eigh(model.get_hessian())
        pruned = values > 0 if prune_set == "pos" else (1 - 0.5 * values) ** 2 > 1
        values[pruned] *= 1 - gamma if step else 1
        expected = expected - 0.5 * vectors * values @ vectors.T @ expected
        optimizer.step(hessian=model.hessian())
    assert_exact(tangent_map(run), expected)


@pytest.mark.parametrize("name", SOUND)
def test_a_step_of_each_model_in_the_zoo(name):
    hessian = zoo.reference(name)
    net, criterion, inputs, target = zoo.CASES[name]()
    model = O2Model(net, criterion)
    rate = 0.5 / torch.linalg.matrix_norm(hessian).item()
    optimizer = SGD(model.parameters(), lr=rate)
    run = Lyapunov(model, optimizer, k="all")
    torch.manual_seed(0)
    model.criterion(model(*inputs), target).backward()
    optimizer.step()
    assert_exact(torch.eye(len(hessian)) - tangent_map(run), rate * hessian)
