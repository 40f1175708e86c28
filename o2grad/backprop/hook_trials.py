"""Finding a hook that would change a gradient, where no watched backward has shown that.

A hook whose source shows that it only looks is left alone. Any other is called once, on a copy,
and what it does to its own state is undone.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial

import torch
from torch import Tensor

from o2grad import internals
from o2grad.backprop.bypass import WITHOUT_THE_HOOK, BypassError, GradGuard, Running
from o2grad.backprop.hook_source import only_looks
from o2grad.capture.spent import behind
from o2grad.errors import is_out_of_memory
from o2grad.graph import hooks
from o2grad.graph.engine import Gradients, backpropagate
from o2grad.graph.hooks import HookTable
from o2grad.graph.walk import LEAF, Root, forward_order, kind
from o2grad.internals import Hook, Node
from o2grad.state.callbacks import CallbackState
from o2grad.state.rng import RandomState
from o2grad.state.snapshot import Snapshot, preserved

# A trial's gradient lies this far from the real one, relative to its largest entry. The Hessian
# needs a hook to change nothing around that gradient, which at zero says more than at it.
_NUDGE = 1e-3
_NUDGE_AT_ZERO = 1e-6


class HookTrial:
    """Tries the hooks of a graph. The nodes `inside` have one of the read's parameters behind them.

    `names` has those of the parameters by their `id`. If the hooks `have_fired` in a watched
    backward, that has tested all but those which got a gradient of zero.
    """

    def __init__(
        self, inside: Collection[Node], names: Mapping[int, str], have_fired: bool
    ) -> None:
        self._inside, self._names, self._have_fired = inside, names, have_fired
        self._suspects: dict[Node, list[HookTable]] = {}
        self._change: tuple[Node, str] | None = None
        self._state: AbstractContextManager[object] = nullcontext()

    def first_change(
        self, roots: Sequence[Root], is_any_unused: bool, running: Running
    ) -> tuple[Node, str] | None:
        """The last node of the forward pass that has such a hook, and the reason to refuse it.

        If a parameter `is_any_unused`, a hook elsewhere in the graph may be what trains it.
        """
        edges = [behind(root.edge[:2]) or root.edge[:2] for root in roots]
        nodes, is_any_unused = self._inside, is_any_unused and not self._have_fired
        if is_any_unused:
            nodes = dict.fromkeys(forward_order(node for node, _ in edges))
        is_hooked = hooks.may_be_hooked(nodes)
        # The hooks of a leaf may be older than the graph.
        for node in nodes if is_hooked or is_any_unused else ():
            matters = node not in self._inside if kind(node) == LEAF else is_hooked
            if matters and (tables := [*filter(_suspects_in, hooks.tables_of(node))]):
                self._suspects[node] = tables
        if not self._suspects:
            return None
        starts = [
            (edge, torch.ones_like(root.value) if root.weight is None else root.weight)
            for edge, root in zip(edges, roots, strict=True)
        ]
        ends = {edge for node in nodes for edge in node.next_functions if edge[0] not in nodes}
        tables = [table for tables in self._suspects.values() for table in tables]
        held = [part for table in tables for hook in _suspects_in(table) for part in _parts(hook)]
        # Only at the end, since one hook may leave a value for the next.
        with torch.no_grad(), ExitStack() as undo:
            self._state = CallbackState(held, undo)
            reached = backpropagate(starts, ends, running=running, observe=self._try_all)
            for (node, _), gradient in reached.items():
                self._try_all(node, [gradient], [])
        return self._change

    def _try_all(self, node: Node, entering: Gradients, leaving: Gradients) -> None:
        if self._change or node not in self._suspects:
            return
        if self._have_fired and any(g is not None and g.any() for g in entering):
            return
        random = RandomState.of([internals.output_type(node, 0).device])
        for table in self._suspects[node]:
            before = dict(table.hooks)
            try:
                with preserved(Snapshot(random)):
                    for hook in _suspects_in(table):
                        if finding := self._try(hook, table, node, entering, leaving):
                            self._change = node, f"The gradient hook {_name(hook)} {finding}"
                            return
            finally:  # A hook may remove itself, but the backward is still to come.
                table.hooks.clear()
                table.hooks.update(before)

    def _try(
        self, hook: Hook, table: HookTable, node: Node, entering: Gradients, leaving: Gradients
    ) -> str | None:
        """What is wrong with the hook, as the rest of a sentence."""
        matters = [node in self._inside] * len(entering)
        if table.output is not None:
            entering = [entering[table.output]]
        elif table.is_after:
            matters = [child in self._inside for child, _ in node.next_functions]
        original = leaving if table.is_after else entering
        if all(gradient is None for gradient in original) and not table.is_after:
            return None
        given = _nudged(original)
        arguments = given if table.output is not None else (given,)
        try:
            with self._state, GradGuard(self._names):
                result = hook(*arguments, *([_nudged(entering)] if table.is_after else []))
        except BypassError as error:
            if not any(id(leaf) in self._names for leaf in error.leaves):
                return None
            return f"gives a parameter a gradient outside the loss's graph, {WITHOUT_THE_HOOK}"
        except Exception as error:
            if is_out_of_memory(error):
                raise
            if self._have_fired or node not in self._inside:
                return None
            return (
                f"may change a gradient, and fails outside a backward with: {error!r}. Leave it "
                "out, or read after a watched backward, which shows what it does."
            )
        if result is not None:
            given = (result,) if table.output is not None else result
        triples = zip(matters, _nudged(original), given, strict=False)
        if any(counts and _differ(old, new) for counts, old, new in triples):
            return f"changes a gradient, {WITHOUT_THE_HOOK}"
        return None


def _suspects_in(table: HookTable) -> list[Hook]:
    """The hooks that are not o2grad's own, and may do more than look."""

    def is_suspect(hook: Hook) -> bool:
        module = getattr(_unwrapped(hook), "__module__", None) or ""
        return not (module.startswith("o2grad.") or only_looks(hook))

    return [h for h in table.hooks.values() if any(map(is_suspect, internals.functions_behind(h)))]


def _parts(hook: Hook) -> list[object]:
    """The user's functions behind a hook, and the module that they are given."""
    return [*internals.functions_behind(hook), internals.module_behind(hook)]


def _unwrapped(hook: Hook) -> Hook:
    return _unwrapped(hook.func) if isinstance(hook, partial) else hook


def _name(hook: Hook) -> str:
    functions = map(_unwrapped, internals.functions_behind(hook))
    return " or ".join(repr(getattr(each, "__qualname__", each)) for each in functions)


def _nudged(gradients: Gradients) -> tuple[Tensor | None, ...]:
    """Copies that lie a little way off, and are the same each time."""

    def nudge(gradient: Tensor) -> Tensor:
        largest = gradient.abs().nan_to_num(0, 0).max().item() if gradient.numel() else 0
        noise = torch.empty(gradient.shape, dtype=gradient.dtype, device=gradient.device)
        noise.uniform_(-1, 1, generator=torch.Generator(gradient.device).manual_seed(0))
        return noise.mul_(_NUDGE * largest or _NUDGE_AT_ZERO).add_(gradient)

    return tuple(None if gradient is None else nudge(gradient) for gradient in gradients)


def _differ(old: Tensor | None, new: Tensor | None) -> bool:
    if old is None or new is None:
        return old is not None
    old, new = old.where(is_finite := old.isfinite(), 0), new.where(is_finite, 0)
    return not (new - old).norm() <= 16 * torch.finfo(old.dtype).eps * old.norm()
