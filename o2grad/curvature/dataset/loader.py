"""A loader as a source of tapes, which runs the batches again whose tapes it cannot keep."""

import itertools
import math
import operator
from collections.abc import Generator, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from o2grad import internals
from o2grad.backprop.builder import build_tape, check_root
from o2grad.curvature.batch import Batch
from o2grad.curvature.dataset import splitting
from o2grad.curvature.dataset.kept import Fingerprint, KeptTapes
from o2grad.curvature.dataset.probes import Unsplittable
from o2grad.curvature.dataset.ranks import Ranks
from o2grad.curvature.dataset.weights import BatchWeights
from o2grad.curvature.operator import Tapes
from o2grad.curvature.own_pass import OwnPass, root_of
from o2grad.errors import O2Error
from o2grad.graph.walk import Root
from o2grad.memory.budget import PREPARATION, Budget, DryRun
from o2grad.memory.meter import bytes_held
from o2grad.state import interrupts
from o2grad.state.containers import find, replace
from o2grad.timing import progress

Pieces = Generator[tuple[Hashable, Batch], None, None]
"""The pieces of all batches, each after a key that is the same in every pass."""

_CHANGED = (
    "This pass over the batches gave other data or another loss than the first ({:.7g} from {:,} "
    "batches, then {:.7g} from {:,}), so they are not one fixed dataset. The loader may be used up "
    "or have randomness of its own, or the data or the model's code changed. Pass list(batches)."
)


class PassTotals:
    """Checksums of one pass over a loader, which each later pass must repeat.

    They do not depend on how independent samples are ordered or batched.
    """

    def __init__(self) -> None:
        self.batches = self.pieces = 0
        self.weight = self._loss = self._rounding = self._data = 0.0

    @property
    def mean(self) -> float:
        return self._loss / self.weight if self.weight else math.nan

    def add_data(self, batch: Batch) -> None:
        """Count a batch and sum its data, since a last layer of zeros hides those from the loss."""
        self.batches += 1
        for tensor in find(Tensor, batch):
            if tensor.is_floating_point() and tensor.layout == torch.strided:
                self._data += tensor.detach().tanh().abs_().nansum(dtype=torch.float64).item()

    def add_loss(self, loss: Tensor, weight: float) -> None:
        self.weight += weight
        self._loss += weight * loss.item()
        self._rounding += 32 * torch.finfo(loss.dtype).eps * weight * abs(loss.item())

    def has_loss_of(self, other: "PassTotals") -> bool:
        return abs(self._loss - other._loss) <= self._rounding

    def require_same(self, other: "PassTotals") -> None:
        same = self.batches == other.batches and math.isclose(self._data, other._data, rel_tol=1e-6)
        if not (same and self.has_loss_of(other)):
            raise O2Error(_CHANGED.format(self.mean, self.batches, other.mean, other.batches))


class LoaderTapes:
    """The `TapeSource` of a loader, with the model and the generators as they are at this moment.

    Making it takes one pass, which finds the batches' total weight. If `largest_piece` is a number,
    even an infinite one, batches are split to that many samples and to what fits a read's budget.

    If it `keeps` tapes, a read that finds them all makes no pass. Any other read runs the model on
    every batch, since the generators and buffers that a batch meets depend on those before it.
    """

    def __init__(
        self,
        loader: Iterable[Any],
        own_pass: OwnPass,
        budget: Budget,
        largest_piece: float | None = None,
        ranks: Ranks | None = None,
        keeps: bool = False,
    ) -> None:
        self._keeps, self._kept = keeps, KeptTapes()
        self.shelf = self._kept.shelf
        self._loader, self._largest_piece = loader, largest_piece
        self._own_pass, self._parameters = own_pass, own_pass.parameters()
        self._metered = budget.limit is not None
        self._piece_sizes: dict[Hashable, float] = {}
        self._snapshot = own_pass.snapshot(loader)
        self._weights = self._calibrate(ranks := ranks or Ranks())
        self._first = PassTotals()
        with self._pass(self._first, budget, PREPARATION, is_first=True) as pieces:
            for _, piece in pieces:
                self._add_loss(piece, self._first, budget)
                del piece
        self.tape_count = self._first.pieces
        self._total_weight = sum(ranks.gather("adding the weights", self._first.weight))
        if not self._total_weight:
            raise O2Error(
                "No sample of these batches counts in the loss: every target is ignored or has "
                "weight zero. Check the targets."
            )

    def tapes(self, budget: Budget, dry_run: DryRun) -> Tapes:
        """The kept tapes if those are all, and else the tapes of a pass."""
        if not self._kept.replace_a_pass(budget, dry_run):
            yield from self._tapes_of_a_pass(budget, dry_run)
            return
        count = len(self.shelf)
        for index, pair in enumerate(self._kept.tapes(dry_run)):
            with _batch_part(index, count):
                yield pair

    def _tapes_of_a_pass(self, budget: Budget, dry_run: DryRun) -> Tapes:
        """One pass, during which the model holds its earlier state."""
        divisor = self._total_weight if self._weights and self._weights.averages else 1
        totals, kept, index = PassTotals(), self._kept, 0
        kept.begin_pass()
        with self._pass(totals, budget, dry_run) as pieces:
            for key, piece in pieces:
                root, weight, graph_bytes = self._add_loss(piece, totals, budget)
                if root is None:
                    continue
                may_be_kept = self._keeps and index <= len(self.shelf)
                fingerprint = Fingerprint.of(key, piece, root.value) if may_be_kept else None
                del piece
                if not (tape := fingerprint and kept.find(index, fingerprint)):
                    budget.make_room(2 * graph_bytes)
                    tape = build_tape([root], self._parameters, key, graph_bytes)
                del root
                with torch.no_grad():
                    yield tape, weight / divisor
                if fingerprint:
                    kept.offer(index, tape, weight / divisor, fingerprint, budget, dry_run)
                del tape
                index += 1
        self._first.require_same(totals)
        kept.end_pass(index, is_split=totals.pieces > totals.batches)

    def is_random(self) -> bool:
        """Whether a pass draws random numbers."""
        with self._replaying():
            for batch in self._batches():
                self._own_pass.criterion(*self._own_pass.predict(batch))
            return self._snapshot.random.has_advanced()

    def _calibrate(self, ranks: Ranks) -> BatchWeights | None:
        """How to weight batches; `None` for a single one, which any criterion may reduce."""
        splits = self._largest_piece is not None
        with self._replaying():
            own = 0
            for _ in itertools.islice(self._loader, 2):
                interrupts.deliver()
                own += 1
        count = sum(ranks.gather("counting batches", 2 * own if splits else own))
        if not count:
            raise O2Error("hessian_over() got no batches. Check the loader, and its drop_last.")
        if count == 1:
            return None
        weights = BatchWeights(self._own_pass.criterion, self._parameters.values())
        size = splitting.SMALLEST if splits else math.inf
        with self._replaying():
            pieces = (piece for b in self._batches() for piece in splitting.pieces(b, size))
            reference = next(filter(weights.calibrate, map(self._own_pass.predict, pieces)), None)
            found = ranks.gather("calibrating", reference is not None)
            if not any(found):
                raise O2Error(
                    "No batch has a finite loss with a gradient, so none can be weighted. Check "
                    "for NaN and for ignored targets, or use a criterion from torch.nn."
                )
            if ranks.size > 1:
                # Weights are relative to a reference, so all ranks need the same one.
                first = found.index(True)
                offer = _detached(reference, torch.device("cpu")) if ranks.rank == first else None
                shared = ranks.gather("sharing a batch", offer)[first]
                weights.calibrate(_detached(shared, list(self._parameters.values())[-1].device))
        return weights

    @contextmanager
    def _pass(
        self, totals: PassTotals, budget: Budget, dry_run: DryRun, is_first: bool = False
    ) -> Iterator[Pieces]:
        """Go through the loader in the earlier state, and add each batch's data to `totals`."""

        count = operator.length_hint(self._loader) if is_first else self._first.batches

        def pieces() -> Pieces:
            for batch in self._batches():
                with _batch_part(totals.batches, count):
                    totals.add_data(batch)
                    size = self._piece_size(batch, budget, dry_run)
                    if is_first and totals.batches == 1 and size < splitting.count_samples(batch):
                        self._require_additive(splitting.some_of(batch, int(size)), budget)
                    for number, piece in enumerate(progress.track(splitting.pieces(batch, size))):
                        budget.latest.trim_heap()
                        totals.pieces += 1
                        yield (id(self), totals.batches, number), piece
                del batch, piece

        with self._replaying(), closing(pieces()) as each:
            yield each

    def _require_additive(self, piece: Batch, budget: Budget) -> None:
        """Raise unless the loss of `piece` is that of its thirds together.

        Samples may interact only in larger numbers, as at the capacity of an expert.
        """
        whole, parts = PassTotals(), PassTotals()
        self._add_loss(piece, whole, budget)
        size = max(splitting.count_samples(piece) // 3, splitting.SMALLEST)
        for part in splitting.pieces(piece, size):
            self._add_loss(part, parts, budget)
        if not whole.has_loss_of(parts):
            raise Unsplittable(
                "This batch cannot be split: the loss of a piece is not that of its parts, so its "
                "samples interact. Leave per_batch out, or raise the memory_budget."
            )

    def _add_loss(
        self, piece: Batch, totals: PassTotals, budget: Budget
    ) -> tuple[Root | None, float, int]:
        """Run `piece`, and add its loss to `totals`.

        It returns the loss unless its weight is zero, that weight, and the bytes of the pass.
        """
        root, own_pass = None, self._own_pass
        with budget.meter() if self._metered else nullcontext() as meter:
            pair = own_pass.predict(piece)
            if weight := self._weights(pair) if self._weights else 1:
                root = root_of(own_pass.loss(pair), own_pass.module, self._parameters)
                with internals.plain_tensors():
                    check_root(root, self._parameters)
        if root is not None:
            totals.add_loss(root.value, weight)
        return root, weight, meter.peak + self._snapshot_bytes if meter else 0

    @cached_property
    def _snapshot_bytes(self) -> int:
        """The size of the snapshot, and of the present values that it displaces."""
        return 2 * bytes_held([self._snapshot])

    def _piece_size(self, batch: Batch, budget: Budget, dry_run: DryRun) -> float:
        """The most samples of `batch` to take at once. It raises if too few fit the budget."""
        if self._largest_piece is None or not dry_run.may_split:
            return math.inf
        if not self._metered:
            return self._largest_piece

        def need(size: int) -> int:
            piece = splitting.some_of(batch, size)
            root, _, graph_bytes = self._add_loss(piece, PassTotals(), budget)
            if root is None:  # These samples are ignored, so there is no tape to measure.
                return 4 * graph_bytes
            budget.make_room(2 * graph_bytes)
            with torch.no_grad():
                tape = build_tape([root], self._parameters, None, graph_bytes)
                return budget.least(tape, dry_run)

        most = int(min(max(splitting.count_samples(batch), 1), self._largest_piece))
        key = dry_run.key, budget.spare, most, splitting.sample_bytes(batch)
        if key not in self._piece_sizes:
            size, least = splitting.largest_piece(need, most, budget.spare)
            budget.require(least, dry_run)
            self._piece_sizes[key] = size
        return self._piece_sizes[key]

    def _batches(self) -> Iterator[Batch]:
        return map(Batch.of_item, self._loader, itertools.repeat(self._own_pass.net))

    def _replaying(self) -> AbstractContextManager[None]:
        vars(self).pop("_snapshot_bytes", None)  # A pass may add modules to the snapshot.
        return self._own_pass.isolated(self._snapshot)


def _batch_part(index: int, count: int) -> AbstractContextManager[None]:
    """The share of the bar for one of `count` batches. A `count` of zero is unknown."""
    if count != 1:
        progress.note("batch", f"{index + 1}/{count or '?'}")
    return progress.part(1 / (count - index) if index < count else 0)


def _detached(pair: Any, device: torch.device) -> Any:
    """A copy on `device` without its graph, in which the same tensors require grad."""

    def detach(tensor: Tensor) -> Tensor:
        copy = tensor.detach().to(device, copy=True)
        if isinstance(tensor, torch.nn.Parameter):
            return torch.nn.Parameter(copy, tensor.requires_grad)
        return copy.requires_grad_(tensor.requires_grad)

    return replace(Tensor, detach, pair)
