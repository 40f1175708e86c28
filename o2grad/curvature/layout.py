"""The order of a Hessian's rows, and the names that select them."""

import difflib
import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from o2grad.errors import NO_PARAMETER, O2Error
from o2grad.operations.signatures import Signature, signatures


class Entry(NamedTuple):
    """One parameter of a `Layout`. `number` is its index among the model's trainable ones."""

    number: int
    name: str
    shape: torch.Size
    layer: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Layout:
    """Which parameters a Hessian's rows stand for, in order, and where each one's rows lie."""

    entries: tuple[Entry, ...]
    aliases: Mapping[str, str]
    """The further names of tied parameters, each with the first name."""
    dtype: torch.dtype
    device: torch.device
    signatures: Mapping[str, Signature]
    """How to recognise each layer's calls on a tape, by the layer's name."""
    all_parameters: tuple[Tensor, ...] = field(compare=False, repr=False)
    """The model's trainable parameters by `Entry.number`, whichever of them are selected."""

    @staticmethod
    def of(module: nn.Module, parameters: Mapping[str, Tensor]) -> "Layout":
        """The layout of all the trainable `parameters` of `module`, which must be real."""
        if not parameters:
            raise O2Error(NO_PARAMETER)
        for name, parameter in parameters.items():
            if parameter.is_complex():
                raise O2Error(
                    f"The parameter {name!r} is complex. Store it as a real one with a last axis "
                    "of two, and apply torch.view_as_complex in forward."
                )
        first = {id(parameter): name for name, parameter in parameters.items()}
        own = {
            name: first[id(parameter)]
            for name, parameter in module.named_parameters(remove_duplicate=False)
            if id(parameter) in first
        }
        aliases = {name: key for name, key in own.items() if name not in parameters}
        entries = tuple(
            Entry(number, name, parameter.shape, name.rpartition(".")[0])
            for number, (name, parameter) in enumerate(parameters.items())
        )
        dtype = functools.reduce(torch.promote_types, (p.dtype for p in parameters.values()))
        device = next(iter(parameters.values())).device
        by_name = {entry.name: entry.number for entry in entries}
        numbers = {name: by_name[key] for name, key in own.items()}
        tensors = tuple(parameters.values())
        return Layout(entries, aliases, dtype, device, signatures(module, numbers), tensors)

    @staticmethod
    def of_chosen(module: nn.Module, tensors: Mapping[str, Tensor]) -> "Layout":
        """The layout of any `tensors`, each of which is a layer of its own."""
        layout = Layout.of(module, tensors)
        return replace(
            layout,
            entries=tuple(entry._replace(layer=entry.name) for entry in layout.entries),
            # A computed tensor would keep its graph alive.
            all_parameters=tuple(t if t.is_leaf else t.detach() for t in tensors.values()),
        )

    def is_like(self, other: "Layout") -> bool:
        """Whether both have the same parameters' names and shapes, dtype and device."""
        return (self.entries, self.dtype, self.device) == (other.entries, other.dtype, other.device)

    @property
    def parameters(self) -> list[Tensor]:
        """The live parameter of each entry, in the order of the rows."""
        return [self.all_parameters[entry.number] for entry in self.entries]

    @functools.cached_property
    def size(self) -> int:
        return sum(entry.size for entry in self.entries)

    @functools.cached_property
    def spans(self) -> dict[Entry, slice]:
        """Each parameter's rows."""
        spans, start = {}, 0
        for entry in self.entries:
            spans[entry] = slice(start, start := start + entry.size)
        return spans

    @property
    def offsets(self) -> dict[int, int]:
        """Each parameter's first row, by its number."""
        return {entry.number: span.start for entry, span in self.spans.items()}

    def by_layer(self) -> dict[str, "Layout"]:
        """Each layer with the parameters that it owns directly."""
        owned: dict[str, list[Entry]] = {}
        for entry in self.entries:
            owned.setdefault(entry.layer, []).append(entry)
        return {layer: replace(self, entries=tuple(entries)) for layer, entries in owned.items()}

    def span_of(self, part: "Layout") -> slice:
        """The rows of `part`, whose parameters must be consecutive here."""
        return slice(self.spans[part.entries[0]].start, self.spans[part.entries[-1]].stop)

    def select(self, names: Iterable[str]) -> "Layout":
        """The parameters that have these names or lie beneath them, in their present order."""
        chosen = {name for given in names for name in self._beneath(given)}
        return replace(self, entries=tuple(e for e in self.entries if e.name in chosen))

    def _beneath(self, given: str) -> list[str]:
        if not isinstance(given, str):
            raise O2Error(
                f"A layer's name is a string, not {given!r}. Pass names from h.layers, each as "
                "an argument of its own."
            )

        def matches(name: str) -> bool:
            return given in ("", name) or name.startswith(given + ".")

        own = [entry.name for entry in self.entries]
        if given in own:  # A chosen tensor's name may begin another's.
            return [given]
        tied = [first for name, first in self.aliases.items() if matches(name) and first in own]
        if found := list(filter(matches, own)) or tied:
            return found
        layers = list(self.by_layer())
        close = difflib.get_close_matches(given, [*layers, *own], n=1)
        listed = ", ".join(map(repr, layers[:12])) + (", ..." if len(layers) > 12 else "")
        raise O2Error(
            f"Unknown layer {given!r}: no trainable parameter of this Hessian has that name or "
            f"lies beneath it. {f'Did you mean {close[0]!r}? ' if close else ''}"
            f"Use a name from h.layers: {listed}."
        )
