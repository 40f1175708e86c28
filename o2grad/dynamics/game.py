"""The Jacobian of a game's stacked gradients."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from o2grad import internals
from o2grad.blocks import sinks
from o2grad.curvature import iterative
from o2grad.curvature.arguments import as_rows, finite, one_of, whole_number
from o2grad.curvature.hessian import Hessian
from o2grad.curvature.layout import Layout
from o2grad.curvature.operator import empty_block
from o2grad.dynamics.players import Players
from o2grad.errors import O2Error
from o2grad.graph.walk import Root

# For each end of the spectrum, ARPACK's name for it and what is largest there.
_ENDS: dict[str, tuple[str, Callable[[Tensor], Tensor]]] = {
    "magnitude": ("LM", torch.abs),
    "largest": ("LR", torch.real),
    "smallest": ("SR", lambda values: -values.real),
}


class GameJacobian:
    """The Jacobian of a game's stacked gradients, which `game_jacobian` returns.

    Block ``(i, j)`` is the derivative of player `i`'s gradient by player `j`'s parameters. It is
    not symmetric in general. Nothing is computed until it is read: ``jacobian @ v`` multiplies a
    vector or a P × k matrix without forming the Jacobian.
    """

    def __init__(self, layout: Layout, parts: list[tuple[Layout, Hessian]]) -> None:
        self._layout = layout
        self._parts = parts
        """For each player, its own rows and the Hessian of its loss by all parameters."""

    @property
    def shape(self) -> torch.Size:
        """``(P, P)``, where P counts the trainable entries of all players."""
        return self._parts[0][1].shape

    def __repr__(self) -> str:
        size = self._layout.size
        return f"GameJacobian({size} × {size}, {len(self._parts)} players, {self._layout.dtype})"

    def __matmul__(self, v: Tensor) -> Tensor:
        """The product with `v`, a vector of length P or a P × k matrix."""
        return torch.cat([(h @ v)[self._layout.span_of(rows)] for rows, h in self._parts])

    def __rmatmul__(self, v: Tensor) -> Tensor:
        """The product ``v J`` with `v`, a vector of length P or a k × P matrix."""
        rows, total = as_rows(v, self._layout.size, "v @ jacobian"), []
        for own, hessian in self._parts:
            span, masked = self._layout.span_of(own), torch.zeros_like(rows)
            masked[:, span] = rows[:, span]
            total.append(masked @ hessian)
        return torch.stack(total).sum(0).reshape(v.shape)

    def to_scipy(self) -> Any:
        """This matrix as a `scipy.sparse.linalg.LinearOperator`, which works on NumPy arrays."""
        return iterative.to_scipy(self.__matmul__, self._layout, lambda v: (v.t() @ self).t())

    def top(
        self,
        k: int,
        which: Literal["magnitude", "largest", "smallest"] = "magnitude",
        *,
        tol: float | None = None,
        max_steps: int = 1000,
        seed: int = 0,
    ) -> tuple[Tensor, Tensor]:
        """The `k` most extreme eigenpairs, by ARPACK's Arnoldi method, which needs only products.

        It may pass over a copy of a repeated eigenvalue.

        Args:
            k: How many.
            which: The largest in absolute value, or those with the largest or smallest real part.
            tol: The largest residual, relative to the size of each eigenvalue or of a typical one;
                by default 1e-5 in float32 and 1e-10 in float64.
            max_steps: The most restarts.
            seed: The seed of the start vector. The global generators are not used.

        Returns:
            The `k` complex eigenvalues, the most extreme first, and their P × k right eigenvectors.

        Raises:
            O2Error: If an argument is out of range, or if the search has not converged.
        """
        size = self._layout.size
        k = whole_number(k, "k", most=size)
        code, key = _ENDS[one_of(which, "which", _ENDS)]
        default = 1e-10 if self._layout.dtype == torch.float64 else 1e-5
        tol = default if tol is None else finite(tol, "tol", least=0)
        max_steps = whole_number(max_steps, "max_steps")
        start = np.random.default_rng(whole_number(seed, "seed", least=0)).normal(size=size)
        if 2 * k + 20 >= size:  # ARPACK's basis would span everything.
            values, vectors = torch.linalg.eig(self.to_dense())
        else:
            values, vectors = self._arnoldi(k, code, start, tol, max_steps)
        order = key(values).argsort(descending=True, stable=True)[:k]
        return values[order], vectors[:, order]

    def _arnoldi(
        self, k: int, code: str, start: Any, tol: float, max_steps: int
    ) -> tuple[Tensor, Tensor]:
        """At least `k` eigenpairs at the end that ARPACK names `code`, in any order."""
        # Imported late, because it adds a third of a second to `import o2grad`.
        from scipy.sparse.linalg import ArpackError, eigs

        # ARPACK searches the matrix's range, and so misses an eigenvalue of exactly 0. A shift
        # moves that away, and π keeps it from moving another one there.
        typical = float(np.linalg.norm(self.to_scipy() @ start) / np.linalg.norm(start))
        shift = 0.0 if code == "LM" and typical else (typical or 1) / math.pi
        shifted = iterative.to_scipy(lambda v: self @ v + shift * v, self._layout)
        try:
            # One more, since the last may be half of a conjugate pair.
            found = eigs(shifted, k + 1, which=code, v0=start, tol=tol, maxiter=max_steps)
        except ArpackError as error:
            raise O2Error(
                f"The search for {k} eigenvalues has failed: {error}. Raise max_steps or tol, "
                "or use eigvals()."
            ) from error
        values, vectors = (torch.from_numpy(each).to(self._layout.device) for each in found)
        return values - shift, vectors

    def to_dense(self) -> Tensor:
        """The P × P matrix.

        Raises:
            O2Error: If it would not fit in memory.
        """
        layout = self._layout
        matrix = empty_block(layout, layout, self._parts[0][1]._operator.pages).matrix
        for rows, hessian in self._parts:
            band = matrix[layout.span_of(rows)]
            hessian._operator.fill(sinks.Matrix(band, rows.offsets, layout.offsets, is_zero=False))
        return matrix

    def eigvals(self) -> Tensor:
        """All P eigenvalues, which are complex, by ascending real part.

        Raises:
            O2Error: If the dense matrix would not fit in memory.
        """
        values = torch.linalg.eigvals(self.to_dense())
        return values[values.real.argsort(stable=True)]


def game_jacobian(players: Iterable[tuple[nn.Module, Tensor]]) -> GameJacobian:
    """The Jacobian of the gradients that each model takes of its own loss, stacked in order.

    Args:
        players: A pair ``(model, loss)`` for each player. A model is any module. Its loss is read
            as by `O2Model.hessian`: before its backward, or after a watched one.

    Returns:
        A `GameJacobian`, whose rows follow the players and within each its trainable parameters.

    Raises:
        O2Error: If players share a parameter, a loss does not reach its own player, or a loss
            seems cut off from another player by ``detach()``, ``no_grad()`` or freezing.

    Example:
        >>> a, b = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)
        >>> value = (a.weight * b.weight).sum()
        >>> game_jacobian([(a, value), (b, -value)]).to_dense().int().tolist()
        [[0, 1], [-1, 0]]
    """
    pairs = list(players) if isinstance(players, Iterable) else []
    if not pairs or not all(map(_is_player, pairs)):
        raise O2Error(
            "game_jacobian needs a pair of a model and its loss for each player, as in "
            "[(G, loss_g), (D, loss_d)]. A loss is a tensor that requires grad."
        )
    joint = Players([model for model, _ in pairs])
    with internals.plain_tensors(), torch.inference_mode(False):
        roots = [Root.of(loss) for _, loss in pairs]
    graphs = [joint.dependencies_of([root]) for root in roots]
    for player, graph in enumerate(graphs):
        joint.check_nothing_hidden(graph)
        if player not in graph.players:
            raise O2Error(
                f"The loss of player {player} reaches none of that player's parameters. Pair "
                "each model with the loss that it descends, computed without detach()."
            )
    joint.check_coupled({player: graph.players for player, graph in enumerate(graphs)})
    layout, parts = joint.layout, []
    for player, root in enumerate(roots):
        own = tuple(entry for entry in layout.entries if joint.owners[entry.number] == player)
        parts.append((replace(layout, entries=own), joint.hessian([root])))
    return GameJacobian(layout, parts)


def _is_player(pair: object) -> bool:
    match pair:
        case (nn.Module(), Tensor(requires_grad=True)):
            return True
    return False
