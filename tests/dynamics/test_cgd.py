"""CGD against projections built from a dense Hessian."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn

from o2grad import CGD, O2Error, O2Model
from tests.helpers.dynamics import classifier, loss_at, position, quadratic, train
from tests.helpers.oracle import assert_exact, flat, loop_hessian

VALUES = [-3.0, -1.0, 0.0, 0.0, 0.5, 2.0, 25.0]


def update(dtype=torch.float64, form=lambda h: h, **options):
    """The direction of one step in the eigenbasis, for a gradient of ones there."""
    model, loss, vectors = quadratic(torch.tensor(VALUES, dtype=dtype), at_rest=True)
    x = model.module.value
    optimizer = CGD([x], lr=0.1, **options)
    model.watch(loss() + x @ vectors.sum(1)).backward()
    gradient = x.grad.clone()
    optimizer.step(hessian=form(model.hessian()))
    assert torch.equal(x.grad, gradient)
    return -10 * vectors.T @ x.detach(), optimizer.last_pruned


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("form", [lambda h: h, lambda h: h.eigh(), lambda h: h.to_dense().double()])
@pytest.mark.parametrize(
    ("options", "pruned"),
    [
        ({}, [0, 1, 6]),
        ({"prune_set": "neg"}, [0, 1]),
        ({"prune_set": "pos"}, [4, 5, 6]),
        ({"k": 2}, [0, 6]),
        ({"k": 9, "prune_set": "neg", "gamma": 0.25}, [0, 1]),
        ({"k": 0}, []),
        ({"prune_start": 1}, []),
    ],
)
def test_prunes_the_chosen_set_and_never_the_null_space(options, pruned, form, dtype):
    direction, count = update(dtype, form, **options)
    expected = torch.ones(7, dtype=dtype)
    expected[pruned] -= options.get("gamma", 1)
    torch.testing.assert_close(direction, expected)
    assert count == len(pruned)


def test_random_choices_cover_the_set():
    choices = {int(update(k=1, prune_k="rand")[0].argmin()) for _ in range(20)}
    assert choices == {0, 1, 6}


def test_noise_lies_on_the_pruned_directions():
    def noise(**options):
        torch.manual_seed(3)
        return update(noise=True, **options)[0]

    unit, default = noise(noise_fac=1), noise()
    torch.manual_seed(3)
    scale = quadratic(torch.tensor(VALUES))[2].sum(1).abs().mean()
    torch.testing.assert_close(default[2:6], torch.ones(4))
    torch.testing.assert_close(default[[0, 1, 6]], scale * unit[[0, 1, 6]])
    draws = torch.stack([update(noise=True, noise_fac=2)[0][[0, 1, 6]] for _ in range(60)])
    assert draws.std().item() == pytest.approx(2, rel=0.2)


def test_without_pruning_it_is_sgd():
    options = {"lr": 0.3, "momentum": 0.9, "weight_decay": 0.1, "nesterov": True}
    ours, theirs = classifier(), classifier()
    train(ours, CGD(ours.parameters(), prune_start=6, **options))
    train(theirs, torch.optim.SGD(theirs.parameters(), **options))
    assert torch.equal(position([ours]), position([theirs]))


@pytest.mark.parametrize("case", ["groups", "groups, dense", "head", "restricted"])
@pytest.mark.parametrize("of_a_copy", [False, True])
def test_rows_are_matched_to_parameters(case, of_a_copy):
    model = classifier(widths=(3, 3, 3))
    parameters = list(model.parameters())
    groups = [{"params": parameters[2:]}, {"params": parameters[:2]}]
    optimizer = CGD(groups[:1] if case == "head" else groups, lr=0.1, prune_set="pos", k=2)
    rows = slice(0 if "groups" in case else 12, None)
    top = torch.linalg.eigh(loop_hessian(lambda: loss_at(model, 0), model)[rows, rows])[1][:, -2:]
    loss_at(model, 0).backward()
    expected, start = flat([p.grad for p in parameters], parameters), position([model])
    expected[rows] -= top @ (top.T @ expected[rows])
    expected[:12] *= case != "head"
    source = copy.deepcopy(model) if of_a_copy else model
    h = source.hessian(loss_at(source, 0))
    optimizer.step(
        hessian={"groups, dense": h.to_dense(), "restricted": h.restrict("2")}.get(case, h)
    )
    assert_exact(start - position([model]), 0.1 * expected)


class Problem:
    """Two layers with gradients, and the step that prunes the top eigenvector of their Hessian.

    The layers have the same shapes, so nothing but their identity tells their order.
    """

    def __init__(self):
        self.layers = [nn.Linear(3, 3), nn.Linear(3, 3)]
        self.parameters = [p for layer in self.layers for p in layer.parameters()]
        self.x = torch.randn(5, 3)
        self.matrix = loop_hessian(lambda: self.loss(self.net()), self.net())
        self.top = torch.linalg.eigh(self.matrix)[1][:, -1]
        self.loss(self.net()).backward()
        gradient = flat([p.grad for p in self.parameters], self.parameters)
        self.expected = position(self.layers) - 0.1 * (gradient - self.top * (self.top @ gradient))

    def net(self):
        return nn.Sequential(self.layers[0], nn.Tanh(), self.layers[1])

    def loss(self, net):
        return net(self.x).sin().sum()

    def hessian(self, net):
        return O2Model(net).hessian(self.loss(net))

    def optimizer(self, groups, **options):
        """`groups` has the numbers of each group's layers."""
        lists = [[p for n in group for p in self.layers[n].parameters()] for group in groups]
        return CGD([{"params": own} for own in lists], lr=0.1, prune_set="pos", k=1, **options)

    def assert_step(self, optimizer, hessian):
        optimizer.step(hessian=hessian)
        assert_exact(position(self.layers), self.expected)


FORMS = {
    "hessian": lambda problem, net: problem.hessian(net),
    "hessian of a copy": lambda problem, net: problem.hessian(copy.deepcopy(net)),
    "hessian of a renamed copy": lambda problem, net: problem.hessian(
        nn.Sequential(copy.deepcopy(net))
    ),
    "spectrum": lambda problem, net: problem.hessian(net).eigh(),
    "matrix": lambda problem, net: problem.matrix,
    "prune_global": lambda problem, net: None,
}


@pytest.mark.parametrize("groups", [[[1], [0]], [[1, 0]]], ids=["two groups", "one group"])
@pytest.mark.parametrize("form", FORMS)
def test_the_order_outlives_the_model_and_the_net(form, groups):
    problem = Problem()
    model = O2Model(problem.net())
    hessian, net = FORMS[form](problem, model.module), weakref.ref(model.module)
    optimizer = problem.optimizer(groups, prune_global=problem.top if hessian is None else None)
    del model
    if net() is not None:
        gc.collect()
    assert net() is None or form == "hessian"
    problem.assert_step(optimizer, hessian)


def test_the_net_may_be_wrapped_after_the_optimizer_is_made():
    problem = Problem()
    optimizer, net = problem.optimizer([[1], [0]]), problem.net()
    with pytest.raises(O2Error, match=r"order in the rows is unknown.*O2Model\(net\)"):
        optimizer.step(hessian=problem.matrix)
    O2Model(net)
    problem.assert_step(optimizer, problem.matrix)


def test_a_closer_net_that_is_wrapped_later_decides():
    problem = Problem()
    larger = O2Model(nn.ModuleList([*problem.layers[::-1], nn.Linear(1, 1)]))
    optimizer, model = problem.optimizer([[1], [0]]), O2Model(problem.net())
    problem.assert_step(optimizer, problem.matrix)
    del larger, model


def test_the_order_follows_a_net_that_reorders_its_parameters():
    problem = Problem()
    model = O2Model(nn.ModuleList(problem.layers[::-1]))
    optimizer = problem.optimizer([[1], [0]])
    model.module[0], model.module[1] = problem.layers
    problem.assert_step(optimizer, problem.matrix)


def test_without_a_wrapped_net_one_group_is_in_the_order_of_the_rows():
    problem = Problem()
    problem.assert_step(problem.optimizer([[0, 1]]), problem.matrix)


def test_a_group_may_be_added_and_a_layer_unfrozen():
    problem = Problem()
    model = O2Model(problem.net())
    optimizer = problem.optimizer([[1]])
    optimizer.add_param_group({"params": problem.layers[0].requires_grad_(False).parameters()})
    del model
    problem.layers[0].requires_grad_()
    problem.assert_step(optimizer, problem.matrix)


def test_the_closest_of_the_nets_that_share_the_parameters_decides():
    problem = Problem()
    larger = [nn.ModuleList([*problem.layers[::-1], nn.Linear(1, 1)]) for _ in range(8)]
    models = [O2Model(net) for net in (*larger, problem.layers[1], problem.net(), problem.net())]
    problem.assert_step(problem.optimizer([[1], [0]]), problem.matrix)
    del models


def test_nets_that_disagree_are_refused_even_once_one_is_gone():
    problem = Problem()
    models = [O2Model(problem.net()), O2Model(nn.ModuleList(problem.layers[::-1]))]
    optimizer = problem.optimizer([[0, 1]])
    del models[1]
    with pytest.raises(O2Error, match=r"different orders.*model\.hessian\(\)"):
        optimizer.step(hessian=problem.matrix)
    problem.assert_step(optimizer, problem.hessian(problem.net()))


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"]
)
def test_a_copy_of_the_optimizer_knows_the_order(duplicate):
    problem = Problem()
    model = O2Model(problem.net())
    optimizer, problem.layers = duplicate((problem.optimizer([[1], [0]]), problem.layers))
    del model
    for original, p in zip(problem.parameters, problem.net().parameters(), strict=True):
        p.grad = original.grad
    problem.assert_step(optimizer, problem.matrix)


def test_an_optimizer_that_was_pickled_without_the_order_finds_it():
    problem = Problem()
    state = torch.optim.Optimizer.__getstate__(problem.optimizer([[1], [0]]))
    (optimizer := CGD.__new__(CGD)).__setstate__(state)
    model = O2Model(problem.net())
    problem.assert_step(optimizer, problem.matrix)
    del model


def test_nothing_is_attached_to_a_parameter():
    problem = Problem()
    model = O2Model(problem.net())
    problem.assert_step(problem.optimizer([[1], [0]]), problem.matrix)
    assert not any(vars(p) or weakref.getweakrefs(p) for p in model.parameters())


def test_fixed_directions_need_no_hessian():
    model, directions = classifier(), torch.randn(17, 4)
    start = position([model])
    optimizer = CGD(model.parameters(), lr=0.5, momentum=0.9, prune_global=directions)
    train(model, optimizer)
    moved = position([model]) - start
    assert optimizer.last_pruned == 4
    assert (directions.T @ moved).abs().max() < 1e-12 < moved.norm()


def test_resumes_with_a_closure_and_the_same_noise():
    def advance(model, optimizer, steps):
        for step in steps:
            optimizer.zero_grad()
            optimizer.step(lambda n=step: loss_at(model, n).backward(), hessian=model.hessian)

    model = classifier()
    options = {"momentum": 0.5, "prune_start": 2, "noise": True, "k": 2, "prune_k": "rand"}
    optimizer = CGD(model.parameters(), lr=0.1, **options)
    advance(model, optimizer, range(3))
    twin = copy.deepcopy(model)
    resumed = CGD(twin.parameters(), lr=1)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    advance(model, optimizer, range(3, 6))
    advance(twin, resumed, range(3, 6))
    assert torch.equal(position([model]), position([twin]))


@pytest.mark.parametrize(
    "options",
    [
        {"prune_set": "all"},
        {"prune_k": "top"},
        {"k": -1},
        {"gamma": 2},
        {"noise": 0.1},
        {"momentum": -1},
        {"nesterov": True},
        {"prune_global": torch.ones(17, 2)},
    ],
    ids=lambda options: next(iter(options)),
)
def test_bad_options(options):
    with pytest.raises(O2Error, match=next(iter(options))):
        CGD(classifier().parameters(), lr=0.1, **options)


def test_a_refused_step_moves_nothing():
    model, other = classifier(), classifier(widths=(2, 4, 2))
    first, *rest = model.parameters()
    optimizer = CGD([{"params": first, "lr": 1}, {"params": rest}], lr=0.1)
    start = position([model])
    loss_at(model, 0).backward()
    for hessian, message in [
        (None, "needs this step's Hessian"),
        (other.hessian(loss_at(other, 0)), "not by this optimizer's"),
        (torch.eye(5), "5 rows"),
        (torch.randn(17, 17), "not symmetric"),
        (torch.eye(17) * torch.nan, "NaN"),
        (torch.eye(17) * 5, "one group's learning rate"),
    ]:
        with pytest.raises(O2Error, match=message):
            optimizer.step(hessian=hessian)
    assert torch.equal(position([model]), start)
    with pytest.raises(O2Error, match="whole Hessian"):
        CGD([{"params": first, "k": 1}], lr=0.1)


def test_the_most_amplified_direction_goes_first():
    """At this rate a step multiplies them by -1.5 and 1.9."""
    p = nn.Parameter(torch.zeros(3))
    p.grad = torch.ones(3)
    CGD([p], lr=0.1, k=1, prune_global=False).step(hessian=torch.tensor([1.0, 25, -9]).diag())
    assert_exact(p.detach(), torch.tensor([-0.1, -0.1, 0]))


def test_a_hessian_in_the_place_of_the_closure():
    with pytest.raises(O2Error, match=r"step\(hessian="):
        CGD([nn.Parameter(torch.zeros(3))], lr=0.1).step(torch.eye(3))
