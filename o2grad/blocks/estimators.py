"""Unbiased estimates of a tape's diagonal, as a sum of up to three parts with noise of their own.

1. The loss's curvature, where it is positive: one backward pass of its `Injection`.
2. The activations' curvature, for the layers whose samples are sure to stay apart from there on,
   and which meet no other: two backward passes.
3. All that is left: Hutchinson's ``v ⊙ H v``, for signs `v`.

The curvature between a layer's weight and its input is most of the noise in ``H v``. It is left
out wherever it cannot reach the diagonal.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from o2grad.backprop.sweep import ActiveInstruction, Reach, Sweep, activate
from o2grad.backprop.tape import Tape
from o2grad.blocks.injections import Injection, entrywise_injection, loss_injections, loss_steps
from o2grad.blocks.sites import Site, covered_once, find_sites
from o2grad.blocks.tallies import SampleProducts, Tally
from o2grad.linalg.contract import BatchLayout
from o2grad.linalg.tiles import length
from o2grad.memory.limits import budgeted_limit
from o2grad.operations.embedding import Embedding
from o2grad.operations.layer import INPUT, WEIGHT, Layer
from o2grad.operations.node_view import Slot
from o2grad.operations.operation import Operation, Seeded
from o2grad.tuning import tuning

Leaves = Mapping[int, Slot]
"""The slots of some parameters, by their numbers."""


class EstimatorPart(ABC):
    """One part of an estimate. Each probe takes signs for values of these `sizes`."""

    def __init__(self, tape: Tape, sizes: list[int], chunk: int) -> None:
        self._tape, self._sizes = tape, sizes
        self.chunk = chunk
        """How many probes to take at once."""

    def add(self, tally: Tally, probes: slice, generator: torch.Generator) -> None:
        """Add a span of the `probes` to `tally`."""
        signs = _signs(length(probes), sum(self._sizes), generator)
        self._add(tally, probes, signs.split(self._sizes, 1))

    @abstractmethod
    def _add(self, tally: Tally, probes: slice, signs: Sequence[Tensor]) -> None: ...


class Propagation(EstimatorPart):
    """Pulls `injections` back, and multiplies the gradients that they give.

    It does so sample by sample for the parameters in `by_sample`, whose products go with the slot
    of their call's output, and for the whole batch for those in `leaves`.
    """

    def __init__(
        self,
        tape: Tape,
        steps: list[ActiveInstruction],
        injections: list[Injection],
        by_sample: list[tuple[Slot, SampleProducts]],
        leaves: Leaves,
    ) -> None:
        self._injections, self._by_sample, self._leaves = injections, by_sample, leaves
        self._is_positive = all(injection.is_positive() for injection in injections)
        starts = [injection.slot for injection in injections]
        ends = {*leaves.values(), *(slot for slot, _ in by_sample)}
        self._sweep = Sweep(tape, Reach(steps, (), starts), (), ends)
        # The sweep does not count what is injected: the signs, and the noise from them.
        held = self._sweep.bytes_per_seed + 2 * sum(each.scales.nbytes for each in injections)
        seeds = min(self._sweep.chunk(), budgeted_limit(tuning.chunk_total_bytes) // max(held, 1))
        chunk = max(seeds if self._is_positive else seeds // 2, 1)
        super().__init__(tape, [tape.sizes[slot] for slot in starts], chunk)

    def _add(self, tally: Tally, probes: slice, signs: Sequence[Tensor]) -> None:
        cotangents = self._sweep.run({}, self._noise(signs))[1]
        for parameter, slot in self._leaves.items():
            if (gradients := cotangents.get(slot)) is not None:
                tally.add(probes, parameter, *self._sides(gradients))
        for slot, products in self._by_sample:
            if (deltas := cotangents.get(slot)) is not None:
                tally.add_samples(probes, products, *self._sides(products.layer.to_grid(deltas)))

    def _noise(self, signs: Sequence[Tensor]) -> dict[Slot, Tensor]:
        found: dict[Slot, Tensor] = {}
        for injection, own in zip(self._injections, signs, strict=True):
            slot, noise = injection.slot, injection.noise(own, self._is_positive)
            noise = noise.reshape(len(noise), *self._tape.types[slot].shape)
            found[slot] = found[slot] + noise if slot in found else noise
        return found

    def _sides(self, seeded: Tensor) -> tuple[Tensor, ...]:
        return (seeded, seeded) if self._is_positive else seeded.chunk(2)


class Hutchinson(EstimatorPart):
    """Multiplies signs for the parameters in `leaves` by their product with the steps' Hessian."""

    def __init__(self, tape: Tape, steps: list[ActiveInstruction], leaves: Leaves) -> None:
        self._leaves, slots = leaves, list(leaves.values())
        self._sweep = Sweep(tape, Reach(steps, slots), (), slots)
        super().__init__(tape, [tape.sizes[slot] for slot in slots], self._sweep.chunk())

    def _add(self, tally: Tally, probes: slice, signs: Sequence[Tensor]) -> None:
        seeds = {}
        for slot, own in zip(self._leaves.values(), signs, strict=True):
            shape, dtype, device = self._tape.types[slot]
            seeds[slot] = own.to(device, dtype).contiguous().view(len(own), *shape)
        cotangents = self._sweep.run(seeds)[1]
        for parameter, slot in self._leaves.items():
            if (product := cotangents.get(slot)) is not None:
                tally.add(probes, parameter, seeds[slot], product)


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


def estimators(tape: Tape, parameters: Collection[int]) -> list[EstimatorPart | None]:
    """The three parts of an estimate by `parameters`, with `None` for each that is zero."""
    leaves = {p: slot for p, slot in tape.parameter_slots if p in parameters and tape.sizes[slot]}
    steps = _for_diagonal(activate(tape.instructions, leaves.values()), leaves)
    sites = _only_sites(tape, leaves)
    in_loss = loss_steps(steps)
    at_loss = list(loss_injections(tape, in_loss))

    positive = [injection for injection in at_loss if injection.is_positive()]
    parts = _independent_parts(steps, positive)
    by_sample = _sample_products(sites, parts)
    whole = {p: slot for p, slot in leaves.items() if slot in parts and p not in by_sample}
    first = Propagation(tape, steps, positive, [*by_sample.values()], whole) if positive else None

    steps = _without(steps, positive)
    signed = [injection for injection in at_loss if not injection.is_positive()]
    others = {step.operation for step in in_loss}
    hidden = (step for step in steps if step.curved and step.operation not in others)
    signed += filter(None, (entrywise_injection(tape, step) for step in hidden))
    unsuited = [slot for step in _without(steps, signed) if step.curved for slot in step.reads]
    parts = _independent_parts(steps, signed, unsuited)
    by_sample = _sample_products(sites, parts)
    second = Propagation(tape, steps, signed, [*by_sample.values()], {}) if by_sample else None

    rest = {p: slot for p, slot in leaves.items() if slot in parts and p not in by_sample}
    return [first, second, Hutchinson(tape, _one_sided(tape, steps), rest) if rest else None]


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
    """The layer call of each parameter that has no other use.

    Embeddings are left out: a table for each sample is large, and samples share few of its rows.
    """
    sites, _ = find_sites(tape, leaves, generic=())
    whole = covered_once(tape, sites)
    return {
        part.parameter: site
        for site in sites
        if not site.generic and not isinstance(site.layer, Embedding) and site.grid.items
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
            products = SampleProducts(site.layer, part, part is site.weight, samples)
            found[parameter] = site.output, products
    return found


def _signs(probes: int, size: int, generator: torch.Generator) -> Tensor:
    """``[probe, entry]`` random signs. A probe's do not depend on how many are drawn with it."""
    device = generator.device
    # Drawing a number takes far longer than looking up the eight signs of its bits.
    numbers = torch.empty(probes, -(-size // 8), dtype=torch.int32, device=device)
    for row in numbers:
        row.random_(256, generator=generator)
    bits = torch.arange(256, device=device)[:, None] >> torch.arange(8, device=device) & 1
    table = (2 * bits - 1).float()
    return table.index_select(0, numbers.flatten()).view(probes, -1)[:, :size]
