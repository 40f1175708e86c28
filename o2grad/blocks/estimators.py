"""The two ways to estimate a diagonal from random signs: by propagation, and as Hutchinson does."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from o2grad.backprop.sweep import ActiveInstruction, Reach, Sweep
from o2grad.backprop.tape import Tape
from o2grad.blocks.injections import Injection
from o2grad.blocks.tallies import SampleProducts, Tally
from o2grad.linalg.tiles import length, spans
from o2grad.memory.limits import budgeted_limit
from o2grad.operations.node_view import Slot
from o2grad.timing import progress
from o2grad.tuning import tuning

Leaves = Mapping[int, Slot]
"""The slots of some parameters, by their numbers."""


class EstimatorPart(ABC):
    """One part of an estimate. Each probe takes signs for values of these `sizes`."""

    def __init__(self, tape: Tape, sizes: list[int], chunk: int) -> None:
        self._tape, self._sizes = tape, sizes
        self.chunk = chunk
        """How many probes to take at once."""

    def add(self, tally: Tally, probes: int, generator: torch.Generator) -> None:
        """Add this many `probes` to `tally`."""
        for span in progress.track(spans(0, probes, self.chunk)):
            signs = _signs(length(span), sum(self._sizes), generator)
            self._add(tally, span, signs.split(self._sizes, 1))
            del signs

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
