"""The sites and wires of one dense read, while its plan may still rewrite them."""

import math
from collections.abc import Collection, Iterator, Mapping

from o2grad.backprop.sweep import ActiveInstruction
from o2grad.backprop.tape import Tape
from o2grad.blocks.sites import Site, find_sites
from o2grad.operations.node_view import Slot
from o2grad.operations.operation import Shape


class Network:
    """The parameters in `generic` get no layer calls. `tape` is a copy with room for more slots."""

    def __init__(self, tape: Tape, parameters: Collection[int], generic: Collection[int]) -> None:
        self.tape = tape.derive()
        sites, self.steps = find_sites(tape, parameters, generic)
        self.sites = [site for site in sites if site.size]
        self.inputs: list[Site] = []
        """Sites that stand for the term ``δ ȧᵀ`` alone. They are targets of every job."""

    def new_slot(self, like: Slot, shape: Shape) -> Slot:
        self.tape.types.append(self.tape.types[like]._replace(shape=shape))
        self.tape.sizes.append(math.prod(shape))
        return len(self.tape.sizes) - 1

    def by_output(self) -> dict[Slot, Site]:
        return {site.output: site for site in self.sites}

    def chains(self) -> "Chains":
        return Chains(self.steps, self.tape.root_deltas)

    def replace(self, changes: Mapping[Slot, ActiveInstruction | None]) -> None:
        """Swap or drop the wires that write these slots."""
        changed = (changes.get(min(step.writes), step) for step in self.steps)
        self.steps = [step for step in changed if step is not None]


class Chains:
    def __init__(self, steps: list[ActiveInstruction], roots: Collection[Slot]) -> None:
        self._only_use: dict[Slot, ActiveInstruction | None] = dict.fromkeys(roots)
        for step in steps:
            for slot in step.inputs:
                if slot is not None:
                    self._only_use[slot] = None if slot in self._only_use else step

    def after(self, slot: Slot) -> Iterator[ActiveInstruction]:
        """The steps from `slot` on, for as long as each is the only use of the value before it."""
        while step := self._only_use.get(slot):
            yield step
            slot = min(step.writes)
