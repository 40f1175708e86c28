"""A tape is immutable data, and lists its layer calls."""

import copy
import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from o2grad import O2Model
from o2grad.backprop import derived
from o2grad.blocks.plan import SeedPlan
from o2grad.memory.meter import bytes_held
from tests.helpers.oracle import assert_every_read_exact, assert_exact, flat, watched, without_cudnn
from tests.helpers.tapes import tape_of
from tests.helpers.zoo import Net, bumpy, shake


def gradient_from_calls(tape, parameters):
    """``Σ δ aᵀ`` and ``Σ δ`` of each call, added to the slices that the call names."""
    gradients = [torch.zeros(p.numel()) for p in parameters]
    for call in tape.calls:
        terms = [(call.bias, call.delta.sum((0, 1)))]
        if call.weight:
            terms.append((call.weight, torch.einsum("npgo,npgk->gok", call.delta, call.patches)))
        for part, term in terms:
            if part:
                box = gradients[part.parameter].as_strided(part.shape, part.strides, part.offset)
                box += term.reshape(part.shape)
    return torch.cat(gradients)


def test_the_calls_of_a_small_net_in_closed_form():
    net = nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 2, bias=False))
    x, y = torch.randn(5, 6, 4), torch.randn(5, 6, 2)
    first, second = tape_of((net(x) - y).square().sum(), net).calls
    w1, b1, w2 = (p.detach() for p in net.parameters())
    hidden = (x @ w1.T + b1).tanh()
    delta = 2 * (hidden @ w2.T - y)
    assert_exact(second.patches, hidden.view(30, 1, 1, 3))
    assert_exact(second.delta, delta.view(30, 1, 1, 2))
    assert_exact(first.patches, x.view(30, 1, 1, 4))
    assert_exact(first.delta, (delta @ w2 * (1 - hidden**2)).view(30, 1, 1, 3))
    assert first.weight[:3] == (0, 0, (1, 3, 4, 1)) and first.weight.is_row_major
    assert first.bias[:3] == (1, 0, (1, 3, 1, 1))
    assert (second.weight.parameter, second.bias) == (2, None)
    assert first.item_axes == second.item_axes == (5, 6)
    assert first.sequence_number < second.sequence_number


def tied(m, x):
    return m.table((x.abs() * 9).long() % 5).tanh() @ m.table.weight.T


NETS = {
    "convolutions": lambda: nn.Sequential(
        nn.Conv1d(2, 4, 3, 2, 1, groups=2), nn.BatchNorm1d(4), nn.ConvTranspose1d(4, 2, 2)
    ),
    "attention, with three weights in one": lambda: Net(
        lambda m, x: m.att(x, x.sin(), x.cos())[0], att=nn.MultiheadAttention(4, 2)
    ),
    "recurrence": lambda: Net(lambda m, x: m.rnn(x)[0], rnn=nn.GRU(4, 2)),
    "tied embedding": lambda: Net(tied, table=nn.Embedding(5, 3)),
}


@pytest.mark.parametrize("name", NETS)
def test_the_calls_add_up_to_the_gradient(name):
    net = shake(NETS[name]())
    with without_cudnn():
        loss, parameters = net(torch.randn(3, 2, 4)).sin().sum(), list(net.parameters())
    tape = tape_of(loss, net)
    expected = flat(torch.autograd.grad(loss, parameters), parameters)
    assert_exact(gradient_from_calls(tape, parameters), expected)


def test_a_computed_or_frozen_weight_is_not_listed():
    net = Net(
        lambda m, x: F.linear(m.b(x), m.a.weight.tanh(), m.a.bias) @ m.a.weight.sin(),
        a=nn.Linear(2, 2),
        b=nn.Linear(2, 2),
    )
    net.b.weight.requires_grad_(False)
    calls = tape_of(net(torch.randn(3, 2)).square().sum(), net).calls
    assert [(call.weight, call.bias.parameter) for call in calls] == [(None, 2), (None, 1)]


def test_a_weight_that_is_no_strided_box_is_not_listed_and_stays_exact():
    net = Net(lambda m, x: F.conv2d(x, m.f.weight.mT, m.f.bias), f=nn.Conv2d(2, 2, (2, 3)))
    x = torch.randn(2, 2, 4, 4)
    (call,) = tape_of(bumpy(net(x), None), net).calls
    assert call.weight is None and call.bias.parameter == 1
    assert_every_read_exact(*watched(net, bumpy, x, None))


@pytest.fixture
def tape():
    """Of a net whose plan adds slots, and a loss with a layer call of its own."""
    body = nn.Sequential(nn.Linear(9, 3), nn.BatchNorm1d(3), nn.ReLU(), nn.Linear(3, 2))
    net = Net(lambda m, x: m.body(x), body=body, penalty=nn.Linear(2, 1))
    model = O2Model(net, lambda output, _: net.penalty(output).square().sum())
    return tape_of(model.criterion(model(torch.randn(4, 9)), None), net)


def fields(tape):
    return {field.name: getattr(tape, field.name) for field in dataclasses.fields(tape)}


def test_a_tape_is_immutable_and_hashed_by_identity(tape):
    for name, value in fields(tape).items():
        hash(value)  # No list, set or dictionary has a hash, however deep it lies in tuples.
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(tape, name, value)
    assert len({tape, tape, dataclasses.replace(tape)}) == 2


def test_deriving_and_planning_leave_a_tape_as_it_was(tape):
    before, curved = fields(tape), [each.operation.curved for each in tape.instructions]
    outer = derived.gauss_newton(tape)
    narrow = derived.projected(outer, {0: torch.eye(9)[:, :4]})
    SeedPlan(tape, range(8), lambda row, column: True)
    assert all(value is before[name] for name, value in fields(tape).items())
    assert [each.operation.curved for each in tape.instructions] == curved
    assert narrow.origin is outer.origin is tape.origin is tape

    assert [call.weight.parameter for call in tape.calls] == [0, 2, 4, 6]
    assert [call.weight.size for call in narrow.calls] == [3 * 4, 3, 2 * 3]
    for each in (tape, outer, narrow):
        for call in each.calls:
            assert call.layer is each.instructions[call.instruction].operation


def test_the_meter_sees_all_of_a_tapes_tensors():
    net, x = nn.Sequential(nn.Linear(7, 3, bias=False), nn.ReLU()), torch.randn(5, 7)
    # The input, the layer's δ, the ReLU's slope, and the loss's own δ.
    assert bytes_held([tape_of(net(x).sum(), net)]) == 8 * (5 * 7 + 2 * 5 * 3 + 1)


def test_a_tape_of_plain_values_can_be_copied(tape):
    assert_exact(copy.deepcopy(tape).calls[0].delta, tape.calls[0].delta, 0)
