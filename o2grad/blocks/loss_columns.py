"""Columns `B` with ``B Bᵀ`` equal to the loss's curvature by the predictions, or a sample of it.

Sending them back gives the Gauss-Newton matrix as a sum of squares. Each seed holds one column for
every sample that the backward pass can keep apart.
"""

from collections.abc import Collection, Iterable, Iterator
from typing import Protocol

import torch
from torch import Tensor

from o2grad.backprop.derived import gauss_newton
from o2grad.backprop.tape import Tape
from o2grad.blocks.curvature_seeds import CurvatureSeeds, CurvedSteps
from o2grad.blocks.injections import Injection, loss_injections, loss_steps
from o2grad.blocks.loss_terms import Layouts
from o2grad.blocks.sample_backward import SampleBackward, value_site
from o2grad.blocks.sites import Site
from o2grad.errors import O2Error
from o2grad.linalg.contract import BatchLayout
from o2grad.linalg.tiles import consecutive, length, spans
from o2grad.memory import allocation
from o2grad.memory.limits import budgeted_limit
from o2grad.operations.node_view import Slot
from o2grad.timing import progress
from o2grad.tuning import tuning

_NOT_CONVEX = (
    "The criterion is not convex in the net's outputs at these values, so the Gauss-Newton matrix "
    "is no sum of squares. Move any softmax or sigmoid from the criterion into the net, or use "
    "kind='empirical'."
)
_NOT_FINITE = (
    "The loss has a complex argument, or a second derivative that is not finite. Pass real "
    "tensors to the criterion and add an epsilon, or use kind='empirical'."
)


class LossColumns(Protocol):
    """The seeds of some `passes`, with the `backward` that takes them to the layers."""

    backward: SampleBackward
    passes: int
    layouts: Layouts

    def seeds(self, span: slice) -> dict[Slot, Tensor]:
        """The cotangents from which some of the `passes` start."""


class ExactColumns(LossColumns, Protocol):
    def mixed(self, weights: Tensor) -> dict[Slot, Tensor]:
        """Combinations of each sample's columns, by the `weights` ``[seed, sample, pass]``."""


def chunks(columns: LossColumns, parameters: Collection[int] | None = None) -> Iterable[slice]:
    """The passes, so many at a time that their rows for some `parameters` take little memory."""
    backward = columns.backward
    shapes = [s for p, s in backward.shapes(1).items() if parameters is None or p in parameters]
    entries = sum(shape.rows * shape.channels * shape.locations for shape in shapes)
    most = budgeted_limit(tuning.held_rows_bytes) // max(8 * entries, 1)
    return progress.track(spans(0, columns.passes, min(most, 4 * backward.chunk)))


def exact_columns(tape: Tape, parameters: set[int], *, are_mixed: bool) -> ExactColumns | None:
    """The columns of a tape's Gauss-Newton part by some `parameters`; `None` if that is zero.

    If they `are_mixed` into a few passes, their number matters less than the time to find them.
    """
    curved = CurvedSteps(gauss_newton(tape), parameters)
    if not curved.all:
        return None
    injections = list(loss_injections(curved.tape, loss_steps(curved.steps)))
    covered = frozenset().union(*(injection.operations for injection in injections))
    slots = {injection.slot for injection in injections}
    is_whole = covered == curved.all and len(slots) == len(injections)
    if is_whole and all(injection.is_positive() for injection in injections):
        return _KnownRoots(curved, injections, prefers_proof=are_mixed)
    return _DenseRoot(curved)


class SampledColumns:
    """Random combinations of the `exact` columns, whose squares have the same sum on average."""

    def __init__(self, exact: ExactColumns, samples: int, seed: int) -> None:
        self.backward, self.layouts, self.passes = exact.backward, exact.layouts, samples
        self._exact, self._seed = exact, seed

    def seeds(self, span: slice) -> dict[Slot, Tensor]:
        shape = length(span), self.backward.count, self._exact.passes
        signs = torch.empty(shape, dtype=torch.int8, device="cpu")
        # A generator for each pass makes the draw the same in any chunks and on any device.
        for number, each in enumerate(signs, span.start):
            generator = torch.Generator().manual_seed(hash((self._seed, number)) % 2**32)
            each.random_(2, generator=generator)
        mixed = self._exact.mixed(signs.mul_(2).sub_(1))
        if self.passes == 1:
            return mixed
        return {slot: value * self.passes**-0.5 for slot, value in mixed.items()}


class _KnownRoots:
    """The columns for curvature whose square root is known, as that of a cross-entropy is."""

    def __init__(
        self, curved: CurvedSteps, injections: list[Injection], prefers_proof: bool
    ) -> None:
        self._tape, self._injections = curved.tape, injections
        self.backward, self.layouts = self._separated(curved, prefers_proof)
        self._places = consecutive([layout.locations(1) for layout in self.layouts.values()])
        self.passes = self._places[-1].stop

    def seeds(self, span: slice) -> dict[Slot, Tensor]:
        units = self._injections[0].scales.new_zeros(length(span), self.passes)
        units.diagonal(span.start).fill_(1)
        return self.mixed(units.unsqueeze(1).expand(-1, self.backward.count, -1))

    def mixed(self, weights: Tensor) -> dict[Slot, Tensor]:
        values = {}
        for injection, place in zip(self._injections, self._places, strict=True):
            slot = injection.slot
            split = weights[:, :, place].unflatten(2, (self.layouts[slot].outer, -1))
            noise = injection.noise(split.transpose(1, 2).flatten(1), is_positive=True)
            values[slot] = noise.reshape(len(weights), *self._tape.types[slot].shape)
        return values

    def _separated(
        self, curved: CurvedSteps, prefers_proof: bool
    ) -> tuple[SampleBackward, Layouts]:
        """The most samples that interact neither in a root nor on the way to it.

        If it `prefers_proof`, it takes fewer where that spares the probes: on a transformer,
        finding that the tokens interact takes six backward passes.
        """
        if prefers_proof:
            for backward, roots in self._guesses(curved):
                is_proved = backward.count > 1 and backward.surely_separates(roots)
                if is_proved and backward.separates(roots):
                    return backward, {root.output: layout for root, layout in roots.items()}
        return next(
            (backward, {root.output: layout for root, layout in roots.items()})
            for backward, roots in self._guesses(curved)
            if backward.separates(roots)
        )

    def _guesses(
        self, curved: CurvedSteps
    ) -> Iterator[tuple[SampleBackward, dict[Site, BatchLayout]]]:
        """Where the samples may lie without cutting a root's fibres, from the most down to one."""
        slots = [injection.slot for injection in self._injections]
        roots = [value_site(self._tape, slot) for slot in slots]
        widths = [1 if each.bases is None else each.bases.shape[1] for each in self._injections]
        for count in curved.plausible_counts(slots):
            backward = SampleBackward(self._tape, curved.steps, curved.sites, slots, count)
            for layouts in zip(*(root.layouts(count) for root in roots), strict=False):
                if not any(each.inner % width for each, width in zip(layouts, widths, strict=True)):
                    yield backward, dict(zip(roots, layouts, strict=True))


class _DenseRoot:
    """The columns for any convex loss, from the eigenvectors of each sample's curvature."""

    def __init__(self, curved: CurvedSteps) -> None:
        self._seeds = seeds = CurvatureSeeds(curved, curved.all)
        if not seeds.are_valid:
            raise O2Error(_NOT_FINITE)
        seeds.prepare()
        what = f"The curvature of this criterion, by {seeds.passes:,} outputs of each sample,"
        remedy = "Use a loss function of torch.nn, fewer outputs, or kind='empirical'."
        device = curved.tape.types[0].device
        allocation.require(32 * seeds.rank * seeds.passes, device, what, remedy)
        self._root, signs = seeds.root()
        if (signs < 0).any():
            raise O2Error(_NOT_CONVEX)
        self.backward, self.layouts, self.passes = seeds.backward, seeds.layouts, signs.shape[1]

    def seeds(self, span: slice) -> dict[Slot, Tensor]:
        return self._seeds.spread(self._root[:, span])

    def mixed(self, weights: Tensor) -> dict[Slot, Tensor]:
        return self._seeds.spread(weights.to(self._root).transpose(0, 1) @ self._root)
