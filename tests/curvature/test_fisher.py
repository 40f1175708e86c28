import pytest
import torch
import torch.nn.functional as F
from torch import nn

from o2grad import O2Error, O2Model
from tests.curvature.test_sample_gradients import INTERACTING, shares_by_outputs, transformer
from tests.helpers import zoo
from tests.helpers.oracle import assert_exact, assert_spectrum_exact, flat

GENERATOR = torch.Generator().manual_seed(0)
X, VALUES = torch.rand(2, 7, 3, generator=GENERATOR, dtype=torch.float64)
CRITERIA = {
    "cross-entropy": lambda o, y, r: F.cross_entropy(o, y.argmax(1), reduction=r),
    "smoothed": lambda o, y, r: F.cross_entropy(o, y.argmax(1), label_smoothing=0.1, reduction=r),
    "probabilities": lambda o, y, r: F.cross_entropy(o, y, reduction=r),
    "squares": lambda o, y, r: F.mse_loss(o, y, reduction=r),
    "logistic": lambda o, y, r: F.binary_cross_entropy_with_logits(o, y, reduction=r),
    "Huber": lambda o, y, r: F.huber_loss(o, y, reduction=r),
    "Poisson": lambda o, y, r: F.poisson_nll_loss(o, y, reduction=r),
    "distillation": lambda o, y, r: (
        16 * F.kl_div(o.log_softmax(1), y, reduction=r.replace("mean", "batchmean"))
    ),
    "by hand": lambda o, y, r: getattr((o - y).square().sum(1) / 2, r)(),
    "a norm": lambda o, y, r: getattr(((o - y).square().sum(1) + 1).sqrt(), r)(),
}


def dense(matrix):
    return matrix @ torch.eye(matrix.shape[0])


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("name", CRITERIA)
def test_empirical_is_of_each_samples_own_loss(name, reduction):
    net = zoo.mlp(out=3)
    model = O2Model(net, lambda o, y: CRITERIA[name](o, y, reduction))
    own = [model.criterion(net(x), y) for x, y in zip(X.split(1), VALUES.split(1), strict=True)]
    parameters = list(net.parameters())
    rows = torch.stack([flat(torch.autograd.grad(each, parameters), parameters) for each in own])
    expected = rows.T @ rows / (7 if reduction == "mean" else 1)
    h = model.hessian(model.criterion(model(X), VALUES))
    assert_exact(h.fisher("empirical").to_dense(), expected)
    over = model.hessian_over(list(zip(X.split(3), VALUES.split(3), strict=True)))
    assert_exact(over.fisher("empirical").to_dense(), expected)
    assert_exact((3 * over + h).fisher("empirical").diagonal(), 4 * expected.diagonal())


@pytest.mark.parametrize(
    "name", [n for n in zoo.SOUND if n not in {*INTERACTING, "penalty_in_loss"}]
)
def test_every_read_of_the_empirical_one(name):
    rows, h = shares_by_outputs(name), zoo.after_backward(name)[0].hessian()
    expected = rows.T @ rows * (1 if name in ("bce_sum", "constant_gradient") else len(rows))
    fisher = h.fisher("empirical")
    assert_exact(fisher.to_dense(), expected)
    assert_exact(dense(fisher), expected)
    assert_exact(fisher.diagonal(), expected.diagonal())
    assert_exact(fisher.eigvalsh(), torch.linalg.eigvalsh(expected))
    assert_exact(fisher.gradient, h.gradient)


def test_every_strategy(every_strategy):
    net, tokens = transformer(), torch.randint(6, (3, 4))
    model = O2Model(net, nn.CrossEntropyLoss())
    h = model.hessian(model.criterion(model(tokens).flatten(0, 1), tokens.flatten()))
    rows = h.sample_gradients().to_dense()
    for _ in every_strategy(turn=0):
        assert_exact(h.fisher("empirical").to_dense(), 3 * rows.T @ rows)
    assert_spectrum_exact(h.fisher("empirical"), 3 * rows.T @ rows)
    value, error = map(torch.stack, zip(*h.fisher("empirical").traces(200).values(), strict=True))
    assert (value.sum() - 3 * rows.square().sum()).abs() <= 4 * error.sum() + 1e-12


@pytest.mark.parametrize("name", CRITERIA)
def test_sampled_is_unbiased(name):
    model = O2Model(zoo.mlp(out=3), lambda o, y: CRITERIA[name](o, y, "mean"))
    h = model.hessian_over(list(zip(X.split(4), VALUES.split(4), strict=True)))
    expected, state = h.gauss_newton().to_dense(), torch.get_rng_state()
    one = h.fisher("sampled", seed=3)
    assert len(one.eigh().values) == 7
    assert_exact(dense(one), h.fisher("sampled", seed=3).to_dense())
    assert not torch.allclose(dense(one), h.fisher("sampled", seed=4).to_dense())
    # The error of a mean of 1,600 is about a fortieth of that of one.
    error = (h.fisher("sampled", samples=1600).to_dense() - expected).norm()
    assert error < (one.to_dense() - expected).norm() / 12
    assert torch.equal(state, torch.get_rng_state())


def test_sampled_draws_do_not_depend_on_a_budget():
    net, x, y = zoo.mlp(out=3), torch.randn(64, 3), torch.randint(3, (64,))
    found = [
        O2Model(net, nn.CrossEntropyLoss(), **options)
        .hessian_over([(x, y)] * 2)
        .fisher("sampled")
        .to_dense()
        for options in ({}, {"memory_budget": "2MB"}, {"memopt": True})
    ]
    assert_exact(found[1], found[0])
    assert_exact(found[2], found[0])


def test_what_has_no_sampled_fisher():
    net = zoo.mlp(out=3)
    model = O2Model(net, lambda out, y: F.mse_loss(out.sin(), y + 5))
    h = model.hessian(model.criterion(model(X), VALUES))
    for read in (lambda: h.fisher("sampled"), h.kronecker):
        with pytest.raises(O2Error, match="not convex"):
            read()
    with pytest.raises(O2Error, match="'empirical', 'sampled'"):
        h.fisher("exact")
    with pytest.raises(O2Error, match="samples cannot be 0"):
        h.fisher("sampled", samples=0)
    linear = zoo.after_backward("constant_gradient")[0].hessian()
    assert not linear.fisher("sampled").to_dense().any()
    assert not linear.kronecker(corrected=True).eigvalsh().any()
