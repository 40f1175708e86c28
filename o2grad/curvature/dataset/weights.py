"""How much each batch's loss counts in the loss of the whole set.

A mean divides by the number of samples, of targets that are not ignored, or by a sum of class
weights. Nothing here knows which: the criterion is asked.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from o2grad.capture.loss import check_loss
from o2grad.curvature.dataset.keywords import own_loss
from o2grad.curvature.dataset.probes import Criterion, CriterionProbe, Pair, unsplittable
from o2grad.curvature.own_loss import LossCalls


class BatchWeights:
    """A batch's weight, relative to a reference batch. A mean's are yet to be normalised.

    A loss class of `torch.nn` is taken at its word. Any other criterion is tried on the batch
    joined to the reference, and taken at its word only where their shapes do not allow that.
    """

    def __init__(self, criterion: Criterion, parameters: Collection[Tensor]) -> None:
        self._criterion, self._parameters = criterion, parameters
        built_in = type(criterion).__module__ == torch.nn.MSELoss.__module__
        self._trusted = built_in or criterion is own_loss
        self._reference: CriterionProbe | None = None
        self._denominator = 0.0
        self.averages = False

    def calibrate(self, pair: Pair) -> bool:
        """Take this batch as the reference, unless its loss is too degenerate to tell anything."""
        declared = _declared(self._criterion, pair)
        self._denominator = declared.denominator if declared else 0
        if self._trusted and declared:
            self.averages = declared.averages
            return declared.denominator > 0
        probe = CriterionProbe.of(self._criterion, pair, shrink=0.9)
        if probe and not probe.is_telling:
            return False
        if not (probe and (doubled := probe.joined(probe))):
            raise unsplittable("This one cannot be tried on two batches joined into one.")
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
            # Unlike outputs make unlike losses, between which a curve cannot pass for a line.
            probe = CriterionProbe.of(self._criterion, pair, shrink=0.5)
            if probe and (joined := reference.joined(probe)):
                return joined.weight(reference, probe, self.averages)
        if not self.averages:
            return 1
        if not (self._denominator and (declared := _declared(self._criterion, pair))):
            raise unsplittable("Here two batches differ in a later axis, so pad them to one shape.")
        return declared.denominator / self._denominator


class _Declared(NamedTuple):
    averages: bool
    denominator: float


def _declared(criterion: Criterion, pair: Pair) -> _Declared | None:
    """The reduction, if the criterion returns the result of one of PyTorch's loss functions."""
    with LossCalls() as calls:
        check_loss(loss := criterion(*pair))
    if (found := calls.behind(loss)) is None:
        return None
    input, (function, others, options) = found
    legacy = {name: None for name in ("size_average", "reduce") if name in options}
    if options["reduction"] == "sum":
        return _Declared(False, 1)
    with torch.no_grad():
        # The real output could make the loss zero, and the ratio undefined.
        generator = torch.Generator(input.device).manual_seed(0)
        noise = torch.empty_like(input).uniform_(0.25, 0.75, generator=generator)
        mean = function(noise, *others, **options).item()
        total = function(noise, *others, **(options | legacy | {"reduction": "sum"})).item()
        if math.isfinite(mean) and not mean:
            each = function(noise, *others, **(options | legacy | {"reduction": "none"}))
            return _Declared(True, each.numel())
    if not math.isfinite(total):
        return _Declared(True, 1)  # The loss itself is then refused.
    return _Declared(True, total / mean if total else 0)
