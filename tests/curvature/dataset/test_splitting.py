"""`per_batch`: a batch in pieces, where that is exact."""

import re

import numpy as np
import pytest
import torch
from torch import nn

from o2grad import O2Error, O2Model
from tests.helpers import zoo
from tests.helpers.oracle import assert_exact, loop_hessian
from tests.helpers.zoo import SOUND

pytestmark = pytest.mark.cpu


MSE = nn.MSELoss()


@pytest.mark.parametrize(
    "name",
    [name for name in SOUND if not re.search("train|dice|lstm", name)],
)
def test_per_batch(name):
    net, criterion, inputs, target = zoo.CASES[name]()
    found = O2Model(net, criterion).get_hessian_from_input(inputs, target, per_batch=True)
    assert_exact(found, zoo.reference(name))


def test_per_batch_never_sees_the_whole_batch():
    net, x, y = zoo.mlp(), torch.randn(100, 3), torch.randn(100, 2)
    expected, sizes = loop_hessian(lambda: MSE(net(x), y), net), []
    net.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    blocks = O2Model(net, MSE).get_hessian_from_input_as_dict(x, y, per_batch=True)
    assert_exact(blocks["0"]["2"], expected[:16, 16:])
    assert max(sizes) <= 32


def silent_batch_norm():
    """Its outputs do not show that samples interact, but its Hessian does."""
    norm = nn.BatchNorm1d(4)
    norm.weight.data.zero_()
    return zoo.regression(zoo.mlp(zoo.Net(lambda m, h: h + m.norm(h), norm=norm)))


@pytest.mark.parametrize(
    "case",
    ["batchnorm_train", "dropout_train", "dice_loss", "lstm_sequence_first", silent_batch_norm],
)
def test_per_batch_raises_if_samples_interact(case):
    net, criterion, inputs, target = zoo.CASES.get(case, case)()
    with pytest.raises(O2Error, match="per_batch=True cannot split"):
        O2Model(net, criterion).get_hessian_from_input(inputs, target, per_batch=True)


def with_capacity(_, h):
    """Only the first four rows, or the first half if that is more, get through."""
    return h * (torch.arange(len(h)) < max(4, len(h) // 2)).unsqueeze(1)


LARGER_ONLY = {
    "capacity": (with_capacity, MSE),
    "numpy": (lambda _, h: h * (1 + (np.random.rand() < 0.1)), MSE),
    "hardest": (
        lambda _, h: h,
        lambda o, y: (o - y).square().sum(1).topk(min(len(y), 9))[0].mean(),
    ),
}


@pytest.mark.parametrize("name", LARGER_ONLY)
def test_what_four_samples_may_not_show(name):
    (middle, criterion), x, y = LARGER_ONLY[name], torch.randn(60, 3), torch.randn(60, 2)
    net = zoo.mlp(zoo.Net(middle), nn.Tanh())
    np.random.seed(9)
    found = O2Model(net, criterion, memory_budget="9MB").get_hessian_from_input(x, y)
    assert_exact(found, loop_hessian(lambda: criterion(net(x), y), net))
    with pytest.raises(O2Error, match=r"split|sum or a mean"):
        O2Model(net, criterion).get_hessian_from_input(x, y, per_batch=True)


def in_groups(m, x, group):
    """Each row sees the mean of its group, as the nodes of a graph or the tokens of a text do."""
    h, same = m.first(x).tanh(), (group[:, None] == group).to(x)
    return m.last(h + m.gate * (same @ h) / same.sum(1, keepdim=True)).tanh()


def grouped(run=in_groups, gate=1.0):
    gate = nn.Parameter(torch.tensor(gate))
    return zoo.Net(run, first=nn.Linear(3, 2), last=nn.Linear(2, 2), gate=gate)


GROUPS = {
    "neighbours": torch.arange(99) // 5,
    "far apart": torch.arange(99) % 50,
    "one pair": torch.arange(99).clamp(max=97).roll(1),
}


@pytest.mark.parametrize("gate", [1.0, 0.0], ids=["open", "hidden from the loss"])
@pytest.mark.parametrize("name", GROUPS)
def test_samples_that_interact_within_groups(name, gate):
    x, y = (torch.randn(99, 3), GROUPS[name]), torch.randn(99, 2)
    with pytest.raises(O2Error, match="per_batch=True cannot split"):
        O2Model(grouped(gate=gate), MSE).get_hessian_from_input(x, y, per_batch=True)


@pytest.mark.parametrize(
    "criterion", [nn.CrossEntropyLoss(), lambda o, y: ((y >= 0) * o.T.square()).sum()]
)
def test_groups_in_which_few_samples_count(criterion):
    x, y = (torch.randn(99, 3), torch.arange(99) // 11), torch.full((99,), -100)
    y[28] = 1
    with pytest.raises(O2Error, match="per_batch=True cannot split"):
        O2Model(grouped(), criterion).get_hessian_from_input(x, y, per_batch=True)


def after_a_link(m, x, linked):
    """A row sees the one before it if only it is marked, so rows that are all alike see nothing."""
    h = m.first(x).tanh()
    sees = (linked > linked.roll(1)) & (torch.arange(len(x)) > 0)
    return m.last(h + m.gate * sees[:, None] * h.roll(1, 0)).tanh()


def test_an_interaction_at_a_single_cut():
    net, x, y = grouped(after_a_link), torch.randn(128, 3), torch.randn(128, 2)
    model, rows = O2Model(net, MSE), torch.arange(128)
    with pytest.raises(O2Error, match="per_batch=True cannot split"):
        model.get_hessian_from_input((x, rows == 96), y, per_batch=True)
    expected = loop_hessian(lambda: MSE(net(x, rows == 81), y), net)
    assert_exact(model.get_hessian_from_input((x, rows == 81), y, per_batch=True), expected)


def along_edges(m, x, edges):
    h = m.first(x).tanh()
    return m.last(h.index_add(0, edges[0], m.gate * h[edges[1]])).tanh()


def test_a_budget_keeps_whole_the_batches_that_need_it_and_names_enough():
    net, x, y = grouped(along_edges), torch.randn(2, 1000, 3), torch.randn(2, 1000, 2)
    graphs = torch.zeros(2, 0, dtype=torch.long), torch.randint(1000, (2, 500))
    batches = [((x[n], graphs[n]), y[n]) for n in range(2)]
    with pytest.raises(O2Error, match="memory_budget of at least") as refusal:
        O2Model(net, MSE, memory_budget="500kB").hessian_over(batches).to_dense()
    enough = int(re.search(r"(\d+) bytes", str(refusal.value))[1])
    found = O2Model(net, MSE, memory_budget=enough).hessian_over(batches).to_dense()
    assert_exact(found, loop_hessian(lambda: sum(MSE(net(*a), b) for a, b in batches) / 2, net))


def test_an_interaction_that_no_trial_finds_is_not_blamed_on_the_data():
    net = zoo.mlp(zoo.Net(lambda _, h: h * (1 + (len(h) == 3000))), nn.Tanh())
    x, y = torch.randn(3000, 3), torch.randn(3000, 2)
    with pytest.raises(O2Error, match="other pieces to fit the memory_budget"):
        O2Model(net, MSE, memory_budget="6MB").get_hessian_from_input(x, y)


def pooled(m, sequences, lengths):
    rows = [m.body(x[:n]).mean(0) for x, n in zip(sequences, lengths, strict=False)]
    return torch.stack(rows)


@pytest.mark.parametrize("kind", [list, tuple, np.array])
@pytest.mark.parametrize("ragged", [False, True])
def test_lists_and_arrays_are_cut_with_the_tensors(kind, ragged):
    net, lengths, y = zoo.Net(pooled, body=zoo.mlp()), kind([4] * 4 + [2] * 2), torch.randn(6, 2)
    x = [torch.randn(4 + n, 3) for n in range(6)] if ragged else torch.randn(6, 4, 3)
    found = O2Model(net, MSE).get_hessian_from_input((x, lengths), y, per_batch=True)
    assert_exact(found, loop_hessian(lambda: MSE(net(x, lengths), y), net))


@pytest.mark.parametrize("count", [3, 9])
def test_lists_that_are_not_by_sample_stay_whole(count):
    def run(m, views, powers, scales):
        return sum(s * m.body(sum(views)) ** p for p, s in zip(powers, scales, strict=True))

    net, y = zoo.Net(run, body=zoo.mlp()), torch.randn(count, 2)
    x = list(torch.randn(count, count, 3)), [1, 2, 3, 4], torch.rand(4)
    found = O2Model(net, MSE).get_hessian_from_input(x, y, per_batch=True)
    assert_exact(found, loop_hessian(lambda: MSE(net(*x), y), net))


def test_groups_that_are_given_as_a_list():
    net = grouped(lambda m, x, group: in_groups(m, x, torch.tensor(group)))
    x, y = (torch.randn(99, 3), GROUPS["far apart"].tolist()), torch.randn(99, 2)
    with pytest.raises(O2Error, match="samples interact if they agree"):
        O2Model(net, MSE).get_hessian_from_input(x, y, per_batch=True)


def test_a_criterion_that_ties_far_samples_by_their_target():
    def criterion(o, y):
        same = (y[:, None] == y).to(o)
        return (o - 1).square().sum() + (same * (o[:, :1] - o[:, 0]).square()).sum()

    x, y = torch.randn(99, 3), GROUPS["far apart"]
    with pytest.raises(O2Error, match="per_batch=True cannot split"):
        O2Model(zoo.mlp(), criterion).get_hessian_from_input(x, y, per_batch=True)
