"""The diagonal and the traces: exact, or estimated from random probes."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from o2grad.backprop.tape import Tape
from o2grad.blocks.estimate_plan import TRIAL_PROBES, EstimatePlan
from o2grad.blocks.tallies import DiagonalTally, Tally, TraceTally
from o2grad.curvature.arguments import whole_number
from o2grad.curvature.dataset.ranks import AllReduce
from o2grad.curvature.operator import Operator
from o2grad.errors import require_finite
from o2grad.memory import heap
from o2grad.memory.budget import DryRun
from o2grad.timing import progress


class Trace(NamedTuple):
    """The trace of one layer's own block, from `Hessian.traces`. Both fields are scalar tensors.

    Attributes:
        value: The trace, or an unbiased estimate of it.
        standard_error: The standard deviation of `value` over seeds, as the spread of the probes
            shows it. It is zero for an exact value.
    """

    value: Tensor
    standard_error: Tensor


Exact = Callable[[], Tensor]
"""Computes the exact diagonal."""


def diagonal(operator: Operator, exact: Exact, probes: Any, seed: Any) -> Tensor:
    """`Hessian.diagonal`, with its arguments not yet checked."""
    seed = _checked_seed(seed)
    if probes is None:
        return exact()
    probes = whole_number(probes, "probes")
    tally = _diagonal_tally(operator)
    _estimate(operator, tally, probes, seed)
    return tally.result.div_(probes)


def trace(operator: Operator, exact: Exact, probes: Any, seed: Any) -> Tensor:
    """`Hessian.trace`, with its arguments not yet checked."""
    seed = _checked_seed(seed)
    if probes is None:
        return exact().sum()
    table = _traces_by_probe(operator, whole_number(probes, "probes"), seed)
    return table.sum(0).mean()


def traces(operator: Operator, exact: Exact, probes: Any, seed: Any) -> dict[str, Trace]:
    """`Hessian.traces`, with its arguments not yet checked."""
    layout, seed = operator.layout, _checked_seed(seed)
    layers = layout.by_layer()
    if probes is None:
        entries = exact()
        sums = [[entries[layout.spans[e]].sum() for e in own.entries] for own in layers.values()]
        values = torch.stack([torch.stack(each).sum() for each in sums])
        errors = torch.zeros_like(values)
    else:
        # One probe has no spread, from which to tell its error.
        table = _traces_by_probe(operator, whole_number(probes, "probes", least=2), seed)
        values, errors = table.mean(1), table.std(1) / table.shape[1] ** 0.5
    return dict(zip(layers, map(Trace, values, errors), strict=True))


class _Noise:
    """Gives each tape of a read its own generators, which depend on `seed` and its place alone.

    Tapes that are added get independent noise, so that their errors average out. The n-th tape that
    is subtracted gets the noise of the n-th that is added, so that what they share cancels.
    """

    def __init__(self, operator: Operator, seed: int) -> None:
        self._seed, self._device = seed, operator.layout.device
        self._rank = operator.ranks.rank + 1 if operator.ranks.size > 1 else 0
        self._seen: Counter[bool] = Counter()

    def leave_ranks(self) -> None:
        """Start on the tapes that are not summed over the ranks, whose noise is alike on all."""
        self._rank = 0
        self._seen.clear()

    def next_tape(self, weight: float) -> Callable[[int], torch.Generator]:
        """The next tape's generator for each part of its estimate, by that part's number."""
        self._seen[weight < 0] += 1
        place = self._rank, self._seen[weight < 0]

        def generator(part: int) -> torch.Generator:
            mixed = np.random.SeedSequence(self._seed, spawn_key=(*place, part))
            number = int(mixed.generate_state(1, np.uint64)[0])
            return torch.Generator(self._device).manual_seed(number)

        return generator


def _checked_seed(seed: Any) -> int:
    return whole_number(seed, "seed", least=0, most=2**63 - 1)


def _diagonal_tally(operator: Operator) -> DiagonalTally:
    return DiagonalTally(operator.zeros(operator.layout.size), operator.layout.offsets)


def _trace_tally(operator: Operator, probes: int) -> TraceTally:
    layers = operator.layout.by_layer().values()
    rows = {entry.number: row for row, own in enumerate(layers) for entry in own.entries}
    return TraceTally(operator.zeros(len(layers), probes), rows)


def _traces_by_probe(operator: Operator, probes: int, seed: int) -> Tensor:
    """Each probe's estimate of each layer's trace, as ``[layer, probe]``."""
    tally = _trace_tally(operator, probes)
    _estimate(operator, tally, probes, seed)
    return tally.result


def _estimate(operator: Operator, tally: Tally, probes: int, seed: int) -> None:
    """Add all the `probes` of all tapes to `tally`, in one pass."""
    parameters = operator.layout.offsets
    progress.drop_advice()
    has_trial = probes >= 2 * TRIAL_PROBES  # With fewer, it would cost more than it saves.

    def first_chunks(tape: Tape) -> None:
        plan, generator = EstimatePlan(tape, parameters), torch.Generator(operator.layout.device)
        # A trial may move any of these parameters to the third part.
        parts = [*plan.parts(), plan.parts(plan.propagated)[2] if has_trial else None]
        for part in filter(None, parts):
            count = min(part.chunk, probes)
            # With both tallies, batches are split alike, and so get the same noise, for both.
            part.add(_trace_tally(operator, count), count, generator)
            part.add(_diagonal_tally(operator), count, generator)

    def add_tape(tape: Tape, generators: Callable[[int], torch.Generator]) -> None:
        plan = EstimatePlan(tape, parameters)
        # The trial has noise of its own, so that its choice cannot bias the probes that count.
        with progress.aside():
            moved = plan.trial(generators(0)) if has_trial else ()
        parts = [(number, part) for number, part in enumerate(plan.parts(moved), 1) if part]
        for number, part in progress.track(parts):
            part.add(tally, probes, generators(number))
        require_finite(tally.result.sum())

    heap.keep_temporaries_mapped()
    noise = _Noise(operator, seed)
    all_reduce = AllReduce([tally.result], ("estimate", probes, seed), flush=noise.leave_ranks)
    with operator.tapes(DryRun(("estimate", probes), first_chunks), all_reduce) as tapes:
        for tape, weight in tapes:
            tally.weight = weight
            add_tape(tape, noise.next_tape(weight))
            del tape
