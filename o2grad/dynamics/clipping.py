"""Gradient clipping that the user has declared: checking that it happened, and its derivative."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from o2grad.curvature.arguments import positive
from o2grad.dynamics.players import Players
from o2grad.errors import O2Error

Threshold = float | Sequence[float | None] | None
"""A threshold for all optimizers, or one for each."""

# What `clip_grad_norm_` adds to the norm before it divides by that.
_NORM_OFFSET = 1e-6


class ClipSlope(NamedTuple):
    """The derivative of one clip, ``scale · (I − normal normalᵀ)``, which is symmetric."""

    scale: Tensor
    normal: Tensor | None = None
    """A column of P entries for a clip by norm. A clip by value only has a mask as its `scale`."""

    def apply(self, gradient: Tensor) -> None:
        """Multiply P × k tangents or cotangents of the gradient, in place."""
        if self.normal is not None:
            gradient.addmm_(self.normal, self.normal.T @ gradient, alpha=-1)
        gradient.mul_(self.scale)


class Clipping(NamedTuple):
    """The thresholds of `clip_grad_norm_` and `clip_grad_value_` before one optimizer's steps."""

    norm: float | None
    value: float | None

    @staticmethod
    def declared(norm: Threshold, value: Threshold, count: int) -> list["Clipping | None"]:
        """The clipping for each of `count` optimizers, from the user's arguments."""
        pairs = zip(_each(norm, "clip_norm", count), _each(value, "clip_value", count), strict=True)
        return [Clipping(*pair) if any(pair) else None for pair in pairs]

    def __str__(self) -> str:
        given = {name: limit for name, limit in self._asdict().items() if limit}
        return " and ".join(f"clip_{name}={limit:g}" for name, limit in given.items())

    def slopes(
        self, players: Players, raw: Mapping[int, Tensor], compared: Collection[int]
    ) -> list[ClipSlope] | None:
        """The derivative of clipping the `raw` gradients together, given by parameter number.

        It is `None` unless that gives the ``.grad`` of the `compared` parameters. With both
        thresholds, either may have come first. A clip that changes nothing has no slope.
        """
        clips = [(_by_norm, self.norm), (_by_value, self.value)]
        for order in itertools.permutations((clip, limit) for clip, limit in clips if limit):
            gradients = dict(raw)
            slopes = [clip(players, gradients, limit) for clip, limit in order]
            if all(_is_close(players.parameters[n].grad, gradients[n]) for n in compared):
                return [slope for slope in slopes if slope is not None]
        return None


def _by_norm(players: Players, gradients: dict[int, Tensor], limit: float) -> ClipSlope | None:
    norm = torch.nn.utils.get_total_norm(gradients.values())
    if not (scale := limit / (norm + _NORM_OFFSET)) < 1:
        return None
    normal = _column(players, gradients)
    gradients.update({number: scale * gradient for number, gradient in gradients.items()})
    length = normal.norm()
    # With a threshold below the offset, even a zero gradient is scaled.
    normal /= (length * (length + _NORM_OFFSET)).sqrt() if length else 1
    return ClipSlope(limit / (length + _NORM_OFFSET), normal)


def _by_value(players: Players, gradients: dict[int, Tensor], limit: float) -> ClipSlope | None:
    clipped = {number: gradient.clamp(-limit, limit) for number, gradient in gradients.items()}
    is_cut = _column(players, {n: clipped[n] != gradient for n, gradient in gradients.items()})
    gradients.update(clipped)
    return ClipSlope(is_cut == 0) if is_cut.any() else None


def _column(players: Players, parts: Mapping[int, Tensor]) -> Tensor:
    """A float64 column of P entries, with zeros for the parameters that have no part."""
    layout = players.layout
    column = torch.zeros(layout.size, 1, dtype=torch.float64, device=layout.device)
    for number, part in parts.items():
        column[players.spans[number], 0] = part.flatten()
    return column


def _is_close(held: Tensor | None, expected: Tensor) -> bool:
    """Whether two gradients agree, but for the order in which a norm was summed."""
    kind = torch.finfo(expected.dtype)
    return held is not None and torch.allclose(held.to_dense(), expected, kind.eps**0.75, kind.tiny)


def _each(given: Threshold, name: str, count: int) -> list[float | None]:
    limits = list(given) if isinstance(given, list | tuple) else [given] * count
    if len(limits) != count:
        raise O2Error(
            f"{name} lists {len(limits)} thresholds for {count} optimizers. Pass one for all, or "
            "one for each, with None where nothing is clipped."
        )
    return [None if limit is None else positive(limit, name) for limit in limits]
