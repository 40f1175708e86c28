"""Turning the costs of `tuning` into seconds, at the speed of this machine."""

import timeit
from collections.abc import Callable
from functools import cache

import torch

from o2grad.tuning import tuning

# The cost that two CPU cores get through in a second. Less work than `_WORTH_MEASURING` is over
# too soon for its estimate to need a measurement.
_USUAL_RATE = 8e10
_WORTH_MEASURING = 2e10


def seconds(cost: float, dtype: torch.dtype, device: torch.device) -> float:
    """The time for work of this `cost`, on tensors of this dtype and device."""
    if cost < _WORTH_MEASURING:
        return cost / _USUAL_RATE
    return cost / _rate(dtype, device, torch.get_num_threads())


def measured_cost(job: Callable[[], object], dtype: torch.dtype, device: torch.device) -> float:
    """The cost of work that takes as long as `job`, which must wait for its own result."""
    return _fastest(job, 2) * _rate(dtype, device, torch.get_num_threads())


@cache
def _rate(dtype: torch.dtype, device: torch.device, threads: int) -> float:
    """The cost per second of products and passes over memory, in about a sweep's proportion.

    `threads` is only the key of the cache.
    """
    side, passes = (512 if device.type == "cpu" else 4096), 2
    matrix = torch.ones(side, side, dtype=dtype, device=device)

    def job() -> None:
        result = matrix @ matrix
        for _ in range(passes):
            result = result.T.contiguous()
        result[0, 0].item()  # Waits for an accelerator.

    return side**2 * (2 * side + 2 * passes * tuning.memory_pass_cost) / _fastest(job, 12)


def _fastest(job: Callable[[], object], runs: int) -> float:
    return min(timeit.repeat(job, repeat=runs, number=1))
