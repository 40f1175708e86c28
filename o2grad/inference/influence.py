"""Influence functions: how a loss would change if a training sample counted more."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from o2grad.curvature.arguments import positive
from o2grad.curvature.kronecker import Kronecker
from o2grad.curvature.sample_gradients import SampleGradients
from o2grad.curvature.spectrum import Function, Spectrum, evaluate
from o2grad.errors import O2Error
from o2grad.inference.structure import (
    Kind,
    Structure,
    StructuredCurvature,
    check_arguments,
    hessian_over,
)
from o2grad.linalg.sample_rows import SampleRows
from o2grad.linalg.tiles import length, spans
from o2grad.memory import allocation
from o2grad.memory.meter import bytes_held
from o2grad.model import O2Model
from o2grad.state.modes import exact_arithmetic
from o2grad.timing import progress

# The most memory for the test gradients that have been solved for.
_SOLVED_BYTES = 2**28


def influence(
    model: O2Model,
    train: Iterable[Any],
    test: Iterable[Any] | None = None,
    *,
    damping: float,
    structure: Structure = "kronecker",
    kind: Kind = "exact",
    corrected: bool = False,
) -> Tensor:
    """The influence ``g_testᵀ (G + damping·I)⁻¹ g_train`` of each training sample.

    ``g`` is the gradient of a sample's own loss, and ``G`` the Gauss-Newton matrix of the mean
    training loss. To first order, training without one of N samples raises a test loss by its
    influence divided by N. A sample with a large influence on itself is atypical, or mislabelled.

    Args:
        model: A trained model with a criterion, in evaluation mode.
        train: The training set in a fixed order: a loader or a list of batches, as for
            `O2Model.hessian_over`, or one pair of tensors.
        test: Test samples, likewise. Without them, each training sample is its own test.
        damping: The positive number added to the diagonal, such as the weight decay.
        structure: How ``G`` is held: as KFAC, as its diagonal, or in full.
        kind: ``"sampled"`` or ``"empirical"`` takes that `Hessian.fisher` in place of ``G``, which
            is faster where a sample has many outputs.
        corrected: Take EKFAC in place of KFAC.

    Returns:
        A row for each test sample and a column for each training sample; without `test`, a vector.

    Raises:
        O2Error: If an argument is out of range, if a loader shuffles, if samples interact or
            dropout is on, or if the structure or the result does not fit in memory.

    >>> import torch
    >>> model = O2Model(torch.nn.Linear(1, 1, bias=False), torch.nn.MSELoss())
    >>> x = torch.ones(3, 1)
    >>> y = model(x).detach() + torch.tensor([[1.0], [1.0], [-2.0]])
    >>> influence(model, [(x, y)], damping=2).round()
    tensor([1., 1., 4.])
    """
    check_arguments(model, structure, kind, corrected)
    damping = positive(damping, "damping")
    for loader in (train, test):
        _check_order(loader)
    with progress.reading("influence()", model._shows_progress()):
        with progress.aside():
            h = hessian_over(model, train)
            trained = h.sample_gradients()
            tested = None if test is None else hessian_over(model, test).sample_gradients()
        with progress.part(2 / 3):
            curvature = StructuredCurvature(h, structure, kind, corrected)
        to_own = trained._census.to_own_loss

        def damped(values: Tensor) -> Tensor:
            return values * (to_own / trained.shape[0]) + damping

        if tested is not None:
            pairs = _pairs(trained, tested, curvature.matrix, lambda x: 1 / damped(x))
            return pairs.mul_(to_own * tested._census.to_own_loss)
        return trained._stacked(
            lambda rows: curvature.applied(lambda x: to_own * damped(x).rsqrt(), rows).squares()
        )


def _pairs(
    train: SampleGradients, test: SampleGradients, matrix: Kronecker | Spectrum, f: Function
) -> Tensor:
    """``test f(matrix) trainᵀ``, with one pass over `train` for as many test rows as fit."""
    operator, remedy = train._operator, "Take fewer test samples at a time."
    result = train._zeros(test.shape[0], train.shape[0], remedy=remedy)
    layout = operator.layout
    room = min(operator.budget.spare, allocation.free_bytes(layout.device), 8 * _SOLVED_BYTES) / 8
    with progress.aside():
        held = test._held(remedy)
    row_bytes, held_bytes = layout.size * layout.dtype.itemsize, bytes_held(held)
    for span in progress.track(spans(0, len(result), int(room) // row_bytes)):
        dense = operator.zeros(length(span), layout.size)
        read: Callable[..., Tensor] = SampleRows.times
        with exact_arithmetic(layout.device), progress.aside():
            if isinstance(matrix, Spectrum):
                _write(dense, held, span, lambda rows: rows)
                dense = matrix.apply(f, dense.T).T
            else:
                _write(dense, held, span, matrix._in_eigenbasis)
                dense *= evaluate(f, matrix._values)
                # A change of basis costs in proportion to the size of what it changes.
                if train.shape[0] * held_bytes / len(result) < dense.nbytes:
                    read = partial(_times_in_eigenbasis, matrix)
                else:
                    dense = matrix._basis.expand(dense)
        beside = operator.reserving(dense.nbytes + held_bytes, "This influence", remedy)
        train._stacked(partial(read, vectors=dense.T), beside, result[span].T)
        del dense
    return result


def _write(
    out: Tensor,
    held: list[tuple[slice, SampleRows]],
    span: slice,
    change: Callable[[SampleRows], SampleRows],
) -> None:
    """Write the `held` rows in `span` to a matrix of zeros, after a `change` of their factors."""
    for own, rows in held:
        low, high = max(own.start, span.start), min(own.stop, span.stop)
        if low < high:
            some = change(rows.some(slice(low - own.start, high - own.start)))
            some.write(out[low - span.start : high - span.start])


def _times_in_eigenbasis(matrix: Kronecker, rows: SampleRows, vectors: Tensor) -> Tensor:
    return matrix._in_eigenbasis(rows).times(vectors)


def _check_order(loader: Any) -> None:
    batches = getattr(loader, "batch_sampler", None)
    sampler = getattr(loader if batches is None else batches, "sampler", None)
    sampler = getattr(sampler, "sampler", sampler)  # It may be a BatchSampler itself.
    is_random = isinstance(sampler, RandomSampler | SubsetRandomSampler | WeightedRandomSampler)
    if is_random or getattr(sampler, "shuffle", False) is True:
        raise O2Error(
            "This loader shuffles, so the results would not follow the order of its dataset. Pass "
            "one with shuffle=False."
        )
