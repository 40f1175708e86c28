"""The plan that a recomputed module follows, and its description."""

from collections.abc import Sequence
from typing import NamedTuple

from o2grad.checkpointing.planner import Planner, Profile, Segment
from o2grad.memory.sizes import format_bytes


class Plan(NamedTuple):
    """The segments of a forward pass. With none, the module runs unchanged.

    Pickles hold the fields by position, so their order must stay.
    """

    segments: tuple[Segment, ...] = ()
    layers: tuple[str, ...] = ()
    """The module in which each segment starts."""
    splits: frozenset[int] = frozenset()
    """The calls at which a large segment is halved for second derivatives."""
    plain_peak: int = 0
    """The estimated peak of activations without recomputation, in bytes."""
    peak: int = 0
    repeated: float = 0
    """The share of the forward pass's work that is done twice."""
    can_save: bool = False
    """Whether any plan has a lower peak than `plain_peak`."""

    @staticmethod
    def of(profile: Profile, layers: Sequence[str], budget: int | None) -> "Plan":
        """The cheapest plan within `budget`, or else the smallest."""
        if not profile.costs:
            return Plan()
        planner = Planner(profile)
        plain, can_save = planner.plain_peak, planner.least_peak < planner.plain_peak
        if not can_save or (budget or 0) >= plain:
            return Plan(plain_peak=plain, peak=plain, can_save=can_save)
        if budget is None or budget < planner.least_peak:
            segments = tuple(planner.smallest())
        else:
            # A twentieth is left for what the estimate misses.
            segments = tuple(planner.cheapest(max(budget - budget // 20, planner.least_peak)))
        twice = sum(sum(profile.costs[s.start : s.stop]) for s in segments if s.recomputed)
        names = tuple(layers[segment.start] for segment in segments)
        peak = max(segment.peak for segment in segments)
        repeated = twice / max(sum(profile.costs), 1)
        return Plan(segments, names, planner.splits(segments), plain, peak, repeated, can_save)

    def describe(self) -> str:
        """The text of ``explain()``."""
        plain = format_bytes(self.plain_peak)
        if not self.can_save:
            return (
                "Recomputation can save nothing on this example, so the module runs unchanged. "
                f"Its peak, about {plain}, is what single operators need."
            )
        if not self.segments:
            return f"The plain peak, about {plain}, is within the budget. Nothing is recomputed."
        width = max(map(len, ["starts in", *self.layers]))
        lines = [f"segment  {'starts in':{width}}  operators  {'mode':10}{'keeps':>10}{'peak':>10}"]
        for number, (segment, layer) in enumerate(zip(self.segments, self.layers, strict=True), 1):
            lines.append(
                f"{number:7}  {layer:{width}}  {segment.stop - segment.start:9}  "
                f"{'recomputed' if segment.recomputed else 'stored':10}"
                f"{format_bytes(segment.kept):>10}{format_bytes(segment.peak):>10}"
            )
        lines.append(
            f"Activations peak at about {format_bytes(self.peak)} instead of {plain}, for "
            f"{self.repeated:.0%} of an extra forward pass."
        )
        return "\n".join(lines)
