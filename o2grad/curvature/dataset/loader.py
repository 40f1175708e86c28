"""A loader and a model as they were at one moment, which give the same tapes on every pass."""

import itertools
import math
import operator
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from o2grad import internals
from o2grad.backprop.builder import build_tape, check_root
from o2grad.capture.forward import own_pass
from o2grad.capture.loss import check_loss
from o2grad.capture.predictions import CriterionCall
from o2grad.curvature.dataset import splitting
from o2grad.curvature.dataset.probes import Pair, Unsplittable
from o2grad.curvature.dataset.ranks import Ranks
from o2grad.curvature.dataset.weights import BatchWeights
from o2grad.curvature.operator import Action
from o2grad.curvature.own_pass import Run, as_pair, moved
from o2grad.curvature.progress import batch_bar
from o2grad.errors import O2Error
from o2grad.graph.walk import Root
from o2grad.memory.budget import PREPARATION, Budget, DryRun
from o2grad.memory.meter import Meter, bytes_held
from o2grad.state.containers import find
from o2grad.state.modes import exact_arithmetic
from o2grad.state.snapshot import Snapshot, preserved

_CHANGED = (
    "This pass over the batches gave other data or another loss than the first ({:.7g} from {:,} "
    "batches, then {:.7g} from {:,}), so they are not one fixed dataset. The loader may be used up "
    "or have randomness of its own, or the data or the model's code changed. Pass list(batches)."
)


class PassTotals:
    """What a pass must repeat. It does not depend on how independent samples are batched."""

    def __init__(self) -> None:
        self.count = 0
        self.weight = self._loss = self._rounding = self._data = 0.0

    @property
    def mean(self) -> float:
        return self._loss / self.weight if self.weight else math.nan

    def note(self, batch: Pair) -> None:
        """The loss alone may not show a change, as behind a last layer that is still zero."""
        self.count += 1
        for tensor in find(Tensor, batch):
            if tensor.is_floating_point() and tensor.layout == torch.strided:
                self._data += tensor.detach().tanh().abs_().nansum(dtype=torch.float64).item()

    def add(self, loss: Tensor, weight: float) -> None:
        self.weight += weight
        self._loss += weight * loss.item()
        self._rounding += 32 * torch.finfo(loss.dtype).eps * weight * abs(loss.item())

    def has_loss_of(self, other: "PassTotals") -> bool:
        return abs(self._loss - other._loss) <= self._rounding

    def require_same(self, other: "PassTotals") -> None:
        same = self.count == other.count and math.isclose(self._data, other._data, rel_tol=1e-6)
        if not (same and self.has_loss_of(other)):
            raise O2Error(_CHANGED.format(self.mean, self.count, other.mean, other.count))


class LoaderTapes:
    """With a `largest` piece, even an infinite one, it splits batches to that and to the budget."""

    def __init__(
        self,
        loader: Iterable[Any],
        run: Run,
        budget: Budget,
        progress: bool | None,
        largest: float | None = None,
        ranks: Ranks | None = None,
    ) -> None:
        self._loader, self._progress, self._largest = loader, progress, largest
        self._run, self._criterion, self._parameters = run, run.criterion, run.parameters
        self._metered = budget.limit is not None
        self._sizes: dict[Hashable, float] = {}
        self._snapshot = Snapshot.of(run.net, loader)
        with exact_arithmetic(next(run.net.parameters()).device):
            self._weights = self._calibrate(ranks := ranks or Ranks())
            self._first = self._pass(None, budget, PREPARATION)
        self._total = sum(ranks.gather("adding the weights", self._first.weight))
        if not self._total:
            raise O2Error(
                "No sample of these batches counts in the loss: every target is ignored or has "
                "weight zero. Check the targets."
            )

    def is_random(self) -> bool:
        with self._as_it_was():
            for batch in self._pairs():
                self._criterion(*self._run(batch))
            return self._snapshot.random.has_advanced()

    def visit(self, action: Action, scale: float, budget: Budget, dry_run: DryRun) -> None:
        unit = scale / self._total if self._weights and self._weights.averages else scale
        again = self._pass(lambda tape, weight: action(tape, unit * weight), budget, dry_run)
        self._first.require_same(again)

    def _calibrate(self, ranks: Ranks) -> BatchWeights | None:
        """`None` for a single batch, which is the whole set whatever the criterion."""
        with self._as_it_was():
            own = sum(1 for _ in itertools.islice(self._loader, 2))
        count = sum(ranks.gather("counting batches", own if self._largest is None else 2 * own))
        if not count:
            raise O2Error("hessian_over() got no batches. Check the loader, and its drop_last.")
        if count == 1:
            return None
        weights = BatchWeights(self._criterion, self._parameters.values())
        size = math.inf if self._largest is None else splitting.SMALLEST
        with self._as_it_was():
            pieces = (p for batch in self._pairs() for p in splitting.pieces(batch, size))
            reference = next(
                (pair for p in pieces if weights.calibrate(pair := self._run(p))), None
            )
            found = ranks.gather("calibrating", reference is not None)
            if not any(found):
                raise O2Error(
                    "No batch has a finite loss with a gradient, so none can be weighted. Check "
                    "for NaN and for ignored targets, or use a criterion from torch.nn."
                )
            if ranks.size > 1:
                # Weights are relative to a reference, so all ranks need the same one.
                first = found.index(True)
                offer = moved(reference, torch.device("cpu")) if ranks.rank == first else None
                device = list(self._parameters.values())[-1].device
                weights.calibrate(moved(ranks.gather("sharing a batch", offer)[first], device))
        return weights

    def _pass(self, action: Action | None, budget: Budget, dry_run: DryRun) -> PassTotals:
        totals = PassTotals()
        length = operator.length_hint(self._loader) or None
        with self._as_it_was(), batch_bar(self._progress, length) as bar:
            for batch in self._pairs():
                totals.note(batch)
                size = self._piece_size(batch, budget, dry_run)
                if not action and totals.count == 1 and size < splitting.count_samples(batch):
                    self._check_larger(splitting.some_of(batch, int(size)))
                pieces = splitting.pieces(batch, size)
                for number, piece in enumerate(pieces):
                    budget.latest.trim_heap()
                    self._take(piece, (id(self), totals.count, number), totals, action)
                del batch, pieces, piece
                bar.advance(1)
        return totals

    def _check_larger(self, piece: Pair) -> None:
        """Samples may interact only in larger numbers, as at an expert's capacity."""
        whole, parts = PassTotals(), PassTotals()
        self._take(piece, None, whole, None)
        size = max(splitting.count_samples(piece) // 3, splitting.SMALLEST)
        for part in splitting.pieces(piece, size):
            self._take(part, None, parts, None)
        if not whole.has_loss_of(parts):
            raise Unsplittable(
                "This batch cannot be split: the loss of a piece is not that of its parts, so its "
                "samples interact. Leave per_batch out, or raise the memory_budget."
            )

    def _take(self, piece: Pair, key: Hashable, totals: PassTotals, action: Action | None) -> None:
        root, weight, count = self._loss(piece)
        if root:
            totals.add(root.value, weight)
            if action:
                tape = build_tape([root], self._parameters, key, count)
                del root
                with torch.no_grad():
                    action(tape, weight)

    def _loss(self, piece: Pair) -> tuple[Root | None, float, int]:
        """The loss, unless its weight is zero; that weight; and the bytes that it took."""
        with Meter() if self._metered else nullcontext() as meter:
            pair = self._run(piece)
            root = None
            if weight := self._weights(pair) if self._weights else 1:
                call = CriterionCall(pair)
                check_loss(loss := self._criterion(*pair))
                with internals.plain_tensors():
                    call.mark(loss)
                    check_root(root := Root.of(loss), self._parameters)
        return root, weight, meter.peak + self._replay_bytes if meter else 0

    @cached_property
    def _replay_bytes(self) -> int:
        """The snapshot, and the present values that it displaces."""
        return 2 * bytes_held([self._snapshot])

    def _piece_size(self, batch: Pair, budget: Budget, dry_run: DryRun) -> float:
        if self._largest is None or not self._metered:
            return self._largest or math.inf

        def need(size: int) -> int:
            root, _, count = self._loss(splitting.some_of(batch, size))
            if root is None:
                return 4 * count
            with torch.no_grad():
                return budget.least(build_tape([root], self._parameters, None, count), dry_run)

        most = int(min(max(splitting.count_samples(batch), 1), self._largest))
        key = dry_run.key, budget.spare, most, splitting.sample_bytes(batch)
        if key not in self._sizes:
            size, least = splitting.largest_piece(need, most, budget.spare)
            budget.require(least, dry_run)
            self._sizes[key] = size
        return self._sizes[key]

    def _pairs(self) -> Iterator[Pair]:
        return map(partial(as_pair, net=self._run.net), self._loader)

    @contextmanager
    def _as_it_was(self) -> Iterator[None]:
        vars(self).pop("_replay_bytes", None)  # A pass may add modules to the snapshot.
        with (
            preserved(self._snapshot),
            own_pass(self._run.net),
            torch.enable_grad(),
        ):
            yield
