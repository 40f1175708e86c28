import pytest
import torch
from torch import nn
from torch.distributions import MultivariateNormal
from torch.func import functional_call, jacrev
from torch.nn.utils import parameters_to_vector

from o2grad import O2Error, O2Model, Posterior
from o2grad.inference import posterior as module
from tests.curvature.test_fisher import dense
from tests.helpers import zoo
from tests.helpers.oracle import assert_exact

STRUCTURES = ["kronecker", "diagonal", "full"]


def classifier(reduction="mean"):
    layers = nn.Conv1d(2, 4, 2), nn.GroupNorm(2, 4), nn.Tanh(), nn.Flatten(), nn.Linear(12, 3)
    x, y = torch.randn(11, 2, 4), torch.randint(3, (11,))
    model = O2Model(nn.Sequential(*layers), nn.CrossEntropyLoss(reduction=reduction))
    return model, x, y, list(zip(x.split(5), y.split(5), strict=True))


def jacobian(net, x):
    found = jacrev(lambda values: functional_call(net, values, x))(dict(net.named_parameters()))
    return torch.cat([each.flatten(2) for each in found.values()], 2).detach()


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("structure", [*STRUCTURES, "corrected"])
def test_classification_against_dense_matrices(structure, reduction, monkeypatch):
    monkeypatch.setattr(module, "_PIECE_BYTES", 10_000)
    model, x, y, batches = classifier(reduction)
    net, corrected = model.module, structure == "corrected"
    p, j = net(x).softmax(1).detach(), jacobian(net, x)
    total = (j.mT @ (p.diag_embed() - p[:, :, None] * p[:, None]) @ j).sum(0)
    if structure == "diagonal":
        total = total.diagonal().diag()
    elif structure != "full":
        summed = O2Model(net, nn.CrossEntropyLoss(reduction="sum")).hessian_over([(x, y)])
        total = dense(summed.kronecker(corrected=corrected))
    precision, theta = total + 2 * torch.eye(len(total)), parameters_to_vector(net.parameters())
    evidence = p[range(11), y].log().sum() - theta @ theta - (precision / 2).logdet() / 2
    test = torch.randn(9, 2, 4)
    outputs, j = net(test).detach(), jacobian(net, test)

    structure = "kronecker" if corrected else structure
    posterior = Posterior(model, batches, structure=structure, prior=2, corrected=corrected)
    zoo.shake(net)
    later = parameters_to_vector(net.parameters())
    assert_exact(posterior.log_evidence(), evidence.detach(), 1e-7)
    with torch.no_grad():
        mean, covariance = posterior.predict(test)
    assert_exact(mean, outputs)
    assert_exact(covariance, j @ precision.inverse() @ j.mT, 1e-7)
    assert torch.equal(parameters_to_vector(net.parameters()), later)

    whitened = (posterior.sample(20_000) - theta) @ torch.linalg.cholesky(precision)
    assert (whitened.T @ whitened / 20_000 - torch.eye(len(total))).abs().max() < 0.05
    best = posterior.tune(), posterior.log_evidence()
    for factor in (0.99, 1.01):
        posterior.prior = factor * best[0]
        assert posterior.log_evidence() < best[1]


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("structure", ["kronecker", "full"])
def test_linear_regression_has_a_closed_form(structure, reduction):
    x, net = torch.randn(40, 3), nn.Linear(3, 2, bias=False)
    y = x @ torch.randn(3, 2) + 0.3 * torch.randn(40, 2)
    precision = x.T @ x / 0.3**2 + 2 * torch.eye(3)
    net.weight.data = torch.linalg.solve(precision, x.T @ y / 0.3**2).T.contiguous()
    model = O2Model(net, nn.MSELoss(reduction=reduction))
    posterior = Posterior(model, (x, y), structure=structure, prior=2, noise=0.3)
    marginal = MultivariateNormal(torch.zeros(40), x @ x.T / 2 + 0.3**2 * torch.eye(40))
    assert_exact(posterior.log_evidence(), marginal.log_prob(y.T).sum())
    variances = (x @ precision.inverse() * x).sum(1)
    assert_exact(posterior.predict(x)[1], variances[:, None, None] * torch.eye(2))
    posterior.tune()
    assert posterior.noise == 0.3

    free = Posterior(model, (x, y), structure=structure)
    assert free.noise == pytest.approx(1 if reduction == "mean" else 0.5**0.5)
    prior, noise, best = free.tune(), free.noise, free.log_evidence()
    assert noise == pytest.approx(0.3, rel=0.2)
    for first, second in [(1.01, 1), (0.99, 1), (1, 1.01), (1, 0.99)]:
        free.prior, free.noise = first * prior, second * noise
        assert free.log_evidence() < best


def test_frozen_layers_are_constants():
    model, x, _, batches = classifier()
    model.module[:4].requires_grad_(False)
    head = O2Model(model.module[4], nn.CrossEntropyLoss())
    features = [(model.module[:4](inputs), labels) for inputs, labels in batches]
    expected = Posterior(head, features).predict(model.module[:4](x))[1]
    assert_exact(Posterior(model, batches).predict(x)[1], expected)


def test_bad_input():
    model, x, _, batches = classifier()
    for options, message in [
        ({"structure": "kron"}, "Unknown structure"),
        ({"prior": 0}, "above zero"),
        ({"noise": 1}, "Only a regression"),
        ({"structure": "full", "corrected": True}, "for structure='kronecker' alone"),
    ]:
        with pytest.raises(O2Error, match=message):
            Posterior(model, batches, **options)
    with pytest.raises(O2Error, match="needs an O2Model"):
        Posterior(model.module, batches)
    with pytest.raises(O2Error, match="no samples"):
        Posterior(model, batches).predict(x[:0])
    nn.utils.vector_to_parameters(torch.zeros(67), model.parameters())
    with pytest.raises(O2Error, match="no maximum"):
        Posterior(model, batches).tune()
    net, criterion, (x,), y = zoo.batchnorm_train()
    with pytest.raises(O2Error, match=r"net\.eval\(\)"):
        Posterior(O2Model(net, criterion), (x, y))
    assert Posterior(O2Model(net.eval(), criterion), (x, y)).predict(x)[1].shape == (5, 2, 2)


@pytest.mark.parametrize("budget", [None, "2MB"])
def test_it_counts_the_samples_of_unequal_batches_as_it_fits(budget):
    net, x, y = nn.Linear(3, 2, bias=False), torch.randn(23, 3), torch.randn(23, 2)
    batches = list(zip(x.split([8, 8, 6, 1]), y.split([8, 8, 6, 1]), strict=True))
    posterior = Posterior(O2Model(net, nn.MSELoss(), memory_budget=budget), batches, noise=0.5)
    variances = (x @ (x.T @ x / 0.5**2 + torch.eye(3)).inverse() * x).sum(1)
    assert_exact(posterior.predict(x)[1], variances[:, None, None] * torch.eye(2))
    whole = Posterior(O2Model(net, nn.MSELoss()), (x, y), noise=0.5)
    assert_exact(posterior.log_evidence(), whole.log_evidence())


def test_a_bias_shares_the_work_of_its_weight():
    net = nn.Sequential(nn.Linear(20, 30), nn.Tanh(), nn.Linear(30, 4))
    model, x, y = O2Model(net, nn.CrossEntropyLoss()), torch.randn(9, 20), torch.randint(4, (9,))
    k, j = model.hessian_over([(x, y)]).kronecker(), jacobian(net, x)
    assert k._basis.blocks[0].rows is k._basis.blocks[1].rows
    precision = 9 * dense(k) + torch.eye(k.shape[0])
    assert_exact(Posterior(model, (x, y)).predict(x)[1], j @ precision.inverse() @ j.mT)


def test_a_prediction_at_a_pole_is_refused():
    net = zoo.Net(lambda m, x: m.head(m.body(x).sqrt()), body=nn.Linear(1, 1), head=nn.Linear(1, 1))
    nn.init.ones_(net.body.weight)
    nn.init.zeros_(net.body.bias)
    posterior = Posterior(O2Model(net, nn.MSELoss()), [(torch.rand(4, 1) + 1, torch.rand(4, 1))])
    with pytest.raises(O2Error, match="derivatives are not"):
        posterior.predict(torch.zeros(1, 1))


def test_keywords_pass_through_a_wrapper():
    class Masked(nn.Linear):
        def forward(self, x, mask):
            return super().forward(x * mask)

    class Wrapper(nn.Sequential):
        def forward(self, *args, **kwargs):
            return self[0](*args, **kwargs)

    net, x = Wrapper(Masked(3, 2)), torch.randn(5, 3)
    posterior = Posterior(O2Model(net, nn.MSELoss()), [((x, x), torch.randn(5, 2))])
    assert_exact(posterior.predict({"mask": x, "x": x})[1], posterior.predict((x, x))[1])


@pytest.mark.parametrize("count", [1, 6])
def test_a_summed_loss_over_single_samples(count):
    net, x, y = nn.Linear(3, 2), torch.randn(count, 3), torch.randn(count, 2)
    singles = list(zip(x.split(1), y.split(1), strict=True))
    summed = Posterior(O2Model(net, nn.MSELoss(reduction="sum")), singles, noise=1)
    mean = Posterior(O2Model(net, nn.MSELoss()), (x, y), noise=1)
    assert_exact(summed.log_evidence(), mean.log_evidence())


@pytest.mark.parametrize("layer", [nn.Dropout, lambda: nn.BatchNorm1d(3, affine=False)])
def test_a_frozen_part_in_training_mode_is_refused(layer):
    model = O2Model(nn.Sequential(layer(), nn.Linear(3, 2)), nn.MSELoss())
    pair = torch.randn(5, 3), torch.randn(5, 2)
    with pytest.raises(O2Error, match="layer '0' is in training mode"):
        Posterior(model, pair)
    assert Posterior(model.eval(), pair).log_evidence().isfinite()


def test_no_piece_has_a_single_sample_for_squeeze_to_drop():
    net, x = zoo.Net(lambda m, x: m.layer(x).squeeze(), layer=nn.Linear(3, 1)), torch.randn(6, 3)
    posterior = Posterior(O2Model(net, nn.MSELoss()), (x, x[:, 0]))
    assert_exact(posterior.predict(x[:5])[1], posterior.predict(x)[1][:5])
