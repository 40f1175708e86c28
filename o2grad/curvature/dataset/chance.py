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
    """The global generators, and those that `loader`, its samplers or its dataset hold."""

    def __init__(self, loader: Any, devices: Iterable[torch.device]) -> None:
        self._torch: list[Source] = [(torch.get_rng_state, torch.set_rng_state)]
        for device in (device for device in devices if device.type != "cpu"):
            backend = torch.get_device_module(device)
            get, put = backend.get_rng_state, backend.set_rng_state
            self._torch.append((partial(get, device), partial(put, device=device)))
        self._sources: list[Source] = [
            *self._torch,
            (random.getstate, random.setstate),
            (np.random.get_state, np.random.set_state),
            *_held_by(loader, depth=3),
        ]
        self._states = self._get()
        self.drawn = False
        """Whether a rewound block has drawn from PyTorch's global generators."""

    @contextmanager
    def rewound(self) -> Iterator[None]:
        present = self._get()
        try:
            self._set(self._states)
            yield
            pairs = zip(self._torch, self._states, strict=False)
            self.drawn |= not all(torch.equal(get(), state) for (get, _), state in pairs)
        finally:
            self._set(present)

    def _get(self) -> list[Any]:
        return [get() for get, _ in self._sources]

    def _set(self, states: list[Any]) -> None:
        for (_, put), state in zip(self._sources, states, strict=True):
            put(state)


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
    elif depth and not callable(holder):
        for value in getattr(holder, "__dict__", {}).values():
            yield from _held_by(value, depth - 1)
