"""Turning a loss's autograd graph into a tape."""

from collections.abc import Hashable, Sequence

from torch import Tensor

from o2grad.backprop.tape import Tape, check_root
from o2grad.graph.walk import Root

__all__ = ["build_tape", "check_root"]


def build_tape(
    roots: Sequence[Root],
    parameters: dict[str, Tensor],
    batch: Hashable = None,
    graph_bytes: int = 0,
) -> Tape:
    return Tape(roots, parameters, batch, graph_bytes)
