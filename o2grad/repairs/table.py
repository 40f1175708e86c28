"""Which of autograd's nodes get a repair, and when; and which are refused."""

import math
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

from o2grad.errors import SYNCHRONISED_NORM
from o2grad.graph.walk import COMPILED, kind
from o2grad.internals import Node
from o2grad.repairs import (
    apple,
    distances,
    elementary,
    layers,
    losses,
    matrices,
    normalisation,
    sparse,
    special,
    spectral,
    zeros,
)
from o2grad.repairs.repair import Repair, RepairMaker


class Uses(NamedTuple):
    """What repairs one kind of node, and when. With `None`, PyTorch's derivative stands."""

    in_read: RepairMaker | None = None
    """Applies while a tape is built, from the values that the node saved. Training is untouched."""
    live: RepairMaker | None = None
    """Applies when the user's code differentiates the node with `create_graph`; see `live.py`."""


def _always(make: RepairMaker) -> Uses:
    return Uses(make, make)


REPAIRS: dict[str, Uses] = {
    # Norms and distances, whose second derivative is missing, or NaN at zero
    "CdistBackward0": Uses(distances.distance, live=distances.distance_unless_zero),
    "PdistBackward0": Uses(distances.distance, live=distances.distance_unless_zero),
    "EuclideanDistBackward0": Uses(distances.distance),
    "LinalgVectorNormBackward0": Uses(distances.distance),
    "NormBackward0": Uses(distances.distance),
    "NormBackward1": Uses(distances.distance),
    "DistBackward0": Uses(distances.distance),
    "StdBackward0": Uses(distances.distance),
    "StdMeanBackward0": Uses(distances.deviation_and_mean),
    "AbsBackward0": Uses(distances.modulus),
    "PowBackward0": Uses(distances.squared_distance),
    "MulBackward0": Uses(distances.squared_distance),
    # Other operators at zero
    "PowBackward1": Uses(zeros.power, live=zeros.power_unless_zero),
    **dict.fromkeys(
        ("XlogyBackward0", "XlogyBackward1"), Uses(partial(zeros.times_logarithm, torch.xlogy, 0))
    ),
    **dict.fromkeys(
        ("SpecialXlog1PyBackward0", "SpecialXlog1PyBackward1"),
        Uses(partial(zeros.times_logarithm, torch.special.xlog1py, -1)),
    ),
    "LogitBackward0": Uses(zeros.logit),
    "PolarBackward0": Uses(zeros.polar),
    "Atan2Backward0": Uses(zeros.arctangent),
    "AngleBackward0": Uses(zeros.phase),
    "SgnBackward0": Uses(zeros.direction),
    "RenormBackward0": Uses(zeros.renorm),
    "ProdBackward0": _always(zeros.product),
    "ProdBackward1": _always(partial(zeros.product, has_axis=True)),
    "CumprodBackward0": _always(zeros.cumulative_product),
    "ScatterReduceBackward0": _always(partial(zeros.scattered_product, "src")),
    "IndexReduceBackward0": _always(partial(zeros.scattered_product, "source")),
    # Linear algebra
    "LinalgDetBackward0": Uses(matrices.determinant),
    "LinalgEigBackward0": Uses(partial(matrices.eigenvectors, False)),
    "LinalgEighBackward0": Uses(partial(matrices.eigenvectors, True)),
    # Sparse tensors
    **dict.fromkeys(
        ("ToSparseBackward0", "ToSparseBackward1", "ToSparseCsrBackward0", "ToSparseCscBackward0"),
        Uses(sparse.change_of_layout),
    ),
    "ToDenseBackward0": Uses(sparse.to_dense),
    "SparseCooTensorWithDimsAndTensorsBackward0": Uses(sparse.from_values),
    "SparseCompressedTensorBackward0": Uses(sparse.from_values),
    "ValuesBackward0": Uses(sparse.values),
    "SparseAddmmBackward0": Uses(sparse.product),
    # Smooth functions, whose second derivative overflows, cancels or is missing
    **{name: Uses(each.in_read, each.live) for name, each in special.PATCHED.items()},
    "LogsumexpBackward0": Uses(elementary.logsumexp),
    "LogaddexpBackward0": _always(partial(elementary.logaddexp, 1)),
    "Logaddexp2Backward0": _always(partial(elementary.logaddexp, math.log(2))),
    "LogcumsumexpBackward0": _always(elementary.logcumsumexp),
    "MishBackward0": _always(elementary.mish),
    "HardsigmoidBackward0": Uses(elementary.hardsigmoid_in_float64, live=elementary.hardsigmoid),
    # Layers
    "ScaledDotProductFlashAttentionForCpuBackward0": _always(
        partial(layers.attention, "attn_mask")
    ),
    "ScaledDotProductEfficientAttentionBackward0": _always(partial(layers.attention, "attn_bias")),
    "ConvolutionBackwardBackward0": Uses(layers.convolution_backward),
    "EmbeddingBackward0": Uses(layers.refuse_scaling_by_frequency),
    "EmbeddingBagBackward0": Uses(layers.embedding_bag),
    "MaxUnpool2DBackward0": Uses(partial(layers.max_unpool, 2)),
    "MaxUnpool3DBackward0": Uses(partial(layers.max_unpool, 3)),
    "LinearBackward0": Uses(apple.linear),
    "MaxPool2DBackward0": _always(apple.max_pool),
    # Normalisations, whose derivatives take saved statistics for constants. A read has rules of its
    # own for the first four.
    "NativeLayerNormBackward0": Uses(live=normalisation.layer_norm),
    "NativeBatchNormBackward0": Uses(live=partial(normalisation.batch_norm, "eps")),
    "CudnnBatchNormBackward0": Uses(live=partial(normalisation.batch_norm, "epsilon")),
    "MiopenBatchNormBackward0": Uses(live=partial(normalisation.batch_norm, "epsilon")),
    "NativeLayerNormBackwardBackward0": Uses(normalisation.layer_norm_backward),
    "NativeBatchNormBackwardBackward0": Uses(normalisation.batch_norm_backward),
    "CudnnBatchNormBackwardBackward0": Uses(normalisation.cudnn_batch_norm_backward),
    "MiopenBatchNormBackwardBackward0": Uses(normalisation.cudnn_batch_norm_backward),
    normalisation.WEIGHT_NORM: _always(normalisation.weight_norm),
    # Losses, whose second derivative cancels or is missing
    "BinaryCrossEntropyBackward0": Uses(losses.binary_cross_entropy),
    "BinaryCrossEntropyWithLogitsBackward0": Uses(losses.binary_cross_entropy_with_logits),
    "MultiMarginLossBackward0": Uses(losses.multi_margin),
    "MultilabelMarginLossBackward0": Uses(losses.multilabel_margin),
    "CtcLossBackward0": Uses(losses.ctc),
    "CtcLossBackward1": Uses(losses.ctc),
    # Operators that would spread a NaN which the loss discards
    "MseLossBackward0": Uses(partial(losses.regression, F.mse_loss, ())),
    "HuberLossBackward0": Uses(partial(losses.regression, F.huber_loss, ("delta",))),
    "SmoothL1LossBackward0": Uses(partial(losses.regression, F.smooth_l1_loss, ("beta",))),
    "GluBackward0": Uses(elementary.glu),
}

_CHUNKED = (
    "With `options`, linear_cross_entropy keeps nothing but its gradient. Pass options=None for "
    "the steps that you read."
)
_CHUNKED_KIND = (
    "GeneratedBackwardFor_torch_nn__linear_cross_entropy_batch_chunked{}_defaultBackward"
)
_THIRD_ORDER = (
    "The loss differentiates the network through this form of BatchNorm, whose third derivative "
    "is wrong. Run nn.BatchNorm inside an O2Model, or write it out with mean() and var()."
)
_FUSED_RNN = (
    "An RNN ran in cuDNN or MIOpen, which have no second derivative. Run that module inside an "
    "O2Model and outside torch.autocast, or under torch.backends.cudnn.flags(enabled=False)."
)
_FUSED_CTC = (
    "With int32 targets, ctc_loss runs in cuDNN or MIOpen, which keep nothing but its gradient. "
    "Pass targets.long()."
)
REENTRANT = "CheckpointFunctionBackward"
REFUSED = {
    REENTRANT: (
        "A reentrant checkpoint hides what it contains from any second derivative. Call "
        "torch.utils.checkpoint.checkpoint with use_reentrant=False."
    ),
    COMPILED: (
        "Code from torch.compile has no second derivative. Use get_hessian_from_input() or "
        "hessian_over(), which run it eagerly, or run the steps that you read under "
        "torch.compiler.set_stance('force_eager')."
    ),
    **dict.fromkeys(("CudnnRnnBackward0", "MiopenRnnBackward0"), _FUSED_RNN),
    "SyncBatchNormBackward": SYNCHRONISED_NORM,
    "LstmMpsBackward0": (
        "The LSTM of Apple's MPS has no second derivative. Move the model and the batch to the "
        "CPU with .cpu(), or write the loop over time with nn.LSTMCell."
    ),
    **{f"{name}CtcLossBackward{n}": _FUSED_CTC for name in ("Cudnn", "Miopen") for n in (0, 1)},
    "BatchNormBackwardBackward0": _THIRD_ORDER,
    "StandardGammaBackward0": (
        "PyTorch has no second derivative of rsample() of a Gamma, Chi2 or StudentT distribution "
        "by its shape parameter. Detach that parameter or call sample() to hold the draw fixed."
    ),
    "_DirichletBackward": (
        "PyTorch has no second derivative of rsample() of a Beta or Dirichlet distribution. Call "
        "sample() to hold the draw constant, or draw by an inverse CDF, as Kumaraswamy does."
    ),
    "AsStridedScatterBackward0": (
        "PyTorch's gradient of as_strided_scatter is wrong. Use slice_scatter or index_put."
    ),
    _CHUNKED_KIND.format(""): _CHUNKED,
    _CHUNKED_KIND.format("_no_reduction"): _CHUNKED,
}
"""The nodes that a read refuses, each with the cause and a remedy."""


def may_need_repair(node: Node) -> bool:
    """Whether `repair_in_read` may give anything, judged without the node's saved values."""
    uses = REPAIRS.get(kind(node))
    return bool(uses and uses.in_read) or spectral.is_division_by_singular_value(node)


def repair_in_read(node: Node, graph: Iterable[Node]) -> Repair | None:
    """The repair for a node that `may_need_repair`, or `None` if it does without this time.

    `spectral_norm` has no node of its own, so it is told by its pattern and by marks in `graph`.
    """
    if (uses := REPAIRS.get(kind(node))) and uses.in_read:
        return uses.in_read(node)
    return spectral.repair(node, graph)
