"""A tensor that autograd saved, kept readable after the backward that would have freed it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor

from o2grad import internals
from o2grad.errors import O2Error
from o2grad.internals import Node, version

SECOND_BACKWARD = (
    "Trying to backward through the graph a second time, after its saved tensors have been "
    "freed. Specify retain_graph=True in the first backward()."
)


class GraphFreedError(O2Error):
    """A read needs a value that autograd, or the model's next backward, has freed."""

    def __str__(self) -> str:
        return (
            "The graph of this loss has been freed. A graph stays readable until its backward(), "
            "or, if the loss came from model.criterion or model.watch, until that model's next "
            "backward(). torch.autograd.grad frees it too, unless given retain_graph=True. "
            "Compute the loss again, or take model.hessian() earlier and keep that."
        )


class _Mode(threading.local):
    reading = False


_mode = _Mode()


@contextmanager
def reading() -> Iterator[None]:
    """Within the block, nodes get the boxes' `sealed` values as their saved tensors."""
    previous, _mode.reading = _mode.reading, True
    try:
        yield
    finally:
        _mode.reading = previous


class SavedTensorBox:
    """Takes the place of a saved tensor in a node, and gives it two lifetimes.

    Training sees `live`, which goes when autograd would have freed it. Reads see `sealed`, the
    value that it had in the watched backward, which stays for as long as a seal holds the box.
    """

    __slots__ = ("_live_version", "_sealed_version", "live", "sealed", "seals", "used")

    def __init__(self, live: Tensor, sealed: Tensor) -> None:
        self.live: Tensor | None = live
        self.sealed: Tensor | None = sealed
        self._live_version, self._sealed_version = version(live), version(sealed)
        self.seals = 0
        """How many seals hold it."""
        self.used = False
        """Whether a backward has asked for it."""

    def pack(self, _: Tensor) -> "SavedTensorBox":
        """The pack hook, which puts this box in the node."""
        return self

    def unpack(self) -> Tensor:
        """The unpack hook. Autograd skips its own checks of a hooked tensor, so they are here."""
        if _mode.reading:
            return self.read()
        if (live := self.live) is None:
            raise RuntimeError(SECOND_BACKWARD)
        if version(live) != self._live_version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a tensor of shape {tuple(live.shape)}."
            )
        self.used = True
        return live

    def read(self) -> Tensor:
        """The value that the tensor had in the watched backward."""
        if self.sealed is None:
            raise GraphFreedError
        if version(self.sealed) != self._sealed_version:
            raise O2Error(
                f"A hidden activation of shape {tuple(self.sealed.shape)} was overwritten in "
                "place during backward(), perhaps by a hook. Change a clone() of it instead."
            )
        return self.sealed

    def copy_sealed(self, copy: Callable[[Tensor], Tensor]) -> None:
        """Replace `sealed` by a `copy` of it, unless it has been overwritten already."""
        if self.sealed is not None and version(self.sealed) == self._sealed_version:
            self.sealed = copy(self.sealed)
            self._sealed_version = version(self.sealed)

    def spend(self) -> None:
        """Free the tensor for training, as a backward without `retain_graph` does."""
        self.live = None
        if not self.seals:
            self.sealed = None

    def release(self) -> None:
        """Note that a seal has let go of the box."""
        self.seals -= 1
        if not self.seals and self.live is None:
            self.sealed = None


def may_run_modules(node: Node) -> bool:
    """Whether the user's code runs in this node's backward, or to recompute what it saved."""
    hooks = internals.unpack_hooks(node)
    return internals.is_python(node) or hooks.count(SavedTensorBox.unpack) < len(hooks)
