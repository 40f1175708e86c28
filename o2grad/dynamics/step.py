"""Moving tangents forward through one optimizer step, and cotangents back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from o2grad.curvature.hessian import Hessian
from o2grad.dynamics.cgd import Pruning
from o2grad.dynamics.clipping import ClipSlope
from o2grad.dynamics.players import Players
from o2grad.dynamics.updates import THETA, TangentUpdate
from o2grad.tuning import tuning


@dataclass
class Tangents:
    """Tangents, or cotangents, of all that one step of training hands to the next."""

    blocks: dict[str, Tensor]
    """P × columns in float64, for `THETA` and for each state of the optimizer."""
    is_whole: bool = False
    """Whether they stand for the whole map, whose directions differ in size by many digits."""
    products: dict[Hessian, Tensor] = field(default_factory=dict)
    """Those of the gradients that wait for a later player's step, by their loss's Hessian."""

    def block(self, name: str) -> Tensor:
        """The tangents of the state with this name, which start at zero."""
        if name not in self.blocks:
            self.blocks[name] = torch.zeros_like(self.blocks[THETA])
        return self.blocks[name]

    def rows(self, span: slice, name: str) -> Tensor:
        return self.block(name)[span]

    def keep_products(self, kept: set[Hessian]) -> None:
        self.products = {h: product for h, product in self.products.items() if h in kept}


class TangentProduct:
    """A Hessian times some columns, ready to be added to a matrix like them.

    For the whole map the Hessian is cast to float64. Rounding the tangents to float32 instead would
    drown the directions that have shrunk.
    """

    def __init__(self, hessian: Hessian, columns: Tensor, is_whole: bool = False) -> None:
        self._columns = columns
        layout, operator = hessian._layout, hessian._operator
        self._add: Callable[..., object]
        if not is_whole:
            self._add = partial(Tensor.add_, other=operator.times(columns.to(layout.dtype)))
        elif layout.size <= tuning.identity_product_size:
            units = torch.eye(layout.size, dtype=layout.dtype, device=layout.device)
            self._add = partial(Tensor.add_, other=operator.times(units).double() @ columns)
        else:
            factors = hessian._exact.factors
            basis = factors.basis.to(torch.float64)
            coordinates = factors.core.double() @ basis.project(columns)
            self._add = partial(basis.add_expanded, coordinates=coordinates)

    def add_to(self, out: Tensor, alpha: float = 1) -> Tensor:
        self._add(out, alpha=alpha)
        return out

    def dense(self) -> Tensor:
        return self.add_to(torch.zeros_like(self._columns))


@dataclass(eq=False)
class TangentStep:
    """The tangent map of one optimizer step. It owns its values, so it stays valid afterwards."""

    players: Players
    sources: dict[Hessian, list[int]]
    """The Hessian of each loss behind the step, with the parameters whose ``.grad`` has it."""
    clips: list[ClipSlope]
    updates: dict[int, TangentUpdate]
    """That of each parameter that moves, by its number."""
    put_aside: list[Hessian]
    """The losses that a later player may use, which need the tangents from before this step."""
    waiting: set[Hessian]
    """Those of the `sources` that this step or an earlier one has put aside."""
    pruning: Pruning | None = None
    """The directions that `CGD` left out. Like `kept`, it is known only after the step."""
    kept: set[Hessian] = field(default_factory=set)
    """The losses that have been put aside, and that a later step may still use."""

    def push(self, tangents: Tangents) -> None:
        """Move tangents from before the step to after it."""
        self.finish(tangents, self.begin(tangents))

    def begin(self, tangents: Tangents) -> TangentProduct | Tensor:
        """The change of the raw ``.grad``. This half of `push` may raise, and moves nothing."""
        theta, products = tangents.blocks[THETA], tangents.products
        times = partial(TangentProduct, columns=theta, is_whole=tangents.is_whole)
        products.update({hessian: times(hessian).dense() for hessian in self.put_aside})
        if (only := self._only_source()) is not None:
            return times(only)
        gradient = torch.zeros_like(theta)
        for hessian, numbers in self.sources.items():
            product = products[hessian] if hessian in self.waiting else times(hessian).dense()
            for span in (self.players.spans[number] for number in numbers):
                gradient[span] += product[span]
        return gradient

    def finish(self, tangents: Tangents, gradient: TangentProduct | Tensor) -> None:
        """The other half of `push`, given the result of `begin`."""
        tangents.keep_products(self.kept)
        if isinstance(gradient, TangentProduct):
            if (rate := self._plain_rate()) is not None:
                gradient.add_to(tangents.blocks[THETA], -rate)
                return
            gradient = gradient.dense()
        for clip in self.clips:
            clip.apply(gradient)
        self._prune(gradient)
        for number, update in self.updates.items():
            span = self.players.spans[number]
            update.push(partial(tangents.rows, span), gradient[span])

    def pull(self, cotangents: Tangents) -> None:
        """Move cotangents from after the step to before it, by the transpose of `push`."""
        theta, products = cotangents.blocks[THETA], cotangents.products
        only = self._only_source()
        if only is not None and (rate := self._plain_rate()) is not None:
            TangentProduct(only, theta).add_to(theta, -rate)
        else:
            gradient = self._pull_updates(cotangents)
            for hessian, numbers in self.sources.items():
                part = gradient if only is not None else self._within(numbers, gradient)
                if hessian in self.waiting:
                    products[hessian] = part.add_(products.get(hessian, 0))
                else:
                    TangentProduct(hessian, part).add_to(theta)
        for hessian in self.put_aside:
            if hessian in products:
                TangentProduct(hessian, products.pop(hessian)).add_to(theta)

    def _pull_updates(self, cotangents: Tangents) -> Tensor:
        """Pull through all but the Hessians, and return the cotangents of the raw gradient."""
        gradient = torch.zeros_like(cotangents.blocks[THETA])
        for number, update in self.updates.items():
            span = self.players.spans[number]
            update.pull(partial(cotangents.rows, span), gradient[span])
        self._prune(gradient)
        for clip in reversed(self.clips):
            clip.apply(gradient)
        return gradient

    def _within(self, numbers: list[int], columns: Tensor) -> Tensor:
        """A copy with zeros in the rows of all other parameters."""
        part = torch.zeros_like(columns)
        for span in (self.players.spans[number] for number in numbers):
            part[span] = columns[span]
        return part

    def _only_source(self) -> Hessian | None:
        """The Hessian whose product with the present tangents is all of the gradient's change."""
        if len(self.sources) != 1:
            return None
        ((hessian, numbers),) = self.sources.items()
        is_all = len(numbers) == len(self.players.parameters) and hessian not in self.waiting
        return hessian if is_all else None

    def _plain_rate(self) -> float | None:
        """The rate of plain SGD on all parameters, which needs no matrix for the gradient."""
        rates = {update.plain_rate for update in self.updates.values()}
        is_all = len(rates) == 1 and len(self.updates) == len(self.players.parameters)
        return rates.pop() if is_all and not self.clips and self.pruning is None else None

    def _prune(self, gradient: Tensor) -> None:
        """Remove the pruned directions from the gradient's tangents or cotangents, in place."""
        if (pruning := self.pruning) is None:
            return
        players = self.players
        places = [players.spans[players.numbers[id(p)]] for p in pruning.parameters]
        part = torch.cat([gradient[place] for place in places])
        pruning.remove(part)
        parts = part.split([p.numel() for p in pruning.parameters])
        for place, values in zip(places, parts, strict=True):
            gradient[place] = values
