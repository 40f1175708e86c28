"""A loader as a source of tapes, which runs the batches again whose tapes it cannot keep."""

import itertools
import math
import operator
import warnings
from collections.abc import Generator, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from o2grad import internals
from o2grad.backprop.builder import build_tape, check_root
from o2grad.backprop.tape import Tape
from o2grad.curvature.batch import Batch, Pair
from o2grad.curvature.dataset import splitting, trials
from o2grad.curvature.dataset.items import ItemReader
from o2grad.curvature.dataset.kept import Fingerprint, KeptTapes
from o2grad.curvature.dataset.probes import FAILURES, Unsplittable, map_tensors
from o2grad.curvature.dataset.ranks import Ranks
from o2grad.curvature.dataset.time_major import refuse_time_major
from o2grad.curvature.dataset.totals import USED_UP, PassTotals
from o2grad.curvature.dataset.weights import BatchWeights, OwnLossWeights
from o2grad.curvature.operator import Tapes
from o2grad.curvature.own_loss import own_loss
from o2grad.curvature.own_pass import OwnPass, root_of
from o2grad.errors import DivergedError, O2Error
from o2grad.graph.walk import Root
from o2grad.memory.budget import PREPARATION, Budget, DryRun
from o2grad.memory.meter import bytes_held
from o2grad.state import interrupts
from o2grad.state.loaders import LoaderState
from o2grad.timing import progress

Pieces = Generator[tuple[Hashable, Batch], None, None]
"""The pieces of all batches, each after a key that is the same in every pass."""

# The most bytes of outputs and targets on which a criterion is tried at once.
_JOINED_BYTES = 2**25
# What a net or a criterion raises on arguments that were not meant for it.
_MISREADINGS = (*FAILURES, TypeError, AttributeError, KeyError)


class LoaderTapes:
    """The `TapeSource` of a loader, with the model and the generators as they are at this moment.

    Making it takes one pass, which finds the batches' total weight. If `largest_piece` is a number,
    even an infinite one, batches are split to that many samples and to what fits a read's budget.
    Each split is tried first. A batch that fails stays whole, or is refused under a finite number.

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
        self.keeps, self._kept = keeps, KeptTapes()
        self.shelf, self.omits_samples = self._kept.shelf, False
        self._loader_state, self._largest_piece = LoaderState(loader), largest_piece
        self._loader = self._loader_state.loader
        self._own_pass, self._parameters = own_pass, own_pass.parameters()
        self._metered = budget.limit is not None
        self._must_split = largest_piece is not None and largest_piece < math.inf
        self._piece_sizes: dict[Hashable, tuple[int, int]] = {}
        self._obstacles: dict[tuple[int, int], str | None] = {}
        """Why a batch cannot be cut into pieces of a size, by its number and that size."""
        self._snapshot = own_pass.snapshot(loader)
        self._reader = ItemReader(own_pass.net, own_pass.criterion)
        self._latest = 0, 0
        """The number of the batch that the loader yielded last, and how many samples it has."""
        with self._explaining_failures():
            self._weights = self._calibrate(budget, ranks := ranks or Ranks())
            if largest_piece is not None and (obstacle := self._first_obstacle(budget)):
                if self._must_split:
                    raise Unsplittable(obstacle)
                self._largest_piece = None
            self._first_pass(budget, observes=True)
            with self._replaying():  # The last check runs the criterion.
                losses_changed = self._weights and self._weights.finish(ranks)
            if losses_changed:
                self._first_pass(budget, observes=False)
        self.tape_count = self._first.pieces
        self._total_weight = sum(ranks.gather("adding the weights", self._first.weight))
        if not self._total_weight:
            raise O2Error(
                "No sample of these batches counts in the loss: every target is ignored or has "
                "weight zero. Check the targets."
            )

    @property
    def loss(self) -> float:
        """The loss of this rank's batches, as if they were one."""
        averages = self._weights and self._weights.averages
        return self._first.mean * (1 if averages else self._first.weight)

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
                    self.omits_samples = True
                    continue
                may_be_kept = self.keeps and index <= len(self.shelf)
                fingerprint = Fingerprint.of(key, piece, root.value) if may_be_kept else None
                del piece
                if not (tape := fingerprint and kept.find(index, fingerprint)):
                    budget.make_room(2 * graph_bytes)
                    tape = build_tape([root], self._parameters, key, graph_bytes)
                    if self._weights:
                        tape = replace(tape, averages=self._weights.takes_means)
                del root
                with torch.no_grad():
                    yield tape, weight / divisor
                if fingerprint:
                    kept.offer(index, tape, weight / divisor, fingerprint, budget, dry_run)
                del tape
                index += 1
        self._first.require_same(totals)
        kept.end_pass(index, is_split=totals.pieces > totals.batches)

    def _first_pass(self, budget: Budget, observes: bool) -> None:
        """Find the totals that each read's pass must repeat. The weights may observe the data."""
        self._first = totals = PassTotals()
        with self._pass(totals, budget, PREPARATION, is_first=True) as pieces:
            for _, piece in pieces:
                self._add_loss(piece, totals, budget, observes)
                del piece
        if totals.batches < self._first_count:
            raise O2Error(f"A second pass over the batches ended early. {USED_UP}")
        if observes and totals.batches < (length := operator.length_hint(self._loader)):
            warnings.warn(
                f"The loader has a length of {length:,}, but gave {totals.batches:,} batches, so "
                "this Hessian is of those alone. If it resumes an epoch, pass a new loader.",
                stacklevel=7,
            )

    def _calibrate(self, budget: Budget, ranks: Ranks) -> BatchWeights | OwnLossWeights | None:
        """How to weight batches; `None` for a single one, which any criterion may reduce."""
        criterion, splits = self._own_pass.criterion, self._largest_piece is not None
        with self._replaying():
            own = 0
            for item in itertools.islice(self._loader, 2):
                interrupts.deliver()
                if not own:
                    self._settle_reading(item)
                del item
                own += 1
        self._first_count = own
        count = sum(ranks.gather("counting batches", 2 * own if splits else own))
        if not count:
            raise O2Error("hessian_over() got no batches. Check the loader, and its drop_last.")
        if count == 1:
            return None
        room = min(_JOINED_BYTES / (16 if budget.frugal else 1), budget.spare / 64)
        weights: BatchWeights | OwnLossWeights = OwnLossWeights()
        if criterion is not own_loss:
            weights = BatchWeights(criterion, self._parameters.values(), room)
        with self._replaying():
            usable = (found for found in self._predictions() if weights.calibrate(found[1]))
            piece, reference = next(usable, (None, None))
            if piece:
                rows = [0] * (3 if splitting.count_samples(piece) == 2 else 2)
                weights.check_on(lambda: self._own_pass.predict(splitting.take(piece, rows)))
            if piece and reference and criterion is not own_loss:
                refuse_time_major(piece, reference, criterion, weights.averages, self._evaluate)
            found = ranks.gather("calibrating", reference is not None)
            if not any(found):
                raise DivergedError(
                    "No batch has a finite loss with a gradient, so none can be weighted. Check "
                    "for NaN and for ignored targets, or use a criterion from torch.nn."
                )
            if ranks.size > 1:
                # Weights are relative to a reference, so all ranks need the same one.
                first = found.index(True)
                offer = _detached(reference, torch.device("cpu")) if ranks.rank == first else None
                shared = ranks.gather("sharing a batch", offer)[first]
                shared = _detached(shared, list(self._parameters.values())[-1].device)
                weights.calibrate(shared)
                if isinstance(weights, BatchWeights) and ranks.rank != first:
                    weights.observe(*weights.weigh(shared))  # So the shards are compared too.
        return weights

    def _evaluate(self, batch: Batch) -> Pair:
        """The criterion's arguments in evaluation mode. It leaves no trace."""
        with self._own_pass.isolated():
            self._own_pass.net.eval()
            return self._own_pass.predict(batch)

    def _settle_reading(self, item: Any) -> None:
        """Where an item can be read in two ways, take the second if only that one runs."""

        def runs() -> bool:
            batch = self._reader(item)
            if self._largest_piece is not None:
                batch = splitting.some_of(batch, splitting.SMALLEST)
            try:
                with self._own_pass.isolated():
                    self._own_pass.loss(self._own_pass.predict(batch))
            except _MISREADINGS:
                return False
            return True

        if self._reader.has_second_reading(item) and not runs():
            self._reader.takes_second = True
            self._reader.takes_second = runs()

    def _predictions(self) -> Iterator[tuple[Batch, Pair]]:
        """Each batch with the criterion's arguments; in small pieces, if a whole may not fit."""
        size = math.inf if self._largest_piece is None else splitting.SMALLEST
        for batch in self._batches():
            try:
                for piece in splitting.pieces(batch, size):
                    yield piece, self._own_pass.predict(piece)
            except FAILURES as error:
                if splitting.count_samples(batch) <= size:
                    raise
                if self._must_split:
                    raise Unsplittable(trials.failure(error)) from error
                yield batch, self._own_pass.predict(batch)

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
                    size = self._piece_size(batch, totals.batches, budget, dry_run)
                    for number, piece in enumerate(progress.track(splitting.pieces(batch, size))):
                        budget.latest.trim_heap()
                        totals.pieces += 1
                        yield (id(self), totals.batches, number), piece
                del batch, piece

        with self._replaying(), closing(pieces()) as each:
            yield each

    def _first_obstacle(self, budget: Budget) -> str | None:
        """Why no batch can be split, judged by a few samples of the first."""
        with self._replaying():
            if (batch := next(self._batches(), None)) is None:
                return None
            if splitting.count_samples(batch) <= 1:
                return "its first batch has one sample"
            random = self._snapshot.random.now()
            obstacle = self._tester(budget).in_the_net(batch)
            is_random = random.has_advanced()
        return "the model draws random numbers, as dropout does" if is_random else obstacle

    def _tester(self, budget: Budget) -> trials.SplitTester:
        return trials.SplitTester(lambda b: self._tape(b, budget)[:2], [*self._parameters.values()])

    def _tape(self, piece: Batch, budget: Budget) -> tuple[Tape | None, float, int]:
        """The results of `_add_loss`, with a tape for the loss, of a piece that is only tried."""
        root, weight, graph_bytes = self._add_loss(piece, PassTotals(), budget)
        if root is None:
            return None, weight, graph_bytes
        budget.make_room(2 * graph_bytes)
        with torch.no_grad():
            return build_tape([root], self._parameters, None, graph_bytes), weight, graph_bytes

    def _add_loss(
        self, piece: Batch, totals: PassTotals, budget: Budget, observes: bool = False
    ) -> tuple[Root | None, float, int]:
        """Run `piece`, and add its loss to `totals`.

        It returns the loss unless its weight is zero, that weight, and the bytes of the pass.
        """
        root, own_pass = None, self._own_pass
        with budget.meter() if self._metered else nullcontext() as meter:
            given = own_pass.predict(piece)
            pair, weight = self._weights.weigh(given) if self._weights else (given, 1)
            if observes and self._weights:
                self._weights.observe(given, weight)
            if weight:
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

    def _piece_size(self, batch: Batch, number: int, budget: Budget, dry_run: DryRun) -> float:
        """The most samples of the batch `number` to take at once, after trying the cuts."""
        if self._largest_piece is None or not dry_run.may_split:
            return math.inf
        count = splitting.count_samples(batch)
        size, least, obstacle = int(min(max(count, 1), self._largest_piece)), 0, None
        try:
            if self._metered:
                size, least = self._fitting_size(batch, size, budget, dry_run)
        except FAILURES as error:
            obstacle = trials.failure(error)
        if size < count and not obstacle:
            if (number, size) not in self._obstacles:
                is_new_size = all(size != tried for _, tried in self._obstacles)
                found = self._tester(budget).at_the_cuts(batch, size, whole_piece=is_new_size)
                self._obstacles[number, size] = found
            obstacle = self._obstacles[number, size]
        if obstacle and self._must_split:
            raise Unsplittable(obstacle)
        if obstacle:
            return math.inf  # If it does not fit, the read names the budget that would do.
        budget.require(least, dry_run)
        return size

    def _fitting_size(
        self, batch: Batch, most: int, budget: Budget, dry_run: DryRun
    ) -> tuple[int, int]:
        """The number of samples, up to `most`, that suits the budget, and the bytes they need."""

        def need(size: int) -> int:
            tape, _, graph_bytes = self._tape(splitting.some_of(batch, size), budget)
            if tape is None:  # These samples are ignored, so there is no tape to measure.
                return 4 * graph_bytes
            with torch.no_grad():
                return budget.least(tape, dry_run)

        key = dry_run.key, budget.spare, most, splitting.sample_bytes(batch)
        if key not in self._piece_sizes:
            self._piece_sizes[key] = splitting.largest_piece(need, most, budget.spare)
        return self._piece_sizes[key]

    def _batches(self) -> Iterator[Batch]:
        for number, item in enumerate(self._loader, 1):
            batch = self._reader(item)
            self._latest = number, splitting.count_samples(batch)
            yield batch
            del item, batch

    @contextmanager
    def _replaying(self) -> Iterator[None]:
        vars(self).pop("_snapshot_bytes", None)  # A pass may add modules to the snapshot.
        with self._own_pass.isolated(self._snapshot), self._loader_state.rewound():
            yield

    @contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        """Add the likely cause to an error of the user's code, where the batch suggests one."""
        try:
            yield
        except O2Error:
            raise
        except _MISREADINGS as error:
            (number, samples), cause = self._latest, str(error).rstrip(".")
            if number > 1 and samples == 1:
                raise O2Error(
                    f"Batch {number:,} has a single sample, and fails with: {cause}. Leave it out "
                    "with drop_last=True, or choose another batch size. BatchNorm takes a single "
                    "sample after net.eval(), and squeeze(-1) keeps the axis that squeeze() drops."
                ) from error
            if reading := self._reader.reading:
                raise O2Error(
                    f"Batch {number:,} fails with: {cause}. It was read with {reading}. If that "
                    f"is not what it holds, say so by its form. {self._reader.remedy}"
                ) from error
            raise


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

    return map_tensors(detach, pair)
