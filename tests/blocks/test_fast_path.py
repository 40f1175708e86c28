"""Which layers take the fast path, and that shortcuts are taken only where they hold."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.helpers.oracle import assert_every_read_exact, paths, watched
from tests.helpers.zoo import Net, bumpy, shake


def attention(*, keys=4, separate=False, **options):
    def run(m, x):
        memory = x.sin()[..., :keys] if separate or keys < 4 else x
        return m.att(x, memory, memory.cos() if separate else memory, need_weights=separate)[0]

    return Net(run, att=nn.MultiheadAttention(4, 2, kdim=keys, vdim=keys, **options))


LAYERS = {
    "Linear": (lambda: nn.Linear(4, 3), (5, 4)),
    "Linear, unbatched": (lambda: nn.Linear(4, 3), (4,)),
    "Linear, four axes": (lambda: nn.Linear(4, 3, bias=False), (2, 3, 2, 4)),
    "weight on the left": (
        lambda: Net(lambda m, x: m.w @ x.T, w=nn.Parameter(torch.ones(3, 4))),
        (5, 4),
    ),
    "einsum by groups": (
        lambda: Net(
            lambda m, x: torch.einsum("ngi,goi->ngo", x, m.w), w=nn.Parameter(torch.ones(2, 3, 4))
        ),
        (5, 2, 4),
    ),
    "Conv1d": (lambda: nn.Conv1d(4, 2, 3, 2, 2, 2, groups=2), (3, 4, 7)),
    "Conv2d": (
        lambda: nn.Conv2d(2, 3, (2, 3), (2, 1), (1, 3), padding_mode="replicate"),
        (3, 2, 4, 4),
    ),
    "Conv2d, unbatched": (lambda: nn.Conv2d(2, 2, 2), (2, 4, 4)),
    "Conv2d, depthwise": (lambda: nn.Conv2d(3, 6, 2, groups=3), (2, 3, 3, 3)),
    "Conv3d": (lambda: nn.Conv3d(2, 2, 2, (1, 2, 1), (1, 0, 0), (2, 1, 1)), (2, 2, 3, 4, 3)),
    "ConvTranspose1d": (lambda: nn.ConvTranspose1d(4, 2, 3, 2, 1, 1, groups=2), (3, 4, 4)),
    "ConvTranspose1d, output padding beyond the stride": (
        lambda: nn.ConvTranspose1d(2, 2, 2, output_padding=2, dilation=3),
        (3, 2, 4),
    ),
    "ConvTranspose2d": (
        lambda: nn.ConvTranspose2d(2, 3, (3, 2), (1, 2), 1, dilation=2),
        (2, 2, 3, 3),
    ),
    "ConvTranspose3d": (lambda: nn.ConvTranspose3d(2, 2, 2, 2, bias=False), (2, 2, 2, 1, 2)),
    "Conv1d, pooled twice": (
        lambda: nn.Sequential(nn.Conv1d(2, 3, 3), nn.MaxPool1d(2), nn.ReLU(), nn.AvgPool1d(2)),
        (3, 2, 10),
    ),
    "Conv2d, pooled globally": (
        lambda: nn.Sequential(nn.Conv2d(2, 3, 2), nn.LeakyReLU(), nn.AdaptiveAvgPool2d(1)),
        (3, 2, 4, 4),
    ),
    "ConvTranspose2d, pooled, then convolved": (
        lambda: nn.Sequential(nn.ConvTranspose2d(2, 3, 2), nn.MaxPool2d(2), nn.Conv2d(3, 2, 1)),
        (3, 2, 3, 3),
    ),
    "Conv2d, pooled and also kept": (
        lambda: Net(lambda m, x: (h := m.f(x).relu()) * h.mean((2, 3), True), f=nn.Conv2d(2, 2, 2)),
        (2, 2, 3, 3),
    ),
    "BatchNorm1d": (lambda: nn.BatchNorm1d(3), (5, 3)),
    "BatchNorm2d": (lambda: nn.BatchNorm2d(2), (3, 2, 2, 3)),
    "BatchNorm3d, eval": (lambda: nn.BatchNorm3d(2).eval(), (3, 2, 2, 2, 2)),
    "LayerNorm": (lambda: nn.LayerNorm((2, 3)), (3, 2, 2, 3)),
    "GroupNorm": (lambda: nn.GroupNorm(2, 4), (3, 4, 3)),
    "RMSNorm": (lambda: nn.RMSNorm(4), (3, 2, 4)),
    "self-attention": (lambda: attention(batch_first=True), (3, 3, 4)),
    "attention, time first": (attention, (3, 3, 4)),
    "attention with three inputs": (lambda: attention(separate=True, dropout=0.2), (3, 2, 4)),
    "attention with narrow keys": (lambda: attention(keys=2), (3, 2, 4)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layer_is_fast_and_exact(name, every_strategy):
    build, shape = LAYERS[name]
    net = shake(nn.Sequential(nn.Linear(3, shape[-1]), nn.Tanh(), build()))
    model, expected = watched(net, bumpy, torch.randn(*shape[:-1], 3), None)
    assert all(path.startswith("fast") and "generic" not in path for path in paths(model).values())
    for _ in every_strategy():
        assert_every_read_exact(model, expected)


def test_tokens_and_shared_positions_are_seeded_per_sample(every_strategy):
    def run(m, tokens):
        return m.head(m.block(m.tokens(tokens) + m.positions(torch.arange(3))).mean(1))

    block = nn.TransformerEncoderLayer(4, 2, 4, 0.0, "gelu", batch_first=True)
    net = Net(
        run,
        tokens=nn.Embedding(30, 4),
        positions=nn.Embedding(3, 4),
        block=block,
        head=nn.Linear(4, 3),
    )
    model, expected = watched(net, F.cross_entropy, torch.randint(30, (3, 3)), torch.arange(3))
    assert paths(model)["tokens"] == "fast, per sample"
    for _ in every_strategy(turn=2):
        assert_every_read_exact(model, expected)


def wide_mlp(middle):
    return nn.Sequential(
        nn.Linear(30, 4), nn.Tanh(), middle, nn.Linear(4, 9), nn.Tanh(), nn.Linear(9, 3)
    )


def test_independent_samples_need_one_seed_per_output_unit():
    model, _ = watched(
        wide_mlp(nn.Identity()), F.cross_entropy, torch.randn(6, 30), torch.arange(6) % 3
    )
    first = model.hessian().explain().splitlines()[1]
    assert first.split() == ["0", "124", "fast,", "per", "sample", "4", "197.4", "kB"]


MIXERS = {
    "mean": lambda h: h - h.mean(0),
    "roll": lambda h: h.roll(1, 0),
    "one faint link": lambda h: torch.cat([h[:5], h[5:] + 1e-9 * h[2:3]]),
    "curvature alone": lambda h: h + (h[0] - h[0].detach()) * (h[1] - h[1].detach()),
    "batch norm": lambda h: F.batch_norm(h, None, None, training=True),
}


@pytest.mark.parametrize("name", MIXERS)
def test_samples_that_interact_are_noticed(name, every_strategy):
    net = wide_mlp(Net(lambda _, h: MIXERS[name](h)))
    model, expected = watched(net, F.cross_entropy, torch.randn(6, 30), torch.arange(6) % 3)
    found = paths(model)
    assert found["0"] != "fast, per sample" and found["5"] == "fast, per sample"
    for _ in every_strategy(turn=list(MIXERS).index(name)):
        assert_every_read_exact(model, expected)


def test_independence_is_tested_again_at_each_read():
    gate = Net(lambda m, h: h + m.strength * h.mean(0), strength=0.0)
    net, x, y = wide_mlp(gate), torch.randn(6, 30), torch.arange(6) % 3
    model, _ = watched(net, F.cross_entropy, x, y)
    assert paths(model)["0"] == "fast, per sample"
    gate.strength = 1.0
    _, expected = watched(net, F.cross_entropy, x, y)
    model.criterion(model(x), y).backward()
    assert_every_read_exact(model, expected)


def test_a_penalised_weight_takes_both_paths():
    net = wide_mlp(nn.Identity())

    def criterion(output, y):
        return F.cross_entropy(output, y) * (1 + net[0].weight.square().sum())

    model, expected = watched(net, criterion, torch.randn(6, 30), torch.arange(6) % 3)
    assert paths(model)["0"].startswith("generic + fast")
    assert_every_read_exact(model, expected)
