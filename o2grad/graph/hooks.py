"""Telling whether a graph may have hooks of the user's.

A node does not show its hooks. But PyTorch numbers all hooks in the process, so a graph has none if
only o2grad has registered any since its first node was made.
"""

import threading
from collections.abc import Iterable

from torch.utils.hooks import RemovableHandle

from o2grad import internals
from o2grad.internals import Node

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
