"""Every layer and loss of `torch.nn`, in a few configurations each.

A case is a module, the shape of its input, and how to call it if that takes more than the input.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

CONTAINERS = """
    Container DataParallel Module ModuleDict ModuleList ParameterDict ParameterList Sequential
    RNNBase RNNCellBase
""".split()  # noqa: SIM905


class Case(NamedTuple):
    name: str
    arguments: tuple
    options: dict
    shape: tuple
    call: Callable
    training: bool
    remark: str
    """Sets the case apart in the table, where its path differs from the others'."""

    def build(self):
        arguments = [a() if isinstance(a, partial) else a for a in self.arguments]
        options = {k: v() if isinstance(v, partial) else v for k, v in self.options.items()}
        return getattr(nn, self.name)(*arguments, **options).train(self.training)


CASES: list[Case] = []


def add(names, shape, *arguments, call=lambda m, x: m(x), training=True, remark="", **options):
    for name in names.split():
        if hasattr(nn, name):
            CASES.append(Case(name, arguments, options, shape, call, training, remark))


def noise(*shape):
    """The same at each call."""
    generator = torch.Generator("cpu").manual_seed(sum(shape))
    drawn = torch.randn(shape, generator=generator, device="cpu", dtype=torch.float64)
    return drawn.to(torch.get_default_device(), torch.get_default_dtype())


def labels(*shape, classes=4):
    return (noise(*shape).abs() * 100).long() % classes


def signs(*shape):
    return noise(*shape).sign()


ROWS, SEQUENCE = (3, 4), (3, 2, 4)
MAPS = {1: (2, 2, 6), 2: (2, 2, 5, 4), 3: (2, 2, 3, 4, 3)}

# Activations and rearrangements
add(
    """CELU ELU GELU GLU Hardshrink Hardsigmoid Hardswish Hardtanh Identity LeakyReLU LogSigmoid
    Mish PReLU RReLU ReLU ReLU6 SELU SiLU Sigmoid Softplus Softshrink Softsign Tanh Tanhshrink
    AlphaDropout Dropout""",
    ROWS,
)
add(
    "CELU ELU Hardsigmoid Hardswish Hardtanh LeakyReLU Mish RReLU ReLU ReLU6 SELU SiLU Dropout",
    ROWS,
    call=lambda m, x: m(x.clone()),
    inplace=True,
)
add("GELU", ROWS, "tanh")
add("PReLU", ROWS, 4)
add("RReLU", ROWS, training=False)
add("Softplus", ROWS, 3, 2)
add("Threshold", ROWS, 0.1, 2)
add("LogSoftmax Softmax Softmin", ROWS, 0)
add("LogSoftmax Softmax Softmin", SEQUENCE, -1)
add("Softmax2d Flatten FeatureAlphaDropout", MAPS[2])
add("Unflatten", ROWS, 1, (2, 2))
add("ChannelShuffle PixelShuffle PixelUnshuffle", (2, 4, 2, 2), 2)
add("Unfold", MAPS[2], 2, padding=1, stride=2)
add("Fold", (2, 4, 4), 3, 2)
add("UpsamplingBilinear2d UpsamplingNearest2d", MAPS[2], scale_factor=2)
for axes, modes in {1: "linear area", 2: "bilinear bicubic nearest-exact", 3: "trilinear"}.items():
    for mode in ("nearest", *modes.split()):
        add("Upsample", MAPS[axes], scale_factor=1.5, mode=mode)

# Products and convolutions
add("Linear", SEQUENCE, 4, 3)
add("Linear", ROWS, 4, 3, bias=False)
add("LazyLinear", ROWS, 3)
add("Bilinear", ROWS, 4, 4, 2, call=lambda m, x: m(x, x.sin()))
for n, shape in MAPS.items():
    add(f"Conv{n}d ConvTranspose{n}d", shape, 2, 2, 2)
    add(f"Conv{n}d", shape, 2, 2, 2, stride=2, dilation=2, padding=1, groups=2, bias=False)
    add(f"Conv{n}d", shape[1:], 2, 1, 3, padding="same", padding_mode="reflect")
    add(f"ConvTranspose{n}d", shape, 2, 2, 2, stride=2, padding=1, output_padding=1, groups=2)
    add(f"LazyConv{n}d LazyConvTranspose{n}d", shape, 1, 2)

    # Padding, pooling and dropout
    add(f"CircularPad{n}d ReflectionPad{n}d ReplicationPad{n}d ZeroPad{n}d", shape, 1)
    add(f"ConstantPad{n}d", shape, 1, 0.5)
    add(f"Dropout{n}d", shape, 0.3)
    add(f"AvgPool{n}d MaxPool{n}d AdaptiveAvgPool{n}d AdaptiveMaxPool{n}d", shape, 2)
    add(f"AvgPool{n}d", shape, 3, 2, 1, ceil_mode=True, count_include_pad=False)
    add(f"MaxPool{n}d", shape, 2, 1, 1, dilation=2, ceil_mode=True)
    add(f"LPPool{n}d", shape, 2, 2)
    add(f"FractionalMaxPool{n}d", shape, 2, output_size=1)
    pool = getattr(nn, f"MaxPool{n}d")(2, return_indices=True)
    add(f"MaxUnpool{n}d", (2, 1, *[4] * n), 2, call=lambda m, x, pool=pool: m(*pool(x)))

    # Normalisation
    for training in (True, False):
        add(f"BatchNorm{n}d", shape, 2, training=training)
        options = {"affine": True, "track_running_stats": True, "training": training}
        add(f"InstanceNorm{n}d", shape, 2, **options, remark="with `affine`")
    add(f"BatchNorm{n}d", shape, 2, affine=False, track_running_stats=False, training=False)
    add(f"InstanceNorm{n}d", shape, 2)
    add(f"LazyBatchNorm{n}d LazyInstanceNorm{n}d", shape)
add("BatchNorm1d SyncBatchNorm", ROWS, 4, eps=0.1, momentum=None)
add("LayerNorm RMSNorm", SEQUENCE, 4)
add("LayerNorm RMSNorm", SEQUENCE, (2, 4), eps=0.1, elementwise_affine=False)
add("LayerNorm", (4,), 4, bias=False)
add("GroupNorm", (2, 4, 3), 2, 4)
add("GroupNorm", ROWS, 1, 4, affine=False)
add("LocalResponseNorm CrossMapLRN2d", (2, 4, 2, 2), 3, alpha=1.0)

# Embeddings
add("Embedding", ROWS, 4, 4, call=lambda m, x: m(labels(3)) * x)
add("Embedding", ROWS, 4, 4, sparse=True, call=lambda m, x: m(labels(2, 3)) * x)
for mode in ("sum", "mean", "max"):
    add("EmbeddingBag", ROWS, 4, 4, mode=mode, call=lambda m, x: m(labels(3, 3)) * x)
add(
    "EmbeddingBag",
    ROWS,
    4,
    2,
    mode="sum",
    call=lambda m, x: m(labels(3, 4), None, x),
    remark="with learned `per_sample_weights`",
)

# Recurrence and attention
add("GRU LSTM RNN", SEQUENCE, 4, 2)
add("GRU LSTM RNN", SEQUENCE, 4, 2, 2, batch_first=True, bidirectional=True, dropout=0.3)
add("GRU LSTM RNN", SEQUENCE, 4, 2, call=lambda m, x: m(pack_padded_sequence(x, [3, 1]))[0].data)
add("RNN", SEQUENCE, 4, 2, nonlinearity="relu", bias=False)
add("LSTM", SEQUENCE, 4, 3, proj_size=2)
add("GRUCell LSTMCell RNNCell", ROWS, 4, 2, call=lambda m, x: m(x.sin(), m(x)))
add("MultiheadAttention", SEQUENCE, 4, 2, dropout=0.3, call=lambda m, x: m(x, x, x))
add(
    "MultiheadAttention",
    SEQUENCE,
    *(4, 2),
    call=lambda m, x: m(x, x.sin(), x, key_padding_mask=torch.eye(2, 3) > 0, need_weights=False),
    add_zero_attn=True,
)
ENCODER = partial(nn.TransformerEncoderLayer, 4, 2, 3, 0.0, "gelu", batch_first=True)
DECODER = partial(nn.TransformerDecoderLayer, 4, 2, 3, 0.1)
add("TransformerEncoderLayer", SEQUENCE, 4, 2, 3, norm_first=True)
add("TransformerDecoderLayer", SEQUENCE, 4, 2, 3, 0.0, call=lambda m, x: m(x, x.sin()))
add("TransformerEncoder", SEQUENCE, ENCODER, 2, training=False)
add("TransformerDecoder", SEQUENCE, DECODER, 1, call=lambda m, x: m(x, x.sin()))
add("Transformer", SEQUENCE, 4, 2, 1, 1, 3, batch_first=True, call=lambda m, x: m(x, x.sin()))

# Distances and losses
add("CosineSimilarity PairwiseDistance", ROWS, call=lambda m, x: m(x, x.sin()))
WEIGHTS = partial(torch.linspace, 0.5, 2, 4)
for reduction in ("mean", "sum", "none"):
    loss = partial(add, reduction=reduction)
    loss("HuberLoss L1Loss MSELoss SmoothL1Loss", ROWS, call=lambda m, x: m(x, x.flip(0).sin()))
    loss("BCELoss", ROWS, call=lambda m, x: m(x.sigmoid(), x.flip(0).sigmoid()))
    loss("BCEWithLogitsLoss", ROWS, pos_weight=WEIGHTS, call=lambda m, x: m(x, x.flip(0).sigmoid()))
    loss("CrossEntropyLoss NLLLoss", ROWS, WEIGHTS, call=lambda m, x: m(x, labels(3)))
    loss("MultiMarginLoss", ROWS, call=lambda m, x: m(x, labels(3)))
    loss("MultiMarginLoss", ROWS, 2, 0.7, WEIGHTS, call=lambda m, x: m(x, labels(3)))
    loss("MultiLabelMarginLoss", ROWS, call=lambda m, x: m(x, labels(3, 4, classes=5) - 1))
    loss("MultiLabelSoftMarginLoss", ROWS, call=lambda m, x: m(x, signs(3, 4).relu()))
    loss("HingeEmbeddingLoss SoftMarginLoss", ROWS, call=lambda m, x: m(x, signs(3, 4)))
    loss("PoissonNLLLoss", ROWS, full=True, call=lambda m, x: m(x.tanh(), labels(3, 4).to(x)))
    loss("GaussianNLLLoss", ROWS, call=lambda m, x: m(x, noise(3, 4), x.flip(0).sin() + 2))
    loss("CosineEmbeddingLoss", ROWS, call=lambda m, x: m(x, x.sin(), signs(3)))
    loss("MarginRankingLoss", ROWS, 2, call=lambda m, x: m(x[0], x[1], signs(4)))
    loss(
        "TripletMarginLoss TripletMarginWithDistanceLoss",
        ROWS,
        swap=True,
        call=lambda m, x: m(x, x.sin(), x.cos()),
    )
    loss(
        "CTCLoss",
        (5, 2, 4),
        call=lambda m, x: m(x.log_softmax(2), torch.tensor([[1, 1], [3, 0]]), (5, 3), (2, 1)),
    )
add("KLDivLoss", ROWS, reduction="sum", call=lambda m, x: m(x.log_softmax(1), x.sin().softmax(1)))
add("CrossEntropyLoss", ROWS, call=lambda m, x: m(x, x.sin().softmax(1)))
add(
    "CrossEntropyLoss",
    (2, 4, 3),
    ignore_index=1,
    label_smoothing=0.2,
    call=lambda m, x: m(x, labels(2, 3)),
)
add("MultiMarginLoss", (4,), call=lambda m, x: m(x, labels(1)))
add("MultiLabelMarginLoss", (4,), call=lambda m, x: m(x, torch.tensor([2, 0, -1, 1])))
add("AdaptiveLogSoftmaxWithLoss", (6, 4), 4, 4, [2], 2.0, call=lambda m, x: m(x, labels(6)))
add("LinearCrossEntropyLoss", ROWS, 4, 4, call=lambda m, x: m(x, labels(3)))
add(
    "LinearCrossEntropyLoss",
    *(ROWS, 4, 4),
    options=partial(getattr(nn, "LinearCrossEntropyOptions", dict), batch_chunk_size=2),
    call=lambda m, x: m(x, labels(3)),
    remark="with `options`",
)
