"""Tensors of a graph that a read takes for its parameters, as `O2Model.hessian` does with `by`."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from o2grad.errors import O2Error
from o2grad.graph.walk import Edge, edge_of, output_edge, placeholder


def checked_tensors(by: Any) -> dict[str, Tensor]:
    """A copy of the user's `by`. It raises unless that names distinct tensors that require grad."""
    if not isinstance(by, Mapping) or not by:
        found = "an empty one" if isinstance(by, Mapping) else f"a {type(by).__name__}"
        raise O2Error(f"`by` is a mapping from names to tensors, not {found}. Pass by={{'x': x}}.")
    names: dict[Edge, str] = {}
    for name, tensor in by.items():
        if not isinstance(name, str) or not name:
            raise O2Error(f"The keys of `by` name its tensors. Use a word instead of {name!r}.")
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or tensor.is_nested:
            raise O2Error(f"by[{name!r}] is not a dense tensor. Pass one for each name.")
        if not tensor.is_floating_point():
            raise O2Error(
                f"by[{name!r}] is {tensor.dtype}, but a Hessian is by real numbers. For tokens, "
                "pass their embeddings; for a complex tensor, the real one that it is made from."
            )
        if not tensor.requires_grad:
            raise O2Error(
                f"by[{name!r}] does not require grad, so the graph does not have it. Call "
                "requires_grad_() on it, or on the net's input, before the forward pass."
            )
        with torch.inference_mode(False):
            first = names.setdefault(edge_of(tensor), name)
        if first != name:
            raise O2Error(f"by[{first!r}] and by[{name!r}] are the same tensor. Pass it once.")
    return dict(by)


def not_in_graph(name: str) -> O2Error:
    """The error for a chosen tensor that the loss does not depend on."""
    return O2Error(
        f"The loss does not depend on by[{name!r}]. Pass the very tensor that the forward pass of "
        "this loss used: it must have required grad then, and not be a copy, a view or a slice "
        "made afterwards, nor have been changed in place since."
    )


class StandIn:
    """A leaf that takes the place of a computed tensor, at its `edge`.

    The loss reads `summed` instead: the leaf plus the tensor as computed, whose edge is `through`.
    So a change of the leaf adds to any change that reaches the tensor from before it.
    """

    def __init__(self, tensor: Tensor) -> None:
        self.edge = output_edge(tensor)
        with torch.inference_mode(False), torch.enable_grad():
            self.leaf, self._other = (placeholder(self.edge).requires_grad_() for _ in range(2))
            self.alone, self.through = edge_of(self.leaf), edge_of(self._other)
            self.summed = edge_of(self.leaf + self._other)


def lies_between(edges: Iterable[Edge], ends: Iterable[Edge | None], chosen: set[Edge]) -> bool:
    """Whether a way back from `edges` meets a `chosen` edge before it meets one of the `ends`."""
    seen = set(ends)
    queue = list(edges)
    for edge in queue:
        if edge[0] is not None and edge not in seen:
            if edge in chosen:
                return True
            seen.add(edge)
            queue += edge[0].next_functions
    return False
