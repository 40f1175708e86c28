"""Moving the tangents through one optimizer step."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from o2grad.curvature.hessian import Hessian
from o2grad.dynamics.cgd import Pruning
from o2grad.dynamics.estimators import Estimator, WholeMap
from o2grad.dynamics.ledger import GradientSources
from o2grad.dynamics.optimizers import THETA, TangentUpdate
from o2grad.dynamics.players import Players
from o2grad.tuning import tuning


class TangentProduct:
    """A Hessian times the estimator's present tangents, ready to be added to a matrix like them.

    For the whole map the Hessian is cast to float64. Rounding the tangents to float32 instead would
    drown the directions that have shrunk.
    """

    def __init__(self, hessian: Hessian, estimator: Estimator) -> None:
        self._theta = theta = estimator.blocks[THETA]
        layout, operator = hessian._layout, hessian._operator
        self._add: Callable[..., object]
        if not isinstance(estimator, WholeMap):
            self._add = partial(Tensor.add_, other=operator.times(theta.to(layout.dtype)))
        elif layout.size <= tuning.identity_product_size:
            units = torch.eye(layout.size, dtype=layout.dtype, device=layout.device)
            self._add = partial(Tensor.add_, other=operator.times(units).double() @ theta)
        else:
            factors = hessian._exact.factors
            basis = factors.basis.to(torch.float64)
            coordinates = factors.core.double() @ basis.project(theta)
            self._add = partial(basis.add_expanded, coordinates=coordinates)

    def add_to(self, out: Tensor, alpha: float = 1) -> Tensor:
        self._add(out, alpha=alpha)
        return out

    def dense(self) -> Tensor:
        return self.add_to(torch.zeros_like(self._theta))


class TangentStep:
    """The tangent map of one optimizer step. It is made before the step, and taken after it.

    `updates` has the `TangentUpdate` of each parameter that moves, by its number.
    """

    def __init__(
        self,
        players: Players,
        estimator: Estimator,
        sources: GradientSources,
        updates: dict[int, TangentUpdate],
    ) -> None:
        self._players, self._estimator, self._updates = players, estimator, updates
        self._gradient: TangentProduct | Tensor
        """The change of ``.grad`` along the tangents."""
        only = next(iter(sources)) if len(sources) == 1 else None
        if only and only.product is None and len(sources[only]) == len(players.parameters):
            self._gradient = TangentProduct(only.hessian, estimator)
            return
        self._gradient = torch.zeros_like(estimator.blocks[THETA])
        for backward, numbers in sources.items():
            if (product := backward.product) is None:
                product = TangentProduct(backward.hessian, estimator).dense()
            for span in (players.spans[number] for number in numbers):
                self._gradient[span] += product[span]

    def take(self, pruning: Pruning | None) -> None:
        """Move the tangents. `pruning` has the directions that `CGD` left out of this step."""
        gradient = self._gradient
        if isinstance(gradient, TangentProduct):
            # Plain SGD at one rate needs no matrix for the gradient's tangents.
            rates = {update.plain_rate for update in self._updates.values()}
            if pruning is None and len(rates) == 1 and (rate := rates.pop()) is not None:
                gradient.add_to(self._estimator.blocks[THETA], -rate)
                return
            gradient = gradient.dense()
        if pruning is not None:
            self._prune(gradient, pruning)
        for number, update in self._updates.items():
            rows = self._players.spans[number]
            update.move(partial(self._tangent, rows), gradient[rows])

    def _tangent(self, rows: slice, name: str) -> Tensor:
        return self._estimator.block(name)[rows]

    def _prune(self, gradient: Tensor, pruning: Pruning) -> None:
        """Remove the pruned directions from the gradient's tangents, in place."""
        players = self._players
        places = [players.spans[players.numbers[id(p)]] for p in pruning.parameters]
        part = torch.cat([gradient[place] for place in places])
        pruning.remove(part)
        parts = part.split([p.numel() for p in pruning.parameters])
        for place, values in zip(places, parts, strict=True):
            gradient[place] = values
