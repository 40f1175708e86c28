"""How much each batch's loss counts in the loss of the whole set.

A mean divides by the number of samples, of targets that are not ignored, or by a sum of class
weights. Which of these it is follows from running the criterion.
"""

import math
import operator
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from o2grad.capture.loss import check_loss
from o2grad.curvature.batch import Criterion, Pair
from o2grad.curvature.dataset.joined import JoinedBatches
from o2grad.curvature.dataset.probes import FAILURES, CriterionProbe, map_tensors, unsplittable
from o2grad.curvature.dataset.ranks import Ranks
from o2grad.curvature.own_loss import LossCall, LossCallRecorder, unweighted
from o2grad.errors import O2Error


class BatchWeights:
    """Gives each batch's weight relative to a reference batch, which `calibrate` sets.

    If the criterion `averages`, the caller divides by the sum of the weights. For a loss class of
    `torch.nn`, the weight follows from its `reduction`. Any other criterion is tried on the batch
    joined to the reference, and its `reduction` counts only where their shapes do not allow that.
    It is then checked on the real outputs of the first pass, of which it holds `room` bytes.
    """

    def __init__(self, criterion: Criterion, parameters: Collection[Tensor], room: float) -> None:
        self._criterion, self._parameters = criterion, parameters
        self._trusted = type(criterion).__module__ == torch.nn.MSELoss.__module__
        self._joined = JoinedBatches(room)
        self._reference: CriterionProbe | None = None
        self._denominator, self._axes = 0.0, 0
        self.averages = False

    @property
    def takes_means(self) -> bool:
        """Whether the loss of all batches is a mean over their samples."""
        return self.averages

    def calibrate(self, pair: Pair) -> bool:
        """Take `pair` as the reference. It returns `False` if that loss is too degenerate."""
        self._trusted = self._trusted and not _pairs_all_samples(*pair)
        if self._trusted and (declared := self._declared(pair)):
            self.averages, self._denominator, self._axes = declared
            return declared.denominator > 0
        probe = CriterionProbe.of(self._criterion, pair, shrink=0.9)
        if probe and not probe.is_telling:
            return False
        if not (probe and (doubled := probe.joined(probe))):
            raise unsplittable("This one cannot be tried on two batches joined into one.")
        _, self._denominator, self._axes = self._declared(pair) or _Reduction(False, 0)
        self._reference, self.averages = probe, doubled.halves(probe)
        doubled.weight(probe, probe, self.averages)
        self._weight(pair)
        if not self.averages:
            if probe.reads(self._parameters):
                probe.refuse_scalar_output()
                raise unsplittable(
                    "This sum has a term in the parameters, which each batch repeats."
                )
            if (wider := probe.joined(probe, axis=1)) and wider.halves(probe):
                raise unsplittable(
                    "This one sums over that axis, but averages over the second. Let it sum over "
                    "both, and multiply the Hessian by the factor that you need."
                )
        return True

    def check_on(self, other_size: Callable[[], Pair]) -> None:
        """Nothing is left to check: a criterion can be tried without the net."""

    def weigh(self, pair: Pair) -> tuple[Pair, float]:
        """The arguments from which to take the batch's loss, and the weight of that."""
        return pair, self._weight(pair)

    def observe(self, pair: Pair, weight: float) -> None:
        """Take in a batch of the first pass."""
        if not self._reference:
            return
        if probe := CriterionProbe.of(self._criterion, pair, 1, self._reference):
            self._joined.add(probe, weight, self.averages)
        elif weight:
            self._declared(pair)  # If the batch itself fails, that error says more.
            raise unsplittable("This one cannot be tried on a copy of each batch's output.")

    def finish(self, ranks: Ranks) -> bool:
        """End the first pass. It returns whether the batches' losses have changed with that."""
        self._joined.finish(self.averages)
        return False

    def _weight(self, pair: Pair) -> float:
        if self._trusted and _pairs_all_samples(*pair):
            raise unsplittable("Here each output meets every target, so give both one shape.")
        if reference := self._reference:
            # Another shrink than the reference's makes the two losses differ. If they were equal,
            # a curved function of the mean, such as its root, would pass for a mean.
            probe = CriterionProbe.of(self._criterion, pair, shrink=0.5, like=reference)
            if probe and (joined := reference.joined(probe)):
                return joined.weight(reference, probe, self.averages)
        if not self.averages:
            return 1
        if not (self._denominator and (declared := self._declared(pair))):
            raise unsplittable("Here two batches differ in a later axis, so pad them to one shape.")
        declared.require_axes(self._axes)
        return declared.denominator / self._denominator

    def _declared(self, pair: Pair) -> "_Reduction | None":
        # A user's criterion may overwrite its arguments, which the real loss still needs.
        arguments = pair if self._trusted else map_tensors(Tensor.clone, pair)
        with LossCallRecorder() as recorder:
            check_loss(loss := self._criterion(*arguments))
        found = recorder.call_that_gave(loss)
        return None if found is None else _reduction(*found)


class OwnLossWeights:
    """The counterpart of `BatchWeights` for a net's own loss, whose terms declare their reductions.

    A single term's weight is its denominator. Several may each have another, as a language model's
    tokens and sentences do. So the first pass adds those up, and each term then gets its own share.
    """

    def __init__(self) -> None:
        self._form: list[tuple[float, bool]] = []
        self._sizes: list[int] = []
        self._axes: list[int] = []
        self._totals: list[float] = []
        self._is_finished = self.averages = False

    @property
    def takes_means(self) -> bool:
        """Whether every term is a mean. If there are several, `weigh` divides them itself."""
        return all(averages for _, averages in self._form)

    def calibrate(self, pair: Pair) -> bool:
        """Take the terms of `pair` as those of every batch. It returns whether any counts."""
        reductions = list(map(_reduction, *pair))
        self._form = [(c.factor, r.averages) for c, r in zip(pair[1], reductions, strict=True)]
        self._sizes = [prediction.numel() for prediction in pair[0]]
        self._axes = [reduction.axes for reduction in reductions]
        self._totals = [0.0] * len(reductions)
        self.averages = len(reductions) == 1 and reductions[0].averages
        return any(reduction.denominator > 0 for reduction in reductions)

    def check_on(self, other_size: Callable[[], Pair]) -> None:
        """Raise if a factor follows the number of samples, or if a sum does not."""
        if self._form == [(1, False)] or all(term == (1, True) for term in self._form):
            return
        try:
            other = other_size()
        except FAILURES as error:
            raise unweighted("has several terms, and fails on part of a batch") from error
        self._denominators(other)
        for (_, averages), size, prediction in zip(self._form, self._sizes, other[0], strict=True):
            if not averages and prediction.numel() == size:
                raise unweighted("has a sum that is not over the samples")

    def weigh(self, pair: Pair) -> tuple[Pair, float]:
        """The arguments from which to take the batch's loss, and the weight of that."""
        denominators = self._denominators(pair)
        if len(denominators) == 1:
            return pair, denominators[0]
        terms = []
        for index, (prediction, call) in enumerate(zip(*pair, strict=True)):
            is_shared_out = self._is_finished and self._form[index][1]
            if share := denominators[index]:
                share /= self._totals[index] if is_shared_out else 1
                terms.append((prediction, call._replace(factor=call.factor * share)))
        return tuple(zip(*terms, strict=True)), 1 if terms else 0

    def observe(self, pair: Pair, weight: float) -> None:
        """Take in a batch of the first pass."""
        if len(self._form) > 1:
            self._totals = list(map(operator.add, self._totals, self._denominators(pair)))

    def finish(self, ranks: Ranks) -> bool:
        """End the first pass. It returns whether the batches' losses have changed with that."""
        if len(self._form) > 1:
            shards = ranks.gather("adding the denominators", self._totals)
            self._totals, self._is_finished = list(map(sum, zip(*shards, strict=True))), True
        return self._is_finished

    def _denominators(self, pair: Pair) -> list[float]:
        reductions = list(map(_reduction, *pair))
        if [(c.factor, r.averages) for c, r in zip(pair[1], reductions, strict=True)] != self._form:
            raise unweighted("has terms or factors that depend on the batch")
        for reduction, axes in zip(reductions, self._axes, strict=True):
            reduction.require_axes(axes)
        return [reduction.denominator for reduction in reductions]


class _Reduction(NamedTuple):
    """Whether a loss function takes a mean, and what it then divides by."""

    averages: bool
    denominator: float
    axes: int = 0
    """How many axes the prediction has, if the denominator is the length of the first."""

    def require_axes(self, axes: int) -> None:
        """Raise unless another batch had as many, since the first may then not hold the samples."""
        if self.axes != axes:
            raise O2Error(
                "reduction='batchmean' divides by the length of the first axis, but the outputs of "
                "these batches differ in their number of axes, as after squeeze() on a single "
                "sample. Name the axis, as in squeeze(-1), or use drop_last=True."
            )


def _pairs_all_samples(output: Any, target: Any = None, *_: Any) -> bool:
    """Whether shapes such as N × 1 and N broadcast each sample's output against every target."""
    if not (isinstance(output, Tensor) and isinstance(target, Tensor)):
        return False
    is_alike = target.is_floating_point() and output.numel() == target.numel() > 1
    return is_alike and output.ndim != target.ndim and len(output) == len(target) > 1


def _reduction(input: Tensor, call: LossCall) -> _Reduction:
    function, others, options, _ = call
    legacy = {name: None for name in ("size_average", "reduce") if name in options}
    if options["reduction"] == "sum":
        return _Reduction(False, 1)
    axes = input.ndim if options["reduction"] == "batchmean" else 0
    with torch.no_grad():
        # The real output could make the loss zero, and the ratio undefined.
        generator = torch.Generator(input.device).manual_seed(0)
        noise = torch.empty_like(input).uniform_(0.25, 0.75, generator=generator)
        mean = function(noise, *others, **options).item()
        total = function(noise, *others, **(options | legacy | {"reduction": "sum"})).item()
        # CTC's mean is over the sequences, each divided by its length.
        if (math.isfinite(mean) and not mean) or function is torch.nn.functional.ctc_loss:
            each = function(noise, *others, **(options | legacy | {"reduction": "none"}))
            return _Reduction(True, each.numel(), axes)
    if not math.isfinite(total):
        return _Reduction(True, 1, axes)  # The loss itself is then refused.
    return _Reduction(True, total / mean if total else 0, axes)
