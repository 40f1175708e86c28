"""A tensor that a graph saved, kept readable after the backward that would have freed it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor

from o2grad import internals
from o2grad.errors import O2Error
from o2grad.internals import Node

SECOND_BACKWARD = (
    "Trying to backward through the graph a second time, after its saved tensors have been "
    "freed. Specify retain_graph=True in the first backward()."
)
GONE = (
    "The graph of this loss has been freed. A graph stays readable until its backward(), or, if "
    "the loss came from model.criterion or model.watch, until that model's next backward(). "
    "torch.autograd.grad frees it too, unless given retain_graph=True. "
    "Compute the loss again, or take model.hessian() earlier and keep that."
)


class _Mode(threading.local):
    reading = False


_mode = _Mode()


@contextmanager
def reading() -> Iterator[None]:
    """Make cells give the values of the watched backward, whatever has happened since."""
    previous, _mode.reading = _mode.reading, True
    try:
        yield
    finally:
        _mode.reading = previous


class SavedTensorBox:
    """Shows training the tensor as autograd would, and shows reads a snapshot of it.

    `live` goes where autograd would have freed the tensor; `snapshot` goes once, besides, no
    record lists this cell.
    """

    __slots__ = ("live", "readers", "snapshot", "used", "version")

    def __init__(self, live: Tensor, snapshot: Tensor) -> None:
        self.live: Tensor | None = live
        self.snapshot: Tensor | None = snapshot
        self.version = (internals.version(live), internals.version(snapshot))
        self.readers = 0
        self.used = False

    def pack(self, _: Tensor) -> "SavedTensorBox":
        return self

    def unpack(self) -> Tensor:
        if _mode.reading:
            return self.read()
        if self.live is None:
            raise RuntimeError(SECOND_BACKWARD)
        if internals.version(self.live) != self.version[0]:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a tensor of shape {tuple(self.live.shape)}."
            )
        self.used = True
        return self.live

    def read(self) -> Tensor:
        if self.snapshot is None:
            raise O2Error(GONE)
        if internals.version(self.snapshot) != self.version[1]:
            raise O2Error(
                f"A hidden activation of shape {tuple(self.snapshot.shape)} was overwritten in "
                "place during backward(), perhaps by a hook. Change a clone() of it instead."
            )
        return self.snapshot

    def own(self, copy: Callable[[Tensor], Tensor]) -> None:
        """Replace the snapshot by a copy, unless it is too late for that."""
        if self.snapshot is not None and internals.version(self.snapshot) == self.version[1]:
            self.snapshot = copy(self.snapshot)
            self.version = (self.version[0], internals.version(self.snapshot))

    def spend(self) -> None:
        self.live = None
        if not self.readers:
            self.snapshot = None

    def release(self) -> None:
        self.readers -= 1
        if not self.readers and self.live is None:
            self.snapshot = None


def may_run_modules(node: Node) -> bool:
    """Whether the user's code runs in this node's backward, or to recompute what it saved."""
    hooks = internals.unpack_hooks(node)
    return internals.is_python(node) or any(hook is not SavedTensorBox.unpack for hook in hooks)
