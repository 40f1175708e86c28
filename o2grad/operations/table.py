"""The table of rules, by the name of the autograd node that each one translates.

A *rule* turns one node into instructions. Rules only add speed: a node that has none, or whose rule
raises `Unsuited`, becomes a `Generic` operation, which is just as exact. So does one whose saved
values have other names in this release of PyTorch.
"""

from contextlib import suppress
from functools import partial

from o2grad.graph.walk import MODULE_HOOK, kind
from o2grad.operations import (
    convolution,
    embedding,
    entrywise,
    linear,
    normalise,
    pointwise,
    pooling,
    recurrent,
    scale,
    shapes,
)
from o2grad.operations.generic import Generic
from o2grad.operations.node_view import Instruction, NodeView, Rule, Unsuited

_PIECEWISE_LINEAR = """
    AbsBackward0 ClampBackward1 ClampMaxBackward0 ClampMinBackward0 DivBackward1 HardshrinkBackward0
    HardsigmoidBackward0 HardtanhBackward0 LeakyReluBackward0 LeakyReluBackward1 MaskedFillBackward0
    MaximumBackward0 MinimumBackward0 MulBackward1 NativeDropoutBackward0 NegBackward0 ReluBackward0
    RsubBackward1 SoftshrinkBackward0 ThresholdBackward0 ThresholdBackward1 WhereBackward0
"""
_CURVED = """
    AtanBackward0 CeluBackward0 CeluBackward1 CosBackward0 CoshBackward0 DivBackward0 EluBackward0
    EluBackward1 ErfBackward0 ExpBackward0 Expm1Backward0 GeluBackward0 HardswishBackward0
    LogBackward0 Log1PBackward0 LogSigmoidBackward0 MishBackward0 PowBackward0 ReciprocalBackward0
    RsqrtBackward0 SigmoidBackward0 SiluBackward0 SinBackward0 SinhBackward0 SoftplusBackward0
    SqrtBackward0 TanhBackward0
"""
# The backwards of activations, in a loss that differentiates the net.
_ENTRYWISE = """
    EluBackwardBackward0 GeluBackwardBackward0 HardtanhBackwardBackward0 LeakyReluBackwardBackward0
    SigmoidBackwardBackward0 SoftplusBackwardBackward0 TanhBackwardBackward0
    ThresholdBackwardBackward0
"""
# The last two add a constant, which leaves a tangent as it is.
_RESHAPES = """
    AliasBackward0 CloneBackward0 ReshapeAliasBackward0 SqueezeBackward0 SqueezeBackward1
    SqueezeBackward2 ToCopyBackward0 UnsafeViewBackward0 UnsqueezeBackward0 ViewBackward0
    AddBackward1 SubBackward1
"""

RULES: dict[str, Rule] = {
    # Layer calls
    "MmBackward0": linear.matmul_rule,
    "BmmBackward0": linear.matmul_rule,
    "AddmmBackward0": partial(linear.addmm_rule, prefix="mat"),
    "BaddbmmBackward0": partial(linear.addmm_rule, prefix="batch"),
    "ConvolutionBackward0": convolution.convolution_rule,
    "EmbeddingBackward0": embedding.embedding_rule,
    "MulBackward0": scale.multiply_rule,
    "AddBackward0": scale.add_rule,
    "MkldnnRnnLayerBackward0": recurrent.lstm_rule,
    "ThnnFusedLstmCellBackward0": recurrent.lstm_cell_rule,
    "ThnnFusedGruCellBackward0": recurrent.gru_cell_rule,
    # Softmax and normalisation
    "SoftmaxBackward0": normalise.softmax_rule,
    "SafeSoftmaxBackward0": normalise.softmax_rule,
    "LogSoftmaxBackward0": partial(normalise.softmax_rule, logarithmic=True),
    "NativeLayerNormBackward0": normalise.layer_norm_rule,
    "NativeGroupNormBackward0": normalise.group_norm_rule,
    "NativeBatchNormBackward0": normalise.batch_norm_rule,
    "CudnnBatchNormBackward0": partial(normalise.batch_norm_rule, epsilon_name="epsilon"),
    "MiopenBatchNormBackward0": partial(normalise.batch_norm_rule, epsilon_name="epsilon"),
    "FusedRmsNormBackward0": normalise.rms_norm_rule,
    # Entry by entry
    **dict.fromkeys(
        _PIECEWISE_LINEAR.split(), partial(pointwise.pointwise_rule, piecewise_linear=True)
    ),
    **dict.fromkeys(_CURVED.split(), pointwise.pointwise_rule),
    **dict.fromkeys(_ENTRYWISE.split(), entrywise.entrywise_rule),
    "SubBackward0": pointwise.subtract_rule,
    # Pooling
    "MaxPool2DWithIndicesBackward0": partial(pooling.max_pool_rule, dimensions=2),
    "MaxPool3DWithIndicesBackward0": partial(pooling.max_pool_rule, dimensions=3),
    "AdaptiveMaxPool2DBackward0": partial(pooling.max_pool_rule, dimensions=2),
    "AvgPool2DBackward0": pooling.average_pool_rule,
    "AdaptiveAvgPool2DBackward0": pooling.adaptive_average_pool_rule,
    # Moving entries
    **dict.fromkeys(_RESHAPES.split(), shapes.reshape_rule),
    MODULE_HOOK: shapes.module_hook_rule,
    "ExpandBackward0": shapes.expand_rule,
    "TBackward0": shapes.t_rule,
    "TransposeBackward0": shapes.transpose_rule,
    "TransposeBackward1": shapes.transpose_rule,
    "PermuteBackward0": shapes.permute_rule,
    "SelectBackward0": shapes.select_rule,
    "SliceBackward0": shapes.slice_rule,
    "UnbindBackward0": shapes.unbind_rule,
    "SplitBackward0": shapes.split_rule,
    "SplitWithSizesBackward0": shapes.split_rule,
    "UnsafeSplitBackward0": shapes.split_rule,
    "CatBackward0": shapes.cat_rule,
    "StackBackward0": shapes.stack_rule,
    # Summing entries
    "NllLossBackward0": shapes.nll_loss_rule,
    "SumBackward0": partial(shapes.reduce_rule, mean=False, has_dim=False),
    "SumBackward1": partial(shapes.reduce_rule, mean=False, has_dim=True),
    "MeanBackward0": partial(shapes.reduce_rule, mean=True, has_dim=False),
    "MeanBackward1": partial(shapes.reduce_rule, mean=True, has_dim=True),
}


def translate(node: NodeView) -> list[Instruction]:
    """The instructions that stand for one autograd node."""
    if (rule := RULES.get(kind(node.grad_fn))) and node.uniform:
        with suppress(Unsuited, AttributeError):
            return rule(node)
    return node.just(Generic(node))
