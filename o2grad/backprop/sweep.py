"""The sweep: one second-order pass over a tape, with tangents forward and then cotangents back.

This is forward-over-reverse differentiation, for many seeds at once. `activate` finds the
instructions that can vary, `Reach` finds what one set of seeds changes, and `Sweep` keeps the steps
that lead to the wanted values.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from o2grad.backprop.tape import Tape
from o2grad.linalg import seed_minor
from o2grad.memory.limits import budgeted_limit, trim_heap
from o2grad.operations.layer import INPUT, WEIGHT, Layer
from o2grad.operations.node_view import Instruction, Slot
from o2grad.operations.operation import Operation, add
from o2grad.state import interrupts
from o2grad.tuning import tuning

Values = dict[Slot | None, Tensor | None]
"""Seeded tensors by slot. An absent one, or `None`, is zero."""


class ActiveInstruction(NamedTuple):
    """A *step*: an instruction whose inputs are `None` wherever no tangent can arrive."""

    operation: Operation
    inputs: tuple[Slot | None, ...]
    outputs: tuple[Slot | None, ...]
    curved: bool
    """Whether the operation has curvature in the inputs that are left."""
    reads: frozenset[Slot]
    writes: frozenset[Slot]
    """`reads` and `writes` are the slots among `inputs` and `outputs`."""

    def separates(self, count: int) -> bool:
        """Whether the step is sure not to mix `count` samples that lie one after another."""
        # A tangent of the weight or the bias reaches every sample.
        shared = isinstance(self.operation, Layer) and self.inputs[WEIGHT:] != (None, None)
        return not shared and self.operation.independent_parts % count == 0


def activate(
    instructions: Iterable[Instruction],
    seeded_slots: Iterable[Slot],
    is_cut: Callable[[Operation, int], bool] = lambda operation, index: False,
) -> list[ActiveInstruction]:
    """The instructions that tangents at `seeded_slots` can reach, as steps.

    No tangent enters an operation by an input for which ``is_cut(operation, index)`` is true.
    """
    varying = set(seeded_slots)
    steps = []
    for operation, inputs, outputs in instructions:
        inputs = tuple(
            slot if slot in varying and not is_cut(operation, index) else None
            for index, slot in enumerate(inputs)
        )
        if any(slot is not None for slot in inputs):
            steps.append(connect(operation, inputs, outputs))
            varying |= steps[-1].writes
    return steps


def connect(
    operation: Operation, inputs: tuple[Slot | None, ...], outputs: tuple[Slot | None, ...]
) -> ActiveInstruction:
    """The step that applies `operation` between these slots."""
    reads = frozenset([slot for slot in inputs if slot is not None])
    writes = frozenset([slot for slot in outputs if slot is not None])
    # A layer is bilinear, so it is curved only if both its input and its weight vary.
    curved = operation.curved and not (
        isinstance(operation, Layer) and None in (inputs[INPUT], inputs[WEIGHT])
    )
    return ActiveInstruction(operation, inputs, outputs, curved, reads, writes)


class Reach:
    """The slots that get a tangent, and those that get a cotangent, from some seeds.

    Tangents start at `seeded_slots`, and cotangents at `roots`.
    """

    def __init__(
        self,
        steps: list[ActiveInstruction],
        seeded_slots: Iterable[Slot],
        roots: Iterable[Slot] = (),
    ) -> None:
        self.steps = steps
        self.tangents = tangents = set(seeded_slots)
        for step in steps:
            if not tangents.isdisjoint(step.reads):
                tangents |= step.writes
        self.cotangents = cotangents = set(roots)
        for step in reversed(steps):
            if self.gives_cotangent(step):
                cotangents |= step.reads

    def gives_cotangent(self, step: ActiveInstruction) -> bool:
        """Whether pulling `step` can give anything but zero."""
        meets_tangent = step.curved and not self.tangents.isdisjoint(step.reads)
        return meets_tangent or not self.cotangents.isdisjoint(step.writes)


class _Pull(NamedTuple):
    """One step of the way back, with the values that no later step needs."""

    step: ActiveInstruction
    wanted: list[bool]
    targets: list[Slot | None]
    """The step's inputs, with `None` for those that are not `wanted`."""
    freed_cotangents: frozenset[Slot]
    freed_tangents: frozenset[Slot]


class Sweep:
    """The fewest pushes and pulls that give the tangents at `inputs` and cotangents at `outputs`.

    Those are usually the inputs and the outputs of some layer calls. The schedule is made once and
    run for each chunk of seeds. It frees each value after its last use.
    """

    def __init__(
        self, tape: Tape, reach: Reach, inputs: Collection[Slot], outputs: Collection[Slot]
    ) -> None:
        self._inputs, self._outputs = set(inputs), set(outputs)
        self._sizes, self._types = tape.sizes, tape.types
        self._pulls: list[_Pull] = []
        self._kept = set(inputs)
        """The tangents that outlive the pushes: those asked for, and those that a pull needs."""
        leads_to_output = set(outputs)
        for step in reach.steps:
            if not leads_to_output.isdisjoint(step.reads):
                if reach.gives_cotangent(step):
                    targets = [slot if slot in leads_to_output else None for slot in step.inputs]
                    wanted = [slot is not None for slot in targets]
                    for_curvature = step.reads & reach.tangents if step.curved else frozenset()
                    freed = step.writes - leads_to_output, for_curvature - self._kept
                    self._pulls.append(_Pull(step, wanted, targets, *freed))
                    self._kept |= for_curvature
                leads_to_output |= step.writes
        self._pulls.reverse()

        self._pushes: list[tuple[ActiveInstruction, frozenset[Slot]]] = []
        """Each step forward, with the tangents that no later step needs."""
        needed = set(self._kept)
        for step in reversed(reach.steps):
            if not needed.isdisjoint(step.writes) and not reach.tangents.isdisjoint(step.reads):
                self._pushes.append((step, step.reads - needed))
                needed |= step.reads
        self._pushes.reverse()

        steps = [step for step, _ in self._pushes] + [pull.step for pull in self._pulls]
        self.steps = steps
        self.couples_samples = any(step.operation.couples_samples for step in steps)
        self.singular = any(step.operation.singular for step in steps)
        self._costs = [_cost(step, tape.sizes) for step in steps]
        self.cost = sum(self._costs)
        """The cost for each seed, in the units of `tuning`."""
        self.fixed_cost = tuning.call_cost * len(steps)
        """The cost for each chunk, however few its seeds."""

    @property
    def pulled(self) -> list[Operation]:
        """The operations on the way back."""
        return [pull.step.operation for pull in self._pulls]

    @property
    def bytes_per_seed(self) -> int:
        """The memory that one seed takes at the peak."""
        return self._footprint[1]

    @cached_property
    def _footprint(self) -> tuple[int, int]:
        """The bytes of the largest value, and of all that are held at the peak."""
        size, outputs = self._sizes.__getitem__, set(self._outputs)
        touched = self._inputs | outputs
        for step in self.steps:
            touched.update(step.reads, step.writes)
        width = max((self._types[slot].dtype.itemsize for slot in touched), default=1)
        largest = max(map(size, touched), default=1)
        # The pulls free tangents and make cotangents.
        held = most = sum(map(size, self._kept))
        for pull in self._pulls:
            held += sum(map(size, pull.step.reads & outputs))
            most = max(most, held)
            held -= sum(map(size, pull.freed_tangents))
            outputs -= pull.step.reads
        # The last term is room for the temporaries of one operation.
        return width * largest, width * (most + 8 * largest)

    def chunk(self, other_bytes: int = 0, factor: int = 1) -> int:
        """How many seeds to run at once, if each also makes a tensor of `other_bytes`.

        The limits in `tuning` are taken `factor` times.
        """
        largest, total = self._footprint
        by_tensor = budgeted_limit(factor * tuning.chunk_tensor_bytes)
        by_total = budgeted_limit(factor * tuning.chunk_total_bytes)
        return max(1, min(by_tensor // max(largest, other_bytes, 1), by_total // max(total, 1)))

    def gains_from_seed_minor(self, seeds: int) -> bool:
        """Whether the seed-minor order repays its overhead, over this many seeds in all."""
        fixed, for_each_seed = self._seed_minor_overhead
        return fixed + seeds * for_each_seed <= seeds * self.cost

    @cached_property
    def _seed_minor_overhead(self) -> tuple[int, int]:
        operations = [step.operation for step in self.steps]
        pairs = zip(operations, self._costs, strict=True)
        unsuited = sum(cost for operation, cost in pairs if not operation.suits_seed_minor)
        fixed = sum(operation.seed_minor_overhead() for operation in operations)
        return fixed, tuning.seed_minor_exit_factor * unsuited

    def run(
        self,
        seeds: Mapping[Slot, Tensor],
        root_cotangents: Mapping[Slot, Tensor] | None = None,
        seeds_innermost: bool = False,
    ) -> tuple[Values, Values]:
        """Sweep one chunk, and return the tangents at `inputs` and the cotangents at `outputs`.

        `seeds` are tangents and `root_cotangents` are cotangents, by slot. With `seeds_innermost`,
        every value is kept seed-minor.
        """
        interrupts.deliver()
        trim_heap()
        tangents: Values = dict(seeds.items())
        for step, last_reads in self._pushes:
            if _any(given := [*map(tangents.get, step.inputs)]):
                _accumulate(tangents, step.outputs, step.operation.push(given), seeds_innermost)
            for slot in last_reads:
                tangents.pop(slot, None)

        cotangents: Values = dict((root_cotangents or {}).items())
        for step, wanted, targets, freed, last_reads in self._pulls:
            arrived = [*map(cotangents.get, step.outputs)]
            given = [*map(tangents.get, step.inputs)] if step.curved else [None] * len(wanted)
            for slot in freed:
                cotangents.pop(slot, None)
            if _any(arrived) or _any(given):
                pulled = step.operation.pull(arrived, given, wanted)
                _accumulate(cotangents, targets, pulled, seeds_innermost)
            for slot in last_reads:
                tangents.pop(slot, None)
        return {slot: tangents.get(slot) for slot in self._inputs}, cotangents


def _any(values: list[Tensor | None]) -> bool:
    """Whether any is a tensor. It runs for each step, where a generator would be slow."""
    for value in values:  # noqa: SIM110
        if value is not None:
            return True
    return False


def _accumulate(
    values: Values,
    slots: Iterable[Slot | None],
    terms: Iterable[Tensor | None],
    seeds_innermost: bool,
) -> None:
    """Add each term to the value of its slot."""
    for slot, term in zip(slots, terms, strict=True):
        if slot is not None and term is not None:
            if seeds_innermost:
                term = seed_minor.enter(term)
            values[slot] = add(values[slot], term) if slot in values else term


def _cost(step: ActiveInstruction, sizes: Sequence[int]) -> int:
    if step.operation.rearranges:
        return 0
    entries = sum(map(sizes.__getitem__, step.reads | step.writes))
    return tuning.memory_pass_cost * entries + step.operation.extra_flops
