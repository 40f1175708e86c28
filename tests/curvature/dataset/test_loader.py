"""`hessian_over`: a loader as if it were one batch."""

import gc
import random
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from benchmarks.workloads import mlp
from o2grad import O2Error, O2Model
from o2grad.memory.budget import Budget
from o2grad.memory.meter import Meter
from tests.helpers import zoo
from tests.helpers.oracle import assert_exact, assert_spectrum_exact, loop_hessian
from tests.helpers.zoo import SOUND

CE, MSE = nn.CrossEntropyLoss(), nn.MSELoss()
WEIGHT = torch.tensor([0.2, 1.0, 3.0], dtype=torch.float64)
SUMS = ("bce_sum", "constant_gradient")


def split(x, y, size=4):
    return list(zip(x.split(size), y.split(size), strict=True))


def labels(ignored=()):
    y = torch.tensor([0, 0, 0, 1, 2, 2, 1, 2, 0, 1, 2])
    y[list(ignored)] = -100
    return y


def masked_mean(out, y):
    return F.cross_entropy(out, y, reduction="none").sum() / (y >= 0).sum()


CRITERIA = {
    "mean": lambda: (CE, labels()),
    "sum": lambda: (nn.CrossEntropyLoss(reduction="sum"), labels()),
    "class weights": lambda: (nn.CrossEntropyLoss(WEIGHT), labels()),
    "ignored": lambda: (nn.CrossEntropyLoss(WEIGHT, label_smoothing=0.1), labels([1, 5, 6])),
    "a batch ignored whole": lambda: (CE, labels([0, 1, 2, 3, 9])),
    "soft targets": lambda: (nn.CrossEntropyLoss(WEIGHT), torch.rand(11, 3).softmax(1)),
    "batchmean": lambda: (nn.KLDivLoss(reduction="batchmean"), torch.rand(11, 3)),
    "squared error": lambda: (MSE, torch.randn(11, 3)),
    "masked mean": lambda: (masked_mean, labels([0, 1, 2, 3, 8, 9, 10])),
    "scaled sum": lambda: (lambda o, y: (o - y).pow(4).sum() / 128, torch.randn(11, 3)),
    "two means": lambda: (lambda o, y: CE(o, y) + 0.1 * o.square().mean(), labels()),
}


@pytest.mark.parametrize("opaque", [False, True], ids=["as given", "in a function"])
@pytest.mark.parametrize(("dtype", "error"), [(torch.float64, 1e-10), (torch.float32, 1e-5)])
@pytest.mark.parametrize("name", CRITERIA)
def test_equals_the_whole_set_as_one_batch(name, dtype, error, opaque):
    (criterion, y), net, x = CRITERIA[name](), zoo.mlp(out=3), torch.randn(11, 3)
    expected = loop_hessian(lambda: criterion(net(x), y), net)
    if isinstance(criterion, nn.Module):
        criterion.to(dtype)
    model = O2Model(net.to(dtype), (lambda o, y: 1 * criterion(o, y)) if opaque else criterion)
    hessian = model.hessian_over(split(x.to(dtype), y.to(dtype) if y.is_floating_point() else y))
    assert_exact(hessian.to_dense().double(), expected, error)


@pytest.mark.parametrize("name", SOUND)
def test_zoo(name):
    net, criterion, inputs, target = zoo.CASES[name]()
    model, expected = O2Model(net, criterion), zoo.reference(name)
    torch.manual_seed(0)
    assert_spectrum_exact(model.hessian_over([(inputs, target)]), expected)
    if name not in ("dropout_train", "dice_loss"):
        assert_exact(
            model.hessian_over([(inputs, target)] * 2).to_dense(), expected * (1 + (name in SUMS))
        )


@pytest.mark.parametrize("name", ["penalty_in_loss", "input_derivative", "dict_in_dict_out"])
def test_uneven_batches_of_awkward_losses(name):
    net, criterion, (inputs,), y = zoo.CASES[name]()

    def rows(value, span):
        if isinstance(value, dict):
            return {key: rows(part, span) for key, part in value.items()}
        return value[span] if isinstance(value, torch.Tensor) else value

    batches = [(rows(inputs, span), rows(y, span)) for span in (slice(3), slice(3, 5))]
    assert_exact(O2Model(net, criterion).hessian_over(batches).to_dense(), zoo.reference(name))


def test_every_read():
    net, x, y = mlp(30, 8, 7, 3, activation=nn.Tanh), torch.randn(5, 30), labels()[2:7]
    model = O2Model(net, CE)
    over, whole = model.hessian_over(split(x, y, 2)), model.hessian(model.criterion(model(x), y))
    expected = loop_hessian(lambda: CE(net(x), y), net)
    assert over._exact.factors.basis.rank < len(expected) / 2
    assert_spectrum_exact(over, expected)
    assert_spectrum_exact(2 * over - whole, expected)
    assert_spectrum_exact(over.gauss_newton(), whole.gauss_newton().to_dense())
    assert_exact(over.diagonal(), expected.diagonal())
    assert_exact(over.gradient, whole.gradient)
    assert_exact(over.block("0", "2"), whole.block("0", "2"))
    assert_exact(over.restrict("2").top(2)[0], whole.restrict("2").eigvalsh()[-2:].flip(0))
    assert "per sample" in over.explain() or "per output" in over.explain()


def test_sequences_of_different_lengths():
    def next_token(logits, tokens):
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())

    net = nn.Sequential(nn.Embedding(4, 3), nn.Tanh(), nn.Linear(3, 4))
    texts = [torch.randint(4, shape) for shape in ((3, 5), (3, 2), (1, 7))]
    padded = torch.cat([F.pad(t, (0, 7 - t.shape[1]), value=-100) for t in texts])
    expected = loop_hessian(lambda: next_token(net(padded.clamp(min=0)), padded), net)
    batches = [(text, text) for text in texts]
    assert_exact(O2Model(net, next_token).hessian_over(batches).to_dense(), expected)
    with pytest.raises(O2Error, match="pad them"):
        O2Model(net, lambda *pair: 2 * next_token(*pair)).hessian_over(batches)


def test_a_criterion_that_overwrites_its_output_runs_on_it_once():
    def criterion(logits, tokens):
        return F.cross_entropy(logits.mul_(3).flatten(0, 1), tokens.flatten())

    net = nn.Sequential(nn.Embedding(4, 3), nn.Tanh(), nn.Linear(3, 4))
    texts = [torch.randint(4, shape) for shape in ((3, 5), (3, 2))]
    tokens = torch.cat([text.flatten() for text in texts])[None]
    found = O2Model(net, criterion).hessian_over([(text, text) for text in texts]).to_dense()
    assert_exact(found, loop_hessian(lambda: criterion(net(tokens), tokens), net))


def test_several_inputs_from_a_data_loader():
    net = zoo.Net(lambda m, a, b: m.body(a * b), body=zoo.mlp())
    net.forward = lambda a, b: net.run(net, a, b)
    a, b, y = torch.randn(7, 3), torch.randn(7, 3), torch.randn(7, 2)
    loader = DataLoader([((a[n], b[n]), y[n]) for n in range(7)], 3)
    expected = loop_hessian(lambda: MSE(net(a, b), y), net)
    assert_exact(O2Model(net, MSE).hessian_over(loader).to_dense(), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "name", ["dice", "root", "contrastive", "penalty", "anchor", "mixed means", "time first"]
)
def test_a_criterion_that_does_not_split_is_refused(name, dtype):
    net = zoo.Net(
        lambda m, x: (m.body(x), m.t.exp()), body=zoo.mlp(out=3), t=nn.Parameter(torch.zeros(()))
    )
    weight = net.to(dtype).body[0].weight
    anchor = weight.detach().clone()
    criterion = {
        "dice": lambda o, _, y: 1 - (o.sigmoid() * y).sum() / (o.sigmoid() + y).sum(),
        "root": lambda o, _, y: MSE(o, y).sqrt(),
        "contrastive": lambda o, scale, y: CE(scale * o @ y.T, torch.arange(len(y))),
        "penalty": lambda o, _, y: (o - y).square().sum() + 1e-9 * weight.norm(),
        "anchor": lambda o, _, y: (o - y).square().sum() + (weight - anchor).square().sum(),
        "mixed means": lambda o, _, y: MSE(o, y) + o[y > 0.5].square().mean(),
        "time first": lambda o, _, y: (o - y).square().sum(0).mean(),
    }[name]
    batches = split(torch.randn(11, 3, dtype=dtype), torch.rand(11, 3, dtype=dtype))
    with pytest.raises(O2Error, match="sum or a mean over the samples"):
        O2Model(net, lambda out, y: criterion(*out, y)).hessian_over(batches)


def test_an_output_that_all_samples_share():
    def criterion(out, y):
        return ((out[0] - y).square() * (-out[1]).exp() + out[1]).mean()

    net = zoo.Net(lambda m, x: (m.body(x), m.s), body=zoo.mlp(), s=nn.Parameter(torch.randn(2)))
    x, y = torch.randn(10, 3), torch.randn(10, 2)
    expected = loop_hessian(lambda: criterion(net(x), y), net)
    assert_exact(O2Model(net, criterion).hessian_over(split(x, y)).to_dense(), expected)
    with pytest.raises(O2Error, match="needs a scalar"):
        O2Model(net.body, nn.MSELoss(reduction="none")).hessian_over(split(x, y))


def test_changed_data_is_noticed_behind_a_zero_layer():
    net, x, y = zoo.mlp(), torch.randn(7, 3), torch.randn(7, 2)
    net[2].weight.data.zero_()
    hessian = O2Model(net, MSE).hessian_over(split(x, y))
    x[0] += 1
    with pytest.raises(O2Error, match="not one fixed dataset"):
        hessian.trace()


def test_batch_norm_gives_the_weighted_sum_and_keeps_its_statistics():
    net, x, y = zoo.mlp(nn.BatchNorm1d(4), nn.Tanh()), torch.randn(7, 3), torch.randn(7, 2)
    found = O2Model(net, MSE).hessian_over(split(x, y)).to_dense()
    assert net[1].num_batches_tracked == 0 and not net[1].running_mean.any()
    total = loop_hessian(lambda: sum(MSE(net(a), b) * len(a) / 7 for a, b in split(x, y)), net)
    assert_exact(found, total)


class Noisy(torch.utils.data.Dataset):
    """Draws from every kind of generator that augmentations use."""

    def __init__(self):
        self.x, self.y, self.own = torch.randn(11, 3), torch.randn(11, 2), np.random.default_rng(0)

    def __len__(self):
        return 11

    def __getitem__(self, n):
        return self.x[n] + random.random() + np.random.rand() + self.own.random(), self.y[n]


@pytest.mark.parametrize("generator", [None, torch.Generator()], ids=["global", "its own"])
@pytest.mark.cpu
def test_one_fixed_operator_whatever_happens_later(generator):
    net, teacher = zoo.mlp(nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Tanh()), nn.Linear(2, 2)
    loader = DataLoader(Noisy(), 4, shuffle=True, generator=generator)
    state = torch.get_rng_state()
    hessian = O2Model(net, lambda o, y: MSE(teacher(o), y)).hessian_over(loader)
    dense = hessian.to_dense()
    assert torch.equal(torch.get_rng_state(), state)

    list(loader)
    for parameter in (*net.parameters(), *teacher.parameters()):
        parameter.data.add_(1)
    net.eval()[0].requires_grad_(False)
    later = [p.clone() for p in (*net.parameters(), *teacher.parameters())]
    assert_exact(hessian @ torch.eye(len(dense)), dense)
    assert all(map(torch.equal, later, (*net.parameters(), *teacher.parameters())))
    assert not (net[2].training or net[0].weight.requires_grad) and net[4].weight.grad is None


class Reshuffling:
    def __init__(self, x, y):
        draw = np.random.default_rng(0).permutation
        self.order = lambda: draw(len(x))
        self.x, self.y = x, y

    def __iter__(self):
        order = self.order()
        return iter(split(self.x[order], self.y[order]))


def test_a_shuffle_that_cannot_be_repeated_is_right_or_refused():
    loader = Reshuffling(x := torch.randn(11, 3), y := labels([3]))
    net, criterion = zoo.mlp(out=3), nn.CrossEntropyLoss(WEIGHT)
    expected = loop_hessian(lambda: criterion(net(x), y), net)
    assert_exact(O2Model(net, criterion).hessian_over(loader).to_dense(), expected)
    with pytest.raises(O2Error, match="not one fixed dataset"):
        O2Model(zoo.mlp(nn.BatchNorm1d(4), out=3), CE).hessian_over(loader).trace()


def test_changed_data_is_refused_and_an_in_place_net_changes_none():
    net, x, y = nn.Sequential(nn.ELU(inplace=True), zoo.mlp()), torch.randn(7, 3), torch.randn(7, 2)
    hessian = O2Model(net, MSE, memopt=True).hessian_over(split(x, y))
    assert_exact(hessian.to_dense(), loop_hessian(lambda: MSE(net(x.clone()), y), net))
    x[0] += 1
    with pytest.raises(O2Error, match="not one fixed dataset"):
        hessian.to_dense()


def test_with_memopt_it_holds_one_batch_at_a_time():
    alive = []

    class Stream:
        def __iter__(self):
            for _ in range(5):
                assert sum(reference() is not None for reference in alive) <= 2
                yield torch.randn(4, 3), torch.randn(4, 2)

    net = zoo.mlp()
    net[1].register_forward_hook(lambda module, inputs, out: alive.append(weakref.ref(out)))
    hessian = O2Model(net, MSE, memopt=True).hessian_over(Stream())
    assert hessian.eigvalsh().any() and hessian.to_dense().any()
    assert len(alive) > 15 and not any(reference() is not None for reference in alive)


@pytest.mark.parametrize("name", ["conv_uneven_padding", "multihead_attention", "bce_sum"])
def test_no_batch_waits_for_the_garbage_collector(name, monkeypatch):
    monkeypatch.setattr(Budget, "room_to_keep", lambda *_: 0)
    net, criterion, inputs, target = zoo.CASES[name]()
    hessian = O2Model(net, criterion).hessian_over([(inputs, target)] * 3)
    hessian.to_dense()
    gc.disable()
    try:
        with Meter() as meter:
            hessian.to_dense(), hessian.trace(), hessian @ hessian.gradient
    finally:
        gc.enable()
    assert meter.live <= 8 < meter.peak / 100


def test_a_failed_read_puts_the_model_back():
    net, batches = zoo.mlp(), split(torch.randn(7, 3), torch.randn(7, 2))
    hessian = O2Model(net, MSE).hessian_over(batches)
    net[0].weight.data.fill_(5)
    batches.append(None)
    with pytest.raises(O2Error, match="must be a pair"):
        hessian.trace()
    assert (net[0].weight == 5).all() and torch.is_grad_enabled()


class OnceOnly:
    def __init__(self, batches):
        self.batches = iter(batches)

    def __iter__(self):
        return self.batches


class UsedUp:
    def __init__(self, batches):
        self.start = lambda: batches

    def __iter__(self):
        return self.start()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (iter, "runs only once"),
        (OnceOnly, "used up"),
        (lambda batches: UsedUp(iter(batches)), "used up"),
        (lambda batches: [], "no batches"),
        (lambda batches: batches[0], "must be a pair"),
        (lambda batches: batches[0][0], "not a Tensor"),
        (lambda batches: [(x, 0 * y - 100) for x, y in batches], "ignored"),
        (lambda batches: [*batches, (batches[0][0] * torch.nan, batches[0][1])], "not finite"),
    ],
)
@pytest.mark.parametrize("criterion", [CE, masked_mean])
def test_bad_loaders(spoil, message, criterion):
    batches = spoil(split(torch.randn(11, 3), labels(), 2))
    with pytest.raises(O2Error, match=message):
        O2Model(zoo.mlp(out=3), criterion).hessian_over(batches).trace()


def test_lazy_layers_get_their_sizes_and_nothing_else_changes():
    early, late = nn.BatchNorm1d(3), nn.LazyBatchNorm1d()
    net = nn.Sequential(early, nn.LazyLinear(4), late, nn.Tanh(), nn.LazyLinear(2))
    net.spare = Skipped()
    batches = [(torch.randn(5, 3), torch.randn(5, 2)) for _ in range(2)]
    state = torch.get_rng_state()
    over = O2Model(net, nn.MSELoss()).hessian_over(batches)
    assert torch.equal(torch.get_rng_state(), state)
    assert not any(norm.num_batches_tracked or norm.running_mean.any() for norm in (early, late))
    del net.spare
    expected = loop_hessian(lambda: sum(F.mse_loss(net(x), y) for x, y in batches) / 2, net)
    assert_exact(over.to_dense(), expected)


class Skipped(nn.Module):
    def __init__(self):
        super().__init__()
        self.unused = nn.LazyLinear(1)

    def forward(self, x):
        return x


def test_many_small_batches_add_up(every_strategy):
    net, x, y = mlp(7, 4, 3), torch.randn(45, 7), torch.randint(3, (45,))
    expected = loop_hessian(lambda: CE(net(x), y), net)
    hessian = O2Model(net, CE).hessian_over(list(zip(x.split(10), y.split(10), strict=True)))
    for _ in every_strategy():
        assert_exact(hessian.to_dense(), expected)
