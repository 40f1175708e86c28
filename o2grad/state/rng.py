"""Saving the states of random generators, and drawing from them again."""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from o2grad.state.containers import find


class Source(NamedTuple):
    """How to get the state of a generator, and how to set it."""

    get: Callable[[], Any]
    put: Callable[[Any], object]


States = list[tuple[Source, Any]]

OUTSIDE_TORCH = (
    Source(random.getstate, random.setstate),
    Source(np.random.get_state, np.random.set_state),
)


def default_sources(devices: Iterable[torch.device]) -> list[Source]:
    """PyTorch's own generators, of the CPU and of these devices."""
    sources = [Source(torch.get_rng_state, torch.set_rng_state)]
    for device in dict.fromkeys(d for d in devices if d.type not in ("cpu", "meta")):
        backend = torch.get_device_module(device)
        get, put = backend.get_rng_state, backend.set_rng_state
        sources.append(Source(partial(get, device), partial(put, device=device)))
    return sources


def save(sources: Iterable[Source]) -> States:
    return [(source, source.get()) for source in sources]


def states_for(arguments: Any) -> States:
    """Of the generators that an operator with these arguments may draw from."""
    devices = [*find(torch.device, arguments), *(t.device for t in find(Tensor, arguments))]
    given = [Source(g.get_state, g.set_state) for g in find(torch.Generator, arguments)]
    return save([*default_sources(devices), *given])


def restore(states: States) -> None:
    for source, state in states:
        source.put(state)


@contextmanager
def rewound(states: States) -> Iterator[None]:
    present = save(source for source, _ in states)
    try:
        restore(states)
        yield
    finally:
        restore(present)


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
