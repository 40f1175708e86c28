"""How much each batch's loss counts in the loss of the whole set.

A mean divides by the number of samples, of targets that are not ignored, or by a sum of class
weights. Which of these it is follows from running the criterion.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from o2grad.capture.loss import check_loss
from o2grad.curvature.batch import Criterion, Pair
from o2grad.curvature.dataset.probes import CriterionProbe, unsplittable
from o2grad.curvature.own_loss import LossCallRecorder, own_loss
from o2grad.state.containers import replace


class BatchWeights:
    """Gives each batch's weight relative to a reference batch, which `calibrate` sets.

    If the criterion `averages`, the caller divides by the sum of the weights. For a loss class of
    `torch.nn`, the weight follows from its `reduction`. Any other criterion is tried on the batch
    joined to the reference, and its `reduction` counts only where their shapes do not allow that.
    """

    def __init__(self, criterion: Criterion, parameters: Collection[Tensor]) -> None:
        self._criterion, self._parameters = criterion, parameters
        built_in = type(criterion).__module__ == torch.nn.MSELoss.__module__
        self._trusted = built_in or criterion is own_loss
        self._reference: CriterionProbe | None = None
        self._denominator = 0.0
        self.averages = False

    def calibrate(self, pair: Pair) -> bool:
        """Take `pair` as the reference. It returns `False` if that loss is too degenerate."""
        if self._trusted and (declared := self._declared(pair)):
            self.averages, self._denominator = declared
            return declared.denominator > 0
        probe = CriterionProbe.of(self._criterion, pair, shrink=0.9)
        if probe and not probe.is_telling:
            return False
        if not (probe and (doubled := probe.joined(probe))):
            raise unsplittable("This one cannot be tried on two batches joined into one.")
        self._denominator = declared.denominator if (declared := self._declared(pair)) else 0
        self._reference, self.averages = probe, doubled.halves(probe)
        doubled.weight(probe, probe, self.averages)
        self(pair)
        if not self.averages:
            if probe.reads(self._parameters):
                raise unsplittable(
                    "This sum has a term in the parameters, which each batch repeats."
                )
            if (wider := probe.joined(probe, axis=1)) and wider.halves(probe):
                raise unsplittable("This one sums over that axis, but averages over the second.")
        return True

    def __call__(self, pair: Pair) -> float:
        if reference := self._reference:
            # Another shrink than the reference's makes the two losses differ. If they were equal,
            # a curved function of the mean, such as its root, would pass for a mean.
            probe = CriterionProbe.of(self._criterion, pair, shrink=0.5)
            if probe and (joined := reference.joined(probe)):
                return joined.weight(reference, probe, self.averages)
        if not self.averages:
            return 1
        if not (self._denominator and (declared := self._declared(pair))):
            raise unsplittable("Here two batches differ in a later axis, so pad them to one shape.")
        return declared.denominator / self._denominator

    def _declared(self, pair: Pair) -> "_Reduction | None":
        # A user's criterion may overwrite its arguments, which the real loss still needs.
        arguments = pair if self._trusted else replace(Tensor, Tensor.clone, pair)
        return _declared_reduction(self._criterion, arguments)


class _Reduction(NamedTuple):
    """Whether a loss function takes a mean, and what it then divides by."""

    averages: bool
    denominator: float


def _declared_reduction(criterion: Criterion, pair: Pair) -> _Reduction | None:
    """The reduction, if the criterion returns the result of one of PyTorch's loss functions."""
    with LossCallRecorder() as recorder:
        check_loss(loss := criterion(*pair))
    if (found := recorder.call_that_gave(loss)) is None:
        return None
    input, (function, others, options) = found
    legacy = {name: None for name in ("size_average", "reduce") if name in options}
    if options["reduction"] == "sum":
        return _Reduction(False, 1)
    with torch.no_grad():
        # The real output could make the loss zero, and the ratio undefined.
        generator = torch.Generator(input.device).manual_seed(0)
        noise = torch.empty_like(input).uniform_(0.25, 0.75, generator=generator)
        mean = function(noise, *others, **options).item()
        total = function(noise, *others, **(options | legacy | {"reduction": "sum"})).item()
        if math.isfinite(mean) and not mean:
            each = function(noise, *others, **(options | legacy | {"reduction": "none"}))
            return _Reduction(True, each.numel())
    if not math.isfinite(total):
        return _Reduction(True, 1)  # The loss itself is then refused.
    return _Reduction(True, total / mean if total else 0)
