"""Finding derivatives that PyTorch took, outside an `O2Model`, with statistics held constant."""

from collections.abc import Sequence

import torch

from o2grad.graph.walk import Edge, before_reshapes, kind
from o2grad.internals import Node, saved
from o2grad.repairs.normalisation import WEIGHT_NORM

# Forward mode takes each primal value through an alias that has no name of its own.
_REARRANGEMENTS = ("CppFunction", "Expand", "Permute", "Squeeze", "Transpose", "Unsqueeze")
_RECIPROCALS = {
    "NativeLayerNormBackward0": (0, "result2"),
    "NativeBatchNormBackward0": (0, "result2"),
    "CudnnBatchNormBackward0": (0, "result2"),
    "MiopenBatchNormBackward0": (0, "result2"),
    "NativeLayerNormBackwardBackward0": (1, "rstd"),
    "NativeBatchNormBackwardBackward0": (1, "save_invstd"),
    "CudnnBatchNormBackwardBackward0": (0, "save_var"),
    "MiopenBatchNormBackwardBackward0": (0, "save_var"),
}
"""Which of a node's edges is the layer's input, and where it saves one over the deviation."""


def with_frozen_statistics(nodes: Sequence[Node]) -> list[tuple[Node, list[Node]]]:
    """The normalisations that PyTorch may have differentiated, each with the suspect nodes.

    Its formulas leave no node of their own. They subtract a constant from a layer's input and
    multiply by constants, or, for `weight_norm`, divide by one. `holds_statistic` tells for sure.
    """
    by_kind: dict[str, list[Node]] = {}
    for node in nodes:
        by_kind.setdefault(kind(node), []).append(node)

    def with_constant(name: str) -> list[Node]:
        return [n for n in by_kind.get(name, ()) if None in (c for c, _ in n.next_functions)]

    found = [(node, with_constant("DivBackward0")) for node in by_kind.get(WEIGHT_NORM, ())]
    if centred := {
        before_rearrangements(node.next_functions[0]) for node in with_constant("SubBackward0")
    }:
        found += [
            (node, with_constant("MulBackward0"))
            for name, (index, _) in _RECIPROCALS.items()
            for node in by_kind.get(name, ())
            if before_rearrangements(node.next_functions[index]) in centred
        ]
    return [(node, suspects) for node, suspects in found if suspects]


def holds_statistic(node: Node, suspects: Sequence[Node]) -> bool:
    """Whether a suspect's constant is the deviation or the norm that the normalisation saved."""
    if kind(node) == WEIGHT_NORM:
        norms = saved(node, "result1")
        return any(torch.equal(saved(s, "other").to(norms), norms) for s in suspects)
    reciprocal = saved(node, _RECIPROCALS[kind(node)][1])
    if not reciprocal.numel():
        return False
    # `vmap` repeats and reorders the entries, but their extremes stay.
    extremes = torch.stack(reciprocal.aminmax())
    constants = (saved(s, "other" if s.next_functions[0][0] else "self") for s in suspects)
    return any(
        torch.allclose(torch.stack(constant.aminmax()).to(extremes), extremes**power, 1e-6, 0)
        for constant in constants
        if constant.is_floating_point() and constant.numel() >= reciprocal.numel()
        for power in (1, 3)
    )


def before_rearrangements(edge: Edge) -> Edge:
    """`edge`, followed back through the nodes that only move or repeat entries."""
    while kind((edge := before_reshapes(edge))[0]).startswith(_REARRANGEMENTS):
        edge = edge[0].next_functions[0]
    return edge
