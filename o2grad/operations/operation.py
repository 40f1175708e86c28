"""The interface between the sweep and one step of a network.

A *tangent* is a change of a value of the forward pass; a *cotangent* is the resulting change of
the loss's gradient by that value. Both carry a leading axis with one entry per seed. `None`
stands for zero. Operations never write to their arguments, and may return views of them.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from torch import Tensor

from o2grad.errors import NotFiniteError

Seeded = Sequence[Tensor | None]
Shape = tuple[int, ...]


class Operation(ABC):
    """A function ``y = f(x)`` at fixed values, with the loss's gradient ``δ`` by `y`."""

    curved = False
    """Whether `pull` depends on the tangents."""
    couples_samples = False
    """Whether it is known to mix the batch. A hint that saves a test, never a guarantee."""
    independent_parts = 1
    """A guarantee that it maps this many equal, consecutive parts of its flattened operands each
    on its own. Zero stands for any number."""
    keeps_channels = False
    """Whether, if its first two axes keep their sizes, it mixes nothing along them."""
    singular = False
    """Whether its curvature is undefined at some entries, which no tangent may then touch."""
    rearranges = False
    """Whether `push` only moves entries, so that it maps a view of a parameter to another."""
    extra_flops = 0
    """The arithmetic of one push beyond a pass over its output, for the cost model."""
    suits_seed_minor = True
    """Whether it is fast with the seeds innermost in memory. Any layout is correct."""

    def bind(self, deltas: Seeded, wanted: Sequence[bool]) -> Seeded:
        """Learn ``δ``, and return the loss's gradient by the `wanted` inputs (one seed each)."""
        return self.pull(deltas, [None] * len(wanted), wanted)

    def linearised(self) -> "Operation":
        """The same operation with its curvature taken as zero. The two share their values."""
        twin = copy.copy(self)
        twin.curved = twin.singular = False
        return twin

    @abstractmethod
    def push(self, tangents: Seeded) -> Seeded:
        """``ẏ = f' ẋ``. At least one tangent is given."""

    @abstractmethod
    def pull(self, cotangents: Seeded, tangents: Seeded, wanted: Sequence[bool]) -> Seeded:
        """``f'ᵀ δ̇ + (δ · f'') ẋ`` for the `wanted` inputs."""

    def seed_minor_overhead(self) -> int:
        """The cost that the seed-minor layout adds however few the seeds, for the cost model."""
        return 0


class LinearMap(Operation):
    """An operation with one input, one output and no curvature."""

    @abstractmethod
    def forward(self, tangent: Tensor) -> Tensor: ...

    @abstractmethod
    def transpose(self, cotangent: Tensor) -> Tensor: ...

    def push(self, tangents: Seeded) -> Seeded:
        return [None if tangents[0] is None else self.forward(tangents[0])]

    def pull(self, cotangents: Seeded, tangents: Seeded, wanted: Sequence[bool]) -> Seeded:
        return [None if cotangents[0] is None else self.transpose(cotangents[0])]


def undefined_entries(curvature: Tensor) -> Tensor | None:
    return None if curvature.sum().isfinite() else ~curvature.isfinite()


def require_still(tangent: Tensor | None, undefined: Tensor | None) -> None:
    """Undefined curvature is harmless only where nothing moves, as behind a dead ReLU."""
    if tangent is not None and undefined is not None and tangent[:, undefined].any():
        raise NotFiniteError


def add(left: Tensor | None, right: Tensor | None) -> Tensor | None:
    if left is None or right is None:
        return right if left is None else left
    return left + right


def align(seeded: Tensor, ndim: int) -> Tensor:
    """Insert axes after the seeds so that the rest broadcasts against `ndim` axes."""
    missing = ndim + 1 - seeded.ndim
    return seeded[(slice(None), *[None] * missing)] if missing else seeded


def unbroadcast(seeded: Tensor, shape: Shape) -> Tensor:
    """Sum over the axes along which a value of `shape` was broadcast."""
    if seeded.shape[1:] == shape:
        return seeded
    count = len(seeded)
    padding = [1] * (seeded.ndim - 1 - len(shape))
    return seeded.sum_to_size(count, *padding, *shape).reshape(count, *shape)


def map_as_batch(function: Callable[[Tensor], Tensor], seeded: Tensor) -> Tensor:
    """Apply a batched function with the seeds folded into the batch.

    The seeds go inside each sample: that is the layout in which weight rows need no copy.
    """
    seeds, batch, *rest = seeded.shape
    result = function(seeded.transpose(0, 1).reshape(batch * seeds, *rest))
    return result.unflatten(0, (batch, seeds)).transpose(0, 1)
