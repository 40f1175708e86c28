"""Setting up the sum over a loader: its checks, and whether its batches may be split."""

import math
import warnings
from collections.abc import Iterable
from typing import Any

import torch

from o2grad.curvature.dataset import splitting
from o2grad.curvature.dataset.loader import LoaderTapes
from o2grad.curvature.dataset.probes import Unsplittable
from o2grad.curvature.dataset.ranks import Ranks
from o2grad.curvature.operator import Term
from o2grad.curvature.own_pass import OwnPass
from o2grad.errors import O2Error
from o2grad.memory.budget import Budget

# The most samples in a piece, if `per_batch` asks for pieces.
PER_BATCH = 32


def term_over(
    loader: Iterable[Any],
    own_pass: OwnPass,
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
    largest = None if budget.limit is None else math.inf
    if per_batch:
        (count,) = map(splitting.count_samples, loader)
        largest = min(PER_BATCH, -(-count // 2)) if count > 1 else None
    keeps = not (per_batch or budget.frugal)  # Both are asked for to save memory.
    try:
        source = LoaderTapes(loader, own_pass, budget, largest, ranks, keeps)
    except Unsplittable as error:
        if per_batch:
            raise O2Error(
                f"per_batch=True cannot split this batch: {error.reason}. Pieces are exact only if "
                "samples do not interact, as they do in BatchNorm, if nothing is random, and if "
                "the criterion is a sum or a mean. Call net.eval(), or leave per_batch out."
            ) from error
        # A single batch may have any criterion, if it stays whole.
        if largest is None or ranks.size > 1:
            raise
        source = LoaderTapes(loader, own_pass, budget, None, ranks, keeps)
    return Term(1, source, shared=ranks.group is not None)


def _repeats(sampler: Any) -> int:
    padded = isinstance(sampler, torch.utils.data.DistributedSampler)
    return int(sampler.total_size - len(sampler.dataset)) if padded else 0
