"""A check on nodes whose values no seal can hold: do they still do what they did in the backward?

A snapshot restores tensors and modules, but a checkpoint or a custom `Function` may also read
a variable of any other kind.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from o2grad.errors import O2Error
from o2grad.graph.engine import backward_through
from o2grad.internals import Node, output_types

Gradients = Sequence[Tensor | None]

# A prime, so that the sums do not line up with the axes of a tensor.
_SUMS = 61


class GradientFingerprint:
    """Sketches of the gradients that entered and left a node, as a hook on it sees them."""

    def __init__(self) -> None:
        self.seen: tuple[list[Tensor | None], list[Tensor | None]] | None = None
        self.spent = False
        """Whether that backward would have freed the node's tensors."""

    def observe(self, leaving: Gradients, entering: Gradients) -> None:
        self.seen = [*map(_sketch, entering)], [*map(_sketch, leaving)]

    def verify(self, node: Node, entering: Gradients) -> None:
        if self.seen is None or not (pairs := _pairs(self.seen[0], entering)):
            return
        then, now = (torch.cat(sketches) for sketches in zip(*pairs, strict=True))
        precision = torch.finfo(now.dtype).eps ** 0.5
        factor = (then @ now) / (then @ then)
        # The user's hooks, or another loss, may have sent a gradient that is no multiple of ours.
        if not (now - factor * then).norm() <= 0.1 * precision * now.norm():
            return
        # A custom backward may work in place, and takes one gradient for every output.
        copies = [None if gradient is None else gradient.clone() for gradient in entering]
        copies += [None] * (len(output_types(node)) - len(copies))
        pairs = _pairs(self.seen[1], backward_through(node, copies))
        scale = max([0.1 * now.norm(), *(new.norm() for _, new in pairs)])
        if any((new - factor * old).norm() > 3 * precision * scale for old, new in pairs):
            raise O2Error(
                "Its backward no longer gives what it gave in training, so something that it "
                "reads or recomputes has changed. Take model.hessian() right after backward()."
            )


def _sketch(gradient: Tensor | None) -> Tensor | None:
    """Interleaved sums, which change about as much as the tensor does."""
    if gradient is None or gradient.layout != torch.strided or gradient.is_complex():
        return None
    flat = gradient.detach().reshape(-1)
    return F.pad(flat, (0, -len(flat) % _SUMS)).view(-1, _SUMS).sum(0)


def _pairs(sketches: Gradients, gradients: Gradients) -> list[tuple[Tensor, Tensor]]:
    both = zip(sketches, map(_sketch, gradients), strict=False)
    return [(old.to(new), new) for old, new in both if old is not None and new is not None]
