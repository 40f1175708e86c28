"""Running parts of a graph without autograd's engine.

That engine would fire the user's hooks, and would go on from one wanted edge to reach another.
"""

import heapq
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from torch import Tensor

from o2grad import internals
from o2grad.errors import O2Error
from o2grad.graph.walk import LEAF, Edge, kind
from o2grad.internals import Node

Gradients = Sequence[Tensor | None]


class OnceDifferentiableError(O2Error):
    """Raised on reaching the gradient of a `Function` that has that decorator."""


def refusal_of(node: Node) -> RuntimeError:
    """What an ``Error`` node stands for. PyTorch leaves one where a derivative is missing."""
    try:
        node(*[None] * internals.output_count(node))
    except RuntimeError as error:
        if "once_differentiable" not in str(error):
            return NotImplementedError(str(error))
    return OnceDifferentiableError(once_differentiable())


def once_differentiable(function: type | None = None) -> str:
    """The cause and the remedy for a `Function` with that decorator."""
    cause = "Its backward is marked once_differentiable, so its curvature is unknown."
    if function is None or not _is_installed(function):
        return (
            f"{cause} Write the backward in differentiable PyTorch operations and remove that "
            "decorator."
        )
    package = function.__module__.partition(".")[0]
    return (
        f"{cause} It belongs to {package}. For the steps that you read, use a form that autograd "
        "can follow, such as odeint in place of odeint_adjoint, or freeze the parameters before it."
    )


def _is_installed(function: type) -> bool:
    """Whether a class comes from an installed package, which the user cannot edit."""
    path = getattr(sys.modules.get(function.__module__), "__file__", None) or ""
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)


def backward_through(
    node: Node, gradients: Gradients, *, dense: bool = True
) -> list[Tensor | None]:
    """The gradients that `node` hands on, in the shapes and dtypes of its inputs.

    Sparse ones are made dense if `dense`.
    """
    if kind(node) == "Error":
        raise refusal_of(node)
    results = zip(node.next_functions, internals.run_node(node, gradients), strict=True)
    return [
        None
        if edge[0] is None or result is None
        else internals.fit_gradient(result.to_dense() if dense else result, *edge)
        for edge, result in results
    ]


def backpropagate(
    starts: list[tuple[Edge, Tensor]],
    ends: Collection[Edge | None],
    *,
    dense: bool = True,
    running: Callable[[Node], AbstractContextManager[object]] = nullcontext,
    observe: Callable[[Node, Gradients, Gradients], None] | None = None,
) -> dict[Edge, Tensor]:
    """Send back the gradients in `starts`, and return those that reach `ends` and the leaves.

    `starts` is emptied, so that a graph which nothing else holds is freed on the way. Each node
    runs in the context that `running` gives for it, and `observe` then sees the gradients that
    entered and left it.
    """
    pending: dict[Edge, Tensor] = {}
    stops = set(ends)

    def deposit(pairs: Iterable[tuple[Edge, Tensor | None]]) -> None:
        for edge, gradient in pairs:
            if gradient is not None:
                pending[edge] = _sum(pending[edge], gradient) if edge in pending else gradient

    def follows(edge: Edge) -> bool:
        return edge[0] is not None and edge not in stops and kind(edge[0]) != LEAF

    deposit((edge, internals.fit_gradient(gradient, *edge)) for edge, gradient in starts)
    starts.clear()
    for node in latest_first([edge[0] for edge in pending if follows(edge)], follows):
        edges = [(node, number) for number in range(internals.output_count(node))]
        given = [None if edge in stops else pending.pop(edge, None) for edge in edges]
        if any(gradient is not None for gradient in given):
            with running(node):
                leaving = backward_through(node, given, dense=dense)
            if observe:
                observe(node, given, leaving)
            deposit(zip(node.next_functions, leaving, strict=True))
            del leaving
    return pending


def latest_first(roots: list[Node], follows: Callable[[Edge], bool]) -> Iterator[Node]:
    """The nodes that `roots` reach by the edges that it `follows`, in the engine's order.

    It keeps no reference to a node that it has yielded, so that the node can be freed.
    """
    users = _count_users(roots, follows)
    del roots
    ready = [_ranked(node) for node, count in users.items() if not count]
    heapq.heapify(ready)
    while ready:
        node = heapq.heappop(ready)[-1]
        del users[node]
        for child, _ in filter(follows, node.next_functions):
            users[child] -= 1
            if not users[child]:
                heapq.heappush(ready, _ranked(child))
        yield node


def _count_users(roots: list[Node], follows: Callable[[Edge], bool]) -> dict[Node, int]:
    users = dict.fromkeys(roots, 0)
    nodes = list(users)
    for node in nodes:
        for child, _ in filter(follows, node.next_functions):
            if child not in users:
                nodes.append(child)
            users[child] = users.get(child, 0) + 1
    return users


def _ranked(node: Node) -> tuple[int, int, Node]:
    return -internals.sequence_number(node), id(node), node


def _sum(first: Tensor, second: Tensor) -> Tensor:
    # PyTorch adds a sparse tensor to a dense one, but not the other way round.
    return second + first if first.is_sparse else first + second
