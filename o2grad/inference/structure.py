"""The Gauss-Newton matrix of a dataset in one of three structures, ready to be inverted."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from o2grad.curvature.arguments import one_of
from o2grad.curvature.dataset.loader import LoaderTapes
from o2grad.curvature.hessian import Hessian
from o2grad.curvature.kronecker import Kronecker
from o2grad.curvature.spectrum import Function, Spectrum
from o2grad.errors import O2Error
from o2grad.linalg.outer_sums import OuterSums
from o2grad.linalg.sample_rows import SampleRows
from o2grad.model import O2Model

Structure = Literal["kronecker", "diagonal", "full"]
Kind = Literal["exact", "empirical", "sampled"]

_DROPOUTS = nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout
_BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm
_NOT_CONVEX = (
    "The Gauss-Newton matrix has negative curvature, so the criterion is not convex in the net's "
    "outputs. Move any softmax or sigmoid from the criterion into the net, or use kind='empirical'."
)


def hessian_over(model: O2Model, batches: Iterable[Any]) -> Hessian:
    """`O2Model.hessian_over`, which also takes a single pair of tensors."""
    is_pair = type(batches) is tuple and all(isinstance(each, Tensor) for each in batches)
    return model.hessian_over([batches] if is_pair else batches)


def loss_of(h: Hessian) -> float:
    """The loss behind a result of `hessian_over`."""
    (term,) = h._operator.terms
    assert isinstance(term.source, LoaderTapes)
    return term.source.loss


def check_arguments(model: Any, structure: Any, kind: Any, corrected: bool) -> None:
    if not isinstance(model, O2Model):
        raise O2Error(
            f"This needs an O2Model, not a {type(model).__name__}. Pass O2Model(net, criterion)."
        )
    one_of(structure, "structure", ("kronecker", "diagonal", "full"))
    one_of(kind, "kind", ("exact", "empirical", "sampled"))
    if corrected and structure != "kronecker":
        raise O2Error("corrected=True is for structure='kronecker' alone. Leave it out.")
    for name, module in model.module.named_modules():
        if module.training and (cause := _effect_of_training(module)):
            raise O2Error(
                f"The layer {name!r} is in training mode, in which {cause}. Call net.eval() first."
            )


def _effect_of_training(module: nn.Module) -> str | None:
    """What is wrong with a module in training mode. No tape would show it in a frozen part."""
    if isinstance(module, _DROPOUTS) and module.p:
        return "it drops entries at random"
    return "the samples interact" if isinstance(module, _BATCH_NORMS) else None


class StructuredCurvature:
    """A positive semidefinite `matrix` for the loss of `h`, with eigenvalues `values` or zero."""

    def __init__(self, h: Hessian, structure: Structure, kind: Kind, corrected: bool) -> None:
        self.matrix: Kronecker | Spectrum
        if structure == "kronecker":
            self.matrix = h.kronecker(kind, corrected=corrected)
            self.values = self.matrix._values
            return
        squares = h.gauss_newton() if kind == "exact" else h.fisher(kind)
        if structure == "full":
            self.matrix = squares.eigh()
            self.values, rounding = self.matrix.values, 0.0
        else:
            self.values = squares.diagonal()
            rounding = 64 * torch.finfo(self.values.dtype).eps * self.values.max().item()
            self.matrix = Kronecker(self.values[:0], len(self.values), {})
            self.matrix._correct(self.values)
        if (self.values < -rounding).any():
            raise O2Error(_NOT_CONVEX)
        self.values.clamp_(min=0)

    @property
    def keeps_factors(self) -> bool:
        """Whether `applied` works without multiplying the rows out."""
        return isinstance(self.matrix, Kronecker)

    def applied(self, f: Function, rows: SampleRows, seeds: int = 1) -> SampleRows:
        """Rows that have the inner products of ``f(matrix)`` times `rows`, `seeds` to a sample."""
        if isinstance(self.matrix, Kronecker):
            return self.matrix._in_eigenbasis(rows, f(self.values))
        rows.write(dense := rows.empty.new_zeros(rows.count, rows.size))
        entries = self.matrix.apply(f, dense.T).T.unflatten(0, (-1, seeds))
        return replace(rows, parts={0: OuterSums.of_entries(entries)}, common=None)
