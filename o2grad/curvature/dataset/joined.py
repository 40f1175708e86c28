"""Checking a criterion on the outputs that it really gets, with many batches joined into one.

A flooded or clamped loss, or a mean over the hardest samples, is a plain mean on some data and not
on other. So no trial on made-up outputs can stand in for this one.
"""

from collections.abc import Hashable

from o2grad.curvature.dataset.probes import CriterionProbe, unsplittable

# The most samples to join, since a criterion may form a matrix of all pairs.
_SAMPLES = 2**13


class JoinedBatches:
    """Holds the probes of batches until they fill `room` bytes, and then checks them as one.

    The last of them stays for the next check, so that each batch is linked to all others.
    """

    def __init__(self, room: float) -> None:
        self._room = room
        self._by_form: dict[Hashable, list[tuple[CriterionProbe, float]]] = {}
        self._bytes = self._samples = 0

    def add(self, probe: CriterionProbe, weight: float, averages: bool) -> None:
        """Take in one batch with its weight, which is relative if the criterion `averages`."""
        is_first = not self._by_form
        self._hold(probe, weight)
        if not is_first and (self._bytes > self._room or self._samples > _SAMPLES):
            self.finish(averages)
            self._hold(probe, weight)

    def finish(self, averages: bool) -> None:
        """Raise unless the loss of the batches held is their weighted sum, and drop them."""
        groups, self._by_form = self._by_form.values(), {}
        self._bytes = self._samples = 0
        for group in groups:
            # A batch with a shape of its own can still be joined to itself.
            _check(group if len(group) > 1 else 2 * group, averages)

    def _hold(self, probe: CriterionProbe, weight: float) -> None:
        self._by_form.setdefault(probe.form, []).append((probe, weight))
        self._bytes += probe.nbytes
        self._samples += probe.samples


def _check(group: list[tuple[CriterionProbe, float]], averages: bool) -> None:
    """Check the batches as one, or in overlapping halves if the criterion fails on so many."""
    probes, weights = zip(*group, strict=True)
    if not (total := sum(weights) if averages else 1):
        return
    if whole := CriterionProbe.joined(*probes):
        if not whole.is_sum_of(probes, [weight / total for weight in weights]):
            raise unsplittable(
                "On these data it is not: the loss of several batches as one has another "
                "gradient than their weighted sum, as with a threshold or the hardest samples."
            )
    elif len(group) > 2:
        middle = len(group) // 2
        _check(group[: middle + 1], averages)
        _check(group[middle:], averages)
    else:
        raise unsplittable("This one cannot be tried on two batches joined into one.")
