"""Groups of samples that differ in number, such as the interior and boundary points of a PDE.

`CurvatureSeeds` keeps samples apart only if all of its cut has equally many. If ``Λ`` has no entry
between some parts of the cut, each part can have seeds and a backward pass of its own. Where the
groups were concatenated, or sliced from one batch, the cut moves back to before that.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from operator import itemgetter
from typing import TypeVar

import torch

from o2grad.backprop.sweep import ActiveInstruction, Reach, Sweep
from o2grad.backprop.tape import Tape
from o2grad.blocks.curvature_seeds import CurvatureSeeds, CurvedSteps, Partition
from o2grad.linalg.tiles import spans
from o2grad.operations.node_view import Slot
from o2grad.operations.operation import Operation
from o2grad.operations.shapes import ChangeShape
from o2grad.tuning import tuning

Seeds = TypeVar("Seeds", bound=CurvatureSeeds)


def prepared_groups(
    curved: CurvedSteps, whole: Seeds, make: Callable[[Partition], Seeds]
) -> list[Seeds]:
    """The cheapest seeds whose terms add up to those of `whole`, all prepared.

    `whole` must be valid. `make` gives the seeds for another partition.
    """
    options = [[whole]]
    for partition in _partitions(curved, whole.partition):
        cuts = _independent_cuts(curved, partition)
        if cuts and cuts != [whole.partition.cut]:
            groups = [make(partition._replace(cut=cut)) for cut in cuts]
            if all(seeds.are_valid for seeds in groups):
                options.append(groups)
    if len(options) > 1 and whole.rank == sum(seeds.rank for seeds in options[1]):
        # The same entries in groups of their own never take more passes through the net.
        options = options[1:] if len(options[1]) > 1 else options
    best, least = options[0], math.inf
    # Preparing can only raise a cost, and its probes are dear.
    for hoped, groups in sorted(((_cost(each), each) for each in options), key=itemgetter(0)):
        if hoped < least:
            for seeds in groups:
                seeds.prepare()
            if (cost := _cost(groups)) < least:
                best, least = groups, cost
    return best


def _cost(groups: list[Seeds]) -> int:
    return sum(seeds.cost for seeds in groups)


def _partitions(curved: CurvedSteps, smallest: Partition) -> Iterator[Partition]:
    """The `smallest` head, and one that also has the steps that regroup the net's outputs."""
    yield smallest
    feeding = Reach(smallest.body, (), smallest.cut).cotangents - curved.before_a_layer
    earlier = {
        step.operation
        for step in smallest.body
        if not feeding.isdisjoint(step.writes)
        and curved.before_a_layer.isdisjoint(step.writes)
        and step.reads <= curved.activations
        and _changes_first_axis(curved.tape, step)
    }
    if earlier:
        chosen: Collection[Operation] = {step.operation for step in smallest.head if step.curved}
        yield Partition.of(curved, chosen, earlier)


def _changes_first_axis(tape: Tape, step: ActiveInstruction) -> bool:
    sizes = {tape.types[slot].shape[:1] for slot in step.reads | step.writes}
    return len(sizes) > 1 and not isinstance(step.operation, ChangeShape)


def _independent_cuts(curved: CurvedSteps, partition: Partition) -> list[list[Slot]]:
    """The parts of the cut that share no activation and no entry of ``Λ``; none if too many."""
    # Only the second condition makes the result right. The first saves backward passes.
    links = ((step.reads | step.writes) & curved.activations for step in partition.body)
    cuts = _connected(partition.cut, links)
    if len(cuts) > tuning.most_sample_groups:
        return []
    if len(cuts) > 1:
        cuts = _connected(partition.cut, [*cuts, *_couplings(curved.tape, partition, cuts)])
    return cuts


def _couplings(tape: Tape, partition: Partition, cuts: list[list[Slot]]) -> Iterator[list[Slot]]:
    """For each of the `cuts`, its slots and those at which ``Λ`` responds to noise in them."""
    sweep = Sweep(tape, Reach(partition.head, partition.cut), (), partition.cut)
    if sweep.singular:
        yield partition.cut
        return
    generator = torch.Generator("cpu").manual_seed(0)
    for span in spans(0, len(cuts), sweep.chunk()):
        seeds = {}
        for index, cut in enumerate(cuts[span]):
            for slot in cut:
                shape, dtype, device = tape.types[slot]
                seeds[slot] = torch.zeros(len(cuts[span]), *shape, dtype=dtype, device=device)
                seeds[slot][index] = torch.randn(
                    shape, dtype=dtype, device="cpu", generator=generator
                )
        responses = sweep.run(seeds)[1]
        for index, cut in enumerate(cuts[span]):
            found = ((slot, responses.get(slot)) for slot in partition.cut)
            yield [*cut, *(slot for slot, r in found if r is not None and r[index].any())]


def _connected(slots: list[Slot], links: Iterable[Collection[Slot]]) -> list[list[Slot]]:
    """The `slots`, grouped by whether a chain of `links` joins them."""
    if len(slots) == 1:
        return [slots]
    parents: dict[Slot, Slot] = {}

    def root(slot: Slot) -> Slot:
        while (parent := parents.get(slot, slot)) != slot:
            parents[slot] = slot = parents.get(parent, parent)
        return slot

    for link in links:
        roots = [*map(root, link)]
        parents.update(dict.fromkeys(roots, min(roots, default=0)))
    groups: dict[Slot, list[Slot]] = {}
    for slot in slots:
        groups.setdefault(root(slot), []).append(slot)
    return list(groups.values())
