"""Keeping a read within a number of bytes, by rehearsing its first steps under a meter."""

import math
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from o2grad.backprop.tape import Tape
from o2grad.errors import O2Error
from o2grad.memory.allocation import format_bytes, free_bytes
from o2grad.memory.heap import Trimmer
from o2grad.memory.limits import Limits, applying
from o2grad.memory.meter import Meter, bytes_held

# Shares of the limits on chunks and tiles: the smallest, that of `memopt`, the largest on a GPU.
LEAST_SHARE = 1 / 64
FRUGAL_SHARE = 1 / 16
GPU_SHARE = 32
# At their full limits, chunks and tiles rarely add more than this to a read's least.
FULL_CHUNKS = 160 * 2**20
# Pieces, chunks and cached blocks grow until tensors take this much of the budget. The rest is for
# what no meter sees: the scratch space of kernels, and gaps in the heap.
FILL = 0.5
# From this budget on, the rest also has room for the caches of oneDNN's faster products.
ROOMY = 2**29


class DryRun(NamedTuple):
    """A kind of read. `rehearse` does as little of it as reaches its peak, and keeps no result."""

    key: Hashable
    rehearse: Callable[[Tape], object]
    binding: bool = True


PREPARATION = DryRun("look", lambda tape: None, binding=False)
"""A pass that prepares a read. It leaves a refusal to the read, which knows the least budget."""


class Budget:
    """`limit` is in bytes, and `reserved` of them are in use outside the pass over the tapes."""

    def __init__(self, limit: int | None = None, frugal: bool = False, reserved: int = 0) -> None:
        self.limit, self.frugal, self.reserved = limit, frugal, reserved
        self._rehearsed: dict[Hashable, int] = {}
        self._blocks: OrderedDict[Hashable, Tensor] = OrderedDict()
        self._highest = 0
        self._most = _largest_limits(limit, frugal)
        self.latest = self._most
        self.latest_slack = 0 if frugal else math.inf
        """What was left of the budget at the latest tape's peak."""

    def reserving(self, count: int) -> "Budget":
        other = Budget(self.limit, self.frugal, self.reserved + count)
        other._rehearsed, other._blocks = self._rehearsed, self._blocks
        return other

    @property
    def spare(self) -> float:
        return math.inf if self.limit is None else self.limit - self.reserved

    def least(self, tape: Tape, dry_run: DryRun) -> int:
        return self._peak(tape, dry_run, LEAST_SHARE)

    def require(self, least: int, dry_run: DryRun) -> None:
        if least <= self.spare or not dry_run.binding:
            return
        # A little more, and a round number, since the same read may be planned a little otherwise.
        count = 1.05 * (least + self.reserved)
        unit = 10 ** max(int(math.log10(count)) - 1, 0)
        count = math.ceil(count / unit) * unit
        raise O2Error(
            f"This read needs a memory_budget of at least {format_bytes(count)} ({count} bytes). "
            "Raise the budget to that, or take fewer samples or layers. The *_from_input methods "
            "and hessian_over() split a batch themselves, where its samples do not interact."
        )

    def limits(self, tape: Tape, dry_run: DryRun) -> Limits:
        """The largest with which `dry_run` fits. Cached blocks give way to it."""
        share = self._most.share * _device_share(tape.types[0].device)
        if self.limit is None:
            self.latest = self._most._replace(share=share)
            return self.latest
        self.require(least := self.least(tape, dry_run), dry_run)
        goal, peak = FILL * self.spare, least + int(share * FULL_CHUNKS)
        if peak > goal:
            share, peak = self._grow(tape, dry_run, share, goal)
        self._highest = max(self._highest, peak)
        self._evict(goal - peak)
        self.latest = self._most._replace(share=share)
        self.latest_slack = 0 if self.frugal else self.spare - peak
        return self.latest

    def forecast(self, tape: Tape, dry_run: DryRun) -> int:
        """The peak besides the result."""
        return self._peak(tape, dry_run, self.limits(tape, dry_run).share)

    def cached(self, key: Hashable, compute: Callable[[], Tensor]) -> Tensor:
        """A block, of which a copy stays for as long as the budget has room for it."""
        if (kept := self._blocks.get(key)) is not None:
            self._blocks.move_to_end(key)
            return kept.clone()
        block = compute()
        room = FILL * self.spare - self._highest - block.nbytes
        if 0 <= room < math.inf and not self.frugal:
            self._evict(room)
            self._blocks[key] = block.clone()
        return block

    def _grow(self, tape: Tape, dry_run: DryRun, most: float, goal: float) -> tuple[float, int]:
        """Double the share while its peak is expected, and then found, to stay within `goal`."""
        share, peak = LEAST_SHARE, self.least(tape, dry_run)
        growth = share * FULL_CHUNKS / 2
        while share < most and peak + 2 * growth <= goal:
            if (higher := self._peak(tape, dry_run, 2 * share)) > goal:
                break
            share, peak, growth = 2 * share, higher, max(higher - peak, share * FULL_CHUNKS / 8)
        return share, peak

    def _evict(self, room: float) -> None:
        while self._blocks and sum(block.nbytes for block in self._blocks.values()) > room:
            self._blocks.popitem(last=False)

    def _peak(self, tape: Tape, dry_run: DryRun, share: float) -> int:
        self._most.trim_heap()
        key = (dry_run.key, share, tuple(tape.sizes), tape.graph_bytes)
        if key not in self._rehearsed:
            held = tape.graph_bytes + bytes_held([tape])
            with applying(self._most._replace(share=share)), Meter() as meter:
                dry_run.rehearse(tape)
            self._rehearsed[key] = held + meter.peak
        return self._rehearsed[key]


def _largest_limits(limit: int | None, frugal: bool) -> Limits:
    if limit is None and not frugal:
        return Limits()
    count = limit or 0
    trim_heap = Trimmer(max(count / 16, 2**22))
    return Limits(FRUGAL_SHARE if frugal else 1.0, trim_heap, lean=frugal or count < ROOMY)


def _device_share(device: torch.device) -> float:
    """A CPU is fastest on chunks that stay in its cache, and a GPU on few and large ones."""
    if device.type != "cuda":
        return 1
    share = max(free_bytes(device) / (4 * FULL_CHUNKS), LEAST_SHARE)
    return min(2.0 ** math.floor(math.log2(share)), GPU_SHARE)
