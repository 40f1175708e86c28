"""The sums by which a pass over a loader is told from one over other data."""

import math

import torch
from torch import Tensor

from o2grad.curvature.dataset.probes import Pair
from o2grad.errors import O2Error
from o2grad.state.containers import find

_CHANGED = (
    "This pass over the batches gave other data or another loss than the first ({:.7g} from {:,} "
    "batches, then {:.7g} from {:,}), so they are not one fixed dataset. The loader may be used up "
    "or have randomness of its own, or the data or the model's code changed. Pass list(batches)."
)


class Totals:
    """What a pass must repeat. It does not depend on how independent samples are batched."""

    def __init__(self) -> None:
        self.count = 0
        self.weight = self._loss = self._rounding = self._data = 0.0

    @property
    def mean(self) -> float:
        return self._loss / self.weight if self.weight else math.nan

    def note(self, batch: Pair) -> None:
        """The loss alone may not show a change, as behind a last layer that is still zero."""
        self.count += 1
        for tensor in find(Tensor, batch):
            if tensor.is_floating_point() and tensor.layout == torch.strided:
                self._data += tensor.detach().tanh().abs_().nansum(dtype=torch.float64).item()

    def add(self, loss: Tensor, weight: float) -> None:
        self.weight += weight
        self._loss += weight * loss.item()
        self._rounding += 32 * torch.finfo(loss.dtype).eps * weight * abs(loss.item())

    def has_loss_of(self, other: "Totals") -> bool:
        return abs(self._loss - other._loss) <= self._rounding

    def require_same(self, other: "Totals") -> None:
        same = self.count == other.count and math.isclose(self._data, other._data, rel_tol=1e-6)
        if not (same and self.has_loss_of(other)):
            raise O2Error(_CHANGED.format(self.mean, self.count, other.mean, other.count))
