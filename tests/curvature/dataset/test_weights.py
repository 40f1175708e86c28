"""How batches are weighted: criteria on the data that they see, and nets with their own loss."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import distributions, nn

from o2grad import O2Error, O2Model
from o2grad.curvature.dataset import joined
from tests.curvature.dataset.test_loader import split
from tests.helpers import zoo
from tests.helpers.oracle import assert_exact, loop_hessian

MSE = nn.MSELoss()


def errors(o, y):
    return (o - y).square().sum(1)


def mean_above(values, margin):
    return values[values > margin].sum() / (values > margin).sum().clamp(min=1)


# Each is a plain mean or sum near the outputs that the trials of the weights make up.
ONLY_ON_SOME_DATA = {
    "flooded": lambda o, y: (MSE(o, y) - 0.01).abs(),
    "floor": lambda o, y: MSE(o, y).clamp(min=0.01),
    "above a margin": lambda o, y: mean_above(errors(o, y), 0.01),
    "hardest of many": lambda o, y: errors(o, y).topk(min(len(y), 20))[0].mean(),
}


def nearly_fitted(deviations):
    """A net, and targets that it misses by these `deviations`, four samples for each."""
    net, x = zoo.mlp(), torch.randn(4 * len(deviations), 3)
    net[2].bias.data.fill_(10)
    noise = torch.tensor(deviations).repeat_interleave(4)[:, None] * torch.randn(len(x), 2).sign()
    return net, x, net(x).detach() + noise


@pytest.mark.parametrize("name", ONLY_ON_SOME_DATA)
def test_a_criterion_that_does_not_add_up_on_these_data(name):
    net, x, y = nearly_fitted([0.2, 0.3, 0.2, 0.4, 0.05, 0.3])
    model = O2Model(net, ONLY_ON_SOME_DATA[name])
    with pytest.raises(O2Error, match="On these data"):
        model.hessian_over(split(x, y))


@pytest.mark.parametrize("name", ONLY_ON_SOME_DATA)
def test_the_same_criterion_on_data_where_it_does(name):
    criterion, (net, x, y) = ONLY_ON_SOME_DATA[name], nearly_fitted([0.2, 0.3, 0.4])
    expected = loop_hessian(lambda: criterion(net(x), y), net)
    assert_exact(O2Model(net, criterion).hessian_over(split(x, y, 5)).to_dense(), expected)


@pytest.mark.parametrize("good", range(1, 5))
def test_a_set_too_large_to_join_is_checked_in_overlapping_parts(good, monkeypatch):
    monkeypatch.setattr(joined, "_SAMPLES", 9)
    net, x, y = nearly_fitted([0.2] * good + [0.05] * (5 - good))
    with pytest.raises(O2Error, match="On these data"):
        O2Model(net, ONLY_ON_SOME_DATA["flooded"]).hessian_over(split(x, y))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_check_runs_where_gradients_are_off(mode):
    net, x, y = nearly_fitted([0.2, 0.05, 0.3])
    model = O2Model(net, ONLY_ON_SOME_DATA["flooded"])
    with mode(), pytest.raises(O2Error, match="On these data"):
        model.hessian_over(split(x, y))


@pytest.mark.cpu
def test_the_check_ignores_autocast_and_leaves_no_trace():
    def run(m, o, y):
        m.calls += 1
        torch.rand(1)
        return errors(o @ mixer, y).mean()

    net, (x, y, mixer) = zoo.mlp(out=3).float(), torch.randn(3, 3, 3).float()
    criterion, state = zoo.Net(run), torch.get_rng_state()
    criterion.register_buffer("calls", torch.zeros(()))
    with torch.autocast("cpu"):
        found = O2Model(net, criterion).hessian_over(split(x, y, 2)).to_dense()
    assert criterion.calls == 0 and torch.equal(torch.get_rng_state(), state)
    net, x, y, mixer = net.double(), x.double(), y.double(), mixer.double()
    assert_exact(found.double(), loop_hessian(lambda: criterion(net(x), y), net), 1e-5)


def test_a_criterion_that_takes_few_samples_is_still_checked():
    def criterion(o, y):
        assert len(y) <= 8
        return ONLY_ON_SOME_DATA["flooded"](o, y)

    net, x, y = nearly_fitted([0.2, 0.3, 0.2, 0.4, 0.05])
    with pytest.raises(O2Error, match="On these data"):
        O2Model(net, criterion).hessian_over(split(x, y))
    found = O2Model(net, criterion).hessian_over(split(x[:16], y[:16])).to_dense()
    assert_exact(found, loop_hessian(lambda: MSE(net(x[:16]), y[:16]), net))


def test_a_batch_on_which_the_criterion_cannot_be_checked_is_refused():
    def criterion(o, y):
        assert len(y) <= 4
        return errors(o, y).sum()

    x, y = torch.randn(6, 3), torch.randn(6, 2)
    with pytest.raises(O2Error, match="cannot be tried"):
        O2Model(zoo.mlp(), criterion).hessian_over(split(x, y, [2, 4]))


@pytest.mark.parametrize("reduce", [torch.mean, torch.sum])
def test_a_scalar_output_is_refused_and_the_remedy_works(reduce):
    def criterion(o, y):
        return reduce(errors(o[0], y)) + reduce(o[1])

    body, x, y = zoo.mlp(), torch.randn(9, 3), torch.randn(9, 2)
    net = zoo.Net(lambda m, x: (m.body(x), reduce(m.body(x).pow(4))), body=body)
    with pytest.raises(O2Error, match="return a value for each sample"):
        O2Model(net, criterion).hessian_over(split(x, y))
    mended = zoo.Net(lambda m, x: (m.body(x), reduce(m.body(x).pow(4), 1)), body=body)
    found = O2Model(mended, criterion).hessian_over(split(x, y)).to_dense()
    assert_exact(found, loop_hessian(lambda: criterion(net(x), y), net))


@pytest.mark.parametrize("sizes", [[4, 4, 1], [1, 4, 4]])
def test_batchmean_of_a_squeezed_sample_is_refused_and_the_remedy_works(sizes):
    criterion, x, y = nn.KLDivLoss(reduction="batchmean"), torch.randn(9, 3), torch.rand(9, 2)
    net = zoo.Net(lambda m, x: m.body(x).log_softmax(1).squeeze(*axes), body=zoo.mlp())
    axes = ()
    with pytest.raises(O2Error, match=r"number of axes.*squeeze\(-1\)"):
        O2Model(net, criterion).hessian_over(split(x, y, sizes))
    axes = (-1,)
    found = O2Model(net, criterion).hessian_over(split(x, y, sizes)).to_dense()
    assert_exact(found, loop_hessian(lambda: criterion(net(x), y), net))


def test_pieces_of_a_flooded_loss():
    criterion, (net, x, y) = ONLY_ON_SOME_DATA["flooded"], nearly_fitted([0.3] * 15 + [0.05] * 9)
    with pytest.raises(O2Error, match="per_batch=True cannot split"):
        O2Model(net, criterion).get_hessian_from_input(x, y, per_batch=True)
    found = O2Model(net, criterion, memory_budget="9MB").get_hessian_from_input(x, y)
    assert_exact(found, loop_hessian(lambda: criterion(net(x), y), net))


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize("sizes", [[4, 4], [1, 4, 3]])
def test_a_target_that_broadcasts_against_all_samples_is_refused(sizes):
    with pytest.raises(O2Error, match="sum or a mean"):
        O2Model(zoo.mlp(out=1), MSE).hessian_over(split(torch.randn(8, 3), torch.randn(8), sizes))


OUTPUTS = {
    "normal": lambda o: distributions.Normal(o[:, 0], o[:, 1].exp()),
    "bernoulli": lambda o: distributions.Bernoulli(o[:, 0].sigmoid()),
    "categorical": lambda o: distributions.Categorical(logits=o),
    "mixture": lambda o: distributions.MixtureSameFamily(
        distributions.Categorical(logits=o), distributions.Normal(o.sin(), 1)
    ),
    "transformed": lambda o: distributions.TransformedDistribution(
        distributions.Normal(o[:, 0], 1), distributions.AffineTransform(o[:, 1], 2)
    ),
    "any object": lambda o: SimpleNamespace(mean=o[:, 0], variance=o[:, 1].exp()),
}


@pytest.mark.parametrize("name", OUTPUTS)
def test_an_output_that_is_an_object(name):
    def criterion(found, y):
        if isinstance(found, SimpleNamespace):
            return ((found.mean - y).square() / found.variance).mean()
        return -found.log_prob(y).mean()

    net = zoo.Net(lambda m, x: OUTPUTS[name](m.body(x)), body=zoo.mlp())
    x, y = torch.randn(9, 3), torch.rand(9).round()
    expected = loop_hessian(lambda: criterion(net(x), y), net)
    assert_exact(O2Model(net, criterion).hessian_over(split(x, y)).to_dense(), expected)


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize("criterion", [MSE, lambda o, y: (o - y).pow(4).mean()])
@pytest.mark.parametrize("shape", [(), (2,)])
def test_a_last_batch_of_one_that_is_squeezed(criterion, shape):
    net = zoo.Net(lambda m, x: m.body(x).squeeze(), body=zoo.mlp(out=2 if shape else 1))
    x, y = torch.randn(9, 3), torch.randn(9, *shape)
    expected = loop_hessian(lambda: criterion(net(x), y), net)
    assert_exact(O2Model(net, criterion).hessian_over(split(x, y)).to_dense(), expected)


def test_batches_of_one_with_scalar_outputs():
    def criterion(o, y):
        return (o - y).pow(4).mean()

    net = zoo.Net(lambda m, x: m.body(x).squeeze(), body=zoo.mlp(out=1))
    x, y = torch.randn(3, 3), torch.randn(3)
    expected = loop_hessian(lambda: criterion(net(x), y), net)
    assert_exact(O2Model(net, criterion).hessian_over(split(x, y, 1)).to_dense(), expected)


def test_a_last_batch_of_one_that_fails_is_named():
    net, x, y = zoo.mlp(nn.BatchNorm1d(4), nn.Tanh()), torch.randn(9, 3), torch.randn(9, 2)
    with pytest.raises(O2Error, match=r"Batch 3 has a single sample.*drop_last.*eval"):
        O2Model(net, MSE).hessian_over(split(x, y))
    found = O2Model(net.eval(), MSE).hessian_over(split(x, y)).to_dense()
    assert_exact(found, loop_hessian(lambda: MSE(net(x), y), net))


class TwoTasks(nn.Module):
    """Returns what `combine` makes of itself, its outputs and the losses of two tasks."""

    def __init__(self, combine):
        super().__init__()
        self.body, self.combine = zoo.mlp(out=3), combine

    def forward(self, x, word, value):
        out = self.body(x)
        losses = F.cross_entropy(out, word), F.mse_loss(out.sin(), value, reduction="sum")
        return {"loss": self.combine(self, out, *losses)}


def tasks():
    """The whole set, and its batches, in one of which no word counts."""
    word = torch.tensor([0, -100, 1, 2, -100, -100, -100, -100, 1, -100, 0, 0])
    whole = {"x": torch.randn(12, 3), "word": word, "value": torch.randn(12, 3)}
    return whole, [{key: rows[n : n + 4] for key, rows in whole.items()} for n in (0, 4, 8)]


@pytest.mark.parametrize(
    "combine",
    [
        lambda m, out, a, b: (a + b) / 2,
        lambda m, out, a, b: a.add_(F.l1_loss(out.square(), 0 * out.detach()), alpha=3),
        lambda m, out, a, b: torch.stack([a, 3 * b]).mean() + 1,
        lambda m, out, a, b: a / 4,
    ],
)
def test_each_term_of_an_own_loss_has_its_own_denominator(combine):
    net, (whole, batches) = TwoTasks(combine), tasks()
    expected, model = loop_hessian(lambda: net(**whole)["loss"], net), O2Model(net)
    over = model.hessian_over(batches)
    assert_exact(over.to_dense(), expected)
    assert_exact(model.get_hessian_from_input(whole, None), expected)
    assert_exact(model.get_hessian_from_input(whole, None, per_batch=True), expected)
    gauss_newton = model.hessian_over([whole]).gauss_newton().to_dense()
    assert_exact(over.gauss_newton().to_dense(), gauss_newton)


@pytest.mark.parametrize(
    "combine",
    [
        lambda m, out, a, b: b * b,
        lambda m, out, a, b: b.clamp(max=30),
        lambda m, out, a, b: b / len(out),
        lambda m, out, a, b: b / b.detach(),
        lambda m, out, a, b: b + out.mean(),
        lambda m, out, a, b: b + F.mse_loss(m.body[0].bias, torch.zeros(4), reduction="sum"),
    ],
)
def test_an_own_loss_of_another_form_is_refused(combine):
    with pytest.raises(O2Error, match="cannot be weighted"):
        O2Model(TwoTasks(combine)).hessian_over(tasks()[1])
