"""An unbiased estimate of a tape's diagonal, as a sum of up to three parts with their own noise.

1. The loss's curvature, where it is positive: one backward pass of its `Injection`.
2. The activations' curvature, for the layers whose samples are sure to stay apart from there on,
   and which meet no other curvature: two backward passes.
3. All that is left: Hutchinson's ``v ⊙ H v``, for signs `v`.

The curvature between a layer's weight and its input is much of the noise in ``H v``. It is left
out wherever it cannot reach the diagonal.
"""

import math
from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from o2grad.backprop.sweep import ActiveInstruction, activate
from o2grad.backprop.tape import Tape
from o2grad.blocks.estimators import EstimatorPart, Hutchinson, Leaves, Propagation
from o2grad.blocks.injections import Injection, entrywise_injection, loss_injections, loss_steps
from o2grad.blocks.sites import Site, covered_once, find_sites
from o2grad.blocks.tallies import LookupProducts, SampleProducts, TraceTally
from o2grad.linalg.contract import BatchLayout
from o2grad.linalg.wide import widest_dtype
from o2grad.operations.embedding import Embedding
from o2grad.operations.layer import INPUT, WEIGHT, Layer
from o2grad.operations.node_view import Slot
from o2grad.operations.operation import Operation, Seeded

# The probes of the second part in a trial, and how many times noisier than the third part it must
# be there to lose a parameter. The margin pays for the third part's sweep.
TRIAL_PROBES = 4
TRIAL_MARGIN = 4


class EstimatePlan:
    """Which part of an estimate by `parameters` takes which of a tape's curvature.

    `propagated` has the parameters for which the second part is valid.
    """

    def __init__(self, tape: Tape, parameters: Collection[int]) -> None:
        self._tape = tape
        leaves = {p: s for p, s in tape.parameter_slots if p in parameters and tape.sizes[s]}
        steps = _for_diagonal(activate(tape.instructions, leaves.values()), leaves)
        sites, in_loss = _only_sites(tape, leaves), loss_steps(steps)
        positive: list[Injection] = []
        self._signed: list[Injection] = []
        for injection in loss_injections(tape, in_loss):
            (positive if injection.is_positive() else self._signed).append(injection)

        parts = _independent_parts(steps, positive)
        by_sample = _sample_products(sites, parts)
        whole = {p: slot for p, slot in leaves.items() if slot in parts and p not in by_sample}
        self._first = (
            Propagation(tape, steps, positive, [*by_sample.values()], whole) if positive else None
        )

        self._steps = steps = _without(steps, positive)
        operations = {step.operation for step in in_loss}
        hidden = (step for step in steps if step.curved and step.operation not in operations)
        self._signed += filter(None, (entrywise_injection(tape, step) for step in hidden))
        others = [s for step in _without(steps, self._signed) if step.curved for s in step.reads]
        parts = _independent_parts(steps, self._signed, others)
        self._leaves = {p: slot for p, slot in leaves.items() if slot in parts}
        """The parameters that meet curvature which the first part leaves."""
        self.propagated = _sample_products(sites, parts)
        if not self.propagated:
            self._signed.clear()

    def parts(self, moved: Collection[int] = ()) -> list[EstimatorPart | None]:
        """The three parts, or `None` for each that is zero.

        The parameters in `moved` take the third part in place of the second.
        """
        tape, steps = self._tape, self._steps
        kept = {p: products for p, products in self.propagated.items() if p not in moved}
        rest = {p: slot for p, slot in self._leaves.items() if p not in kept}
        return [
            self._first,
            Propagation(tape, steps, self._signed, [*kept.values()], {}) if kept else None,
            Hutchinson(tape, _one_sided(tape, steps), rest) if rest else None,
        ]

    def trial(self, generator: torch.Generator) -> set[int]:
        """The parameters whose traces are far less noisy by the third part than by the second.

        Propagated noise grows with the absolute curvature of all later activations, where positive
        and negative terms cancel in ``H v``. That matters for the first layers of a deep net.
        """
        second = self.parts()[1]
        if second is None or (third := self.parts(self.propagated)[2]) is None:
            return set()
        rows = {parameter: row for row, parameter in enumerate(self._leaves)}
        device = generator.device
        table = torch.zeros(len(rows), TRIAL_PROBES, dtype=widest_dtype(device), device=device)
        traces, squares = TraceTally(table, rows), _SquaresTally(table[:, :1].clone(), rows)
        second.add(traces, TRIAL_PROBES, generator)
        third.add(squares, 1, generator)
        is_noisier = (table.var(1) > TRIAL_MARGIN * squares.result[:, 0]).tolist()
        return {parameter for parameter in self.propagated if is_noisier[rows[parameter]]}


class _SquaresTally(TraceTally):
    """Sums the squares of ``H v``, which tell the variance of Hutchinson's trace from one probe."""

    def add(self, probes: slice, parameter: int, left: Tensor, right: Tensor) -> None:
        super().add(probes, parameter, right, right)


class _OneSided(Operation):
    """A layer call whose curvature ``B + Bᵀ`` is taken as ``2 B``, which has the same diagonal.

    `B` is the term ``δ ȧᵀ``. So the noise stays in the weight, and spares all earlier layers.
    """

    curved = True

    def __init__(self, layer: Layer) -> None:
        self._layer, self.extra_flops = layer, layer.extra_flops

    def push(self, tangents: Seeded) -> Seeded:
        return self._layer.push(tangents)

    def pull(self, cotangents: Seeded, tangents: Seeded, wanted: Sequence[bool]) -> Seeded:
        doubled = None if (input := tangents[INPUT]) is None else 2 * input
        return self._layer.pull(cotangents, [doubled, None, None], wanted)


def _for_diagonal(steps: list[ActiveInstruction], leaves: Leaves) -> list[ActiveInstruction]:
    """The steps, with no curvature in a layer unless one parameter moves its input and weight."""
    # For each slot, the parameters that it depends on, as the bits of an integer.
    origins: dict[Slot | None, int] = {slot: 1 << i for i, slot in enumerate(leaves.values())}
    found = []
    for step in steps:
        given = [origins.get(slot, 0) for slot in step.inputs]
        for slot in step.writes:
            for bits in given:
                origins[slot] = origins.get(slot, 0) | bits
        idle = isinstance(step.operation, Layer) and not given[INPUT] & given[WEIGHT]
        found.append(step._replace(curved=False) if idle else step)
    return found


def _without(
    steps: list[ActiveInstruction], injections: list[Injection]
) -> list[ActiveInstruction]:
    """The steps, less the curvature that `injections` account for."""
    taken = {operation for injection in injections for operation in injection.operations}
    return [step._replace(curved=False) if step.operation in taken else step for step in steps]


def _one_sided(tape: Tape, steps: list[ActiveInstruction]) -> list[ActiveInstruction]:
    """The steps, with each curved call of a parameter made `_OneSided`."""
    calls: dict[Operation, Layer] = {call.layer: call.layer for call in tape.calls if call.weight}
    return [
        step._replace(operation=_OneSided(calls[step.operation]))
        if step.curved and step.operation in calls
        else step
        for step in steps
    ]


def _only_sites(tape: Tape, leaves: Leaves) -> dict[int, Site]:
    """The layer call of each parameter that has no other use."""
    sites, _ = find_sites(tape, leaves, generic=())
    whole = covered_once(tape, sites)
    return {
        part.parameter: site
        for site in sites
        if not site.generic and site.grid.items
        for part in site.slices
        if part.parameter in whole
    }


def _independent_parts(
    steps: list[ActiveInstruction], injections: list[Injection], mixed: Sequence[Slot] = ()
) -> dict[Slot, int]:
    """For each slot that noise reaches, into how many consecutive parts it falls independently.

    It rests on the operations' guarantees alone. As for those, zero stands for any number. Noise
    that is not independent at all starts at the slots in `mixed`.
    """
    parts = dict.fromkeys(mixed, 1)

    def limit(slot: Slot, count: int) -> None:
        parts[slot] = math.gcd(parts.get(slot, 0), count)

    for injection in injections:
        limit(injection.slot, injection.independent_parts)
    for operation, inputs, _, _, _, writes in reversed(steps):
        if arriving := [parts[slot] for slot in writes if slot in parts]:
            count = math.gcd(operation.independent_parts, *arriving)
            for index, slot in enumerate(inputs):
                if slot is not None:
                    # A layer's weight and bias collect the noise of all its items.
                    limit(slot, 1 if isinstance(operation, Layer) and index != INPUT else count)
    return parts


def _sample_products(
    sites: Mapping[int, Site], parts: Mapping[Slot, int]
) -> dict[int, tuple[Slot, SampleProducts]]:
    """For each parameter whose call has several independent `parts`, its output and products."""
    found = {}
    for parameter, site in sites.items():
        if (count := math.gcd(parts.get(site.output, 1), site.layer.independent_parts)) > 1:
            (part,) = (part for part in site.slices if part.parameter == parameter)
            samples = BatchLayout.in_order(count, site.grid.items)
            kind = LookupProducts if isinstance(site.layer, Embedding) else SampleProducts
            found[parameter] = site.output, kind(site.layer, part, part is site.weight, samples)
    return found
