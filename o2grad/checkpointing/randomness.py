"""Saving the states of random generators, and drawing from them again."""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from o2grad.checkpointing.nested import find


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
