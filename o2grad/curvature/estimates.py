"""The diagonal and the traces: exact, or estimated from random probes."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from o2grad.backprop.tape import Tape
from o2grad.blocks.estimators import estimators
from o2grad.blocks.tallies import DiagonalTally, Tally, TraceTally
from o2grad.curvature.arguments import whole_number
from o2grad.curvature.dataset.ranks import AllReduce
from o2grad.curvature.operator import Operator
from o2grad.errors import require_finite
from o2grad.linalg.tiles import spans
from o2grad.memory import heap
from o2grad.memory.budget import DryRun


class Trace(NamedTuple):
    """The trace of one layer's own block, from `Hessian.traces`. Both fields are scalar tensors.

    Attributes:
        value: The trace, or an unbiased estimate of it.
        standard_error: The standard deviation of `value` over seeds, as the spread of the probes
            shows it. It is zero for an exact value.
    """

    value: Tensor
    standard_error: Tensor


def diagonal(operator: Operator, probes: Any, seed: Any) -> Tensor:
    """`Hessian.diagonal`, with its arguments not yet checked."""
    seed = _checked_seed(seed)
    if probes is None:
        return operator.diagonal()
    probes = whole_number(probes, "probes")
    tally = _diagonal_tally(operator)
    _estimate(operator, tally, probes, seed)
    return tally.result.div_(probes)


def trace(operator: Operator, probes: Any, seed: Any) -> Tensor:
    """`Hessian.trace`, with its arguments not yet checked."""
    seed = _checked_seed(seed)
    if probes is None:
        return operator.diagonal().sum()
    table = _traces_by_probe(operator, whole_number(probes, "probes"), seed)
    return table.sum(0).mean()


def traces(operator: Operator, probes: Any, seed: Any) -> dict[str, Trace]:
    """`Hessian.traces`, with its arguments not yet checked."""
    layout, seed = operator.layout, _checked_seed(seed)
    layers = layout.by_layer()
    if probes is None:
        entries = operator.diagonal()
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

    def first_chunks(tape: Tape) -> None:
        # It tries both tallies, so that batches are split alike, and get the same noise, for both.
        generator = torch.Generator(operator.layout.device)
        for estimator in filter(None, estimators(tape, parameters)):
            span = slice(0, min(estimator.chunk, probes))
            estimator.add(_trace_tally(operator, span.stop), span, generator)
            estimator.add(_diagonal_tally(operator), span, generator)

    def add_tape(tape: Tape, generators: Callable[[int], torch.Generator]) -> None:
        for part, estimator in enumerate(estimators(tape, parameters)):
            if estimator is not None:
                generator = generators(part)
                for span in spans(0, probes, estimator.chunk):
                    estimator.add(tally, span, generator)
        require_finite(tally.result.sum())

    heap.keep_temporaries_mapped()
    noise = _Noise(operator, seed)
    all_reduce = AllReduce([tally.result], ("estimate", probes, seed), flush=noise.leave_ranks)
    with operator.tapes(DryRun(("estimate", probes), first_chunks), all_reduce) as tapes:
        for tape, weight in tapes:
            tally.weight = weight
            add_tape(tape, noise.next_tape(weight))
            del tape
