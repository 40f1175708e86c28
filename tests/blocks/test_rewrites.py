"""A plan's rewrites take place where they should, and every kind of read stays exact."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from o2grad import Residual
from o2grad.operations.batch_norm import BatchNorm
from tests.helpers.jacobians import hessian_by, jacobian
from tests.helpers.oracle import (
    assert_every_read_exact,
    assert_exact,
    assert_spectrum_exact,
    watched,
    without_cudnn,
)
from tests.helpers.tapes import generic_parameters, plan_of, trainable
from tests.helpers.zoo import Net, bumpy, frozen, last_state, shake

STEPS = 6


def check_all_reads(net, x, strategies, tmp_path):
    torch.manual_seed(1)
    output = net(x)
    leaf, slopes = output.detach().requires_grad_(), jacobian(output, [*trainable(net).values()])
    outer = slopes.T @ hessian_by(bumpy(leaf, None), [leaf]) @ slopes
    torch.manual_seed(1)
    model, expected = watched(net, bumpy, x, None)
    hessian = model.hessian()
    indices = hessian.unflatten(torch.arange(len(expected)))
    halves = [list(indices)[start::2] for start in (0, 1)]

    def assert_part_exact(actual, rows, columns):
        error = actual - expected[rows.flatten()][:, columns.flatten()]
        assert error.abs().max() <= 1e-10 * expected.abs().max()

    for _ in strategies:
        assert_every_read_exact(model, expected)
        assert_exact(hessian.gauss_newton().to_dense(), outer)
        for names in halves:
            kept = torch.cat([indices[name].flatten() for name in names])
            assert_part_exact(hessian.restrict(*names).to_dense(), kept, kept)
    for a, rows in indices.items():
        for b, columns in indices.items():
            assert_part_exact(hessian.block(a, b), rows, columns)
    assert_exact((hessian + 2 * hessian).to_dense(), 3 * expected)
    assert_exact(model.get_hessian(as_file=tmp_path / "hessian.npy"), expected.cpu())
    assert_spectrum_exact(hessian, expected)


def after_convolution(*layers):
    return nn.Sequential(nn.Conv2d(2, 3, 2), *layers, nn.Conv2d(3, 2, 2)), (3, 2, 4, 4)


def norm(**options):
    return nn.BatchNorm2d(3, **options)


# Each with the number of its BatchNorms that are fused.
NORMALISED = {
    "ReLU": (lambda: after_convolution(norm(), nn.ReLU()), 1),
    "two gates": (lambda: after_convolution(norm(), nn.LeakyReLU(0.3), nn.Hardtanh()), 1),
    "curved activation": (lambda: after_convolution(norm(), nn.Tanh()), 1),
    "dropout": (lambda: after_convolution(norm(), nn.Dropout(0.3), nn.ReLU()), 1),
    "output used twice": (lambda: after_convolution(norm(), Residual(nn.ReLU())), 1),
    "in a skip": (lambda: after_convolution(Residual(norm(), nn.ReLU())), 1),
    "frozen gain": (lambda: after_convolution(frozen(norm(), "weight"), nn.ReLU()), 1),
    "frozen shift": (lambda: after_convolution(frozen(norm(), "bias"), nn.ReLU()), 1),
    "both frozen": (lambda: after_convolution(frozen(norm(), "weight", "bias"), nn.ReLU()), 1),
    "called twice": (lambda: after_convolution(*[norm(), nn.SiLU()] * 2), 2),
    "called often": (lambda: after_convolution(*[norm(), nn.Tanh()] * STEPS), 0),
    "no gain": (lambda: after_convolution(norm(affine=False), nn.ReLU()), 0),
    "a gain of the user's": (
        lambda: after_convolution(
            norm(affine=False), Net(lambda m, h: h * m.w, w=nn.Parameter(torch.ones(3, 1, 1)))
        ),
        1,
    ),
    "a gain by column": (
        lambda: after_convolution(
            norm(affine=False), Net(lambda m, h: h * m.w, w=nn.Parameter(torch.ones(3)))
        ),
        0,
    ),
    "a gain by row, which has as many rows before it as the batch": (
        lambda: (
            nn.Sequential(
                nn.Conv2d(2, 1, 2),
                nn.BatchNorm2d(1, affine=False),
                Net(lambda m, h: h * m.w, w=nn.Parameter(torch.ones(3, 1))),
            ),
            (3, 2, 4, 4),
        ),
        0,
    ),
    "flat": (
        lambda: (
            nn.Sequential(nn.Linear(9, 3), nn.BatchNorm1d(3), nn.ReLU(), nn.Linear(3, 2)),
            (4, 9),
        ),
        1,
    ),
    "first": (lambda: (nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 2)), (4, 3)), 0),
}


def fused_norms(net, x):
    block_rows = plan_of(bumpy(net(x), None), net).block_rows
    operations = {step.operation for block_row in block_rows for step in block_row.sweep.steps}
    return sum(isinstance(operation, BatchNorm) for operation in operations)


@pytest.mark.parametrize("name", NORMALISED)
def test_batch_norm(name, every_strategy, tmp_path, tune):
    tune(fused_norm_least_positions=1)
    build, count = NORMALISED[name]
    net, shape = build()
    net, x = shake(net), torch.randn(shape)
    check_all_reads(net, x, every_strategy(turn=list(NORMALISED).index(name)), tmp_path)
    assert fused_norms(net, x) == count


def test_batch_norms_are_fused_only_while_there_is_room(tune):
    net, shape = after_convolution(norm(), nn.ReLU(), norm(), nn.ReLU())
    net, x = shake(net), torch.randn(shape)
    tune(fused_norm_bytes=BatchNorm.COPIES * net[0](x).nbytes)
    assert fused_norms(net, x) == 1
    assert_every_read_exact(*watched(net, bumpy, x, None))


def loop(step, **parts):
    def run(m, x):
        h = m.start.expand(x.shape[1], -1) if "start" in parts else x.new_ones(x.shape[1], 2)
        for entry in x:
            h = step(m, entry, h)
        return h

    return Net(run, **parts)


def packed(m, x):
    sequences = pack_padded_sequence(x, [STEPS, STEPS - 1, 2])
    return pad_packed_sequence(m.rnn(sequences)[0])[0]


def linears(*names, **options):
    return {name: nn.Linear(2, 2, **options) for name in names}


STACKED = {
    "GRU": lambda: last_state(nn.GRU(2, 2)),
    "LSTM": lambda: last_state(nn.LSTM(2, 2)),
    "two layers, both ways": lambda: Net(
        lambda m, x: m.rnn(x.transpose(0, 1))[0],
        rnn=nn.RNN(2, 2, 2, batch_first=True, bidirectional=True, bias=False),
    ),
    "packed": lambda: Net(packed, rnn=nn.GRU(2, 2)),
    "frozen weight": lambda: last_state(frozen(nn.RNN(2, 2), "weight_hh_l0")),
    "cell after a layer": lambda: loop(
        lambda m, x, h: m.cell(m.f(x).tanh(), h), cell=nn.GRUCell(2, 2), **linears("f")
    ),
    "layers that feed each other": lambda: loop(
        lambda m, x, h: m.g(m.f(h + x).tanh()).sin(), **linears("f", "g")
    ),
    "samples that interact": lambda: loop(
        lambda m, x, h: m.f(h * h.roll(1, 0) + x).tanh(), **linears("f")
    ),
    "weight and bias in one matrix": lambda: loop(
        lambda m, x, h: F.linear(h + m.f(x), m.w[:, :-1], m.w[:, -1]).tanh(),
        **linears("f"),
        w=nn.Parameter(torch.randn(2, 3)),
    ),
    "weight and bias in one vector": lambda: loop(
        lambda m, x, h: F.linear(h + m.f(x), m.w[:4].view(2, 2), m.w[4:]).tanh(),
        **linears("f"),
        w=nn.Parameter(torch.randn(6)),
    ),
    "a layer on either side": lambda: nn.Sequential(
        nn.Linear(2, 2), loop(lambda m, x, h: m.f(h + x).relu(), **linears("f")), nn.Linear(2, 2)
    ),
    "weight also transposed": lambda: loop(
        lambda m, x, h: (m.f(h + x).tanh() @ m.f.weight).sin(), **linears("f")
    ),
    "bias with two weights": lambda: loop(
        lambda m, x, h: F.linear(m.f(h + x).tanh(), m.g.weight, m.f.bias).sin(),
        **linears("f"),
        **linears("g", bias=False),
    ),
}
PARTLY_GENERIC = {
    "learned start": lambda: loop(
        lambda m, x, h: m.f(h + x).tanh(), start=nn.Parameter(torch.ones(1, 2)), **linears("f")
    ),
    "shared norm": lambda: loop(
        lambda m, x, h: m.norm(m.f(h).tanh() + x), norm=nn.BatchNorm1d(2), **linears("f")
    ),
}


@pytest.mark.parametrize("name", STACKED | PARTLY_GENERIC)
@without_cudnn()
def test_recurrence(name, every_strategy, tmp_path):
    cases = STACKED | PARTLY_GENERIC
    net, x = shake(cases[name]()), torch.randn(STEPS, 3, 2)
    check_all_reads(net, x, every_strategy(turn=list(cases).index(name)), tmp_path)
    assert bool(generic_parameters(bumpy(net(x), None), net)) == (name in PARTLY_GENERIC)


def test_a_wide_recurrence_is_seeded_per_sample():
    net = loop(lambda m, x, h: m.f(F.pad(h + x, (0, 60), value=0.5)).tanh(), f=nn.Linear(62, 2))
    model, expected = watched(net, bumpy, x := torch.randn(STEPS, 3, 2), None)
    assert [block_row.seeds for block_row in plan_of(bumpy(net(x), None), net).block_rows] == [
        2 * STEPS
    ]
    assert_every_read_exact(model, expected)


def test_a_bias_that_is_added_apart_joins_its_weight(every_strategy, tmp_path):
    def run(m, x):
        return m.g(x).tanh() @ m.f.weight.T + m.f.bias

    net = shake(Net(run, **linears("f", "g")))
    check_all_reads(net, x := torch.randn(4, 3, 2), every_strategy(), tmp_path)
    assert len(plan_of(bumpy(net(x), None), net).block_rows) == 2


def test_a_depthwise_convolution_whose_gradient_comes_channels_last(every_strategy, tmp_path):
    def run(m, x):
        return m.mix(m.depthwise(m.stem(x).tanh()).permute(0, 2, 3, 1).contiguous())

    parts = {"stem": nn.Conv2d(2, 4, 1), "depthwise": nn.Conv2d(4, 4, 3, groups=4)}
    net = Net(run, **parts, mix=nn.Linear(4, 2))
    check_all_reads(net, torch.randn(2, 2, 6, 6), every_strategy(turn=2), tmp_path)
