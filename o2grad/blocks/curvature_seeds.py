"""Seeds at the curvature: as many as the net has outputs, however large its layers are.

The Hessian is a sum of one term for each curved step. Take some of those steps, with all that lies
between them, as the *head*, and call the values that enter it the *cut*. Their terms add up to
``Jᵀ Λ J``, where `J` is the Jacobian of the cut and ``Λ`` the head's Hessian by it. With
``Λ = B S Bᵀ`` for signs `S`, that is ``V S Vᵀ``, and sending the columns of `B` back gives
``V = Jᵀ B``. If samples do not interact, one backward pass takes a column for each of them.

In a ReLU net, one layer's own block has no other term, and the cut is the logits. The same holds
for the Gauss-Newton matrix of any net.
"""

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from o2grad.backprop.sweep import ActiveInstruction, Reach, Sweep
from o2grad.backprop.tape import Tape
from o2grad.blocks.independence import probe
from o2grad.blocks.sample_backward import Iterate, SampleBackward, value_site
from o2grad.blocks.sites import Site, find_sites
from o2grad.linalg import eigen
from o2grad.linalg.contract import BatchLayout
from o2grad.linalg.outer_sums import OuterSums
from o2grad.linalg.tiles import length, spans
from o2grad.linalg.wide import widened, widest_dtype
from o2grad.operations.layer import Layer
from o2grad.operations.node_view import Slot
from o2grad.operations.operation import Operation
from o2grad.tuning import tuning


class CurvedSteps:
    """The sites of some `parameters` on a tape, and the curved steps that their seeds meet."""

    def __init__(self, tape: Tape, parameters: Collection[int]) -> None:
        self.tape = tape
        sites, self.steps = find_sites(tape, parameters, generic=())
        self.sites = [site for site in sites if site.size]

    @cached_property
    def all(self) -> frozenset[Operation]:
        return frozenset(step.operation for step in self.steps if step.curved)

    @cached_property
    def activations(self) -> set[Slot]:
        """The values that are no function of the parameters alone, as a weight penalty is."""
        slots = {site.output for site in self.sites if not site.generic}
        slots.update(*(step.writes for step in self.steps if isinstance(step.operation, Layer)))
        return Reach(self.steps, slots).tangents

    @cached_property
    def before_a_layer(self) -> set[Slot]:
        """The layers' outputs, and all that they are computed from."""
        slots = [slot for s in self.steps if isinstance(s.operation, Layer) for slot in s.writes]
        return _leading_to(self.steps, slots)

    @cached_property
    def after_a_layer(self) -> frozenset[Operation]:
        """Those of `all` that read one of the `activations`."""
        reached = self.activations
        return self.all & {s.operation for s in self.steps if not reached.isdisjoint(s.reads)}

    @cached_property
    def of_the_loss(self) -> frozenset[Operation]:
        """Those of `after_a_layer` from which no way leads to another layer."""
        before = self.before_a_layer
        return self.after_a_layer & {s.operation for s in self.steps if before.isdisjoint(s.writes)}

    def plausible_counts(self, cut: Collection[Slot]) -> list[int]:
        """The sizes that might be the number of samples in the slots `cut`, descending to one."""
        sizes = {size for site in self.sites for size in (site.grid.items, *site.item_axes)}
        sizes.update(*(self.tape.types[slot].shape[:1] for slot in cut))
        fit = [n for n in sizes if n > 1 and all(self.tape.sizes[s] % n == 0 for s in cut)]
        return [*sorted(fit, reverse=True), 1]

    def share_left(self, chosen: Collection[Operation]) -> float:
        """The share of the layers that still lie before curvature, without that of the `chosen`."""
        layers = {site.output for site in self.sites}
        layers.update(*(step.writes for step in self.steps if isinstance(step.operation, Layer)))
        return len(layers & self._before_others(chosen)) / max(len(layers), 1)

    def _before_others(self, chosen: Collection[Operation]) -> set[Slot]:
        others = [s for s in self.steps if s.curved and s.operation not in chosen]
        return _leading_to(self.steps, [slot for step in others for slot in step.reads])

    def are_flat(
        self, groups: Sequence[Collection[int]], chosen: Collection[Operation]
    ) -> list[bool]:
        """For each group of parameters, whether its own block has only the `chosen` terms."""
        bent = self._before_others(chosen)
        sites: dict[int, list[Site]] = {}
        for site in self.sites:
            for part in site.slices:
                sites.setdefault(part.parameter, []).append(site)

        def is_flat(group: Collection[int]) -> bool:
            own = {site for parameter in group for site in sites.get(parameter, ())}
            outputs = [site.output for site in own]
            # If one call changes the input of another, their weights have the term δ ȧᵀ.
            reached = Reach(self.steps, outputs).tangents if len(own) > 1 else ()
            return bent.isdisjoint(outputs) and not any(site.input in reached for site in own)

        return [*map(is_flat, groups)]


class Partition(NamedTuple):
    """The steps of the `head` and the others, and the `cut`, or a part of it."""

    head: list[ActiveInstruction]
    body: list[ActiveInstruction]
    cut: list[Slot]

    @staticmethod
    def of(
        curved: CurvedSteps, chosen: Collection[Operation], earlier: Collection[Operation] = ()
    ) -> "Partition":
        """The smallest head that has the `chosen` steps, and any `earlier` ones that feed them."""
        steps = curved.steps
        own = [step for step in steps if step.operation in chosen or step.operation in earlier]
        after = Reach(steps, [slot for step in own for slot in step.writes]).tangents
        before = _leading_to(steps, [slot for step in own for slot in step.reads])
        head, body = [], []
        for step in steps:
            between = not after.isdisjoint(step.reads) and not before.isdisjoint(step.writes)
            if step.operation in chosen or step.operation in earlier or between:
                head.append(step._replace(curved=step.operation in chosen))
            else:
                body.append(step)
        # A layer call within the head adds a change of its own to what passes through it.
        inner = {slot for step in head for slot in step.writes} - {s.output for s in curved.sites}
        return Partition(head, body, sorted({slot for s in head for slot in s.reads} - inner))


class CurvatureSeeds:
    """The terms ``V S Vᵀ`` of the `chosen` operations, which are some of the `curved` ones.

    With a `partition` that has only a part of the cut, they are the terms of that part's own block
    of ``Λ``. Making it takes only shapes. Call `prepare` before anything that needs values.
    """

    def __init__(
        self,
        curved: CurvedSteps,
        chosen: Collection[Operation],
        partition: Partition | None = None,
    ) -> None:
        self._tape = tape = curved.tape
        self._sites = curved.sites
        self.partition = partition or Partition.of(curved, chosen)
        self._head, self._body, self._cut = self.partition
        self._head_sweep = Sweep(tape, Reach(self._head, self._cut), (), self._cut)
        self.rank = sum(tape.sizes[slot] for slot in self._cut)
        """The number of entries of the cut, which bounds that of the columns of `V`."""
        self.layouts: dict[Slot, BatchLayout] = {}
        """Where the samples lie in the cut, once `prepare` has run."""
        is_coupled = self._head_sweep.couples_samples
        self._counts = [1] if is_coupled else curved.plausible_counts(self._cut)

    @cached_property
    def backward(self) -> SampleBackward:
        """Until `prepare` has run, it is the pass for as many samples as there may be."""
        return next(each for each in map(self._backward, self._counts) if each.may_separate)

    @property
    def are_valid(self) -> bool:
        """Whether the cut is real, and every derivative finite. Other seeds need neither."""
        is_complex = any(self._tape.types[slot].dtype.is_complex for slot in self._cut)
        return not (is_complex or self._head_sweep.singular or self._is_body_singular())

    @property
    def passes(self) -> int:
        """The most seeds that `root` gives. `prepare` may raise it, and so `cost` and `bytes`."""
        return self.rank // self.backward.count

    @property
    def cost(self) -> int:
        """The cost of finding `V`, in the units of `tuning`."""
        root = tuning.eigh_cost * self.rank * self.passes
        return self.passes * (self._head_sweep.cost + root) + self.backward.cost(self.passes)

    @property
    def bytes(self) -> int:
        """The size of all of `V` with one more seed, and of ``Λ`` while it is decomposed."""
        return self.backward.bytes(self.passes + 1) + 4 * 8 * self.rank * self.passes

    def prepare(self) -> None:
        """Find the most samples that interact neither in the head nor on the way to it."""
        cut = [value_site(self._tape, slot) for slot in self._cut]
        for count in self._counts[self._counts.index(self.backward.count) :]:
            if count != self.backward.count:
                self.backward = self._backward(count)
            for layouts in zip(*(site.layouts(count) for site in cut), strict=False):
                guess = dict(zip(cut, layouts, strict=True))
                if self._head_separates(guess) and self.backward.separates(guess):
                    self.layouts = {site.output: layout for site, layout in guess.items()}
                    return

    def root(self, iterate: Iterate = iter) -> tuple[Tensor, Tensor]:
        """`B` as ``[sample, seed, entry of the sample's cut]``, and `S` as ``[sample, seed]``."""
        count, size = self.backward.count, self.passes
        _, dtype, device = self._tape.types[self._cut[0]]
        curvature = torch.zeros(count, size, size, dtype=widest_dtype(device), device=device)
        for span in iterate(spans(0, size, self._head_sweep.chunk())):
            units = torch.zeros(length(span), size, dtype=dtype, device=device)
            units.diagonal(span.start).fill_(1)
            responses = self._head_sweep.run(self.spread(units.expand(count, -1, -1)))[1]
            for slot, entries in self._entries():
                if (response := responses.get(slot)) is not None:
                    split = response.reshape(length(span), *self.layouts[slot])
                    curvature[:, span, entries] = split.permute(2, 0, 1, 3).flatten(2)
        epsilon = max(torch.finfo(self._tape.types[slot].dtype).eps for slot in self._cut)
        rows, signs = eigen.signed_root(widened(curvature), epsilon)
        return rows.to(curvature), signs.to(curvature)

    def rows(self, seeds: Tensor, iterate: Iterate = iter) -> dict[int, OuterSums]:
        """The rows of ``Vᵀ`` for some `seeds` from `root`, by parameter."""
        return self.backward.rows(self.spread(seeds), iterate)

    def _is_body_singular(self) -> bool:
        return any(step.operation.singular for step in self._body) and self.backward.singular

    def _backward(self, count: int) -> SampleBackward:
        return SampleBackward(self._tape, self._body, self._sites, self._cut, count)

    def _head_separates(self, cut: dict[Site, BatchLayout]) -> bool:
        return self.backward.count == 1 or probe(self._tape, self._head, cut, cut) is not None

    def _entries(self) -> Iterator[tuple[Slot, slice]]:
        """Where each slot of the cut lies among a sample's entries."""
        start = 0
        for slot, layout in self.layouts.items():
            yield slot, slice(start, start := start + layout.locations(1))

    def spread(self, seeds: Tensor) -> dict[Slot, Tensor]:
        """Seeds ``[sample, seed, entry]`` as seeded values of the cut."""
        values = {}
        for slot, entries in self._entries():
            shape, dtype, device = self._tape.types[slot]
            split = seeds[:, :, entries].unflatten(2, (self.layouts[slot].outer, -1))
            moved = split.permute(1, 2, 0, 3).to(device, dtype)
            values[slot] = moved.contiguous().view(seeds.shape[1], *shape)
        return values


def _leading_to(steps: list[ActiveInstruction], slots: Collection[Slot]) -> set[Slot]:
    """`slots`, and all that they are computed from."""
    return Reach(steps, (), slots).cotangents
