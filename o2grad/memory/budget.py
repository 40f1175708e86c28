"""Keeping a read within a number of bytes, by running its first chunks under a meter."""

import math
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from o2grad.errors import O2Error
from o2grad.internals import ValueType
from o2grad.memory.allocation import free_bytes
from o2grad.memory.heap import HeapTrimmer
from o2grad.memory.limits import Limits, applying
from o2grad.memory.meter import Meter, bytes_held
from o2grad.memory.shelf import Shelf
from o2grad.memory.sizes import format_bytes
from o2grad.timing import progress

# Values of `Limits.share`: the smallest, that of `memopt`, and the largest on a GPU.
LEAST_SHARE = 1 / 64
FRUGAL_SHARE = 1 / 16
GPU_SHARE = 32
# At a share of one, chunks and tiles rarely add more than this to the least that a read needs.
FULL_CHUNKS = 160 * 2**20
# Pieces, chunks and cached blocks grow until tensors take this much of the budget. The rest is for
# what no meter sees: the scratch space of kernels, and gaps in the heap.
FILL = 0.5
# From this budget on, the unfilled part has room for the caches of oneDNN's faster products.
ROOMY = 2**29
# Without a limit, kept tapes may take this share of the free memory, or these bytes if the system
# does not say how much is free.
KEPT_SHARE = 1 / 8
KEPT_BYTES = 2**29


class SizedTape(Protocol):
    """What a budget knows of a tape. Tapes that agree in these need the same memory."""

    @property
    def types(self) -> Sequence[ValueType]: ...

    @property
    def sizes(self) -> Sequence[int]: ...

    @property
    def graph_bytes(self) -> int: ...


class DryRun(NamedTuple):
    """The first chunks of one kind of read, from which a budget learns that read's peak."""

    key: Hashable
    """Equal for the reads that need the same memory."""
    run: Callable[[Any], object]
    """Does as little of the read on one tape as reaches the peak, and keeps no result."""
    binding: bool = True
    """Whether the read is refused if it does not fit."""
    may_split: bool = True
    """Whether the result is the same if a batch is split into pieces."""
    parameters: Collection[int] | None = None
    """The numbers of the parameters that the read is by, if it is not by all of its Hessian's."""


PREPARATION = DryRun("preparation", lambda tape: None, binding=False)
"""A pass that prepares a read. It leaves a refusal to the read, which knows the least budget."""


class Budget:
    """The memory that the reads of one Hessian may take, and the blocks and tapes kept in it.

    `limit` is in bytes, of which `reserved` are in use outside the loop over the tapes. A `frugal`
    budget takes small chunks and caches nothing, with or without a limit.
    """

    def __init__(self, limit: int | None = None, frugal: bool = False, reserved: int = 0) -> None:
        self.limit, self.frugal, self.reserved = limit, frugal, reserved
        self._peaks: dict[Hashable, int] = {}
        self._blocks: OrderedDict[Hashable, Tensor] = OrderedDict()
        self._shelves: list[Shelf[Any]] = []
        self._highest_peak = self._latest_peak = 0
        self._largest = _largest_limits(limit, frugal)
        self.latest = self._largest
        """The limits for the latest tape."""
        self.latest_slack = 0 if frugal else math.inf
        """The bytes that were left at the latest tape's peak."""

    def reserving(self, count: int) -> "Budget":
        """A budget with `count` more bytes in use, which shares this one's caches."""
        other = Budget(self.limit, self.frugal, self.reserved + count)
        other._peaks, other._blocks, other._shelves = self._peaks, self._blocks, self._shelves
        other.make_room(0)
        return other

    def include(self, shelf: Shelf[Any]) -> None:
        """Count what is on `shelf` from now on, and make it give way to the reads."""
        if shelf not in self._shelves:
            self._shelves.append(shelf)

    def room_to_keep(self, device: torch.device) -> float:
        """The bytes on `device` that a shelf may still take, beside the latest tape's read."""
        if self.frugal:
            return 0
        kept = self._shelved_bytes()
        if self.limit is not None:
            return FILL * self.spare - self._latest_peak - self._block_bytes() - kept
        free = free_bytes(device)
        return (KEPT_SHARE * (free + kept) if free < math.inf else KEPT_BYTES) - kept

    def make_room(self, count: int) -> None:
        """Drop kept tapes and blocks until `count` bytes fit beside the rest."""
        self._evict(FILL * self.spare - count)

    def meter(self, held: int = 0) -> Meter:
        """A meter that makes room for what its block allocates, besides `held` bytes."""
        return Meter(lambda peak: self.make_room(held + peak))

    @property
    def spare(self) -> float:
        return math.inf if self.limit is None else self.limit - self.reserved

    def least(self, tape: SizedTape, dry_run: DryRun) -> int:
        """The peak of the read with the smallest chunks."""
        return self._peak(tape, dry_run, LEAST_SHARE)

    def require(self, least: int, dry_run: DryRun) -> None:
        """Raise unless `least` bytes are spare, and name a budget that would do."""
        if least <= self.spare or not dry_run.binding:
            return
        # A little more, and a round number, since the same read may be planned a little otherwise.
        count = 1.05 * (least + self.reserved)
        unit = 10 ** max(int(math.log10(count)) - 1, 0)
        count = math.ceil(count / unit) * unit
        remedy = (
            "take fewer samples or layers. The *_from_input methods and hessian_over() split a "
            "batch themselves, where its samples do not interact"
            if dry_run.may_split
            else "take smaller batches"
        )
        raise O2Error(
            f"This read needs a memory_budget of at least {format_bytes(count)} ({count} bytes). "
            f"Raise the budget to that, or {remedy}."
        )

    def limits(self, tape: SizedTape, dry_run: DryRun) -> Limits:
        """The largest limits with which the read fits. What is kept gives way to it."""
        share = self._largest.share * _device_share(tape.types[0].device)
        if self.limit is None:
            self.latest = self._largest._replace(share=share)
            return self.latest
        self.require(least := self.least(tape, dry_run), dry_run)
        goal, peak = FILL * self.spare, least + int(share * FULL_CHUNKS)
        # That peak is a generous bound. Measure it if it could crowd out this tape or kept ones.
        if peak + (least + self._shelved_bytes() if self._shelves else 0) > goal:
            share, peak = self._grow(tape, dry_run, share, goal)
        self._latest_peak, self._highest_peak = peak, max(self._highest_peak, peak)
        self.make_room(peak)
        self.latest = self._largest._replace(share=share)
        self.latest_slack = 0 if self.frugal else self.spare - peak - self._shelved_bytes()
        return self.latest

    def forecast(self, tape: SizedTape, dry_run: DryRun) -> int:
        """The peak of the read, besides its result, at the limits that it would get."""
        return self._peak(tape, dry_run, self.limits(tape, dry_run).share)

    def cached(self, key: Hashable, compute: Callable[[], Tensor]) -> Tensor:
        """The block from `compute`, of which a copy stays for as long as a limit has room."""
        if (kept := self._blocks.get(key)) is not None:
            self._blocks.move_to_end(key)
            return kept.clone()
        block = compute()
        room = FILL * self.spare - self._highest_peak - block.nbytes
        if 0 <= room < math.inf and not self.frugal:
            self._evict(room)
            self._blocks[key] = block.clone()
        return block

    def _grow(
        self, tape: SizedTape, dry_run: DryRun, most: float, goal: float
    ) -> tuple[float, int]:
        """Double the share while its peak is expected, and then found, to stay within `goal`."""
        share, peak = LEAST_SHARE, self.least(tape, dry_run)
        growth = share * FULL_CHUNKS / 2
        while share < most and peak + 2 * growth <= goal:
            if (higher := self._peak(tape, dry_run, 2 * share)) > goal:
                break
            share, peak, growth = 2 * share, higher, max(higher - peak, share * FULL_CHUNKS / 8)
        return share, peak

    def _evict(self, room: float) -> None:
        """Drop tapes, and then the least recently read blocks, until `room` bytes hold the rest."""
        for shelf in reversed(self._shelves):
            shelf.shrink(room - self._block_bytes() - self._shelved_bytes() + shelf.nbytes)
        while self._blocks and self._block_bytes() > room:
            self._blocks.popitem(last=False)

    def _block_bytes(self) -> int:
        return sum(block.nbytes for block in self._blocks.values())

    def _shelved_bytes(self) -> int:
        return sum(shelf.nbytes for shelf in self._shelves)

    def _peak(self, tape: SizedTape, dry_run: DryRun, share: float) -> int:
        self._largest.trim_heap()
        key = (dry_run.key, share, tuple(tape.sizes), tape.graph_bytes)
        if key not in self._peaks:
            held = tape.graph_bytes + bytes_held([tape])
            limits = self._largest._replace(share=share)
            with applying(limits), self.meter(held) as meter, progress.aside():
                dry_run.run(tape)
            self._peaks[key] = held + meter.peak
        return self._peaks[key]


def _largest_limits(limit: int | None, frugal: bool) -> Limits:
    if limit is None and not frugal:
        return Limits()
    count = limit or 0
    trim_heap = HeapTrimmer(max(count / 16, 2**22))
    return Limits(FRUGAL_SHARE if frugal else 1.0, trim_heap, lean=frugal or count < ROOMY)


def _device_share(device: torch.device) -> float:
    """The share that suits a device: chunks that stay in a CPU's cache, or large ones on a GPU."""
    if device.type != "cuda":
        return 1
    share = max(free_bytes(device) / (4 * FULL_CHUNKS), LEAST_SHARE)
    return min(2.0 ** math.floor(math.log2(share)), GPU_SHARE)
