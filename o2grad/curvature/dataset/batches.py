"""A loader and a model as they were at one moment, which give the same tapes on every pass."""

import inspect
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Sized
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from o2grad import internals
from o2grad.backprop.tape import Tape, check_root, exact_arithmetic
from o2grad.capture.graph import tensors_in
from o2grad.capture.loss import check_loss
from o2grad.capture.predictions import CriterionCall
from o2grad.capture.record import Root
from o2grad.capture.snapshot import Snapshot
from o2grad.curvature.budget import LOOK, Budget, Work
from o2grad.curvature.dataset import splitting
from o2grad.curvature.dataset.chance import Chance
from o2grad.curvature.dataset.probes import Criterion, Pair
from o2grad.curvature.dataset.totals import Totals
from o2grad.curvature.dataset.weights import Weights
from o2grad.curvature.operator import Action
from o2grad.curvature.progress import batch_bar
from o2grad.curvature.team import Team
from o2grad.errors import O2Error
from o2grad.linalg.meter import Meter, bytes_held


class Run(NamedTuple):
    """`forward` takes a batch's arguments and runs `net`, whose `parameters` the tapes follow."""

    net: nn.Module
    forward: Callable[..., Any]
    criterion: Criterion
    parameters: dict[str, Tensor]

    @property
    def devices(self) -> set[torch.device]:
        return {parameter.device for parameter in self.net.parameters()}


class Batches:
    """With a `largest` piece, even an infinite one, it splits batches to that and to the budget."""

    def __init__(
        self,
        loader: Iterable[Any],
        run: Run,
        budget: Budget,
        progress: bool | None,
        largest: float | None = None,
        team: Team | None = None,
    ) -> None:
        if any(map(nn.parameter.is_lazy, run.net.parameters())):
            raise O2Error("The model has lazy layers without a size. Run one forward pass first.")
        self._loader, self._progress, self._largest = loader, progress, largest
        self._net, self._forward, self._criterion, self._parameters = run
        self._metered = budget.limit is not None
        self._sizes: dict[Hashable, float] = {}
        self._device = next(iter(run.parameters.values())).device
        self._chance = Chance(loader, run.devices)
        self._snapshot = Snapshot()
        for module in run.net.modules():
            self._snapshot.add_module(module)
        with exact_arithmetic(self._device):
            self._weights = self._calibrate(team := team or Team())
            self._first = self._pass(None, budget, LOOK)
        self._total = sum(team.gather("adding the weights", self._first.weight))
        if not self._total:
            raise O2Error(
                "No sample of these batches counts in the loss: every target is ignored or has "
                "weight zero. Check the targets."
            )

    @property
    def is_random(self) -> bool:
        return self._chance.drawn

    def visit(self, action: Action, scale: float, budget: Budget, work: Work) -> None:
        unit = scale / self._total if self._weights and self._weights.averages else scale
        again = self._pass(lambda tape, weight: action(tape, unit * weight), budget, work)
        self._first.require_same(again)

    def _calibrate(self, team: Team) -> Weights | None:
        """`None` for a single batch, which is the whole set whatever the criterion."""
        with self._as_it_was():
            own = sum(1 for _ in itertools.islice(self._loader, 2))
        count = sum(team.gather("counting batches", own if self._largest is None else 2 * own))
        if not count:
            raise O2Error("hessian_over() got no batches. Check the loader, and its drop_last.")
        if count == 1:
            return None
        weights = Weights(self._criterion, self._parameters.values())
        size = math.inf if self._largest is None else splitting.SMALLEST
        with self._as_it_was():
            pieces = (p for b in self._loader for p in splitting.pieces(as_pair(b), size))
            reference = next(filter(weights.calibrate, map(self._run, pieces)), None)
            found = team.gather("calibrating", reference is not None)
            if not any(found):
                raise O2Error(
                    "No batch has a finite loss with a gradient, so none can be weighted. Check "
                    "for NaN and for ignored targets, or use a criterion from torch.nn."
                )
            if team.size > 1:
                # Weights are relative to a reference, so all ranks need the same one.
                first = found.index(True)
                offer = _moved(reference, torch.device("cpu")) if team.rank == first else None
                device = list(self._parameters.values())[-1].device
                weights.calibrate(_moved(team.gather("sharing a batch", offer)[first], device))
        return weights

    def _pass(self, action: Action | None, budget: Budget, work: Work) -> Totals:
        totals = Totals()
        length = operator.length_hint(self._loader) or None
        with self._as_it_was(), batch_bar(self._progress, length) as bar:
            for batch in map(as_pair, self._loader):
                totals.note(batch)
                pieces = splitting.pieces(batch, self._piece_size(batch, budget, work))
                for number, piece in enumerate(pieces):
                    budget.latest.settle()
                    self._take(piece, (id(self), totals.count, number), totals, action)
                del batch, pieces, piece
                bar.advance(1)
        return totals

    def _take(self, piece: Pair, key: Hashable, totals: Totals, action: Action | None) -> None:
        root, weight, count = self._loss(piece)
        if root:
            totals.add(root.value, weight)
            if action:
                tape = Tape([root], self._parameters, key, count)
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
                    check_root(root := Root.of(loss))
        # The snapshot, and the present values that it displaces.
        return root, weight, meter.peak + 2 * bytes_held([self._snapshot]) if meter else 0

    def _piece_size(self, batch: Pair, budget: Budget, work: Work) -> float:
        if self._largest is None or not self._metered:
            return self._largest or math.inf

        def need(size: int) -> int:
            root, _, count = self._loss(splitting.some_of(batch, size))
            if root is None:
                return 4 * count
            with torch.no_grad():
                return budget.least(Tape([root], self._parameters, None, count), work)

        most = int(min(max(splitting.count_samples(batch), 1), self._largest))
        key = work.key, budget.spare, most, splitting.sample_bytes(batch)
        if key not in self._sizes:
            size, least = splitting.largest_piece(need, most, budget.spare)
            budget.require(least, work)
            self._sizes[key] = size
        return self._sizes[key]

    def _run(self, batch: Pair) -> Pair:
        inputs, target = internals.tree_map(self._usable, batch, is_leaf=_is_packed)
        spread = type(inputs) is tuple or (type(inputs) is list and not _takes_one(self._net))
        output = self._forward(*(inputs if spread else [inputs]))
        # The last layer may sit on another device than the first.
        device = next((tensor.device for tensor in tensors_in(output)), self._device)
        return output, internals.tree_map(
            lambda t: t.to(device) if isinstance(t, Tensor) else t, target, is_leaf=_is_packed
        )

    def _usable(self, leaf: Any) -> Any:
        """A copy, since a net that works in place would change the data for the next pass."""
        movable = isinstance(leaf, Tensor) or _is_packed(leaf)
        return leaf.to(self._device, copy=True) if movable else leaf

    @contextmanager
    def _as_it_was(self) -> Iterator[None]:
        with self._snapshot.replaying(), self._chance.rewound(), torch.enable_grad():
            yield


def as_pair(batch: Any) -> Pair:
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        kind = type(batch).__name__
        found = f"a {kind} of {len(batch)}" if isinstance(batch, Sized) else f"a {kind}"
        raise O2Error(
            f"Each batch must be a pair (inputs, target), not {found}. Put several inputs in "
            "a tuple, and pass a single batch as [(inputs, target)]."
        )
    return batch[0], batch[1]


def check_loader(loader: Any) -> None:
    if isinstance(loader, Iterator):
        raise O2Error(
            "hessian_over() goes through the batches again for each read, but an iterator or a "
            "generator runs only once. Pass the DataLoader itself, or list(batches)."
        )
    if isinstance(loader, Tensor | str) or not isinstance(loader, Iterable):
        raise O2Error(
            f"hessian_over() needs batches of (inputs, target), not a {type(loader).__name__}. "
            "Pass a DataLoader, or a list of such pairs."
        )


def _moved(pair: Any, device: torch.device) -> Any:
    """A copy without its graph."""

    def move(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        copy = leaf.detach().to(device, copy=True)
        is_parameter = isinstance(leaf, nn.Parameter)
        return (nn.Parameter(copy) if is_parameter else copy).requires_grad_(leaf.requires_grad)

    return internals.tree_map(move, pair)


def _is_packed(value: Any) -> bool:
    """Its batch sizes must stay on the CPU."""
    return isinstance(value, nn.utils.rnn.PackedSequence)


def _takes_one(net: nn.Module) -> bool:
    """A DataLoader turns a tuple of inputs into a list, so the net's signature has to tell."""
    try:
        inspect.signature(net.forward).bind(None)
    except TypeError:
        return False
    return True
