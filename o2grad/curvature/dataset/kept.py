"""The tapes of a loader's first batches, which are kept between reads while there is room."""

import math
import zlib
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from o2grad.backprop.tape import Tape
from o2grad.curvature.batch import Batch
from o2grad.memory.budget import Budget, DryRun
from o2grad.memory.meter import bytes_held
from o2grad.memory.shelf import Shelf
from o2grad.state.containers import find, is_data


class Fingerprint(NamedTuple):
    """What tells one piece from another, since a loader may shuffle in a way that cannot repeat."""

    data: Hashable
    loss: float
    rounding: float

    @staticmethod
    def of(key: Hashable, piece: Batch, loss: Tensor) -> "Fingerprint":
        """The fingerprint of the `piece` at the place `key` in its pass."""
        checksums = tuple(map(_checksum, find(Tensor, piece, objects=is_data)))
        value = loss.item()
        return Fingerprint((key, checksums), value, 32 * torch.finfo(loss.dtype).eps * abs(value))

    def matches(self, other: "Fingerprint") -> bool:
        return self.data == other.data and abs(self.loss - other.loss) <= self.rounding


@dataclass
class _Entry:
    tape: Tape
    weight: float
    fingerprint: Fingerprint
    measured_after: Hashable
    """The key of the read after which its size was last measured."""


class KeptTapes:
    """The tapes of the first pieces of a pass, each with its weight, on a `shelf`."""

    def __init__(self) -> None:
        self.shelf: Shelf[_Entry] = Shelf()
        self._count = math.inf
        """The number of tapes in the pass that these come from, if that has ended well."""
        self._is_split = False

    def begin_pass(self) -> None:
        self._count = math.inf

    def end_pass(self, count: int, is_split: bool) -> None:
        """Note that the pass had `count` tapes, and whether it split any batch."""
        self.shelf.truncate(count)
        self._count, self._is_split = count, is_split

    def find(self, index: int, fingerprint: Fingerprint) -> Tape | None:
        """The tape number `index` of this pass, if it is kept."""
        if index < len(self.shelf) and self.shelf[index].fingerprint.matches(fingerprint):
            return self.shelf[index].tape
        self.shelf.truncate(index)
        return None

    def offer(
        self,
        index: int,
        tape: Tape,
        weight: float,
        fingerprint: Fingerprint,
        budget: Budget,
        dry_run: DryRun,
    ) -> None:
        """Keep the tape number `index`, which a read has just used, if there is room."""
        device = tape.types[0].device
        if index < len(self.shelf):
            self._measure(index, dry_run)
        elif index == len(self.shelf) and (size := _size(tape)) <= budget.room_to_keep(device):
            self.shelf.append(_Entry(tape, weight, fingerprint, dry_run.key), size)

    def replace_a_pass(self, budget: Budget, dry_run: DryRun) -> bool:
        """Whether all tapes are still kept, and suit this read, once it has the room it needs."""
        if self._is_split and not dry_run.may_split:
            return False
        index = 0
        while budget.limit is not None and index < len(self.shelf) == self._count:
            tape = self.shelf[index].tape
            if budget.least(tape, dry_run) > budget.spare:
                return False  # Smaller pieces may still fit.
            budget.limits(tape, dry_run)
            index += 1
        return len(self.shelf) == self._count

    def tapes(self, dry_run: DryRun) -> Iterator[tuple[Tape, float]]:
        """All that are kept now, even if some have to give way during the loop."""
        for index, entry in enumerate([self.shelf[i] for i in range(len(self.shelf))]):
            yield entry.tape, entry.weight
            if index < len(self.shelf):
                self._measure(index, dry_run)

    def _measure(self, index: int, dry_run: DryRun) -> None:
        """Count what another kind of read has made a tape's operations cache."""
        if (entry := self.shelf[index]).measured_after != dry_run.key:
            entry.measured_after = dry_run.key
            self.shelf.resize(index, _size(entry.tape))


def _size(tape: Tape) -> int:
    """The bytes that keeping `tape` takes, with the graph that its `Generic` operations reach."""
    own = bytes_held([tape])
    # Only a budget meters the forward pass. Its graph is no larger than the tape's copies of it.
    return own + min(tape.graph_bytes or own, own)


def _checksum(tensor: Tensor) -> Hashable:
    if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_nested:
        return object()  # It matches nothing, so a pass builds this tape again.
    plain = tensor.detach().resolve_conj().resolve_neg()
    flat = torch.empty(plain.numel(), dtype=plain.dtype, device="cpu").copy_(plain.flatten())
    return tuple(tensor.shape), zlib.crc32(flat.view(torch.uint8).numpy().data)
