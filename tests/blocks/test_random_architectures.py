"""A seeded property test: whatever the architecture, loss and shapes, every route is exact."""

import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from o2grad import Residual
from tests.helpers.oracle import assert_every_read_exact, assert_exact, watched
from tests.helpers.tapes import tape_of
from tests.helpers.zoo import Net, shake

ACTIVATIONS = [nn.Tanh, nn.ReLU, nn.GELU, nn.SiLU, nn.Sigmoid, nn.Softplus, nn.ELU, nn.Softsign]
MIXERS = [
    lambda h: h - h.mean(0),
    lambda h: h * h.roll(1, 0).sigmoid(),
    lambda h: h.softmax(-1),
    lambda h: h.flip(0),
    lambda h: h.cumsum(-1),
    lambda h: torch.cat([h[:1] * h[-1:], h[1:]]),
    lambda h: h.tanh() * h,
]


def convolution(rng, shape):
    channels, *image = shape[1:]
    groups = rng.choice([g for g in (1, 2, 3) if channels % g == 0])
    options = {
        "kernel_size": [rng.randint(1, min(3, size)) for size in image],
        "stride": [rng.randint(1, 2) for _ in image],
        "dilation": rng.choice([1, 1, 2]),
        "padding": [rng.randint(0, 2) for _ in image],
        "groups": groups,
        "bias": rng.random() < 0.7,
    }
    name = f"Conv{len(image)}d"
    if rng.random() < 0.4:
        name = f"ConvTranspose{len(image)}d"
        options["output_padding"] = [
            rng.randrange(max(s, options["dilation"])) for s in options["stride"]
        ]
    return getattr(nn, name)(channels, groups * rng.randint(1, 2), **options)


def image_layer(rng, shape):
    d, channels = len(shape) - 2, shape[1]
    return rng.choice(
        [
            *[lambda: convolution(rng, shape)] * 4,
            lambda: getattr(nn, f"BatchNorm{d}d")(channels).train(rng.random() < 0.5),
            lambda: getattr(nn, f"InstanceNorm{d}d")(channels, affine=True),
            lambda: nn.GroupNorm(rng.choice([1, channels]), channels),
            lambda: getattr(nn, f"MaxPool{d}d")(2, rng.randint(1, 2), ceil_mode=rng.random() < 0.5),
            lambda: getattr(nn, f"AvgPool{d}d")(2, rng.randint(1, 2), rng.randint(0, 1)),
            lambda: nn.PReLU(channels),
        ]
    )()


def feature_layer(rng, shape):
    width = shape[-1]
    return rng.choice(
        [
            *[lambda: nn.Linear(width, rng.randint(2, 5), bias=rng.random() < 0.7)] * 3,
            lambda: nn.LayerNorm(width),
            lambda: nn.RMSNorm(width),
            lambda: nn.BatchNorm1d(shape[1]),
            lambda: Residual(nn.Linear(width, width), nn.Tanh()),
            lambda: nn.Sequential(*[nn.Linear(width, width), nn.Tanh()] * 2),
            lambda: Net(lambda m, h: m.att(h, h, h)[0], att=attention(rng, width)),
            lambda: Net(lambda m, h: h * m.gain, gain=nn.Parameter(torch.randn(shape[1:]))),
            lambda: nn.Dropout(0.2),
            lambda: Net(lambda _, h, mix=rng.choice(MIXERS): mix(h)),  # noqa: B008
        ]
    )()


def attention(rng, width):
    return nn.MultiheadAttention(width, 2 - width % 2, batch_first=rng.random() < 0.7)


def random_net(rng):
    batch, family = rng.randint(1, 5), rng.choice(["flat", "sequence", "tokens", "image", "image"])
    layers = []
    if family == "tokens":
        x = torch.randint(5, (batch, rng.randint(1, 4)))
        layers.append(nn.Embedding(5, 3, padding_idx=rng.choice([None, 0])))
    else:
        axes = {"flat": 1, "sequence": 2, "image": rng.randint(2, 4)}[family]
        x = torch.randn(batch, *(rng.randint(2, 4) for _ in range(axes)))
    h = nn.Sequential(*layers)(x)
    for _ in range(rng.randint(2, 5)):
        while True:
            layer = (image_layer if family == "image" else feature_layer)(rng, h.shape)
            try:
                result = layer(h)
            except (RuntimeError, ValueError):
                continue  # The draw does not fit this shape.
            if 0 < result.numel() <= 600:
                break
        h = result
        layers += [layer, rng.choice(ACTIVATIONS)()]
    features = math.prod(h.shape[1:])
    pool = Net(lambda _, h: F.adaptive_avg_pool1d(h.flatten(1), min(features, 6)))
    net = shake(nn.Sequential(*layers, pool, nn.Linear(min(features, 6), 3)))
    for parameter in list(net.parameters())[:-2]:
        parameter.requires_grad_(rng.random() < 0.9)
    return net, x


def random_loss(rng, net, batch):
    labels, values = torch.randint(3, (batch,)), torch.rand(batch, 3)
    return rng.choice(
        [
            (nn.CrossEntropyLoss(), labels),
            (nn.CrossEntropyLoss(torch.rand(3), reduction="sum", label_smoothing=0.1), labels),
            (nn.MSELoss(), values),
            (nn.BCEWithLogitsLoss(), values),
            (lambda out, y: (out @ out.T).logsumexp(1).mean() + (out * y).sum().square(), values),
            (
                lambda out, y: F.mse_loss(out, y) + sum(p.pow(4).sum() for p in net.parameters()),
                values,
            ),
        ]
    )


@pytest.mark.filterwarnings("ignore:input's size at dim=1")
@pytest.mark.parametrize("seed", range(80))
def test_random_architecture(seed, every_strategy):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    net, x = random_net(rng)
    criterion, target = random_loss(rng, net, len(x))
    model, expected = watched(net, criterion, x, target)
    hessian = model.hessian()
    indices = hessian.unflatten(torch.arange(len(expected)))
    names = [name for name in indices if rng.random() < 0.5] + list(indices)[-2:]
    kept = torch.cat([index.flatten() for name, index in indices.items() if name in names])
    # To keep this quick, a tiny chunk has room for five seeds, and the nets take turns.
    largest = max(tape_of(criterion(model(x), target), net).sizes)
    strategies = every_strategy(chunk_tensor_bytes=max(3000, 5 * 8 * largest))
    for _ in itertools.islice(strategies, seed % 3, None, 3):
        assert_every_read_exact(model, expected)
        assert_exact(hessian.restrict(*names).to_dense(), expected[kept][:, kept])
