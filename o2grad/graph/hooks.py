"""Telling whether a graph may have hooks of the user's, and finding them.

Asking each node takes time. But PyTorch numbers all hooks in the process, so a graph has none if
only o2grad has registered any since its first node was made.
"""

import threading
from collections.abc import Iterable
from typing import NamedTuple

from torch.utils.hooks import RemovableHandle

from o2grad import internals
from o2grad.graph import marks
from o2grad.graph.walk import LEAF, kind
from o2grad.internals import Hook, Node

_own_hooks = 0


class _LastLook(threading.local):
    """What `look_for_new` last found in this thread. Each thread numbers its own nodes."""

    foreign_hooks = -1
    """How many hooks other code had registered."""
    sequence_number = 0
    """That of the next node, when it last found more of them."""


_last = _LastLook()


def own(handle: RemovableHandle) -> RemovableHandle:
    """Count a hook as o2grad's own, and return it. Leaving one out only costs time."""
    global _own_hooks
    _own_hooks += 1
    return handle


def look_for_new() -> bool:
    """Whether other code has registered a hook since the last look. Later graphs cannot have it."""
    if (count := RemovableHandle.next_id - _own_hooks) == _last.foreign_hooks:
        return False
    _last.foreign_hooks, _last.sequence_number = count, internals.sequence_number()
    return True


def may_be_hooked(nodes: Iterable[Node]) -> bool:
    """Whether other code may have registered a hook since one of these nodes was made."""
    return look_for_new() or min(map(internals.sequence_number, nodes)) < _last.sequence_number


class HookTable(NamedTuple):
    """The hooks at one place of a node, in PyTorch's own dictionary."""

    hooks: dict[int, Hook]
    output: int | None = None
    """For the hooks of a tensor: which of the node's outputs that is."""
    is_after: bool = False
    """Whether they run after the node, on the gradients that leave it."""


def tables_of(node: Node) -> list[HookTable]:
    """All hooks that a backward would call at `node`, in that order."""
    noted = node.metadata.get(marks.HOOKS, {})
    tables = [HookTable(table() or {}, output) for output, table in noted.items()]
    if kind(node) == LEAF:
        tables.append(HookTable(internals.tensor_hooks(node.variable), 0))
    else:
        # A node does not show its hooks, but the handle of a further one leads to them.
        for register, is_after in ((node.register_prehook, False), (node.register_hook, True)):
            with own(register(id)) as handle:
                tables.append(HookTable(handle.hooks_dict_ref() or {}, None, is_after))
    return [table for table in tables if table.hooks]


# The hooks of an activation outlive it in its node, and nothing else leads to them from there.
internals.note_tensor_hooks(marks.HOOKS)
