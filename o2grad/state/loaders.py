"""Keeping the state of a loader, so that a pass repeats and leaves an epoch in progress alone."""

import io
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from o2grad.errors import O2Error
from o2grad.state.containers import is_data

_CONTAINERS = (list, set, deque, dict, OrderedDict, defaultdict)
# A longer container, or an array of more bytes, holds data and not an order of samples or buckets.
_LONGEST = 256
_LARGEST = 2**25

Attributes = dict[str, Any]


def is_stream(value: Any) -> bool:
    """Whether `value` is an iterator whose position no attribute holds, as a generator's is."""
    if not isinstance(value, Iterator) or isinstance(value, io.IOBase):
        return False
    return not hasattr(value, "__dict__") or type(value).__module__ == DataLoader.__module__


class LoaderState:
    """The attributes that a loader and the objects within it have when this object is made.

    Those are its samplers, its dataset, and the loaders that it wraps. They keep there
    which epoch it is, in what order the samples come, and how far they have got.
    """

    def __init__(self, loader: Iterable[Any]) -> None:
        if isinstance(loader, DataLoader) and not hasattr(loader, "__del__"):
            # Accelerate's loaders enter themselves in a global list, and leave it after any pass.
            original, loader = loader, object.__new__(type(loader))
            vars(loader).update(vars(original))
        self.loader = loader
        """What a pass should go through."""
        found: dict[int, Any] = {}
        _collect(loader, found)
        self._parts = list(found.values())
        self._attributes = _copied(self._parts, [vars(part) for part in self._parts])

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """Run a block with copies of those attributes, and then put the present ones back."""
        present = [dict(vars(part)) for part in self._parts]
        try:
            copies = _copied(self._parts, self._attributes)
            for part, attributes in zip(self._parts, copies, strict=True):
                if attributes.get("persistent_workers"):
                    # They serve one epoch at a time, and never draw the same numbers again.
                    attributes["persistent_workers"] = False
                _assign(part, attributes)
            yield
        finally:
            for part, attributes in zip(self._parts, present, strict=True):
                _assign(part, attributes)


class _Withheld:
    """Stands in for an iterator that a loader holds, whose items a pass would take for good."""

    def __iter__(self) -> "_Withheld":
        return self

    def __next__(self) -> NoReturn:
        raise O2Error(
            "This loader draws from an iterator that it keeps, which would be used up, and which "
            "an epoch in progress needs. Pass a plain DataLoader of the same data, or "
            "list(batches)."
        )


def _collect(value: Any, found: dict[int, Any], depth: int = 8) -> None:
    """Add the iterable objects and the datasets in `value` to `found`, by their ids."""
    items: Iterable[Any] = ()
    if isinstance(value, list | tuple | dict):
        if len(value) <= _LONGEST:
            items = value.values() if isinstance(value, dict) else value
    elif id(value) not in found and _may_iterate(value):
        found[id(value)], items = value, vars(value).values()
    elif id(value) not in found and _is_indexed(value):
        found[id(value)], items = value, filter(_is_indexed, vars(value).values())
    for item in items if depth else ():
        _collect(item, found, depth - 1)


def _may_iterate(value: Any) -> bool:
    """Whether `value` is an object that may keep the state of an iteration in its attributes."""
    if isinstance(value, Tensor | np.ndarray | Mapping | io.IOBase) or is_stream(value):
        return False
    return isinstance(value, Iterable) and is_data(value) and hasattr(value, "__dict__")


def _is_indexed(value: Any) -> bool:
    """Whether `value` is a map-style dataset, which may shuffle itself as its items are read."""
    return isinstance(value, Dataset) and is_data(value) and not isinstance(value, Iterable)


def _is_order(value: Any) -> bool:
    """Whether `value` is a tensor or an array of distinct indices.

    Labels are not. If they were put back without their inputs, the two would no longer match.
    """
    if type(value) not in (Tensor, np.ndarray) or value.ndim != 1:
        return False
    if isinstance(value, np.ndarray):
        is_index, unique = value.dtype.kind in "iu", np.unique
    else:
        is_index = value.dtype in (torch.int32, torch.int64) and value.layout == torch.strided
        unique = torch.unique
    return is_index and value.nbytes <= _LARGEST and len(unique(value)) == len(value)


def _copied(parts: list[Any], attributes: list[Attributes]) -> list[Attributes]:
    """The `attributes` of the `parts`, with copies of what may be shuffled in place.

    An iterable's streams are withheld. A map-style dataset keeps those, its data and its caches.
    """
    copies: dict[int, Any] = {}

    def copy(value: Any) -> Any:
        if id(value) in copies:
            return copies[id(value)]
        if type(value) is np.ndarray and value.nbytes <= _LARGEST:
            copies[id(value)] = value.copy()
        elif type(value) is Tensor and _is_order(value):
            copies[id(value)] = value.clone()
        elif type(value) in _CONTAINERS:
            own = copies[id(value)] = value.copy()
            if len(own) <= _LONGEST and not isinstance(own, set):
                for key in list(own) if isinstance(own, dict) else range(len(own)):
                    if type(own[key]) is not np.ndarray or own[key].dtype.kind == "i":
                        own[key] = copy(own[key])
        return _Withheld() if is_stream(value) else copies.get(id(value), value)

    def copy_order(value: Any) -> Any:
        if type(value) is list:
            return copies.setdefault(id(value), value.copy())
        return copy(value) if _is_order(value) else value

    return [
        {name: (copy_order if _is_indexed(part) else copy)(value) for name, value in own.items()}
        for part, own in zip(parts, attributes, strict=True)
    ]


def _assign(part: Any, attributes: Attributes) -> None:
    """Write past `__setattr__`, with which a `DataLoader` guards its options."""
    own = vars(part)
    own.update(attributes)
    for name in own.keys() - attributes.keys():
        del own[name]
