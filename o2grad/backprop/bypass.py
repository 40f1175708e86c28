"""Refusing a graph whose parameters get gradients that it does not describe."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge
from torch.overrides import TorchFunctionMode

from o2grad import internals
from o2grad.capture.opaque import sketch
from o2grad.capture.produced import ProducedGradients
from o2grad.errors import O2Error
from o2grad.graph.engine import backpropagate, backward_through
from o2grad.graph.walk import LEAF, Edge, edge_of, forward_order, kind, placeholder
from o2grad.internals import Node
from o2grad.state.containers import find

Running = Callable[[Node], AbstractContextManager[None]]
"""Provides the state in which a node can be run again."""

_OUTSIDE = (
    "gets a gradient outside the loss's graph, from a nested backward() or a write to .grad, as in "
    "a reversible block. For the steps that you read, call that block plainly or under a "
    "checkpoint with use_reentrant=False."
)
WITHOUT_THE_HOOK = (
    "so the loss's Hessian is not the derivative of that gradient. For the steps that you read, "
    "leave the hook out; in an equilibrium layer, keep the solver's iterations in the graph "
    "instead. Hooks on parameters may stay."
)
_HOOKED = "A gradient hook changed what backward() gave {}, " + WITHOUT_THE_HOOK


class BypassError(O2Error):
    """A backward was stopped before it changed the ``.grad`` of some `leaves`."""

    def __init__(self, leaves: Sequence[Tensor] = ()) -> None:
        super().__init__(f"In its backward, a parameter {_OUTSIDE}")
        self.leaves = leaves


class GradGuard(TorchFunctionMode):
    """Stops a custom `Function`'s backward, when a read runs it, before it reaches any ``.grad``.

    It guards all instances of `nn.Parameter`, and the tensors with these `ids`.
    """

    def __init__(self, ids: Iterable[int]) -> None:
        super().__init__()
        self._ids = set(ids)
        self._copies: list[tuple[Tensor, Tensor]] = []
        """Each leaf whose ``.grad`` was asked for, with the copy that was given out."""

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        written = [leaf for leaf, copy in self._copies if not _are_same(leaf.grad, copy)]
        if written and error[0] is None:
            raise BypassError(written)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, leaves = kwargs or {}, []
        if func in (Tensor.backward, torch.autograd.backward):
            inputs = kwargs.get("inputs")
            leaves = list(find(Tensor, inputs)) if inputs else _leaves_behind(args[0])
        elif getattr(func, "__self__", None) is Tensor.grad:
            leaves = [args[0]]
        if not (
            guarded := [t for t in leaves if isinstance(t, nn.Parameter) or id(t) in self._ids]
        ):
            return func(*args, **kwargs)
        if getattr(func, "__name__", "") != "__get__":
            raise BypassError(guarded)
        if (gradient := func(*args)) is None:
            return None
        self._copies.append((args[0], gradient.clone()))
        return self._copies[-1][1]


def holds_layer(node: Node) -> bool:
    """Whether a custom `Function` keeps a module or a parameter on its ``ctx``."""
    return bool(find((nn.Module, nn.Parameter), vars(node)))


def refuse_hidden_uses(nodes: Iterable[Node], names: Mapping[int, str], running: Running) -> None:
    """Try custom `Function`s that seem to have no parameter behind them, under the guard.

    `names` has those of the read's parameters, by their `id`.
    """
    for node in nodes:
        gradients = [placeholder((node, n)) + 1 for n in range(internals.output_count(node))]
        hit: Sequence[Tensor] = ()
        try:
            with running(node):
                backward_through(node, gradients)
        except O2Error as error:  # The read does not need this node, so it may fail otherwise.
            hit = error.__cause__.leaves if isinstance(error.__cause__, BypassError) else ()
        if name := next((names[id(leaf)] for leaf in hit if id(leaf) in names), None):
            function = kind(node).removesuffix("Backward")
            raise O2Error(f"In the Function {function}, the parameter {name!r} {_OUTSIDE}")


def compare_with_training(
    produced: ProducedGradients, names: Mapping[int, str], ends: set[Edge] | None, running: Running
) -> None:
    """Raise unless the graph without hooks gives the gradients that its watched backward gave.

    `names` has those of the read's parameters by their `id`. The backward is repeated as far as
    `ends`. Without those it is repeated in full, and every leaf counts.
    """
    if name := next((name for key, name in names.items() if key in produced.nested), None):
        raise O2Error(f"The parameter {name!r} {_OUTSIDE}")
    if not produced.sketches:
        return
    # The same kernels as in training, so that their rounding cannot pass for a hook.
    starts: list[tuple[Edge, Tensor]] = [
        (root.edge[:2], torch.ones_like(root.value) if root.weight is None else root.weight)
        for root in produced.roots
    ]
    reached = backpropagate(starts, ends or (), running=running)
    gradients = {id(node.variable): g for (node, _), g in reached.items() if kind(node) == LEAF}
    largest = max((gradient.norm().item() for gradient in gradients.values()), default=0)
    epsilon = produced.epsilon
    for key, gradient in reversed(gradients.items()):
        then, now = produced.sketches.get(key), sketch(gradient)
        if then is None or now is None or not (ends is None or key in names):
            continue
        if (now - then.to(now)).norm() > epsilon**0.5 * gradient.norm() + 100 * epsilon * largest:
            raise O2Error(_HOOKED.format(repr(names[key]) if key in names else "the leaves"))


def _are_same(gradient: Tensor | None, copy: Tensor) -> bool:
    return gradient is not None and gradient.to_dense().allclose(copy.to_dense(), 0, 0, True)


def _leaves_behind(roots: Any) -> list[Tensor]:
    each = [roots] if isinstance(roots, Tensor | GradientEdge) else roots
    nodes = [edge_of(r)[0] if isinstance(r, Tensor) else r.node for r in each]
    return [node.variable for node in forward_order(nodes) if kind(node) == LEAF]
