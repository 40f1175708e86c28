"""Reads within a memory budget."""

import re
from functools import partial

import pytest
import torch
from torch import nn

from benchmarks.workloads import mlp, small_cnn
from o2grad import O2Error, O2Model
from o2grad.curvature.operator import Operator
from o2grad.memory.meter import Meter, bytes_held
from o2grad.memory.sizes import parse_bytes
from tests.helpers import zoo
from tests.helpers.jacobians import batched_hessian
from tests.helpers.oracle import assert_every_read_exact, assert_exact, loop_hessian
from tests.helpers.zoo import SOUND

pytestmark = pytest.mark.cpu

CE, MSE = nn.CrossEntropyLoss(), nn.MSELoss()


def least_budget(read):
    """What the refusal of `read(budget)` names, which must be the same in both its forms."""
    with pytest.raises(O2Error, match="memory_budget of at least") as caught:
        read(1)
    text, count = re.search(r"at least (.*) \((\d+) bytes\)", str(caught.value)).groups()
    assert parse_bytes(text, "budget") == int(count)
    return int(count)


def metered(read):
    """The result of `read`, and its peak besides that result."""
    with Meter() as meter:
        result = read()
    return result, meter.peak - bytes_held([result])


@pytest.mark.parametrize("name", SOUND)
def test_results_do_not_depend_on_the_budget(name):
    expected = zoo.reference(name)
    net, criterion, inputs, target = zoo.CASES[name]()

    def from_input(budget, memopt=False):
        torch.manual_seed(0)
        model = O2Model(net, criterion, None, memopt, memory_budget=budget)
        return model.get_hessian_from_input(inputs, target)

    assert_exact(from_input(least_budget(from_input)), expected)
    assert_exact(from_input(None, memopt=True), expected)
    model = O2Model(net, criterion, memory_budget="1MB")
    torch.manual_seed(0)
    model.criterion(model(*inputs), target).backward()
    assert_every_read_exact(model, expected)


READS = {
    "dense": lambda model: model.get_hessian(),
    "sparse": lambda model: model.get_hessian("sparse").values(),
    "blocks": lambda model: model.get_hessian_as_dict(diagonal_blocks=True),
    "diagonal": lambda model: model.hessian().diagonal(),
    "product": lambda model: (h := model.hessian()) @ torch.ones(1).expand(h.shape[0], 40),
    "eigvalsh": lambda model: model.hessian().eigvalsh(),
    "top": lambda model: model.hessian().top(2)[0],
    "density": lambda model: model.hessian().density(3).nodes,
    "solve": lambda model: (h := model.hessian()).solve(
        torch.ones(h.shape[0]), 50, method="iterative"
    ),
    "output": lambda model: model.hessian().output_block(""),
}


@pytest.mark.parametrize("read", READS)
def test_the_least_budget_and_larger_ones_hold(read):
    net, x, y = small_cnn(2), torch.randn(12, 1, 16, 16), torch.randint(10, (12,))

    def prepared(budget):
        model = O2Model(net, CE, memory_budget=budget)
        model.criterion(model(x), y).backward()
        return model

    expected = READS[read](prepared(None))
    least = least_budget(lambda budget: READS[read](prepared(budget)))
    for budget in (least, 3 * least):
        found, peak = metered(partial(READS[read], prepared(budget)))
        assert least / 4 < peak <= budget
        torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("options", [{}, {"memopt": True}, {"memory_budget": "6MB"}])
def test_explain_predicts_the_peak(options):
    model = O2Model(small_cnn(2), CE, **options)
    model.criterion(model(torch.randn(24, 1, 16, 16)), torch.randint(10, (24,))).backward()
    predicted = parse_bytes(model.hessian().explain().rpartition(": ")[2], "peak")
    assert 0.8 < predicted / metered(model.get_hessian)[1] < 1.25


def batch_sizes(net):
    sizes = []
    net.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    return sizes


def test_a_budget_splits_a_batch_whose_graph_would_not_fit():
    net, x, y = mlp(4, 6, 3, activation=nn.Tanh), torch.randn(3001, 4), torch.randint(3, (3001,))
    criterion = nn.CrossEntropyLoss(torch.tensor([0.2, 1.0, 3.0]))
    y[:700] = -100
    expected = loop_hessian(lambda: criterion(net(x), y), net)
    model, sizes = O2Model(net, criterion, memory_budget="500kB"), batch_sizes(net)
    for read in (
        lambda: model.get_hessian_from_input(x, y),
        lambda: model.hessian_over([(x[:2000], y[:2000]), (x[2000:], y[2000:])]).to_dense(),
    ):
        found, peak = metered(read)
        assert peak <= 500_000
        assert_exact(found, expected)
    assert 50 < max(sizes) < 1000


@pytest.mark.parametrize("middle", [nn.BatchNorm1d(4), nn.Dropout(0.01)], ids=["mixing", "random"])
def test_a_budget_never_splits_what_it_would_change(middle):
    net, x, y = zoo.mlp(middle.double(), nn.Tanh()), torch.randn(300, 3), torch.randn(300, 2)
    expected = loop_hessian(lambda: MSE(net(x), y), net)

    def read(budget):
        return O2Model(net, MSE, memory_budget=budget).get_hessian_from_input(x, y)

    least = least_budget(read)
    assert least > 300 * 4 * 8 * 5
    assert_exact(read(least), expected)


@pytest.mark.parametrize(
    ("options", "computed"),
    [
        ({"memory_budget": "1GB"}, 2),
        ({"memory_budget": "1.2MB"}, 4),
        ({"memory_budget": "1GB", "memopt": True}, 4),
    ],
)
def test_blocks_stay_cached_while_they_fit(options, computed, monkeypatch):
    net, x, y = mlp(16, 14, 14), torch.randn(3, 16), torch.arange(3)
    model, expected = O2Model(net, CE, **options), batched_hessian(lambda: CE(net(x), y), net)
    hessian, calls, block = model.hessian(CE(net(x), y)), [], Operator.block
    monkeypatch.setattr(Operator, "block", lambda *given: calls.append(0) or block(*given))
    for name, span in [("0", slice(238)), ("2", slice(238, None))] * 2:
        found = hessian.block(name)
        assert_exact(found, expected[span, span])
        found.zero_()
    assert len(calls) == computed
