"""Operators at zero, at infinity and in their tails, against references without autograd."""

import itertools
import math
from functools import partial

import mpmath
import pytest
import torch
import torch.nn.functional as F
from torch import nn, special
from torch.distributions import Categorical

from o2grad import O2Error, O2Model
from tests.helpers.oracle import (
    assert_every_read_exact,
    assert_exact,
    assert_matches_differences,
    loop_hessian,
    paths,
)
from tests.helpers.zoo import Net


def hessian(loss, point, dtype=torch.float64):
    net = nn.ParameterList([torch.tensor(point, dtype=dtype)])
    return O2Model(net).hessian(loss(net[0])).to_dense()


def second_differences(loss, point, step=1e-4):
    point = torch.tensor(point, dtype=torch.float64)
    shifts = step * torch.eye(len(point))
    signs = [*itertools.product((1, -1), repeat=2)]
    rows = [
        [sum(s * t * loss(point + s * a + t * b).item() for s, t in signs) for b in shifts]
        for a in shifts
    ]
    return torch.tensor(rows) / (4 * step**2)


def softplus(x):
    return mpmath.log1p(mpmath.exp(x))


def with_zero(x):
    return F.pad(x, (0, 1))


def against(loss, target, **options):
    return lambda x: loss(x, torch.full_like(x, target), **options)


TAILS = [0, 1, -1, 18, -18, 60, -60]
NEAR_ZERO = [1e-9, -1e-5, 1e-3, 0.24, 0.26, -1]
CURVES = {
    "softplus": (lambda x: F.softplus(x, 0.5, 40), lambda x: 2 * softplus(x / 2), TAILS),
    "logsigmoid": (F.logsigmoid, lambda x: -softplus(-x), TAILS),
    "silu": (F.silu, lambda x: x / (1 + mpmath.exp(-x)), TAILS),
    "logsumexp": (lambda x: with_zero(x).logsumexp(0), softplus, TAILS),
    "logaddexp": (lambda x: x.logaddexp(0 * x.detach()), softplus, TAILS),
    "log_softmax": (lambda x: with_zero(x).log_softmax(0)[1], lambda x: -softplus(x), TAILS),
    "soft margin": (against(F.soft_margin_loss, 1), lambda x: softplus(-x), TAILS[:5]),
    "logits of a yes": (
        against(F.binary_cross_entropy_with_logits, 1),
        lambda x: softplus(-x),
        TAILS,
    ),
    "logits of a no": (against(F.binary_cross_entropy_with_logits, 0), softplus, TAILS),
    "probability of a yes": (
        against(F.binary_cross_entropy, 1),
        lambda x: -mpmath.log(x),
        [1e-15, 1e-8, 0.3, 1 - 1e-6, 1],
    ),
    "probability of a no": (
        against(F.binary_cross_entropy, 0),
        lambda x: -mpmath.log1p(-x),
        [0, 1e-30, 1e-8, 0.3, 1 - 1e-6],
    ),
    "sinc": (torch.sinc, mpmath.sincpi, [0, *NEAR_ZERO]),
    "i1": (special.i1, lambda x: mpmath.besseli(1, x), NEAR_ZERO),
    "i1e": (special.i1e, lambda x: mpmath.besseli(1, x) * mpmath.exp(-abs(x)), NEAR_ZERO),
    "log_ndtr": (
        special.log_ndtr,
        lambda x: mpmath.log(mpmath.ncdf(x)),
        [8, 0, -2.9, -3.1, -40, -1e5],
    ),
    "erfcx": (special.erfcx, lambda x: mpmath.erfc(x) * mpmath.exp(x * x), [0, 3.1, 40, 1e5]),
}


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float64, 1e-11)])
@pytest.mark.parametrize("name", CURVES)
def test_curvature_keeps_its_digits(name, dtype, tolerance):
    function, reference, points = CURVES[name]
    for point in torch.tensor(points, dtype=dtype).tolist():
        with mpmath.workdps(80):
            expected = float(mpmath.diff(reference, point, 2))
        found = hessian(lambda x: function(x).sum(), [point], dtype).item()
        assert math.isclose(found, expected, rel_tol=tolerance), point


def test_a_confidently_wrong_probability_does_not_overflow():
    def loss(x):
        return against(F.binary_cross_entropy, 1)(x[:1].sigmoid()) + x.prod()

    assert_exact(hessian(loss, [-60, 1], torch.float32), 1 - torch.eye(2), 1e-6)


def kept(x):
    return torch.arange(len(x)) < 2


def padded(x):
    return x.masked_fill(~kept(x), -torch.inf)


def products(x, **options):
    return x[2:].scatter_reduce(0, torch.tensor([0, 0, 0, 1]), x, "prod", **options)


def halves(function):
    return lambda x: function(*x.chunk(2))


def rows(function):
    return lambda x: function(x.view(2, 2))


def after_relu(function):
    return lambda x: function(x.relu()) + x.sum()


def labelled(loss, **options):
    """An entrywise loss, of which the entries with a NaN label are left out."""
    labels = [0.2, 0.9, torch.nan, 0.5]
    return lambda x: loss(x, x.new_tensor(labels), reduction="none", **options)[[0, 1, 3]]


def after_padding(function):
    """A function of two rows, of which the second is NaN and left out."""
    return lambda x: function(padded(x).view(2, 2).softmax(1) * x[2:])[0]


def between_pairs(function):
    def off_diagonal(x):
        points = x.view(3, 2)
        return function(points[:, None] - points)[~torch.eye(3, dtype=torch.bool)]

    return off_diagonal, [[0.3, 0.8, 1.6, 0.45, -1, 0.1]]


POSITIVE, DEAD = [0.3, 0.8, 0.6, 0.45], [0.3, 0.8, -1, -2]
ZEROS = [[0] * count + POSITIVE[count:] for count in range(1, 5)]
SMOOTH = {
    "exponent zero": (halves(torch.pow), [[2, 1, 0, 0], [0.4, 2, 0, 1]]),
    "polynomial features": (lambda x: x[:, None] ** torch.arange(4), ZEROS[1:2]),
    "learned power of dead units": (
        lambda x: x[1:].relu() ** x[0],
        [[p, 0.8, -1] for p in (0.5, 1, 3)],
    ),
    "root of dead units": (after_relu(torch.sqrt), [DEAD]),
    "root of a mask": (lambda x: (x * kept(x)).sqrt(), [POSITIVE]),
    "dead times live": (lambda x: (x.relu() * x[0]).sqrt() + (x[1] * x.relu()).sqrt(), [DEAD]),
    "dead times a gain": (lambda x: (x[1:].relu() * x[:1]).sqrt(), [DEAD]),
    "layer of dead units": (lambda x: (x[None, 2:].relu() @ x[:2, None]).relu().sqrt(), [DEAD]),
    "entropy of a masked softmax": (
        lambda x: special.entr(p := padded(x).softmax(0)) + 2 * p.xlogy(p),
        [POSITIVE],
    ),
    "kl_div from a masked softmax": (
        lambda x: F.kl_div(x.log_softmax(0), padded(x.flip(0)).softmax(0), reduction="sum"),
        [POSITIVE],
    ),
    "NaN label of mse": (labelled(F.mse_loss), [POSITIVE]),
    "NaN label of l1": (labelled(F.l1_loss), [POSITIVE]),
    "NaN label of huber": (labelled(F.huber_loss, delta=0.07), [POSITIVE]),
    "NaN label of smooth l1": (labelled(F.smooth_l1_loss, beta=0.07), [POSITIVE]),
    "NaN label of logits": (labelled(F.binary_cross_entropy_with_logits), [POSITIVE]),
    "NaN label of a square": (labelled(lambda x, y, reduction: (x - y) ** 2), [POSITIVE]),
    "NaN row of mse": (after_padding(against(F.mse_loss, 1, reduction="none")), [POSITIVE]),
    "NaN row of rms_norm": (after_padding(lambda h: F.rms_norm(h, (2,), eps=0.1)), [POSITIVE]),
    "NaN row of glu": (after_padding(F.glu), [POSITIVE]),
    "unused diagonal of roots": between_pairs(lambda d: d.square().sum(2).sqrt()),
    "unused diagonal of logarithms": between_pairs(lambda d: d.square().sum(2).log()),
    "unused diagonal of inverse norms": between_pairs(lambda d: 1 / d.norm(dim=2)),
    "unused diagonal of cdist": (
        rows(lambda x: (1 / torch.cdist(x, x))[[0, 1], [1, 0]]),
        [[0.3, 0.8, 1.6, 0.45]],
    ),
    "cusp of dead units": (after_relu(lambda x: x.abs() ** 1.5), [DEAD]),
    "distance of equal samples": (lambda x: (x.sin() - x.sin()).norm() + x, [POSITIVE]),
    "power of a level curve": (lambda x: (1 - x.cos()).relu() ** 1.75 + x, [[0, 1]]),
    "power of cancelled slopes": (lambda x: (x.exp() - 1 - x).abs() ** 1.75 + x, [[0, 1]]),
    "std of copies": (lambda x: x.sin().prod().expand(7).std() + x, [POSITIVE]),
    "angle of dead units": (after_relu(lambda x: x[::2].atan2(x[1::2])), [DEAD]),
    "phase of dead units": (after_relu(lambda x: x[::2].add(1j * x[1::2]).angle()), [DEAD]),
    "direction of dead units": (after_relu(lambda x: x[::2].add(1j * x[1::2]).sgn().imag), [DEAD]),
    "unused angle": (halves(lambda y, x: y.atan2(x).cos()[1]), [[0, 0.3, 0, 0.8]]),
    "masked angle": (lambda x: x[:3].atan2(x[3]).exp() * kept(x[:3]), [[0.3, 0.8, 0, 0]]),
    "root of a clamp": (lambda x: x.clamp(min=0) ** (1 / 3), [DEAD]),
    "unused root": (lambda x: torch.where(x > 0, x.sqrt() * x.log(), x), [DEAD]),
    "unused overflow": (lambda x: 1 / (1 + (1000 * (x < 0) - x).exp()), [DEAD]),
    "mean of no entries": (
        lambda x: ((x * kept(x)).view(2, 2).sum(1) / kept(x).view(2, 2).sum(1)).nan_to_num(),
        [POSITIVE],
    ),
    "lp_pool": (after_relu(lambda x: F.lp_pool1d(x[None], 3, 2)), [DEAD]),
    "hypot": (after_relu(lambda x: x[::2].hypot(x[1::2])), [DEAD]),
    "entropy": (after_relu(special.entr), [DEAD]),
    "xlogx": (after_relu(lambda x: x.xlogy(x)), [DEAD]),
    "zero times a logarithm": (
        lambda x: torch.xlogy(1.0 * ~kept(x), x) + torch.xlogy(0, x),
        ZEROS[:2],
    ),
    "xlog1py": (lambda x: special.xlog1py(1.0 * kept(x), x), [DEAD]),
    "logit": (lambda x: x.logit(0.01), [[0, 1, 0.3]]),
    "polar": (after_relu(lambda x: torch.polar(x, x[0].expand(4)).imag), [DEAD]),
    "modulus": (after_relu(lambda x: torch.complex(x[::2], x[1::2]).abs()), [DEAD]),
    "std": (after_relu(rows(lambda x: x.std(1))), [DEAD]),
    "std_mean": (after_relu(rows(lambda x: sum(torch.std_mean(x, 1, correction=0)))), [DEAD]),
    "squared std": (lambda x: x.std() ** 2, [[0, 0, 0], [0.1, 0.1, 0.1], [0.1] * 7]),
    "powers of norms": (rows(lambda x: x.norm(dim=1) ** 4 + x.norm(3, 1) ** 4.5), ZEROS[1:2]),
    "renorm": (rows(lambda x: x.renorm(2, 0, 0.7)), ZEROS),
    "prod": (lambda x: x.cumprod(0) + x.prod(), ZEROS),
    "prod of a rounded zero": (lambda x: x.sinc().prod(), [[1, 0, 0], [1, 0.3, 0.6]]),
    "scattered product": (products, ZEROS),
    "scattered product without self": (lambda x: products(x, include_self=False), ZEROS),
    "index_reduce": (
        rows(lambda x: (x + 1).index_reduce(1, torch.tensor([0, 0]), x, "prod")),
        ZEROS,
    ),
    "det": (rows(torch.det), [*ZEROS, [1, 1, 1, 1]]),
    "det of rank one": (lambda x: x.view(3, 3).det(), [[1, 2, 3, 2, 4, 6, -1, -2, -3]]),
    "softmax": (lambda x: padded(x).view(2, 2).softmax(1).nan_to_num(), [POSITIVE]),
    "log_softmax": (lambda x: padded(x).view(2, 2).log_softmax(1)[0], [POSITIVE]),
    "logsumexp": (lambda x: padded(x).view(2, 2).logsumexp(1).exp(), [POSITIVE]),
    "logcumsumexp": (lambda x: padded(x).flip(0).logcumsumexp(0).exp(), [POSITIVE]),
    "masked entropy": (lambda x: (padded(x).softmax(0) * padded(x).log_softmax(0))[:2], [POSITIVE]),
    "minus infinity": (
        lambda x: sum(f(x + padded(0 * x.detach())) for f in (torch.erf, torch.atan, F.softplus)),
        [POSITIVE],
    ),
    "learned target": (
        halves(lambda x, y: F.binary_cross_entropy(x, y, torch.tensor([2.0, 3]), reduction="none")),
        [POSITIVE],
    ),
    "learned target of logits": (
        halves(
            lambda x, y: F.binary_cross_entropy_with_logits(
                x, y, torch.tensor([2.0, 3]), pos_weight=torch.tensor([0.5, 4])
            )
        ),
        [POSITIVE],
    ),
}


def bent(function):
    return lambda x: (function(x) + 0.4).sin().sum()


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("name", SMOOTH)
def test_a_smooth_loss_has_its_hessian(name):
    function, points = SMOOTH[name]
    for point in points:
        expected = second_differences(bent(function), point)
        torch.testing.assert_close(hessian(bent(function), point), expected, rtol=1e-5, atol=1e-5)


CUBIC = {
    "cubed length": lambda x: (x * x).sum() ** 1.5,
    "cubed length of a layer": lambda x: (x[None] @ x[:, None]).sum() ** 1.5,
    "norm of cancelled curves": lambda x: (x.sinh() - x.sin()).norm(),
}


@pytest.mark.parametrize("name", CUBIC)
def test_a_term_of_third_order_has_no_curvature(name):
    assert hessian(lambda x: CUBIC[name](x) + x.prod(), [0, 0]).equal(1 - torch.eye(2))


ONE_GROUP = torch.zeros(3, dtype=torch.long)
PRODUCTS = {
    "prod": torch.prod,
    "prod along an axis": lambda x: x[:, None].expand(3, 2).prod(-2, keepdim=True)[0, 1],
    "cumprod": lambda x: x[None].cumprod(-1)[0, -1],
    "scatter_reduce": lambda x: torch.ones_like(x).scatter_reduce(0, ONE_GROUP, x, "prod")[0],
    "index_reduce": lambda x: x.index_reduce(0, ONE_GROUP, x, "prod", include_self=False)[0],
}


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_with_a_small_factor(name, dtype):
    for small in (3.3e-5, 4.1e-7, 5.7e-10, 3.9e-17):
        expected = torch.tensor([[0, 1.3, 0.7], [1.3, 0, small], [0.7, small, 0]], dtype=dtype)
        torch.testing.assert_close(hessian(PRODUCTS[name], [small, 0.7, 1.3], dtype), expected)


SINGULAR = {
    "root": (torch.sqrt, [0, 1]),
    "root with a level input": (lambda x: x.square().sum().sqrt(), [0, 0]),
    "root of a product": (lambda x: (x * x * x * x).sqrt(), [0, 1]),
    "root of a power of a norm": (lambda x: (x.norm() ** 4).sqrt(), [0, 0]),
    "root of a cubed norm": (lambda x: (x.norm() ** 3).mean() ** (2 / 3), [0, 0]),
    "root of a level ReLU": (lambda x: (x * x).sum().relu().sqrt().cos(), [0, 0]),
    "root of a ReLU of a kink": (lambda x: x.abs().relu().sqrt(), [0, 1]),
    "angle of a clamped cosine": (lambda x: F.hardtanh(x.sum().cos()).acos() ** 2, [0, 0]),
    "root of a difference of curves": (lambda x: (x.sinh() - x.sin()) ** (2 / 3), [0, 1]),
    "root of a zero layer": (lambda x: (x[None, 2:] @ x[:2, None]).sqrt(), [0, 0, 0, 0]),
    "root of three zeros": (lambda x: products(x)[0] ** (2 / 3), [0, 0, 0, 1]),
    "distance of equal points": (
        between_pairs(lambda d: d.square().sum(2).sqrt())[0],
        [1, 2, 1, 2, 0, 0],
    ),
    "cusp": (lambda x: x.abs() ** 1.5, [0, 1]),
    "root of level kinks": (lambda x: ((s := x * x) - s.clamp(max=0)).sqrt(), [0, 1]),
    "norm of a level input": (lambda x: (x * x).norm(), [0, 0]),
    "std of a level input": (lambda x: x.cos().std(), [0, 0]),
    "norm of cancelled slopes": (lambda x: (x.exp() - 1 - x).norm(), [0, 0]),
    "std of cancelled slopes": (lambda x: torch.stack([x.exp(), 1 + x]).std(0), [0, 1]),
    "distance of tangent curves": (lambda x: torch.cdist(x[None].log1p(), x[None]), [0, 0]),
    "norm of a cancelled layer": (
        lambda x: (x[None, :1] @ x[1:, None] - x.sum() + 1).norm(),
        [1, 1],
    ),
    "cusp behind a curve": (lambda x: x.abs().sin() ** 1.5, [0, 1]),
    "cusp behind a sum of sizes": (lambda x: x.norm(1) ** 1.5, [0, 0]),
    "root of a cubed length": (lambda x: ((x * x).sum() ** 1.5) ** (2 / 3), [0, 0]),
    "angle": (halves(torch.atan2), [0, 0]),
    "angle of a level point": (halves(lambda y, x: torch.atan2(y**3, x**3)), [0, 0]),
    "angle along an axis": (lambda x: torch.atan2(torch.zeros(()), x), [0, 1]),
    "angle without a gradient": (halves(lambda y, x: y.atan2(x).cos()), [0, 0]),
    "angle times a zero": (halves(lambda y, x: x * x * y.atan2(x)), [0, 0]),
    "angle behind a dead unit": (halves(lambda y, x: (y.atan2(x) - 1).relu()), [0, 0]),
    "phase": (halves(lambda a, b: torch.complex(a, b).angle()), [0, 0]),
    "direction": (halves(lambda a, b: torch.complex(a, b).sgn().real), [0, 0]),
    "root of a kink": (lambda x: x.abs().sqrt(), [0, 1]),
    "root with no gradient": (halves(lambda a, b: (a * b.sqrt()).cos()), [1, 0]),
    "edge of a mask": (lambda x: torch.where(x > 0, x.sqrt(), 0), [0, 1]),
    "filled hole": (lambda x: torch.where(x == 0, 1, x.sin() / x), [0, 1]),
    "lp_pool": (lambda x: F.lp_pool1d(x[None], 2, 2), [0, 0]),
    "hypot": (halves(torch.hypot), [0, 0]),
    "std": (torch.std, [1, 1]),
    "std with a rounded mean": (torch.std, [0.1] * 7),
    "std_mean": (lambda x: torch.std_mean(x)[0], [1, 1]),
    "modulus": (halves(lambda a, b: torch.complex(a, b).abs()), [0, 0]),
    "polar": (halves(lambda a, b: torch.polar(a, b).imag), [0, 1]),
    "xlogx": (lambda x: x.xlogy(x), [0, 1]),
    **{f"zero to the {p}": (halves(torch.pow), [0, p]) for p in (0, 0.5, 1, 1.5)},
}


@pytest.mark.parametrize("name", SINGULAR)
def test_a_singularity_is_refused(name):
    function, point = SINGULAR[name]
    with pytest.raises(O2Error, match=r"derivatives are not, at .*epsilon"):
        hessian(bent(function), point)


def test_the_singular_operation_is_named_among_harmless_ones():
    with pytest.raises(O2Error, match=r"not, at pow \(PowBackward0\), [^;]*$"):
        hessian(lambda x: x[0].relu().sqrt() + x[1] ** 0.5, [-1, 0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("measure", "copies"),
    [(torch.pdist, 2), (lambda h: torch.cdist(h, h), 4), (lambda h: h[:2].std(0), 0)],
)
def test_equal_samples_stay_equal_through_curved_layers(measure, copies, dtype):
    net = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.GELU(), nn.Linear(4, 2), nn.Tanh())
    x = torch.randn(2, 3)
    expected = loop_hessian(lambda: net(x).diff(dim=0).norm(), net)
    found = O2Model(net.to(dtype)).hessian(measure(net(x[[0, 0, 1]].to(dtype))).sum()).to_dense()
    torch.testing.assert_close(found, copies * expected.to(dtype), rtol=1e-3, atol=1e-3)


POLES = {
    "root": torch.sqrt,
    "norm of a level input": lambda h: h.square().norm(dim=1, keepdim=True) + h,
    "angle": lambda h: h.atan2(h.flip(1)),
}


@pytest.mark.parametrize("name", POLES)
def test_a_singularity_refuses_only_the_layers_that_move_it(name):
    net = Net(
        lambda m, x: m.head(POLES[name](m.before(x)) + m.beside(x + 1).tanh()),
        before=nn.Linear(2, 2),
        beside=nn.Linear(2, 2),
        head=nn.Linear(2, 3),
    )
    net.before.weight.data.abs_()
    net.before.bias.data.zero_()
    x, y = torch.tensor([[0.0, 0], [0.3, 0.8]]), torch.tensor([0, 2])
    model = O2Model(net, F.cross_entropy)
    model.criterion(model(x), y).backward()
    others = nn.ModuleList([net.beside, net.head])
    expected = loop_hessian(lambda: F.cross_entropy(net(x), y), others)
    for h in (model.hessian(), model.hessian_over([(x, y)])):
        assert_exact(h.restrict("beside", "head").to_dense(), expected)
        assert_exact(h.restrict("beside", "head") @ torch.ones(15), expected.sum(1))
        assert_exact(h.block("beside", "head"), expected[:6, 6:])
        assert_exact(h.by_layer()["head"].diagonal(), expected.diagonal()[6:])
        assert_exact(h.block("head.bias"), sum(h.output_block("head").view(2, 3, 2, 3).sum(2)))
        for read in (
            h.to_dense,
            h.diagonal,
            h.eigvalsh,
            h.gauss_newton().to_dense,
            h.by_layer()["before"].eigvalsh,
            h.preconditioned(torch.ones(21)).to_dense,
            partial(h.trace, 2),
            partial(h.top, 1),
            partial(h.block, "head", "before"),
            partial(h.restrict("head").output_block, "before"),
        ):
            with pytest.raises(O2Error, match=r"derivatives are not, at .*'before"):
                read()


def test_a_saturated_entropy_keeps_its_digits():
    def entropy(*logits):
        total = sum(map(mpmath.exp, logits))
        return mpmath.log(total) - sum(z * mpmath.exp(z) for z in logits) / total

    for point in ([15, 0.25, -0.5], [30, 0.25, -0.5]):
        orders = [[(k == i) + (k == j) for k in range(3)] for i in range(3) for j in range(3)]
        with mpmath.workdps(60):
            expected = torch.tensor([float(mpmath.diff(entropy, point, n)) for n in orders])
        found = hessian(lambda x: Categorical(logits=x).entropy(), point, torch.float32)
        assert (found.flatten() - expected).norm() < 1e-5 * expected.norm()


def test_a_finite_mask_that_absorbs_a_row_of_scores_passes_their_changes():
    """The row's probabilities are uniform, and have the slopes that the graph gives them."""
    mask = torch.zeros(2, 2).index_fill(0, torch.tensor(1), torch.finfo(torch.float64).min)
    point = torch.randn(12)

    def fused(x):
        return F.scaled_dot_product_attention(*x.view(3, 1, 1, 2, 2), mask)

    def scores(x):
        return x[:4].view(2, 2) @ x[4:8].view(2, 2).T / 2**0.5

    def shifted(x):
        return (scores(x) - scores(point) * (mask != 0)).softmax(1) @ x[8:].view(2, 2)

    expected = second_differences(bent(shifted), point.tolist())
    torch.testing.assert_close(hessian(bent(fused), point.tolist()), expected, rtol=0, atol=1e-5)


def flat_at_zero(function):
    """The same function of a ReLU's output, in a form that double backward can take."""
    return lambda h: torch.where(h > 0, function(h.masked_fill(h <= 0, 1)), 0)


BEHIND_DEAD_UNITS = {
    "root": (lambda m, h: h.sqrt(), None),
    "learned power": (lambda m, h: h**m.power, None),
    "entropy": (lambda m, h: special.entr(h), None),
    "lp_pool": (
        lambda m, h: F.lp_pool2d(h, 2, 2),
        lambda m, h: flat_at_zero(torch.sqrt)(4 * F.avg_pool2d(h.square(), 2)),
    ),
}


@pytest.mark.parametrize("name", BEHIND_DEAD_UNITS)
def test_dead_units_on_every_path(name, every_strategy):
    function, plain = BEHIND_DEAD_UNITS[name]
    plain = plain or (lambda m, h: flat_at_zero(lambda h: function(m, h))(h))
    net = Net(
        lambda m, x, f: m.head(f(m, m.conv(x).relu())[..., :2, :2].flatten(1)),
        conv=nn.Conv2d(1, 2, 2),
        power=nn.Parameter(torch.tensor(0.7)),
        head=nn.Linear(8, 2),
    )
    net.conv.bias.data.fill_(-0.4)
    x, y = torch.randn(3, 1, 5, 5), torch.tensor([0, 1, 0])
    assert not F.max_pool2d(net.conv(x).relu(), 2).all()
    expected = loop_hessian(lambda: F.cross_entropy(net(x, plain), y), net)
    model = O2Model(net, F.cross_entropy)
    model.criterion(model(x, function), y).backward()
    for _ in every_strategy(turn=len(name)):
        assert_every_read_exact(model, expected)


def by_hand(layer, h, padding):
    scores = (h @ layer.out_proj(h).mT).masked_fill(padding[:, None], -torch.inf)
    return scores.softmax(2).masked_fill(padding[:, None], 0) @ h


def additive(layer, h, padding):
    scores = h @ layer.out_proj(h).mT + torch.where(padding, -torch.inf, 0)[:, None]
    return scores.softmax(2) @ h


ATTENTIONS = {
    "by hand": by_hand,
    "additive mask": additive,
    "fused": lambda layer, h, padding: F.scaled_dot_product_attention(
        h[:, None], layer.out_proj(h)[:, None], h[:, None], ~padding[:, None, None]
    )[:, 0],
    "module": lambda layer, h, padding: layer(h, h, h, padding)[0],
    "module without weights": lambda layer, h, padding: layer(h, h, h, padding, False)[0],
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_with_a_sample_that_is_all_padding(name, every_strategy):
    net = Net(
        lambda m, x, padding: m.after(ATTENTIONS[name](m.layer, m.before(x), padding)),
        before=nn.Linear(2, 4),
        layer=nn.MultiheadAttention(4, 2, batch_first=True),
        after=nn.Sequential(nn.LayerNorm(4), nn.GELU(), nn.Linear(4, 1), nn.Tanh()),
    )
    x, padding = torch.randn(3, 3, 2), torch.arange(3) >= torch.tensor([[3], [2], [0]])
    expected = loop_hessian(lambda: net(x[:2], padding[:2]).sin().sum(), net)
    model = O2Model(net)
    model.watch(model(x, padding)[:2].sin().sum()).backward()
    assert paths(model)["before"].startswith("fast")
    for _ in every_strategy(turn=len(name), tile_entries=400):
        assert_every_read_exact(model, expected)


UNDER_A_DERIVATIVE = {
    "sinc": torch.sinc,
    "polynomial features": lambda h: h[..., None] ** torch.arange(4.0),
    "exponent zero": lambda h: (2 + h.sin()) ** h,
}


SLOPES = {
    "autograd": lambda f, x: torch.autograd.grad(f(x), x, create_graph=True)[0],
    "func.grad": lambda f, x: torch.func.grad(f)(x),
    "jacfwd": lambda f, x: torch.func.jacfwd(f)(x),
}


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@pytest.mark.parametrize("how", SLOPES)
@pytest.mark.parametrize("name", UNDER_A_DERIVATIVE)
def test_special_points_under_an_input_derivative(name, how):
    net = Net(lambda m, x: UNDER_A_DERIVATIVE[name](m.layer(x)), layer=nn.Linear(1, 2))
    net.layer.bias.data.zero_()
    model, x = O2Model(net), torch.tensor([[0.0], [1e-7], [0.1], [1]], requires_grad=True)

    def loss():
        return SLOPES[how](lambda x: model(x).sin().sum(), x).sin().sum()

    if (name, how) == ("polynomial features", "jacfwd"):  # Its formula takes the logarithm of zero.
        with pytest.raises(O2Error, match="derivatives are not"):
            model.hessian(loss()).to_dense()
    else:
        assert_matches_differences(model.hessian(loss()).to_dense(), loss, net)
