"""Keeping the states of random generators, so that the same numbers can be drawn again."""

import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DistributedSampler

from o2grad.state.containers import find, is_data, is_ours

_GENERATORS: tuple[type[Any], ...] = (
    torch.Generator,
    random.Random,
    np.random.RandomState,
    np.random.Generator,
    DistributedSampler,
)


# A longer container holds data, which would take long to search.
_LONGEST = 256
_PLAIN = {bool, int, float, str, type(None), Tensor}


class _Generator(NamedTuple):
    """How to get the state of a generator of any library, and how to set it."""

    get: Callable[[], Any]
    put: Callable[[Any], object]


class RandomState:
    """The states that some random generators have when this object is made."""

    __slots__ = ("_states",)

    def __init__(self, generators: Iterable[_Generator] = ()) -> None:
        self._states = [(generator, generator.get()) for generator in generators]

    @staticmethod
    def of(devices: Iterable[torch.device], holders: Iterable[Any] = ()) -> "RandomState":
        """The global generators of PyTorch, NumPy and Python, and those that the `holders` hold.

        PyTorch's are those of the CPU and of the `devices`. A holder is a loader, or any value.
        """
        held: list[Any] = [
            generator
            for holder in holders
            if type(holder) not in _PLAIN
            for generator in find(_GENERATORS, holder, objects=_may_hold, depth=3, longest=_LONGEST)
        ]
        stateful = {id(g): g for g in held if not isinstance(g, random.SystemRandom)}
        outside_torch = [
            _Generator(random.getstate, random.setstate),
            _Generator(np.random.get_state, np.random.set_state),
        ]
        return RandomState([*_defaults(devices), *outside_torch, *map(_wrap, stateful.values())])

    @staticmethod
    def of_operator(arguments: Any) -> "RandomState":
        """The generators that one PyTorch operator with these arguments may draw from."""
        devices = [*find(torch.device, arguments), *(t.device for t in find(Tensor, arguments))]
        return RandomState([*_defaults(devices), *map(_wrap, find(torch.Generator, arguments))])

    def __bool__(self) -> bool:
        """Whether it has any generator."""
        return bool(self._states)

    def now(self) -> "RandomState":
        """The present states of the same generators."""
        return RandomState(generator for generator, _ in self._states)

    def restore(self) -> None:
        for generator, state in self._states:
            generator.put(state)

    def has_advanced(self) -> bool:
        """Whether any of the generators has left this state."""
        return any(_digest(generator.get()) != _digest(state) for generator, state in self._states)

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """Run a block from this state, and then put the present one back."""
        present = self.now()
        try:
            self.restore()
            yield
        finally:
            present.restore()


def _defaults(devices: Iterable[torch.device]) -> list[_Generator]:
    generators = [_Generator(torch.get_rng_state, torch.set_rng_state)]
    for device in dict.fromkeys(d for d in devices if d.type not in ("cpu", "meta")):
        backend = torch.get_device_module(device)
        get, put = backend.get_rng_state, backend.set_rng_state
        generators.append(_Generator(partial(get, device), partial(put, device=device)))
    return generators


def _may_hold(value: Any) -> bool:
    """Whether to search an object's attributes. A mapping of another class may load its items."""
    if isinstance(value, nn.Module):
        return True
    return is_data(value) and not (
        is_ours(value) or isinstance(value, Tensor | Mapping | ModuleType)
    )


def _wrap(generator: Any) -> _Generator:
    if isinstance(generator, random.Random):
        return _Generator(generator.getstate, generator.setstate)
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return _Generator(partial(getattr, bits, "state"), partial(setattr, bits, "state"))
    if isinstance(generator, DistributedSampler):  # Its epoch is the seed of its shuffle.
        return _Generator(partial(getattr, generator, "epoch"), generator.set_epoch)
    return _Generator(generator.get_state, generator.set_state)


def _digest(state: Any) -> list[Any]:
    """A state in a form that compares by value."""
    parts: list[Any] = find((Tensor, np.ndarray, int, float), state)
    return [p if isinstance(p, int | float) else np.asarray(p).tobytes() for p in parts]
