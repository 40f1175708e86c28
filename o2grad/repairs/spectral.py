"""The repair of `spectral_norm` in training mode, whose singular vectors follow the weight.

Autograd does not see that: the graph is the same as in evaluation mode, where they are constants.
So the layer's mode is marked on the graph.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from o2grad import internals
from o2grad.errors import O2Error
from o2grad.graph import marks
from o2grad.graph.walk import LEAF, forward_order, kind
from o2grad.internals import Node
from o2grad.repairs.repair import Repair, of_saved


class PowerIteration(NamedTuple):
    """A layer's setting as of the node numbered `time`. In evaluation mode, `steps` is zero."""

    time: int
    steps: int
    axis: int


def candidates(names: Iterable[str]) -> list[str]:
    """Those of the parameters' names that either form of `spectral_norm` would give."""
    return [name for name in names if name.endswith(("_orig", ".original"))]


def note(net: nn.Module, names: Iterable[str], nodes: Iterable[Node]) -> None:
    """Mark `nodes` with the present mode of each spectral norm among the named parameters."""
    found = {
        id(net.get_parameter(name)): PowerIteration(internals.sequence_number(), *setting)
        for name in candidates(names)
        if (setting := internals.power_iteration(net, name))
    }
    for node in nodes if found else ():
        marked = node.metadata
        marked[marks.ITERATIONS] = found | marked.get(marks.ITERATIONS, {})


def is_division_by_singular_value(node: Node) -> bool:
    """Whether it is ``W / (u · W v)``."""
    if kind(node) != "DivBackward0":
        return False
    (weight, _), (dot, _) = node.next_functions
    if weight is None or kind(dot) not in ("DotBackward0", "VdotBackward0"):
        return False
    return [kind(child) for child, _ in dot.next_functions] == ["NoneType", "MvBackward0"]


def repair(node: Node, graph: Iterable[Node]) -> Repair | None:
    """The division as one by the true largest singular value, if the layer was training."""
    marked = [other.metadata.get(marks.ITERATIONS, ()) for other in graph]
    beneath = forward_order([node.next_functions[0][0]])
    keys = [id(leaf.variable) for leaf in beneath if kind(leaf) == LEAF]
    noted = [note[key] for note in marked for key in keys if key in note]
    later = [iteration for iteration in noted if iteration.time > internals.sequence_number(node)]
    if not later or not (iteration := min(later)).steps:
        return None

    def normalise(weight: Tensor) -> Tensor:
        matrix = weight.movedim(iteration.axis, 0).flatten(1)
        tall = matrix if len(matrix) >= matrix.shape[1] else matrix.T
        return weight * _largest_eigenvalue(tall, iteration.steps).rsqrt()

    return of_saved(node, normalise, "self")


def _largest_eigenvalue(matrix: Tensor, steps: int) -> Tensor:
    """That of ``MᵀM``, exact to second order. It raises unless `steps` iterations reach it."""
    fixed = matrix.detach()
    values, vectors = torch.linalg.eigh(fixed.T @ fixed)
    ratio = (values[-2] / values[-1]).clamp_min(0) if len(values) > 1 else 0
    if not ratio ** (steps - 0.5) <= torch.finfo(matrix.dtype).eps ** 0.7:
        raise O2Error(
            f"In training mode, spectral_norm's n_power_iterations={steps} leaves its singular "
            "vectors behind the weight, so the gradient is not that of any loss. Call eval() on "
            "that layer for the steps that you read, which holds the vectors constant, or raise "
            "n_power_iterations until they converge."
        )
    image = matrix @ vectors[:, -1]
    couplings = image @ matrix @ vectors[:, :-1]
    return image.square().sum() + (couplings.square() / (values[-1] - values[:-1])).sum()
