"""The interface between the sweep and one operation of a network.

A *tangent* ``ẋ`` is a change of a value `x` of the forward pass. A *cotangent* ``δ̇`` is the
resulting change of the loss's gradient ``δ`` by a value. Both are *seeded*: they have a leading
axis with one entry per seed. `None` stands for zero. Operations never write to their arguments, and
may return views of them.
"""

import cmath
import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from o2grad.errors import NotFiniteError
from o2grad.operations.channels import in_order_of, is_channels_last

Seeded = Sequence[Tensor | None]
"""A tangent or cotangent for each input or output of an operation."""
Shape = tuple[int, ...]

_moved: ContextVar[dict[torch.device, Tensor] | None] = ContextVar("moved", default=None)


class Operation(ABC):
    """A function ``y = f(x)`` at fixed values, with the loss's gradient ``δ`` by `y`.

    It takes the values of the forward pass in its constructor. ``δ`` is not known until the tape's
    builder has gone back from the loss, so it arrives in `bind`. After that an operation does not
    change, except for what it caches.
    """

    curved = False
    """Whether `pull` depends on the tangents."""
    couples_samples = False
    """Whether it is known to mix the batch. A hint that saves a test, never a guarantee."""
    independent_parts = 1
    """A guarantee: if its flattened inputs and outputs are cut into this many equal, consecutive
    parts, each part of an output depends only on the same part of the inputs. Zero stands for any
    number. This proves that samples do not interact, so a wrong value gives a wrong Hessian."""
    keeps_channels = False
    """Whether it mixes nothing along the batch and channel axes, provided both keep their sizes."""
    singular = False
    """Whether the curvature is not finite at some entries, which no tangent may then touch."""
    steep: Seeded = ()
    """For each input, one seed that is one where the slope is not finite and was taken as zero. It
    is empty if there is no such entry. The builder makes sure that no parameter moves them."""
    linear_unless_curved = True
    """Whether it is linear around its input if it is not `curved`. ``x³`` at zero is not."""
    rearranges = False
    """Whether `push` only moves entries, so that it maps a view of a parameter to another."""
    broadcast_delta: Tensor | None = None
    """``δ``, if `bind` has kept it because an input is broadcast. That input has only its sum."""
    extra_flops = 0
    """The arithmetic of one push besides a pass over its values, for the cost model."""
    suits_seed_minor = True
    """Whether it is fast with the seeds innermost in memory. It is correct in any order."""

    def bind(self, deltas: Seeded, wanted: Sequence[bool]) -> Seeded:
        """Take ``δ``, and return the loss's gradient by the `wanted` inputs. All have one seed.

        The builder calls this once, before any `pull`. It may set `curved`, `singular` and `steep`.
        """
        return self.pull(deltas, [None] * len(wanted), wanted)

    def linearised(self) -> "Operation":
        """The same operation with its curvature taken as zero. The two share their values."""
        twin = copy.copy(self)
        twin.curved = twin.singular = False
        return twin

    @abstractmethod
    def push(self, tangents: Seeded) -> Seeded:
        """The outputs' tangents ``ẏ = f' ẋ``. At least one input's tangent is given."""

    @abstractmethod
    def pull(self, cotangents: Seeded, tangents: Seeded, wanted: Sequence[bool]) -> Seeded:
        """The cotangents ``f'ᵀ δ̇ + (δ · f'') ẋ`` of the `wanted` inputs."""

    def seed_minor_overhead(self) -> int:
        """The cost that the seed-minor order adds however few the seeds, for the cost model."""
        return 0


class LinearMap(Operation):
    """An operation with one input, one output and no curvature."""

    @abstractmethod
    def forward(self, tangent: Tensor) -> Tensor:
        """``f' ẋ``"""

    @abstractmethod
    def transpose(self, cotangent: Tensor) -> Tensor:
        """``f'ᵀ δ̇``"""

    def push(self, tangents: Seeded) -> Seeded:
        return [None if tangents[0] is None else self.forward(tangents[0])]

    def pull(self, cotangents: Seeded, tangents: Seeded, wanted: Sequence[bool]) -> Seeded:
        return [None if cotangents[0] is None else self.transpose(cotangents[0])]


def undefined_entries(curvature: Tensor) -> Tensor | None:
    """The mask of the entries that are not finite, or `None` if all are finite."""
    return None if cmath.isfinite(curvature.sum().item()) else ~curvature.isfinite()


def require_zero_at(tangent: Tensor | None, undefined: Tensor | None) -> None:
    """Raise `NotFiniteError` if `tangent` moves an entry whose curvature is `undefined`.

    Such curvature is harmless where nothing moves, as behind a dead ReLU.
    """
    if tangent is None or undefined is None:
        return
    if tangent.is_cpu or (moved := _moved.get()) is None:
        if tangent[:, undefined].any():
            raise NotFiniteError
    else:
        moved[tangent.device] = tangent.any(0).logical_and_(undefined).any() | moved.get(
            tangent.device, False
        )


@contextmanager
def checked_at_the_end() -> Iterator[None]:
    """On a GPU, `require_zero_at` raises only when this block ends, so that no sweep waits."""
    token = _moved.set(moved := dict[torch.device, Tensor]())
    try:
        yield
    finally:
        _moved.reset(token)
    if any(moved.values()):
        raise NotFiniteError


def add(left: Tensor | None, right: Tensor | None) -> Tensor | None:
    if left is None or right is None:
        return right if left is None else left
    return left + (in_order_of(left, right) if left.ndim == 5 else right)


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
    """Apply a function of a batch to a seeded batch, with the seeds folded into the batch.

    The seeds go inside each sample, because `contract` needs no copy in that memory order.
    """
    seeds, batch, *rest = seeded.shape
    if seeds == 1:
        return function(seeded[0])[None]
    by_sample = seeded.transpose(0, 1)
    if seeded.ndim == 5 and is_channels_last(seeded):
        result = function(by_sample.movedim(2, 4).flatten(0, 1).movedim(3, 1))
    else:
        result = function(by_sample.reshape(batch * seeds, *rest))
    return result.unflatten(0, (batch, seeds)).transpose(0, 1)
