"""Reading what a loader yields as a `Batch`: tuples of any length, mappings and records."""

import dataclasses
import inspect
from collections.abc import Iterable, Mapping
from inspect import Parameter, Signature
from typing import Any

from torch import Tensor, nn

from o2grad import internals
from o2grad.checkpointing.seam import plain_module
from o2grad.curvature.batch import TARGET, Batch, Criterion, Targets
from o2grad.curvature.own_loss import own_loss
from o2grad.errors import O2Error
from o2grad.state.loaders import is_stream

_TARGETS = (TARGET, "label", "targets", "target", "y")
_INDICES = ("index", "idx", "id")
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)

AS_PAIRS = (
    "Give pairs (inputs, target), from a collate_fn or in a list such as "
    "[(x, y) for x, y, _ in loader]. Several inputs go in a tuple, and so do several targets, as "
    "in ((x, mask), (y, weight))."
)
_BY_KEYS = (
    f"Name the inputs as the net does and the target {TARGET!r}, with no other tensors. Or give "
    "pairs (inputs, target), from a collate_fn or in a list such as "
    "[((b['x'], b['mask']), b['y']) for b in loader]. A net that takes the whole mapping gets it "
    "from (b, b['y']), and several targets go in a tuple."
)


def check_loader(loader: Any) -> None:
    if is_stream(loader):
        raise O2Error(
            "hessian_over() goes through the batches again for each read, but an iterator or a "
            "generator runs only once. Pass the DataLoader itself, or list(batches)."
        )
    if isinstance(loader, Tensor | str | Mapping) or not isinstance(loader, Iterable):
        raise O2Error(
            f"hessian_over() needs batches of (inputs, target), not a {type(loader).__name__}. "
            "Pass a DataLoader, or a list of such pairs."
        )


class ItemReader:
    """Deals out a loader's item to a net and its criterion, by what their signatures take.

    Nothing is left out but indices and strings under keys of their own, since a tensor that nothing
    takes may be a weight or a mask.
    """

    def __init__(self, net: nn.Module, criterion: Criterion) -> None:
        self._net, self._has_own_loss = net, criterion is own_loss
        self._forward, self._criterion = _signature(net), _signature(criterion)
        by_name = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
        self._keywords = {p.name for p in self._forward.parameters.values() if p.kind in by_name}
        self._more_targets = _required(self._criterion)[2:]
        is_built_in = str(getattr(criterion, "__module__", "")).startswith("torch.")
        optional = {p.name for p in self._criterion.parameters.values() if p.default is not p.empty}
        self._criterion_options = set() if is_built_in else optional - self._keywords
        self.takes_second = False
        """Whether to use the second reading of each item that `has_second_reading`."""
        self.reading: str | None = None
        """How the latest item was dealt out, unless its form left no choice."""
        self.remedy = AS_PAIRS
        """How to give the latest item in a form that leaves no choice."""

    def __call__(self, item: Any) -> Batch:
        self.reading, self.remedy = None, AS_PAIRS
        if isinstance(item, Batch):
            return item
        if (fields := _fields(item)) is not None:
            self.remedy = _BY_KEYS
            if self.takes_second and (batch := self._second_reading(item, fields)):
                return batch
            try:
                return self._by_name(dict(fields))
            except O2Error:
                if batch := self._second_reading(item, fields):
                    return batch
                raise
        if isinstance(item, Tensor | tuple | list):
            return self._by_position([item] if isinstance(item, Tensor) else list(item))
        raise O2Error(
            f"Each batch must be a pair (inputs, target) or a mapping, not a "
            f"{type(item).__name__}. {AS_PAIRS}"
        )

    def has_second_reading(self, item: Any) -> bool:
        """Whether the item has a further reading, which is right if only that one runs."""
        return (fields := _fields(item)) is not None and bool(self._second_reading(item, fields))

    def _second_reading(self, item: Any, fields: dict[Any, Any]) -> Batch | None:
        """For a net that takes the whole item, or whose ``**kwargs`` would swallow the target."""
        keys = [TARGET] if TARGET in fields else [key for key in fields if key in _TARGETS]
        if self._has_own_loss or len(keys) != 1 or not self._criterion_options.isdisjoint(fields):
            return None
        if any(name not in fields for name in self._more_targets):
            return None
        key, more = keys[0], [fields[name] for name in self._more_targets]
        target = Targets([fields[key], *more]) if more else fields[key]
        if len(_required(self._forward)) == 1 and self._keywords.isdisjoint(fields):
            self.reading = f"all of it as the net's input, and {key!r} as its target"
            return Batch((item,), {}, target)
        if key != TARGET and key not in self._keywords and _binds(self._forward, **fields):
            self.reading = f"{key!r} as its target, which the net must not use"
            # It is not known whether the net is meant to get it, so a net that uses it must fail.
            return Batch((), fields | {key: _HiddenTarget()}, target)
        return None

    def _by_position(self, entries: list[Any]) -> Batch:
        """The criterion gets the last entries, as many as it needs, and the net the others."""
        wanted = len(self._more_targets) + 1
        if _binds(self._criterion, None) and not (
            len(entries) > 1 and _binds(self._criterion, None, None)
        ):
            wanted = 0
        if (count := len(entries) - wanted) < 1:
            raise O2Error(
                "Each batch must be a pair (inputs, target) or a mapping, but this one lacks a "
                "target that the criterion takes. Give (x, x) for an autoencoder and (x, None) if "
                "the criterion ignores its target. Pass a single batch as [(inputs, target)]."
            )
        inputs, targets = entries[:count], entries[count:]
        target = targets[0] if wanted == 1 else Targets(targets)
        if count == 1:
            return self._of_input(inputs[0], target)
        if self._has_own_loss or not self._takes(count):
            raise O2Error(
                f"This batch has {len(entries)} entries, but the net does not require "
                f"{count} inputs, so it is not known what each is for. {AS_PAIRS}"
            )
        self.reading = f"its first {count} entries as the net's inputs, and the rest as the target"
        return Batch(tuple(inputs), {}, target)

    def _takes(self, count: int) -> bool:
        """Whether the net requires `count` inputs, or takes any number and nothing else.

        An entry for an optional input may as well be the target, with a weight after it. A wrapper
        with ``*args, **kwargs`` may hide such an input.
        """
        kinds = [parameter.kind for parameter in self._forward.parameters.values()]
        takes_any = kinds == [Parameter.VAR_POSITIONAL] and not self._criterion_options
        return takes_any or count == len(_required(self._forward))

    def _by_name(self, fields: dict[Any, Any]) -> Batch:
        """The criterion gets the fields that are named as targets, and the net the others."""
        if self._has_own_loss:
            return Batch((), {k: v for k, v in fields.items() if k != TARGET}, fields.get(TARGET))
        unclear = O2Error(
            f"This batch has the keys {', '.join(map(repr, fields))}, and the net takes "
            f"({', '.join(self._forward.parameters)}), so it is not known what each is for. "
            + _BY_KEYS
        )
        if any(name not in fields for name in self._more_targets):
            raise unclear
        more = [fields[n] if n in self._keywords else fields.pop(n) for n in self._more_targets]
        if len(keys := self._target_keys(fields)) > 1:
            raise unclear
        target = fields[keys[0]] if keys else None
        if keys and keys[0] not in _required(self._forward):
            del fields[keys[0]]
        if not self._criterion_options.isdisjoint(fields):
            raise unclear
        if more:
            target = Targets([target, *more])
        elif not keys and not _binds(self._criterion, None, None):
            target = Targets()
        if not _binds(self._forward, **fields):
            fields = self._without_notes(fields)
        if keys != [TARGET]:
            self.reading = f"{keys[0]!r} as its target" if keys else "no target"
        if _binds(self._forward, **fields):
            return Batch((), fields, target)
        if len(fields) != 1 or not (keys or target is not None):
            raise unclear
        ((key, value),) = fields.items()
        if key in self._keywords:
            raise unclear
        self.reading = f"{key!r} as the net's input, and {self.reading or 'its labels'}"
        return self._of_input(value, target)

    def _target_keys(self, fields: dict[Any, Any]) -> list[Any]:
        """The keys that may be the target's: by their names, or else the one that is left over."""
        if TARGET in fields:
            return [TARGET]
        required = [key for key in _required(self._forward) if key in _TARGETS and key in fields]
        needs_target = _binds(self._criterion, None, None) and not _binds(self._criterion, None)
        if needs_target and required == [key for key in _TARGETS if key in fields] != []:
            return required
        if _binds(self._forward, **fields):  # With `**kwargs`, the net may read any other key.
            return []
        spare = [key for key in fields if key not in self._keywords]
        if named := [key for key in spare if key in _TARGETS]:
            return named
        if not _binds(self._criterion, None, None):
            return []
        left = [key for key in self._without_notes(fields) if key in spare]
        return left if len(spare) < len(fields) else []

    def _without_notes(self, fields: dict[Any, Any]) -> dict[Any, Any]:
        """The fields without the indices and strings that the net does not name, if any remain."""
        kept = {
            key: value
            for key, value in fields.items()
            if key in self._keywords or not (key in _INDICES or _is_text(value))
        }
        return kept or fields

    def _of_input(self, inputs: Any, target: Any) -> Batch:
        # A DataLoader turns a tuple of inputs into a list, so the net's signature has to tell.
        if type(inputs) is list and not _binds(self._forward, None):
            inputs = tuple(inputs)
        elif type(inputs) is list and len(inputs) > 1 and _binds(self._forward, *inputs):
            self.reading = self.reading or "a list, which is not a tuple, as the net's one input"
        return Batch.of_input(inputs, target, self._net)


class _HiddenTarget:
    """Takes the place of a target among a net's keywords."""


def _fields(item: Any) -> dict[Any, Any] | None:
    """The entries of an item by name; `None` if it has no names, or its order says as much."""
    if isinstance(item, Mapping):
        return dict(item)
    if dataclasses.is_dataclass(item):
        return {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
    names: tuple[str, ...] = getattr(item, "_fields", ()) if isinstance(item, tuple) else ()
    if any(name in _TARGETS for name in names[:-1]) and names[-1] not in _TARGETS:
        return dict(zip(names, item, strict=True))
    return None


def _is_text(value: Any) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    return all(isinstance(item, str) for item in items)


def _signature(function: Any) -> Signature:
    if isinstance(function, nn.Module):
        function = plain_module(internals.before_compiling(function)).forward
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):  # A traced module or a built-in function has none.
        return inspect.signature(lambda first, second=None, /, *others: None)


def _required(signature: Signature) -> list[str]:
    parameters = signature.parameters.values()
    return [p.name for p in parameters if p.kind in _POSITIONAL and p.default is p.empty]


def _binds(signature: Signature, /, *args: Any, **kwargs: Any) -> bool:
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True
