"""Telling whether a graph may have hooks of the user's.

A node does not show its hooks. But PyTorch numbers all hooks in the process, so a graph has none if
only o2grad has registered any since its first node was made.
"""

from collections.abc import Iterable

from torch.utils.hooks import RemovableHandle

from o2grad import internals
from o2grad.internals import Node


class _Tally:
    own = 0
    others = -1
    """How many hooks other code had registered, when `note` last looked."""
    hooked_before = 0
    """The sequence number at which `note` last found more of them."""


def own(handle: RemovableHandle) -> RemovableHandle:
    """Count a hook of o2grad's. One that is left out costs time, and no more."""
    _Tally.own += 1
    return handle


def note() -> None:
    """Look for new hooks now, so that they do not cast doubt on later graphs."""
    if (others := RemovableHandle.next_id - _Tally.own) != _Tally.others:
        _Tally.others, _Tally.hooked_before = others, internals.sequence_number()


def may_be_hooked(nodes: Iterable[Node]) -> bool:
    """Whether other code has registered any hook since one of these nodes was made."""
    note()
    return min(map(internals.sequence_number, nodes)) < _Tally.hooked_before
