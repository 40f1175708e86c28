"""Which of an optimizer's parameters the rows of a curvature belong to.

Rows follow ``net.parameters()``, but an optimizer's groups may list the parameters in any order.
A `Hessian` knows its parameters. A matrix, a `Spectrum` or fixed directions do not, and for those
the order is taken from the nets that have been wrapped in an `O2Model`.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from o2grad.capture.record import wrapped_nets
from o2grad.curvature.hessian import Hessian
from o2grad.errors import O2Error

NetOrder = tuple[int, dict[str, Tensor]]
"""How many trainable parameters a net has beyond an optimizer's; then those that it shares with
the optimizer, by name and in the net's order. It is plain data, since optimizers get pickled."""


class RowOrder:
    """The orders in which wrapped nets have the parameters in an optimizer's `groups`.

    `known` has the orders of an earlier look, by the id of their net. Those of living nets are
    brought up to date, and the others are kept, so deleting a net or a model changes nothing.
    """

    def __init__(
        self, groups: list[dict[str, Any]], known: dict[int, NetOrder] | None = None
    ) -> None:
        self._groups = [[p for p in group["params"] if p.requires_grad] for group in groups]
        self.trainable = [p for group in self._groups for p in group]
        """In the order of the groups."""
        self._ids = set(map(id, self.trainable))
        self.known = (known or {}) | _look_up({id(p) for group in groups for p in group["params"]})

    def parameters(self) -> list[Tensor]:
        """The trainable parameters, in the order of the rows of a curvature that names none."""
        orders = [
            (extra, [p for p in named.values() if p.requires_grad])
            for extra, named in self.known.values()
            if self._has_all(named.values())
        ]
        if orders:
            return _closest(orders)
        if sum(map(bool, self._groups)) > 1:
            raise O2Error(
                "No net in an O2Model has all the parameters of this optimizer's groups, so their "
                "order in the rows is unknown. Wrap a net that has them all, as in O2Model(net), "
                "or pass one group in the order of the rows."
            )
        return self.trainable

    def match(self, hessian: Hessian) -> tuple[Hessian, list[Tensor]]:
        """The part of `hessian` that is by trainable parameters, and those in its rows' order."""
        entries = hessian._layout.entries
        rows: Sequence[Tensor | None] = hessian._layout.parameters
        if self._ids.isdisjoint(map(id, rows)):
            rows = self._counterparts(hessian)
        own = {
            entry.name: p
            for entry, p in zip(entries, rows, strict=True)
            if p is not None and id(p) in self._ids
        }
        return hessian if len(own) == len(entries) else hessian.restrict(*own), list(own.values())

    def _counterparts(self, hessian: Hessian) -> Sequence[Tensor | None]:
        """For the Hessian of a copy of the net, the optimizer's parameter for each of its own."""
        entries, orders = hessian._layout.entries, []
        for extra, named in self.known.values():
            rows = [named.get(entry.name) for entry in entries]
            pairs = [(entry, p) for entry, p in zip(entries, rows, strict=True) if p is not None]
            # Either side may cover only a part of the net, but then that part must be whole.
            nested = len(pairs) == len(entries) or self._has_all(p for _, p in pairs)
            shaped_alike = all(entry.shape == p.shape for entry, p in pairs)
            if nested and shaped_alike and not self._ids.isdisjoint(map(id, rows)):
                orders.append((extra, rows))
        if orders:
            return _closest(orders)
        shapes = [entry.shape for entry in entries]
        if Counter(shapes) == Counter(p.shape for p in self.trainable):
            parameters = self.parameters()
            if shapes == [p.shape for p in parameters]:
                return parameters
        raise O2Error(
            f"{hessian} is not by this optimizer's parameters. Take it from the O2Model that has "
            "them."
        )

    def _has_all(self, parameters: Iterable[Tensor]) -> bool:
        return self._ids.issubset(map(id, parameters))


def _look_up(ids: set[int]) -> dict[int, NetOrder]:
    """The order of each wrapped net that has any of the parameters with these `ids`."""
    orders: dict[int, NetOrder] = {}
    for net in list(wrapped_nets):
        named: dict[str, Tensor] = dict(net.named_parameters())
        if shared := {name: p for name, p in named.items() if id(p) in ids}:
            extra = sum(p.requires_grad and id(p) not in ids for p in named.values())
            orders[id(net)] = extra, shared
    return orders


def _closest(orders: Sequence[tuple[int, list[Any]]]) -> list[Any]:
    """The order of the nets with the fewest extra parameters, on which those nets must agree."""
    fewest = min(extra for extra, _ in orders)
    closest = {tuple(map(id, order)): order for extra, order in orders if extra == fewest}
    if len(closest) > 1:
        raise O2Error(
            "Several wrapped nets have this optimizer's parameters, in different orders, so it is "
            "unknown which order the rows follow. Pass model.hessian() itself, or register the "
            "shared layers in one order in each net."
        )
    return closest.popitem()[1]
