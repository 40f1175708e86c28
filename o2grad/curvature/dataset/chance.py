"""The random state that a loader and a model draw from, so that a pass can be repeated."""

import random
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from o2grad.checkpointing.randomness import OUTSIDE_TORCH, Source, States, default_sources, save


def states_around(holders: Iterable[Any], devices: Iterable[torch.device]) -> States:
    """Of the global generators, and of those that the `holders` or the objects in them hold."""
    held = (source for holder in holders for source in _held_by(holder, depth=3))
    return save([*default_sources(devices), *OUTSIDE_TORCH, *held])


def drawn_since(states: States) -> bool:
    return any(_digest(source.get()) != _digest(state) for source, state in states)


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
        yield Source(holder.get_state, holder.set_state)
    elif isinstance(holder, random.Random) and not isinstance(holder, random.SystemRandom):
        yield Source(holder.getstate, holder.setstate)
    elif isinstance(holder, np.random.Generator):
        bits = holder.bit_generator
        yield Source(partial(getattr, bits, "state"), partial(setattr, bits, "state"))
    elif isinstance(holder, torch.utils.data.DistributedSampler):
        yield Source(partial(getattr, holder, "epoch"), holder.set_epoch)
    elif depth and (isinstance(holder, torch.nn.Module) or not callable(holder)):
        for value in getattr(holder, "__dict__", {}).values():
            yield from _held_by(value, depth - 1)
