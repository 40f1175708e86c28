"""The random state that a loader and a model draw from, so that a pass can be repeated."""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

Source = tuple[Callable[[], Any], Callable[[Any], object]]
"""How to get the state of a generator, and how to set it."""


class Chance:
    """The global generators, and those that the `holders` or the objects in them hold."""

    def __init__(self, holders: Iterable[Any], devices: Iterable[torch.device]) -> None:
        self._sources: list[Source] = [
            (torch.get_rng_state, torch.set_rng_state),
            (random.getstate, random.setstate),
            (np.random.get_state, np.random.set_state),
            *(source for holder in holders for source in _held_by(holder, depth=3)),
        ]
        for device in (device for device in devices if device.type != "cpu"):
            backend = torch.get_device_module(device)
            get, put = backend.get_rng_state, backend.set_rng_state
            self._sources.append((partial(get, device), partial(put, device=device)))
        self._states = self._get()
        self.drawn = False
        """Whether a rewound block has drawn from any of them."""

    @contextmanager
    def rewound(self) -> Iterator[None]:
        present = self._get()
        try:
            self._set(self._states)
            yield
            self.drawn |= _digest(self._get()) != _digest(self._states)
        finally:
            self._set(present)

    def _get(self) -> list[Any]:
        return [get() for get, _ in self._sources]

    def _set(self, states: list[Any]) -> None:
        for (_, put), state in zip(self._sources, states, strict=True):
            put(state)


def _digest(state: Any) -> Any:
    """A state in a form that compares by value."""
    if isinstance(state, torch.Tensor | np.ndarray):
        return np.asarray(state).tobytes()
    if isinstance(state, dict):
        state = list(state.values())
    if isinstance(state, list | tuple) and set(map(type, state)) != {int}:
        return [_digest(part) for part in state]
    return state


def _held_by(holder: Any, depth: int) -> Iterator[Source]:
    if isinstance(holder, torch.Generator | np.random.RandomState):
        yield holder.get_state, holder.set_state
    elif isinstance(holder, random.Random) and not isinstance(holder, random.SystemRandom):
        yield holder.getstate, holder.setstate
    elif isinstance(holder, np.random.Generator):
        bits = holder.bit_generator
        yield partial(getattr, bits, "state"), partial(setattr, bits, "state")
    elif isinstance(holder, torch.utils.data.DistributedSampler):
        yield partial(getattr, holder, "epoch"), holder.set_epoch
    elif depth and (isinstance(holder, torch.nn.Module) or not callable(holder)):
        for value in getattr(holder, "__dict__", {}).values():
            yield from _held_by(value, depth - 1)
