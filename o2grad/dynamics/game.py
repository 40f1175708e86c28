"""The Jacobian of a game's stacked gradients."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor, nn

from o2grad import internals
from o2grad.blocks import sinks
from o2grad.curvature.hessian import Hessian
from o2grad.curvature.layout import Layout
from o2grad.curvature.operator import empty_block
from o2grad.dynamics.players import Players
from o2grad.errors import O2Error
from o2grad.graph.walk import Root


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
