"""What `Lyapunov` keeps, what it leaves alone, and what it refuses."""

import copy
import gc
import io
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, RMSprop

from o2grad import Lyapunov, O2Error, O2Model
from tests.helpers.dynamics import Point, classifier, descend, loss_at, position, train

pytestmark = pytest.mark.filterwarnings("ignore:.*start-up bias")


def followed(k=2, make=None, **options):
    model = classifier()
    optimizer = (make or partial(SGD, lr=0.1))(model.parameters())
    return model, optimizer, Lyapunov(model, optimizer, k=k, **options)


@pytest.mark.parametrize(
    ("k", "kind", "burn_in"), [(3, Adam, 0), ("all", Adam, 0), (3, RMSprop, 4), ("all", Adam, 9)]
)
def test_resumes_with_the_same_result(k, kind, burn_in):
    make = partial(kind, lr=0.1)
    first = followed(k, make, burn_in=burn_in)
    train(*first[:2], range(7))
    file = io.BytesIO()
    state = first[2].state_dict()
    torch.save([first[0].state_dict(), first[1].state_dict()], file)
    train(*first[:2], range(7, 20))
    file.seek(0)
    states = torch.load(file)
    torch.save(state, file := io.BytesIO())
    file.seek(0)
    second = followed(k, make, burn_in=burn_in)
    for part, saved in zip(second, [*states, torch.load(file, weights_only=True)], strict=True):
        part.load_state_dict(saved)
    train(*second[:2], range(7, 20))
    assert first[2].bias == second[2].bias
    assert torch.equal(first[2].directions("start"), second[2].directions("start"))
    for ours, theirs in zip(first[2].history, second[2].history, strict=True):
        assert ours.step == theirs.step and torch.equal(ours.exponents, theirs.exponents)


@pytest.mark.parametrize("momentum", [0, 0.9])
@pytest.mark.parametrize("k", [3, "all"])
def test_history_holds_what_reads_gave(k, momentum):
    model, optimizer, run = followed(k, partial(SGD, lr=1, momentum=momentum), every=2)
    assert run.history == []
    reads = {}
    for step in range(1, 16):
        train(model, optimizer, [step])
        reads[step] = run.exponents()
        assert run.history[-1].step == step
    assert [step for step, _ in run.history] == [2, 4, 6, 8, 10, 12, 14, 15]
    for step, exponents in run.history:
        torch.testing.assert_close(exponents, reads[step])


def test_training_and_the_random_state_are_untouched():
    plain = classifier().float()
    train(plain, Adam(plain.parameters()))
    model = classifier().float()
    optimizer, before = Adam(model.parameters()), torch.get_rng_state()
    run = Lyapunov(model, optimizer, k=2)
    train(model, optimizer)
    assert run.exponents().dtype == torch.float64
    assert torch.equal(position([model]), position([plain]))
    assert torch.equal(torch.get_rng_state(), before)


def test_close_stops_following_and_lets_go():
    model, optimizer, run = followed()
    with run:
        train(model, optimizer)
    expected = run.exponents()
    train(model, optimizer)
    assert run.steps == 6 and torch.equal(run.exponents(), expected)
    reference = weakref.ref(run)
    del run
    gc.collect()
    assert reference() is None


def test_a_large_model_needs_only_products():
    model = O2Model(nn.Linear(600, 500).float(), nn.MSELoss())
    optimizer = SGD(model.parameters(), lr=0.1)
    with pytest.raises(O2Error, match="small integer k"):
        Lyapunov(model, optimizer, k="all")
    run = Lyapunov(model, optimizer, k=2)
    x = torch.randn(4, 600).float()
    descend(model, optimizer, lambda: model(x).square().mean(), 2)
    assert run.directions().shape == (300_500, 2)
    assert (run.exponents() < 0).all()


@pytest.mark.parametrize("k", [2, "all"])
def test_products_keep_to_the_models_budget(k):
    def exponents(budget):
        model = O2Model(classifier().module, nn.CrossEntropyLoss(), memory_budget=budget)
        run = Lyapunov(model, optimizer := SGD(model.parameters(), lr=0.1), k=k)
        train(model, optimizer, range(2))
        return run.exponents()

    torch.testing.assert_close(exponents("50MB"), exponents(None))
    with pytest.raises(O2Error, match="memory_budget"):
        exponents(10)


def test_gradients_that_are_only_rounding_are_followed():
    x, y = torch.randn(40, 3).float(), torch.randn(40, 1).float()
    model = O2Model(nn.Linear(3, 1).float(), nn.MSELoss())
    optimizer = SGD(model.parameters(), lr=0.4)
    descend(model, optimizer, lambda: model.criterion(model(x), y), 100)
    run = Lyapunov(model, optimizer, k="all")
    descend(model, optimizer, lambda: model.criterion(model(x), y), 5)
    inputs = torch.cat([x, torch.ones(40, 1)], 1)
    expected = (1 - 0.4 * torch.linalg.eigvalsh(inputs.T @ inputs / 20)).abs().log()
    torch.testing.assert_close(
        run.exponents(), expected.sort(descending=True).values, rtol=0, atol=1e-4
    )


@pytest.mark.parametrize(
    "criterion",
    [
        nn.CrossEntropyLoss(),
        lambda z, y: nn.functional.nll_loss(z.softmax(1).log(), y),
        lambda z, y: (z.logsumexp(1) - z.gather(1, y[:, None])[:, 0]).mean(),
        lambda z, y: nn.BCEWithLogitsLoss()(z, torch.eye(3).to(z)[y]),
        lambda z, y: nn.BCELoss()(z.sigmoid(), torch.eye(3).to(z)[y]),
    ],
)
def test_a_confident_classifier_is_followed(criterion):
    """Autograd's gradient is then mostly the rounding of ``p - 1``."""
    y = torch.arange(12) % 3
    x = (torch.eye(3)[y] - 0.5 + 0.02 * torch.randn(12, 3)).float()
    for margin in (8, 12, 16, 20, 30, 40):
        model = O2Model(nn.Linear(3, 3).float(), criterion)
        model.module.weight.data.copy_(margin * torch.eye(3))
        model.module.weight.register_hook([].append)
        optimizer = SGD(model.parameters(), lr=0.1)
        run = Lyapunov(model, optimizer, k="all")
        descend(model, optimizer, lambda model=model: model.criterion(model(x), y), 1)
        assert run.steps == 1 and run.exponents().abs().max() < 1e-2


@pytest.mark.parametrize("accumulated", [False, True])
@pytest.mark.parametrize(
    "loss",
    [
        lambda z, y: 1e-12 * nn.functional.cross_entropy(z, y),
        lambda z, y: 1e12 * nn.functional.cross_entropy(z, y),
        # In these, a slope is far below one, but autograd has it to full precision.
        lambda z, y: nn.functional.nll_loss((z - 20 * torch.eye(3).to(z)[y]).softmax(1).log(), y),
        lambda z, y: (torch.full_like(z, 1e-7) * z.sin()).sum(),
    ],
)
def test_a_hook_is_noticed_at_any_scale_of_the_loss(loss, accumulated):
    def edit(parameter):
        parameter.grad *= 1.01

    model = O2Model(nn.Linear(3, 3).float(), loss)
    x, y = torch.randn(12, 3).float(), torch.arange(12) % 3
    optimizer = SGD(model.parameters(), lr=0)
    weight = model.module.weight
    with Lyapunov(model, optimizer, k=1):
        with (
            weight.register_post_accumulate_grad_hook(edit)
            if accumulated
            else weight.register_hook(lambda gradient: 1.01 * gradient)
        ):
            model.criterion(model(x), y).backward()
        with pytest.raises(O2Error, match="not the sum"):
            optimizer.step()


def test_zero_gradients_accumulate_and_reset():
    model = O2Model(Point([0.0]))
    x = model.module.value
    optimizer = SGD([x], lr=0.1)
    run = Lyapunov(model, optimizer, k=1)
    for _ in range(2):
        for curvature in (7, 1, 2):
            model.watch(curvature * x.square().sum() / 2).backward()
            if curvature == 7:
                optimizer.zero_grad(set_to_none=False)
        optimizer.step()
    assert run.exponents().exp().item() == pytest.approx(0.7)


def _backward_then(change):
    return lambda model: (loss_at(model, 9).backward(), change(model))


def _hooked(model):
    with model.module[0].weight.register_hook(lambda g: g.clamp(-1e-3, 1e-3)):
        loss_at(model, 9).backward()


def _frozen(model):
    model.module[0].requires_grad_(False)
    loss_at(model, 9).backward()
    model.requires_grad_(True)


def _unwatched(model):
    model(torch.ones(1, 2)).sum().backward()


REFUSED = {
    "clipped": (_backward_then(lambda m: nn.utils.clip_grad_norm_(m.parameters(), 1e-3)), "clip"),
    "rescaled": (_backward_then(lambda m: m.module[2].bias.grad.data.mul_(1.0001)), "2.bias"),
    "clipped in a hook": (_hooked, "0.weight.*hook"),
    "unwatched": (_unwatched, "watch"),
    "partly unwatched": (lambda m: (_unwatched(m), loss_at(m, 9).backward()), "watch"),
    "frozen": (_frozen, "frozen"),
    "not finite": (lambda m: (loss_at(m, 9) * torch.nan).backward(), "not finite"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refused_step_changes_nothing(name):
    model, optimizer, run = followed()
    train(model, optimizer, range(2))
    optimizer.zero_grad()
    habit, message = REFUSED[name]
    habit(model)
    with pytest.raises(O2Error, match=message):
        optimizer.step()
    train(model, optimizer, range(2, 6))
    *clean, expected = followed()
    train(*clean)
    assert torch.equal(run.exponents(), expected.exponents())


def test_refuses_old_gradients_and_moved_weights():
    model, optimizer, _ = followed()
    train(model, optimizer, [0])
    loss_at(model, 1).backward()
    with pytest.raises(O2Error, match="zero_grad"):
        optimizer.step()
    model.module[0].weight.data.clamp_(-0.01, 0.01)
    with pytest.raises(O2Error, match="weight clipping"):
        train(model, optimizer)
    with pytest.raises(O2Error, match="cast or moved"):
        train(model.float(), optimizer)


def test_refuses_a_parameter_from_outside():
    model, scale = classifier(), nn.Parameter(torch.ones(()))
    optimizer = SGD([*model.parameters(), scale], lr=0.1)
    Lyapunov(model, optimizer, k=1)
    (scale * loss_at(model, 0)).backward()
    with pytest.raises(O2Error, match="Put it in a model"):
        optimizer.step()


def test_refuses_optimizers_that_it_does_not_know():
    class Renamed(SGD):
        pass

    class Changed(SGD):
        def step(self):
            return super().step()

    followed(make=Renamed)
    for kind in (Changed, torch.optim.LBFGS):
        with pytest.raises(O2Error, match=f"{kind.__name__} is unknown"):
            followed(make=kind)


def test_bad_arguments():
    model, optimizer, run = followed()
    calls = {
        "integer": partial(followed, "most"),
        "from 1 to 17": partial(followed, 18),
        "has 1 columns": partial(followed, directions=torch.ones(17)),
        "not independent": partial(followed, directions=torch.ones(17, 2)),
        "needs an O2Model": partial(Lyapunov, model.module, optimizer, k=1),
        "none of the models'": partial(Lyapunov, classifier(), optimizer, k=1),
        "listed twice": partial(Lyapunov, model, [optimizer, SGD(model.parameters())], k=1),
        "burn_in cannot": partial(followed, burn_in=-1),
        "clip_norm cannot": partial(followed, clip_norm=0),
        "2 thresholds for 1": partial(followed, clip_value=[1, 2]),
        "No step": run.exponents,
        "'now' or 'start'": partial(run.directions, "end"),
        "is of a run with": partial(run.load_state_dict, followed(3)[2].state_dict()),
        "version": partial(run.load_state_dict, optimizer.state_dict()),
    }
    for message, call in calls.items():
        with pytest.raises(O2Error, match=message):
            call()


@pytest.mark.parametrize(
    "make", [Adam, partial(Adam, amsgrad=True), partial(SGD, momentum=0.9, dampening=0.5)]
)
def test_a_cleared_optimizer_state_is_followed(make):
    start = classifier()

    def run(shift, follow=False):
        model = copy.deepcopy(start)
        nn.utils.vector_to_parameters(position([start]) + shift, model.parameters())
        optimizer = make(model.parameters(), lr=0.05)
        lyapunov = Lyapunov(model, optimizer, k="all", directions=shift + unit) if follow else None
        train(model, optimizer, range(3))
        optimizer.state.clear()
        train(model, optimizer, range(3, 6))
        return lyapunov.exponents() if follow else position([model])

    unit = nn.functional.normalize(torch.randn(len(position([start])), 1), dim=0)
    growth = (run(1e-7 * unit[:, 0]) - run(-1e-7 * unit[:, 0])).norm() / 2e-7
    torch.testing.assert_close((6 * run(0, follow=True)[0]).exp(), growth, rtol=1e-5, atol=0)


def test_an_edited_optimizer_state_is_refused():
    model, optimizer, _ = followed(make=partial(Adam, lr=0.1))
    train(model, optimizer, range(2))
    next(iter(optimizer.state.values()))["exp_avg"].mul_(0.5)
    with pytest.raises(O2Error, match="'exp_avg' has changed"):
        train(model, optimizer, [2])


@pytest.mark.parametrize("k", [3, "all"])
def test_a_state_that_lacks_any_part_is_refused(k):
    model, optimizer, run = followed(k, partial(Adam, lr=0.1), every=1)
    train(model, optimizer, range(2))
    state, before = run.state_dict(), run.exponents()
    whole = state["estimator"]
    damaged = [{name: whole[name] for name in whole.keys() - {key}} for key in whole]
    damaged += [None, whole | {"blocks": {}}, whole | {"scales": whole["scales"][1:]}]
    damaged += [whole | {"blocks": whole["blocks"] | {"mean": whole["blocks"]["mean"][1:]}}]
    for change in [*({"estimator": each} for each in damaged), {"logs": state["logs"][1:]}]:
        with pytest.raises(O2Error, match="damaged"):
            run.load_state_dict(state | change)
    assert torch.equal(run.exponents(), before)
