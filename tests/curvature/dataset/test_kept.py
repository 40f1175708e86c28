"""The tapes that `hessian_over` keeps between reads."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from benchmarks.workloads import mlp
from o2grad import O2Error, O2Model
from o2grad.curvature.dataset import loader
from o2grad.memory import budget
from o2grad.memory.meter import Meter
from tests.curvature.dataset.test_loader import Noisy, Reshuffling, split
from tests.helpers import zoo
from tests.helpers.oracle import assert_exact, loop_hessian

pytestmark = pytest.mark.cpu

CE, MSE = nn.CrossEntropyLoss(), nn.MSELoss()


@pytest.fixture
def built(monkeypatch):
    """Weak references to the tapes that passes build."""

    def build_tape(*arguments, build=loader.build_tape):
        tape = build(*arguments)
        if tape.batch:
            made.append(weakref.ref(tape.instructions[-1].operation))
        return tape

    made = []
    monkeypatch.setattr(loader, "build_tape", build_tape)
    return made


@pytest.fixture
def keep(monkeypatch):
    """``keep(n)`` leaves room for `n` tapes."""

    def keep(count):
        def room(self, device):
            return 2**30 if sum(map(len, self._shelves)) < count else 0

        monkeypatch.setattr(budget.Budget, "room_to_keep", room)

    return keep


def test_once_all_are_kept_no_read_touches_the_loader_or_the_model(built):
    net, x, y = zoo.mlp(out=3), torch.randn(11, 3), torch.randint(3, (11,))
    model, batches = O2Model(net, CE), split(x, y)
    whole = model.hessian(model.criterion(model(x), y))
    expected, over = loop_hessian(lambda: CE(net(x), y), net), model.hessian_over(batches)
    assert_exact(over.gradient, whole.gradient)
    batches.clear()
    net.float()
    assert_exact(over.to_dense(), expected)
    assert_exact((over - over.gauss_newton()).diagonal(), (whole - whole.gauss_newton()).diagonal())
    assert_exact(over.restrict("2").eigvalsh(), whole.restrict("2").eigvalsh())
    assert len(built) == 3


def test_results_do_not_depend_on_how_many_are_kept(built, keep):
    def reads(count):
        keep(count)
        built.clear()
        torch.manual_seed(1)
        over = O2Model(net, MSE).hessian_over(DataLoader(data, 4, shuffle=True))
        found = [over.to_dense(), over @ torch.eye(over.shape[0]), over.gauss_newton().to_dense()]
        assert len(built) == 3 + 2 * (3 - count)
        return torch.stack(found)

    # Each batch advances a buffer, on which the next batch's loss depends.
    counting = zoo.Net(lambda m, h: h / m.count.add_(1).clone())
    counting.register_buffer("count", torch.ones(()))
    net, data = zoo.mlp(nn.BatchNorm1d(4), nn.Dropout(0.3), counting, nn.Tanh()), Noisy()
    expected = reads(0)
    for count in (1, 2, 3):
        assert_exact(reads(count), expected)


def test_a_kept_tape_never_stands_in_for_other_samples(keep):
    keep(1)
    net = nn.Sequential(nn.Embedding(11, 3), nn.Tanh(), nn.Linear(3, 3, bias=False))
    net[2].weight.data.zero_()  # So all batches have the same loss.
    x, y = torch.arange(11), torch.randint(3, (11,))
    over = O2Model(net, CE).hessian_over(Reshuffling(x, y))
    for _ in range(3):
        assert_exact(over.to_dense(), loop_hessian(lambda: CE(net(x), y), net))


@pytest.mark.parametrize("count", [1, 3])
def test_a_pass_that_is_refused_or_interrupted_is_made_again(count, keep):
    keep(count)
    net, x, y = zoo.mlp(), torch.randn(11, 3), torch.randn(11, 2)
    over, first = O2Model(net, MSE).hessian_over(split(x, y)), x[0].clone()
    x[0] += 1
    for _ in range(2):
        with pytest.raises(O2Error, match="not one fixed dataset"):
            over.trace()
    x[0] = first
    with pytest.raises(KeyboardInterrupt), over._operator.tapes() as tapes:
        for number, _ in enumerate(tapes):
            if number == 1:
                raise KeyboardInterrupt
    assert_exact(over.to_dense(), loop_hessian(lambda: MSE(net(x), y), net))


def test_the_share_of_free_memory_and_memopt_limit_them(built, monkeypatch):
    def kept(**options):
        built.clear()
        over = O2Model(net, MSE, **options).hessian_over(batches)
        over.trace()
        return sum(reference() is not None for reference in built)

    net, batches = zoo.mlp(), split(torch.randn(800, 3), torch.randn(800, 2), 100)
    assert (kept(), kept(memopt=True), kept(memopt=True, memory_budget="1GB")) == (8, 0, 0)
    monkeypatch.setattr(budget, "free_bytes", lambda device: 10**6)
    assert 0 < kept() < 8


def test_they_go_with_the_hessian(built):
    over = O2Model(zoo.mlp(), MSE).hessian_over(split(torch.randn(7, 3), torch.randn(7, 2)))
    derived = over.gauss_newton()
    gc.disable()
    try:
        derived @ derived.gradient, over @ over.gradient
        del over, derived
        assert len(built) == 2 and not any(reference() for reference in built)
    finally:
        gc.enable()


def test_they_count_in_the_budget_and_give_way(built):
    net, x, y = mlp(20, 12, 3, activation=nn.Tanh), torch.randn(400, 20), torch.randint(3, (400,))
    expected, limit = loop_hessian(lambda: CE(net(x), y), net), 3_000_000
    v, model = torch.randn(len(expected)), O2Model(net, CE, memory_budget=limit)
    with Meter() as meter:
        over = model.hessian_over(split(x, y, 50))
        built.clear()
        for _ in range(2):
            assert_exact(over @ v, expected @ v)
        assert len(built) == 8
        held = meter.live
        crowded = over._operator.reserving(limit - 2 * held, "Vectors", "")
        assert_exact(crowded.times(v[:, None])[:, 0], expected @ v)
        assert meter.live < held and len(built) > 8
        both = over + model.hessian_over(split(x, y, 100))
        for _ in range(2):
            assert_exact(both @ v, 2 * expected @ v)
            assert meter.live <= budget.FILL * limit
    assert meter.peak <= limit


def test_kept_pieces_do_not_serve_a_read_that_needs_whole_batches(built, monkeypatch):
    monkeypatch.setattr(loader.splitting, "largest_piece", lambda need, most, spare: (4, 0))
    twice = zoo.Net(lambda m, x: m.layer(m.layer(x).tanh()), layer=nn.Linear(2, 2))
    batches = [(torch.randn(8, 2), torch.randn(8, 2))]
    expected = O2Model(twice, MSE).hessian_over(batches).output_block("layer")
    over = O2Model(twice, MSE, memory_budget="1GB").hessian_over(batches)
    built.clear()
    over.trace(), over.trace()
    assert len(built) == 2
    assert_exact(over.output_block("layer"), expected)
