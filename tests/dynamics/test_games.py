"""The Jacobian of a game, and the ways in which a loop can hide one player from another."""

import pytest
import torch
from torch import nn

from o2grad import Lyapunov, O2Error, O2Model, game_jacobian
from tests.helpers.dynamics import Point
from tests.helpers.oracle import assert_exact, flat


@pytest.fixture
def players():
    nets = [nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, n)) for n in (2, 1)]
    return [O2Model(net) for net in nets]


def losses(generator, critic, hide=lambda generate: generate()):
    z, real = torch.linspace(-2, 2, 16).view(2, 4, 2)
    softplus = nn.functional.softplus
    loss_d = softplus(critic(hide(lambda: generator(z)))).mean() + softplus(-critic(real)).mean()
    return generator.watch(softplus(-critic(generator(z))).mean()), critic.watch(loss_d)


@pytest.mark.parametrize("after_backward", [False, True])
def test_jacobian_is_exact(players, after_backward):
    everyone = list(nn.ModuleList(players).parameters())
    rows = []
    for player, loss in zip(players, losses(*players), strict=True):
        own = list(player.parameters())
        for entry in flat(torch.autograd.grad(loss, own, create_graph=True), own):
            row = torch.autograd.grad(entry, everyone, retain_graph=True, allow_unused=True)
            rows.append(flat(row, everyone))
    expected, pair = torch.stack(rows), losses(*players)
    if after_backward:
        for loss in pair:
            loss.backward()
        torch.optim.SGD(everyone, lr=1).step()
    jacobian, v = game_jacobian(zip(players, pair, strict=True)), torch.randn(30, 2)
    assert jacobian.shape == (30, 30) and not torch.allclose(expected, expected.T)
    assert_exact(jacobian.to_dense(), expected)
    assert_exact(jacobian @ v, expected @ v)
    assert_exact(jacobian @ v[:, 0], expected @ v[:, 0])


def test_a_product_has_imaginary_eigenvalues():
    first, second = Point([1.0]), Point([2.0])
    value = (first.value * second.value).sum()
    values = game_jacobian([(first, value), (second, -value)]).eigvals()
    assert sorted(values.tolist(), key=lambda z: z.imag) == [-1j, 1j]


def test_a_generator_may_return_its_parameter():
    generator, critic = O2Model(Point([1.0])), O2Model(nn.Linear(1, 1, bias=False))
    generator.module.forward = lambda: generator.module.value
    value = critic(generator()).sum()
    jacobian = game_jacobian([(generator, value), (critic, -value)])
    assert jacobian.to_dense().tolist() == [[0, 1], [-1, 0]]


def test_two_of_three_players_may_ignore_each_other():
    points = [Point(1.0) for _ in range(3)]
    a, b, c = (point.value for point in points)
    jacobian = game_jacobian(zip(points, [a * (b + c), -a * b, -2 * a * c], strict=True))
    assert jacobian.to_dense().tolist() == [[0, 1, 1], [-1, 0, 0], [-2, 0, 0]]
    with pytest.raises(O2Error, match=r"player 1 does not reach .* player 2"):
        game_jacobian(zip(points, [a * (b + c), -a * b, a * b * c], strict=True))


HIDDEN = {
    "detach": lambda generate: generate().detach(),
    "no_grad": lambda generate: torch.no_grad()(generate)(),
    "detach and arithmetic": lambda generate: generate().detach() + 0.1,
}


@pytest.mark.parametrize("name", HIDDEN)
def test_a_hidden_player_is_refused_with_the_remedy(players, name):
    pair = losses(*players, HIDDEN[name])
    with pytest.raises(O2Error, match=r"backward\(inputs="):
        game_jacobian(zip(players, pair, strict=True))
    optimizers = [torch.optim.SGD(player.parameters()) for player in players]
    Lyapunov(players, optimizers, k=1)
    pair[1].backward()
    with pytest.raises(O2Error, match=r"backward\(inputs="):
        optimizers[1].step()


def test_a_detach_is_seen_beside_a_path_that_has_none(players):
    loss_g, loss_d = losses(*players, HIDDEN["detach"])
    with pytest.raises(O2Error, match="model 0 was detached"):
        game_jacobian([(players[0], loss_g), (players[1], loss_d + loss_g)])


def test_a_frozen_opponent_is_refused(players):
    optimizers = [torch.optim.SGD(player.parameters()) for player in players]
    Lyapunov(players, optimizers, k=1)
    players[1].requires_grad_(False)
    losses(*players)[0].backward()
    with pytest.raises(O2Error, match=r"frozen.*requires_grad_"):
        optimizers[0].step()


def test_a_forward_from_before_the_other_players_step_is_refused(players):
    optimizers = [torch.optim.SGD(player.parameters()) for player in players]
    Lyapunov(players, optimizers, k=1)
    loss_g, loss_d = losses(*players)
    loss_g.backward(inputs=list(players[0].parameters()))
    optimizers[0].step()
    loss_d.backward(inputs=list(players[1].parameters()))
    with pytest.raises(O2Error, match="Repeat the forward"):
        optimizers[1].step()


def test_bad_players(players):
    loss_g, loss_d = losses(*players)
    for bad, message in [
        ([], "a pair"),
        ([(loss_g, players[0])], "a pair"),
        ([(players[0], loss_g), (players[0], loss_d)], "share"),
        ([(Point(1.0), loss_g), (players[1], loss_d)], "none of that player's"),
    ]:
        with pytest.raises(O2Error, match=message):
            game_jacobian(bad)


@pytest.mark.parametrize("k", [3, 20])
def test_the_jacobians_top_and_its_transpose(k):
    first, second = nn.Linear(4, 5), nn.Sequential(nn.Tanh(), nn.Linear(5, 3))
    value = second(first(torch.randn(9, 4))).sin().sum()
    jacobian = game_jacobian([(first, value), (second, -2 * value)])
    matrix, v = jacobian.to_dense(), torch.randn(43, 2)
    torch.testing.assert_close(v.T @ jacobian, v.T @ matrix)
    transposed = torch.tensor(jacobian.to_scipy().T @ v.cpu().numpy())
    torch.testing.assert_close(transposed, matrix.T @ v)
    for which, key in [("magnitude", torch.abs), ("smallest", lambda values: -values.real)]:
        values, vectors = jacobian.top(k, which)
        torch.testing.assert_close(key(values), key(jacobian.eigvals()).topk(k).values)
        torch.testing.assert_close(matrix.to(vectors) @ vectors, vectors * values)


@pytest.mark.parametrize(("which", "sign"), [("smallest", 1), ("largest", -1), ("magnitude", 0)])
def test_the_top_finds_an_eigenvalue_of_zero(which, sign):
    first, second = Point(torch.ones(15)), Point(torch.ones(15))
    x, y, slopes = first.value, second.value, sign * torch.arange(15.0)
    pair = (slopes * x * (x + y / 3)).sum(), (slopes * y * (y - x / 3)).sum()
    values, _ = game_jacobian(zip((first, second), pair, strict=True)).top(1, which)
    assert values.abs() < 1e-9
