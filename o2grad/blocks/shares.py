"""Each sample's share of a tape's gradient, for a loss in which the samples do not interact."""

from collections.abc import Collection

from torch import Tensor

from o2grad.backprop.tape import Tape
from o2grad.blocks.loss_terms import Layouts, LossTerms
from o2grad.blocks.sample_backward import Iterate, SampleBackward, apart, value_site
from o2grad.blocks.sites import find_sites
from o2grad.errors import O2Error
from o2grad.linalg.outer_sums import OuterSums
from o2grad.operations.node_view import Slot

_IN_THE_LOSS = (
    "This loss is not a sum or a mean of one term for each sample, so a sample has no gradient of "
    "its own. Apply any function or parameter before the sum over the samples, and give all terms "
    "the same samples along their first axis."
)
_IN_THE_NET = (
    "The samples interact in this net, as they do in BatchNorm in training mode, so a sample has "
    "no gradient of its own. Call net.eval(), and keep the samples along the first or second axis."
)
_IN_DOUBT = (
    "The batch's first two axes are equally long, and it is unclear which of them holds samples "
    "with a gradient of their own. Take another batch size."
)


class Shares:
    """The backward passes that give each of the `count` samples' gradients by some `parameters`.

    One pass does, if every layer call holds the samples in a regular order. In a *ragged* batch,
    such as bags of words or tokens that are routed to experts, each sample takes a pass of its own.
    Making it raises an `O2Error` if the samples interact.
    """

    def __init__(self, tape: Tape, parameters: Collection[int]) -> None:
        self._tape, self._loss = tape, LossTerms(tape)
        self._slots = {p: slot for p, slot in tape.parameter_slots if p in parameters}
        guesses = list(self._loss.guesses())
        # Which axis holds the samples must not depend on the layers that are asked for.
        judged = self._slots if len(guesses) == 1 else dict(tape.parameter_slots)
        reason = _IN_THE_LOSS
        self._counts = [next(iter(layouts.values())).number for layouts, _ in guesses]
        for layouts, is_shown in guesses:
            self.layouts: Layouts = layouts
            self.count = next(iter(layouts.values())).number
            if self.count > 1 and not self._loss.is_sum_over(layouts):
                continue
            reason = _IN_THE_NET
            if backward := self._backward(judged, is_shown):
                if len(judged) > len(self._slots):
                    backward = self._backward(self._slots, is_shown) or backward
                self.backward = backward
                self.passes = self.count // backward.count
                return
        raise O2Error(reason)

    @property
    def averages(self) -> bool:
        """Whether the loss is a mean over the samples, and not a sum."""
        return self._loss.averages(self.layouts)

    @property
    def deltas(self) -> dict[Slot, Tensor]:
        """The loss's gradient by the values that `layouts` describes, with one seed."""
        return self._loss.terms

    def seeds(self, span: slice) -> dict[Slot, Tensor]:
        """The cotangents from which some of the `passes` start."""
        if self.passes == 1:
            return self.deltas
        return {slot: apart(d, self.layouts[slot], span) for slot, d in self.deltas.items()}

    def rows(self, span: slice, iterate: Iterate = iter) -> dict[int, OuterSums]:
        """By parameter, the samples' gradients from this `span` of the `passes`."""
        is_regular = self.backward.count == self.count > 1
        known = self.backward.own_cotangents() if is_regular else None
        return self.backward.rows(self.seeds(span), iterate, self._slots, known=known)

    def penalty_gradients(self) -> dict[int, Tensor]:
        """By parameter, the gradient of what belongs to no sample."""
        return self._loss.penalty_gradients(self._slots) if self._loss.penalties else {}

    def _backward(self, parameters: Collection[int], may_be_ragged: bool) -> SampleBackward | None:
        tape, reduction = self._tape, {step.operation for step in self._loss.reduction}
        sites, steps = find_sites(tape, parameters, generic=())
        steps = [step for step in steps if step.operation not in reduction]
        roots = {value_site(tape, slot): layout for slot, layout in self.layouts.items()}
        backward = SampleBackward(tape, steps, sites, self.layouts, self.count)
        if backward.broadcasts_samples:
            return None
        if backward.separates(roots):
            return backward
        if backward.has_guessed and self._counts.count(self.count) > 1:
            raise O2Error(_IN_DOUBT)
        if not (may_be_ragged and backward.shares_no_item(roots)):
            return None
        backward = SampleBackward(tape, steps, sites, self.layouts, 1)
        return backward if backward.separates(roots) else None
