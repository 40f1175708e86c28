"""Noticing that a pass over a loader does not repeat the first one."""

import math

import torch
from torch import Tensor

from o2grad.curvature.batch import Batch
from o2grad.errors import O2Error
from o2grad.linalg.wide import widest_dtype
from o2grad.state.containers import find

USED_UP = "The loader may be used up, or have randomness of its own. Pass list(batches)."


class PassTotals:
    """Checksums of one pass over a loader, which each later pass must repeat.

    They do not depend on how independent samples are ordered or batched.
    """

    def __init__(self) -> None:
        self.batches = self.pieces = 0
        self.weight = self._loss = self._rounding = self._data = 0.0

    @property
    def mean(self) -> float:
        return self._loss / self.weight if self.weight else math.nan

    def add_data(self, batch: Batch) -> None:
        """Count a batch and sum its data, since a last layer of zeros hides those from the loss."""
        self.batches += 1
        for tensor in find(Tensor, batch):
            if tensor.is_floating_point() and tensor.layout == torch.strided:
                sizes = tensor.detach().tanh().abs_()
                self._data += sizes.nansum(dtype=widest_dtype(sizes.device)).item()

    def add_loss(self, loss: Tensor, weight: float) -> None:
        self.weight += weight
        self._loss += weight * loss.item()
        self._rounding += 32 * torch.finfo(loss.dtype).eps * weight * abs(loss.item())

    def require_same(self, other: "PassTotals") -> None:
        same = self.batches == other.batches and math.isclose(self._data, other._data, rel_tol=1e-6)
        if same and abs(self._loss - other._loss) <= self._rounding:
            return
        if same and self.pieces != other.pieces:
            raise O2Error(
                f"The loss changed from {self.mean:.7g} to {other.mean:.7g} when the batches were "
                "cut into other pieces to fit the memory_budget, so samples interact in the net "
                "or in the criterion. Leave the memory_budget out, or raise it until they fit."
            )
        raise O2Error(
            "This pass over the batches gave other data or another loss than the first "
            f"({self.mean:.7g} from {self.batches:,} batches, then {other.mean:.7g} from "
            f"{other.batches:,}), so they are not one fixed dataset. The data or the model's code "
            f"may have changed. {USED_UP}"
        )
