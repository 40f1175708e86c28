"""Operators whose own second derivative is missing or wrong, against forms written out by hand."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from o2grad import O2Error, O2Model
from tests.helpers.oracle import (
    assert_every_read_exact,
    assert_exact,
    assert_matches_differences,
    loop_hessian,
    paths,
)
from tests.helpers.zoo import Net, mlp, shake


def compare(net, loss, reference):
    expected = loop_hessian(reference, net)
    model = O2Model(net)
    model.watch(loss()).backward()
    for parameter in net.parameters():
        parameter.data.normal_()
    assert_every_read_exact(model, expected)
    return model


def compare_functions(function, reference, shape=(5, 4)):
    net = nn.Linear(3, shape[-1])
    x = torch.randn(*shape[:-1], 3)
    compare(net, lambda: function(net(x)).sin().sum(), lambda: reference(net(x)).sin().sum())


def differences(net, loss):
    model = O2Model(net)
    model.watch(loss()).backward()
    assert_matches_differences(model.get_hessian(), loss, net)


def p_norm(vectors, p):
    return vectors.abs().amax(-1) if p == math.inf else vectors.abs().pow(p).sum(-1).pow(1 / p)


@pytest.mark.parametrize("rows", [4, 30])
@pytest.mark.parametrize("p", [0.5, 1, 1.5, 2, 3, math.inf])
def test_distances(p, rows):
    compare_functions(
        lambda h: torch.cdist(h, h[0, :3].sin(), p),
        lambda h: p_norm(h[:, :, None] - h[0, :3].sin(), p),
        (2, rows, 4),
    )
    first, second = torch.triu_indices(rows, rows, 1)
    for function in (lambda h: F.pdist(h, p), lambda h: torch.cdist(h, h, p)[first, second]):
        if p >= 1:
            compare_functions(function, lambda h: p_norm(h[first] - h[second], p), (rows, 4))


@pytest.mark.parametrize("batches", [(), (1,), (4, 1)])
def test_near_points_in_broadcast_batches(batches):
    def centres(h):
        return (h[0, :2] + 0.01 * h[1, :2]).expand(*batches, 2, 4)

    compare_functions(
        lambda h: torch.cdist(h, centres(h)),
        lambda h: p_norm(h.unsqueeze(-2) - centres(h).unsqueeze(-3), 2),
        (3, 5, 4),
    )


@pytest.mark.parametrize("p", [1, 2, 3])
def test_distances_under_a_gradient_penalty(p):
    def penalty(distances):
        x = torch.linspace(-1, 2, 12).view(4, 3).sin().requires_grad_()
        return torch.autograd.grad(distances(x).sin().sum(), x, create_graph=True)[0].square().sum()

    centres = nn.Parameter(torch.randn(2, 3))
    model = O2Model(Net(lambda m, x: torch.cdist(x, m.centres, p), centres=centres))
    compare(
        model, lambda: penalty(model), lambda: penalty(lambda x: p_norm(x[:, None] - centres, p))
    )


@pytest.mark.parametrize("mode", ["use_mm_for_euclid_dist", "donot_use_mm_for_euclid_dist"])
def test_distances_of_points_to_themselves(mode):
    def by_hand(h):
        return ((h[:, None] - h).square().sum(2) + torch.eye(5)).sqrt() - torch.eye(5)

    net, x = nn.Linear(3, 4), torch.randn(5, 3)
    expected = loop_hessian(lambda: by_hand(net(x)).cos().sum(), net)
    loss = torch.cdist(h := net(x), h, compute_mode=mode).cos().sum()
    assert_exact(O2Model(net).hessian(loss).to_dense(), expected)


SQUARES = {
    "norm": (lambda c, x: (c - x).norm(dim=1) ** 2, lambda d: d.sum(1)),
    "whole norm": (lambda c, x: (c - x)[0].norm().square(), lambda d: d[0].sum()),
    "product": (lambda c, x: (n := (c - x).norm(dim=1, keepdim=True)) * n, lambda d: d.sum(1)),
    "dist": (lambda c, x: torch.dist(c[0], x[0]).pow(2), lambda d: d[0].sum()),
    "pairwise": (lambda c, x: F.pairwise_distance(c, x, eps=0) ** 2, lambda d: d.sum(1)),
    "cdist": (lambda c, x: (torch.cdist(c, x) ** 2).diagonal(), lambda d: d.sum(1)),
    "over a width": (lambda c, x: (torch.cdist(c, x) / 2).square().diag(), lambda d: d.sum(1) / 4),
    "times a rate": (
        lambda c, x: ((c - x)[-1].square().sum() * (c - x).norm(dim=1)) ** 2,
        lambda d: d[-1].sum() ** 2 * d.sum(1),
    ),
    "abs": (lambda c, x: (c - x).abs() ** 2, lambda d: d),
    "complex": (lambda c, x: torch.fft.fft(c - x).abs().square().mean(1), lambda d: d.sum(1)),
    "sqrt": (lambda c, x: (c - x).square().sum(1).sqrt() ** 2, lambda d: d.sum(1)),
}


@pytest.mark.parametrize("rows", [3, 30])
@pytest.mark.parametrize("name", SQUARES)
def test_a_squared_length_is_smooth_at_zero(name, rows):
    function, of_squares = SQUARES[name]
    x = torch.randn(rows, 2)
    net = nn.ParameterList([torch.cat([x[:1], torch.randn(rows - 1, 2)])])
    compare(
        net,
        lambda: function(net[0], x).neg().exp().sum(),
        lambda: of_squares((net[0] - x).square()).neg().exp().sum(),
    )


@pytest.mark.parametrize("length", [lambda c, x: (c - x).norm(dim=1), torch.cdist])
def test_a_tip_that_moves_is_refused(length):
    x = torch.randn(3, 2)
    net = nn.Sequential(Net(lambda m, x: length(m.centres, x), centres=nn.Parameter(x.clone())))
    model = O2Model(net)
    with pytest.raises(O2Error, match=r"not, at \w*(norm|cdist) .*layer '0'.*epsilon"):
        model.hessian(model(x).cos().sum()).to_dense()


def test_normalising_rows_of_padding():
    net, x = nn.Linear(3, 4, bias=False), F.pad(torch.randn(3, 3), (0, 0, 0, 2))
    compare(
        net, lambda: F.normalize(net(x)).sin().sum(), lambda: F.normalize(net(x[:3])).sin().sum()
    )


@pytest.mark.parametrize("gap", [900, -900, math.inf])
@pytest.mark.parametrize("function", [torch.logaddexp, torch.logaddexp2])
def test_logaddexp_far_apart(function, gap):
    shift = torch.tensor([gap, 0, 0, gap]) * 2

    def by_hand(h):
        near = function(h.tanh(), h)
        return torch.where(shift == 0, near, h.tanh() if gap > 0 else h - shift)

    compare_functions(lambda h: function(h.tanh(), h - shift), by_hand)


def test_logaddexp_of_equal_values():
    compare_functions(
        lambda h: torch.logaddexp(2 * h - h.detach(), h),
        lambda h: ((2 * h - h.detach()).exp() + h.exp()).log(),
    )


@pytest.mark.parametrize("axis", [0, -1])
def test_logcumsumexp(axis):
    compare_functions(lambda h: h.logcumsumexp(axis), lambda h: h.exp().cumsum(axis).log())


def test_mish_of_large_values():
    shift = torch.tensor([0, 800, 0, -800])
    compare_functions(
        lambda h: F.mish(h + shift),
        lambda h: torch.where(shift == 0, F.mish(h), (h + shift).relu()),
    )


BAGS = [[0, 1, 1, 2], [], [4], [2, 2], [3, 0, 2]]


@pytest.mark.parametrize(
    ("mode", "padding", "last", "sparse"),
    [*itertools.product(["sum", "weighted", "mean", "max"], [None, 2], *[[False, True]] * 2)],
)
def test_embedding_bag(mode, padding, last, sparse):
    bag = nn.EmbeddingBag(
        *(5, 3),
        mode=mode.replace("weighted", "sum"),
        padding_idx=padding,
        include_last_offset=last,
        sparse=sparse and mode != "max",
    )
    net = nn.ModuleDict({"bag": shake(bag), "weights": nn.ParameterList([torch.randn(10)])})
    indices = torch.tensor([index for own in BAGS for index in own], dtype=torch.int32)
    offsets = torch.tensor([0, *itertools.accumulate(map(len, BAGS))], dtype=torch.int32)
    weights = net["weights"][0] if mode == "weighted" else None

    def by_hand(start, stop):
        rows = bag.weight[indices] * (1 if weights is None else weights[:, None])
        rows = rows[start:stop][indices[start:stop] != (-1 if padding is None else padding)]
        pool = {"mean": rows.mean, "max": rows.amax}.get(mode, rows.sum)
        return pool(0) if len(rows) else torch.zeros(3)

    model = compare(
        net,
        lambda: bag(indices, offsets if last else offsets[:-1], weights).sin().sum(),
        lambda: sum(by_hand(*span).sin().sum() for span in itertools.pairwise(offsets)),
    )
    assert "fast" in paths(model)["bag"]


def test_indices_beyond_the_last_bag_are_refused():
    bag = nn.EmbeddingBag(5, 3, include_last_offset=True)
    with pytest.raises(O2Error, match="last offset"):
        O2Model(bag).hessian(bag(torch.arange(5), torch.tensor([0, 2, 4])).sin().sum())


@pytest.mark.parametrize("padded", [False, True])
def test_ctc_with_empty_repeated_and_impossible_targets(padded):
    net, x = nn.Linear(3, 4), torch.randn(6, 4, 3)
    targets = torch.tensor([[1, 1, 0], [9, 9, 9], [0, 1, 3], [3, 3, 9]])
    lengths = torch.tensor([3, 0, 3, 2])
    if not padded:
        targets = targets[targets != 9]

    def loss():
        scores = net(x).log_softmax(2)
        return F.ctc_loss(
            scores, targets, torch.tensor([6, 3, 4, 2]), lengths, 2, zero_infinity=True
        )

    differences(net, loss)


def test_unpooling_overlapping_windows():
    def unpooled(h):
        return F.max_unpool1d(*F.max_pool1d(h, 3, 1, return_indices=True), 3, 1)

    compare_functions(unpooled, lambda h: h * (unpooled(h.detach()) != 0), (3, 8))


@pytest.mark.parametrize(
    "options", [{"stride": 2}, {"dilation": 2}, {"stride": (3, 2), "groups": 2}]
)
def test_gradients_through_output_padding(options):
    layer = nn.ConvTranspose2d(2, 2, 2, output_padding=1, **options)
    x = torch.randn(2, 2, 3, 2, requires_grad=True)

    def loss():
        by = [x, *layer.parameters()]
        slopes = torch.autograd.grad(layer(x).sin().sum(), by, create_graph=True)
        return sum(slope.square().sum() for slope in slopes)

    differences(layer, loss)


SPECTRAL_NORMS = [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm]


@pytest.mark.parametrize("normalise", SPECTRAL_NORMS)
@pytest.mark.parametrize("layer", [nn.Conv1d, nn.ConvTranspose1d])
def test_converged_spectral_norm(normalise, layer):
    net, x = normalise(layer(2, 3, 2), n_power_iterations=500), torch.randn(3, 2, 4)
    differences(net, lambda: net(x).sin().sum())


@pytest.mark.parametrize("normalise", SPECTRAL_NORMS)
def test_spectral_norm_is_read_in_the_mode_of_its_forward(normalise):
    model, x = O2Model(net := mlp()), torch.randn(5, 3)
    normalise(net[0])
    in_training = model(x).sin().sum()
    expected = loop_hessian(lambda: net.eval()(x).sin().sum(), net)
    in_evaluation = model(x).sin().sum()
    with pytest.raises(O2Error, match=r"layer '0.*spectral_norm.*eval\(\)"):
        model.hessian(in_training)
    net.train()
    assert_exact(model.hessian(in_evaluation).to_dense(), expected)
    with pytest.raises(O2Error, match="spectral_norm"):
        model.hessian(net(x).sin().sum())
