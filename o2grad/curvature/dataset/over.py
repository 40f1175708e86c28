"""Setting up the sum over a loader: its checks, and whether its batches may be split."""

import math
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from o2grad.curvature.batch import Batch
from o2grad.curvature.dataset import splitting
from o2grad.curvature.dataset.loader import LoaderTapes
from o2grad.curvature.dataset.probes import FAILURES, Unsplittable
from o2grad.curvature.dataset.ranks import Ranks
from o2grad.curvature.layout import Layout
from o2grad.curvature.operator import Operator, Term
from o2grad.curvature.own_pass import OwnPass
from o2grad.errors import O2Error
from o2grad.memory.budget import Budget
from o2grad.state.rng import RandomState
from o2grad.timing import progress

# The most samples in a piece, if `per_batch` asks for pieces.
PER_BATCH = 32


def term_over(
    loader: Iterable[Any],
    own_pass: OwnPass,
    layout: Layout,
    budget: Budget,
    per_batch: bool,
    ranks: Ranks,
) -> Term:
    """The sum over `loader`. A budget splits batches if exact; `per_batch` splits or raises."""
    ranks.check_same(own_pass.net, own_pass.criterion)
    if ranks.size > 1 and (repeats := _repeats(getattr(loader, "sampler", None))) > 0:
        warnings.warn(
            f"This DistributedSampler evens out the shards with {repeats} repeated samples, which "
            "count twice. Use uneven shards: Subset(data, range(rank, len(data), ranks)).",
            stacklevel=5,
        )
    largest = None
    if per_batch or budget.limit is not None:
        with progress.aside():
            largest = _largest_piece(loader, own_pass, layout, per_batch)
    keeps = not (per_batch or budget.frugal)  # Both are asked for to save memory.
    try:
        source = LoaderTapes(loader, own_pass, budget, largest, ranks, keeps)
    except Unsplittable:
        # The first few samples hid an interaction. A budget can still try whole batches.
        if largest != math.inf or ranks.size > 1:
            raise
        source = LoaderTapes(loader, own_pass, budget, None, ranks, keeps)
    return Term(1, source, shared=ranks.group is not None)


def _repeats(sampler: Any) -> int:
    padded = isinstance(sampler, torch.utils.data.DistributedSampler)
    return int(sampler.total_size - len(sampler.dataset)) if padded else 0


def _largest_piece(
    loader: Iterable[Any], own_pass: OwnPass, layout: Layout, per_batch: bool
) -> float | None:
    """The limit on a piece, judged by the first batch; `None` if batches must stay whole."""
    devices = {parameter.device for parameter in own_pass.net.parameters()}
    with RandomState.of(devices, [loader]).rewound():
        first = next((Batch.of_item(item, own_pass.net) for item in loader), None)
    if first is None or (count := splitting.count_samples(first)) <= 1:
        return None
    if not (reason := _obstacle(splitting.some_of(first, splitting.SMALLEST), own_pass, layout)):
        return min(PER_BATCH, -(-count // 2)) if per_batch else math.inf
    if per_batch:
        raise O2Error(
            f"per_batch=True cannot split this batch: {reason}. Pieces are exact only if "
            "samples do not interact, as they do in BatchNorm, and if nothing is random. "
            "Call net.eval(), or leave per_batch out."
        )
    return None


def _obstacle(few: Batch, own_pass: OwnPass, layout: Layout) -> str | None:
    """Why these samples cannot be split, from a Hessian product over them whole and in halves."""
    frugal = Budget(frugal=True)

    def product(source: LoaderTapes) -> Tensor:
        operator = Operator([Term(1, source)], layout, frugal)
        generator = torch.Generator(layout.device).manual_seed(0)
        return operator.times(operator.zeros(layout.size, 1).normal_(generator=generator))

    halves = list(splitting.pieces(few, -(-splitting.count_samples(few) // 2)))
    try:
        whole = LoaderTapes([few], own_pass, frugal)
        if whole.is_random():
            return "the model draws random numbers, as dropout does"
        expected = product(whole)
        found = product(LoaderTapes(halves, own_pass, frugal))
    except FAILURES as error:
        return f"part of it fails with: {str(error).rstrip('.')}"
    if (found - expected).norm() > torch.finfo(found.dtype).eps ** 0.5 * expected.norm():
        return "the Hessian of a few samples is not the weighted sum over their halves"
    return None
