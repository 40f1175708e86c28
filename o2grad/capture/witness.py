"""A check on nodes whose values no seal can hold: do they still do what they did in the backward?

A snapshot restores tensors and modules, but a checkpoint or a custom `Function` may also read
a variable of any other kind.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from o2grad.capture.graph import backward_through
from o2grad.errors import O2Error
from o2grad.internals import Node

Gradients = Sequence[Tensor | None]


class Witness:
    """The sizes of the gradients that entered and left a node, as a hook on it sees them."""

    def __init__(self) -> None:
        self._seen: tuple[list[Tensor | None], ...] | None = None

    def observe(self, leaving: Gradients, entering: Gradients) -> None:
        self._seen = _norms(entering, 1), _norms(entering, 2), _norms(leaving, 2)

    def verify(self, node: Node, entering: Gradients) -> None:
        if self._seen is None:
            return
        with torch.no_grad():
            leaving = backward_through(node, entering)
        now = _norms(entering, 1), _norms(entering, 2), _norms(leaving, 2)
        (outline, gains), (new_outline, new_gains) = _ratios(*self._seen), _ratios(*now)
        precision = max(torch.finfo(g.dtype).eps for g in entering if g is not None) ** 0.5
        # Other hooks, or another loss, may have sent a gradient that is no multiple of ours.
        if not abs(outline - new_outline) <= 0.01 * precision * outline:
            return
        pairs = [(a, b) for a, b in zip(gains, new_gains, strict=False) if a >= 0 and b >= 0]
        scale = max([1.0, *(a for a, _ in pairs)])
        if any(abs(a - b) > 10 * precision * scale for a, b in pairs):
            raise O2Error(
                "Its backward no longer gives what it gave in training, so something that it "
                "reads or recomputes has changed. Take model.hessian() right after backward()."
            )


def _norms(gradients: Gradients, order: int) -> list[Tensor | None]:
    return [
        None if g is None or g.is_sparse else torch.linalg.vector_norm(g.detach(), order)
        for g in gradients
    ]


def _ratios(sums: Gradients, sizes: Gradients, leaving: Gradients) -> tuple[float, list[float]]:
    """What does not depend on the entering gradient's scale. A missing value is NaN."""
    total, size = (sum(float(n) for n in norms if n is not None) for norms in (sums, sizes))
    size = size or torch.nan
    return total / size, [torch.nan if norm is None else float(norm) / size for norm in leaving]
