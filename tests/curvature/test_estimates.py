"""Estimates of the diagonal and the traces: their mean, their spread, and their seeds."""

import re
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

from o2grad import O2Error, O2Model
from o2grad.blocks import estimators
from o2grad.blocks.estimate_plan import EstimatePlan
from o2grad.memory.meter import Meter
from tests.helpers import zoo
from tests.helpers.oracle import assert_exact, loop_hessian, watched
from tests.helpers.zoo import Net, mlp

CE = nn.CrossEntropyLoss()


def table(traces):
    """The values, and the standard errors."""
    return torch.stack([torch.stack(pair) for pair in traces.values()]).T


def layer_sums(h, diagonal):
    sums = dict.fromkeys(h.layers, 0)
    for name, entries in h.unflatten(diagonal).items():
        sums[name if name in sums else name.rpartition(".")[0]] += entries.sum()
    return torch.stack(list(sums.values()))


def assert_unbiased(h, expected, probes=256):
    """Compare the estimates' mean with `expected`, to rounding.

    An estimate is quadratic in its signs. So any probes with their covariance give its exact mean,
    and unit vectors do.
    """
    drawn = Counter()

    def units(count, size, generator):
        assert size <= probes
        numbers = drawn[generator] + torch.arange(count)
        drawn[generator] += count
        return probes**0.5 * (numbers[:, None] == torch.arange(size)).double()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(estimators, "_signs", units)
        for trial in (lambda plan, _: (), lambda plan, _: list(plan.propagated)[::2]):
            patch.setattr(EstimatePlan, "trial", trial)
            assert_exact(h.diagonal(probes), expected.diagonal())
            assert_exact(table(h.traces(probes))[0], layer_sums(h, expected.diagonal()))


def parts(h):
    """Which of the three parts an estimate has: the loss's, the activations', Hutchinson's."""
    found = EstimatePlan(h._operator.terms[0].source, h._layout.offsets).parts()
    return "".join(letter for letter, part in zip("LAH", found, strict=True) if part)


def classifier(samples=12, **options):
    net, x, y = mlp(out=3), torch.randn(samples, 3), torch.randint(3, (samples,))
    return *watched(net, CE, x, y, **options), x, y


@pytest.mark.parametrize("name", zoo.SOUND)
def test_unbiased_on_the_zoo(name):
    h, expected = zoo.after_backward(name)[0].hessian(), zoo.reference(name)
    assert_unbiased(h, expected)
    exact, (values, errors) = layer_sums(h, expected.diagonal()), table(h.traces(500))
    assert ((values - exact).abs() <= 4 * errors + 1e-12).all()
    assert_exact(layer_sums(h, h.diagonal(500)), values)


def softmax_by_hand(out, y):
    return (out.exp().sum(1).log() - out.gather(1, y[:, None])[:, 0]).mean()


def focal(out, y):
    chosen = out.log_softmax(1).gather(1, y[:, None])
    return -((1 - chosen.exp()) ** 2 * chosen).mean()


LOSSES = {
    "negated": (lambda out, y: -CE(out, y), "A"),
    "smoothed": (nn.CrossEntropyLoss(label_smoothing=0.3), "LA"),
    "by hand": (softmax_by_hand, "LA"),
    "focal": (focal, "LA"),
    "two losses": (lambda out, y: CE(out[:, :2], y % 2) + out[:, 2].square().mean(), "LA"),
    "the square of a mean": (lambda out, y: CE(out, y) + out.mean().square(), "LH"),
    "softmax over the batch": (lambda out, y: -out.log_softmax(0)[0].sum(), "LA"),
    "contrastive": (lambda out, y: CE(out @ out.T, torch.arange(len(out)).flip(0)), "LH"),
    "neighbours": (lambda out, y: F.mse_loss(out[1:], out[:-1]), "H"),
}


@pytest.mark.parametrize("name", LOSSES)
def test_unbiased_for_other_losses(name):
    criterion, expected_parts = LOSSES[name]
    x, y = torch.randn(6, 3), torch.randint(3, (6,))
    model, expected = watched(mlp(out=3), criterion, x, y)
    assert_unbiased(model.hessian(), expected)
    assert parts(model.hessian()) == expected_parts


def images():
    return nn.Sequential(
        *(nn.Conv2d(2, 4, 2, groups=2), zoo.shake(nn.BatchNorm2d(4)).eval(), nn.SiLU()),
        *(nn.ConvTranspose2d(4, 2, 2), nn.Tanh(), nn.Conv2d(2, 5, 2, stride=2), nn.SiLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(5, 3)),
    )


def tokens():
    def run(m, x):
        return m.head(m.each(x.flatten(1, 2)[:, :3]).tanh().mean(1))

    return Net(run, each=nn.Linear(4, 5), head=nn.Linear(5, 3))


def centred():
    def run(m, x):
        hidden = m.first(x.flatten(1)[:, :3]).tanh()
        return m.head((hidden - 0.9 * hidden.mean(0)).tanh())

    return Net(run, first=nn.Linear(3, 4), head=nn.Linear(4, 3))


def generated_weight():
    def run(m, x):
        rows = x.flatten(1)[:, :3]
        return m.first(rows).tanh() @ m.second(rows).tanh().T[:, :3]

    return Net(run, first=nn.Linear(3, 4), second=nn.Linear(3, 4))


@pytest.mark.parametrize("build", [images, tokens, centred, generated_weight])
def test_unbiased_for_other_nets(build):
    x, y = torch.randn(3, 2, 4, 4), torch.randint(3, (3,))
    model, expected = watched(build(), CE, x, y)
    assert_unbiased(model.hessian(), expected, 300)


@pytest.mark.parametrize("name", ["tied_weights", "module_called_twice", "batchnorm_train"])
def test_unbiased_for_derived_hessians(name):
    h = zoo.after_backward(name)[0].hessian()
    convex = h.gauss_newton()
    scaled = h.preconditioned(1 + torch.rand(len(h.gradient)))
    for derived in (convex, h.restrict(h.layers[0]), 2 * h - 0.5 * convex, scaled):
        assert_unbiased(derived, derived.to_dense())


def test_a_table_of_logits_has_noise_for_each_token():
    x, y = torch.randint(2, (200,)), torch.randint(3, (200,))
    model, expected = watched(nn.Embedding(2, 3), nn.MSELoss(), x, F.one_hot(y).double())
    assert_exact(model.hessian().diagonal(1), expected.diagonal())


def test_unbiased_for_repeated_and_padding_tokens():
    def run(m, x):
        return m.head(m.words(x).tanh().flatten(1))

    net = Net(run, words=nn.Embedding(4, 2, padding_idx=3), head=nn.Linear(8, 3))
    x = torch.tensor([[0, 0, 1, 3], [1, 0, 1, 1], [3, 3, 2, 0]])
    model, expected = watched(net, CE, x, torch.arange(3))
    assert_unbiased(model.hessian(), expected)
    assert parts(model.hessian()) == "LA"


def test_unbiased_by_inputs_and_for_pruned_weights():
    net, x, y = mlp(out=3), torch.randn(5, 3, requires_grad=True), torch.randint(3, (5,))
    prune.l1_unstructured(net[0], "weight", 0.4)
    model, expected = watched(net, CE, x, y)
    assert_unbiased(model.hessian(), expected)
    hidden = net[0](x)
    h = model.hessian(CE(net[1:](hidden), y), by={"x": x, "hidden": hidden, "W": net[2].weight})
    assert_unbiased(h, h.to_dense())


def test_unbiased_over_a_loader_and_under_a_budget():
    model, expected, x, y = classifier()
    batches = list(zip(x.split(7), y.split(7), strict=True))
    assert_unbiased(h := model.hessian_over(batches), expected)
    tight = O2Model(model.module, CE, memory_budget="200kB").hessian_over(batches)
    assert_exact(tight.diagonal(50), h.diagonal(50))


@pytest.mark.cpu
@pytest.mark.parametrize("read", ["diagonal", "traces"])
def test_the_least_budget_is_kept(read):
    net, x, y = images(), torch.randn(16, 2, 12, 12), torch.randint(3, (16,))

    def hessian(budget):
        model = O2Model(net, memory_budget=budget)
        return model.hessian(CE(model(x), y))

    def peak(h):
        with Meter() as meter:
            getattr(h, read)(16)
        return meter.peak

    with pytest.raises(O2Error, match="memory_budget of at least") as caught:
        peak(hessian(1))
    least = int(re.search(r"(\d+) bytes\)", str(caught.value))[1])
    assert peak(hessian(least)) <= least < peak(hessian(None))


def test_the_signs_are_uncorrelated():
    signs = estimators._signs(4000, 21, torch.Generator(torch.empty(0).device).manual_seed(0))
    assert (signs.abs() == 1).all()
    assert (signs.T @ signs / 4000 - torch.eye(21)).abs().max() < 4 / 4000**0.5


def test_a_trial_finds_where_propagation_is_noisy():
    # The 401 copies of a unit have curvatures of both signs, which cancel but for one.
    factors = torch.ones(401).index_fill(0, torch.arange(200), -1)

    def run(m, x):
        return F.linear(F.linear(m.first(x), torch.ones(401, 1)).tanh(), factors[None])

    net = Net(run, first=nn.Linear(3, 1))
    h = watched(net, nn.MSELoss(), torch.randn(4, 3), torch.randn(4, 1))[0].hessian()
    assert h.traces(8)["first"].standard_error < 0.1 * h.traces(7)["first"].standard_error


def test_chunks_and_tiles_change_nothing(tune):
    h = watched(images(), CE, torch.randn(3, 2, 4, 4), torch.randint(3, (3,)))[0].hessian()
    tied = zoo.after_backward("tied_weights")[0].hessian()
    before = [(each.diagonal(5), table(each.traces(5))) for each in (h, tied)]
    tune(chunk_tensor_bytes=1, sample_gradient_entries=1)
    for each, (diagonal, traces) in zip((h, tied), before, strict=True):
        assert_exact(each.diagonal(5), diagonal)
        assert_exact(table(each.traces(5)), traces)


def test_standard_errors_match_the_spread():
    model, expected, x, y = classifier()
    tied = zoo.after_backward("tied_weights")[0].hessian()
    halves = (model.hessian(CE(model(x[i::2]), y[i::2])) for i in range(2))
    for h, matrix in ((sum(halves) / 2, expected), (tied, zoo.reference("tied_weights"))):
        values, errors = torch.stack([table(h.traces(8, seed=seed)) for seed in range(100)], 1)
        spread = (values - layer_sums(h, matrix.diagonal())).square().mean(0).sqrt()
        ratios = errors.square().mean(0).sqrt() / spread
        assert ((ratios > 0.8) & (ratios < 1.25)).all()


@pytest.mark.parametrize("name", zoo.SOUND)
def test_seeds_and_standard_errors_on_the_zoo(name):
    """Few seeds, to be quick: the test above has the tight bounds."""
    h = zoo.after_backward(name)[0].hessian()
    values, errors = torch.stack([table(h.traces(32, seed=seed)) for seed in range(16)], 1)
    assert torch.equal(table(h.traces(32, seed=3))[0], values[3])
    spread = (values - layer_sums(h, zoo.reference(name).diagonal())).square().mean(0).sqrt()
    stated = errors.square().mean(0).sqrt()
    assert ((stated <= 2 * spread + 1e-12) & (spread <= 2 * stated + 1e-12)).all()


def test_each_sample_and_each_batch_has_its_own_noise():
    model, _, x, y = classifier(2)
    alone = table(model.hessian().traces(2000))[1]
    repeated = model.hessian(CE(model(x.repeat(16, 1)), y.repeat(16)))
    for h in (repeated, model.hessian_over([(x, y)] * 16)):
        ratios = alone / table(h.traces(2000))[1]
        assert ((ratios > 3.5) & (ratios < 4.5)).all()


def test_noise_cancels_in_a_difference():
    h = classifier()[0].hessian()
    assert (h - h).diagonal(3).abs().max() < 1e-15
    # The last layer's own block is all Gauss-Newton.
    assert table((h - h.gauss_newton()).traces(3))[:, 1].abs().max() < 1e-15


@pytest.mark.parametrize("name", ["layernorm", "tied_weights", "lstm_sequence_first", "bce_sum"])
def test_less_noisy_than_hutchinson(name):
    h, matrix = zoo.after_backward(name)[0].hessian(), zoo.reference(name)
    # The variance of one probe of Hutchinson's, in closed form.
    squares = (matrix - matrix.diag().diag()).square()
    owners = torch.stack([layer_sums(h, unit) for unit in torch.eye(len(matrix))], 1)
    plain = (owners @ squares * (1 + owners)).sum(1)
    assert (1000 * table(h.traces(1000))[1].square() / plain).median() < 0.7


def test_exact_without_probes():
    model, expected, _, _ = classifier()
    traces = model.hessian().traces()
    assert list(traces) == ["0", "2"]
    assert_exact(traces["0"].value, expected[:16, :16].trace())
    assert_exact(traces["2"].value, expected[16:, 16:].trace())
    assert all(trace.standard_error == 0 for trace in traces.values())


def test_seeds():
    h = zoo.after_backward("layernorm")[0].hessian()
    state = torch.get_rng_state()
    first = h.diagonal(3, seed=7)
    assert torch.equal(first, h.diagonal(3, seed=7))
    assert not torch.equal(first, h.diagonal(3, seed=7 + 2**32))
    assert_exact(h.trace(3, seed=7), first.sum())
    assert_exact(h.trace(1), h.diagonal(1).sum())
    assert torch.equal(torch.get_rng_state(), state)


def test_float32_with_a_confident_net():
    net, x = mlp(nn.ReLU(), out=3), torch.randn(40, 3)
    y = net(x).argmax(1)
    net[2].bias.data[0] += 25
    expected = loop_hessian(lambda: CE(net(x), y), net).trace()
    model = O2Model(net.float())
    found = model.hessian(CE(model(x.float()), y)).trace(200)
    assert found.dtype == torch.float32
    assert found.item() == pytest.approx(expected.item(), rel=0.05, abs=0)


def test_a_singular_point_is_refused():
    model = O2Model(nn.Linear(2, 2))
    out = model(torch.ones(3, 2))
    h = model.hessian((out - out.detach()).pow(1.5).sum())
    with pytest.raises(O2Error, match="derivatives are not"):
        h.trace(2)


@pytest.mark.parametrize("read", ["diagonal", "trace", "traces"])
def test_bad_arguments(read):
    method = getattr(classifier()[0].hessian(), read)
    for probes in (0, -1, 2.0, True, "3", *[1] * (read == "traces")):
        with pytest.raises(O2Error, match="probes"):
            method(probes)
    for seed in (-1, None, 0.5):
        with pytest.raises(O2Error, match="seed"):
            method(2, seed=seed)
