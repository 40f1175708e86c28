"""The operator over a loader, with its batches split where that is asked for and sound."""

import math
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from o2grad.curvature.dataset import splitting
from o2grad.curvature.dataset.loader import LoaderTapes
from o2grad.curvature.dataset.probes import FAILURES, Pair, Unsplittable
from o2grad.curvature.dataset.ranks import Ranks
from o2grad.curvature.layout import Layout
from o2grad.curvature.operator import Operator, Term
from o2grad.curvature.own_pass import Run, as_pair, check_loader
from o2grad.errors import O2Error
from o2grad.memory.budget import Budget
from o2grad.state.rng import RandomState

# The most samples in a piece, if `per_batch` asks for pieces.
PER_BATCH = 32


def operator_over(
    loader: Iterable[Any],
    run: Run,
    layout: Layout,
    budget: Budget,
    progress: bool | None,
    per_batch: bool,
    ranks: Ranks,
) -> Operator:
    check_loader(loader)
    ranks.check_same(run.net, run.criterion)
    if ranks.size > 1 and (repeats := _repeats(getattr(loader, "sampler", None))) > 0:
        warnings.warn(
            f"This DistributedSampler evens out the shards with {repeats} repeated samples, which "
            "count twice. Use uneven shards: Subset(data, range(rank, len(data), ranks)).",
            stacklevel=5,
        )

    largest: float | None = None
    if per_batch or budget.limit is not None:
        with RandomState.of(run.devices, [loader]).rewound():
            first = next((as_pair(batch, run.net) for batch in loader), None)
        if first and (count := splitting.count_samples(first)) > 1:
            if not (reason := _obstacle(splitting.some_of(first, splitting.SMALLEST), run, layout)):
                largest = min(PER_BATCH, -(-count // 2)) if per_batch else math.inf
            elif per_batch:
                raise O2Error(
                    f"per_batch=True cannot split this batch: {reason}. Pieces are exact only if "
                    "samples do not interact, as they do in BatchNorm, and if nothing is random. "
                    "Call net.eval(), or leave per_batch out."
                )
        del first
    try:
        batches = LoaderTapes(loader, run, budget, progress, largest, ranks)
    except Unsplittable:
        # A budget only offers to split. The four samples did not show what the whole batch does.
        if largest != math.inf or ranks.size > 1:
            raise
        batches = LoaderTapes(loader, run, budget, progress, None, ranks)
    return Operator([Term(1, batches, shared=ranks.group is not None)], layout, budget, ranks=ranks)


def _repeats(sampler: Any) -> int:
    padded = isinstance(sampler, torch.utils.data.DistributedSampler)
    return int(sampler.total_size - len(sampler.dataset)) if padded else 0


def _obstacle(few: Pair, run: Run, layout: Layout) -> str | None:
    """Why these samples cannot be split, from a product over them together and in halves."""
    frugal = Budget(frugal=True)

    def product(batches: LoaderTapes) -> Tensor:
        operator = Operator([Term(1, batches)], layout, frugal)
        generator = torch.Generator(layout.device).manual_seed(0)
        return operator.times(operator.zeros(layout.size, 1).normal_(generator=generator))

    halves = list(splitting.pieces(few, -(-splitting.count_samples(few) // 2)))
    try:
        together = LoaderTapes([few], run, frugal, progress=False)
        if together.is_random():
            return "the model draws random numbers, as dropout does"
        expected, found = (
            product(together),
            product(LoaderTapes(halves, run, frugal, progress=False)),
        )
    except FAILURES as error:
        return f"part of it fails with: {str(error).rstrip('.')}"
    if (found - expected).norm() > torch.finfo(found.dtype).eps ** 0.5 * expected.norm():
        return "the Hessian of a few samples is not the weighted sum over their halves"
    return None
