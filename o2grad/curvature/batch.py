"""One batch as a net's arguments and a target, from the forms in which users pass it."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, NamedTuple

from torch import Tensor, nn

from o2grad.checkpointing.seam import plain_module
from o2grad.errors import O2Error
from o2grad.state.containers import replace

Criterion = Callable[[Any, Any], Any]
Pair = tuple[Any, Any]
"""The arguments of a criterion: a batch's output and its target."""

TARGET = "labels"
"""The key of the target in a batch that is a mapping, as in Hugging Face's collators."""


class Batch(NamedTuple):
    """A batch whose loss is ``criterion(net(*args, **kwargs), target)``."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    target: Any

    @staticmethod
    def of_input(input: Any, target: Any, net: nn.Module) -> "Batch":
        """From the arguments of `O2Model.get_hessian_from_input`."""
        if _names_arguments(input, net):
            return Batch((), dict(input), target)
        return Batch(input if type(input) is tuple else (input,), {}, target)

    @staticmethod
    def of_item(item: Any, net: nn.Module) -> "Batch":
        """From what a loader yields: a pair ``(inputs, target)``, or a mapping."""
        if isinstance(item, Batch):
            return item
        if isinstance(item, Mapping):
            kwargs = dict(item)
            target = kwargs.pop(TARGET, None)
            return Batch((), kwargs, target)
        if not isinstance(item, tuple | list) or len(item) != 2:
            kind = type(item).__name__
            found = f"a {kind} of {len(item)}" if isinstance(item, Sized) else f"a {kind}"
            raise O2Error(
                f"Each batch must be a pair (inputs, target) or a mapping, not {found}. Put "
                "several inputs in a tuple, and pass a single batch as [(inputs, target)]."
            )
        inputs, target = item
        # A DataLoader turns a tuple of inputs into a list, so the net's signature has to tell.
        if type(inputs) is list and not _takes_one_argument(net):
            inputs = tuple(inputs)
        return Batch.of_input(inputs, target, net)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        """The batch with `function` applied to its tensors. One that occurs twice stays one."""
        results: dict[int, Tensor] = {}

        def once(tensor: Tensor) -> Tensor:
            if id(tensor) not in results:
                results[id(tensor)] = function(tensor)
            return results[id(tensor)]

        mapped: Batch = replace(Tensor, once, self)
        return mapped


def check_loader(loader: Any) -> None:
    if isinstance(loader, Iterator):
        raise O2Error(
            "hessian_over() goes through the batches again for each read, but an iterator or a "
            "generator runs only once. Pass the DataLoader itself, or list(batches)."
        )
    if isinstance(loader, Tensor | str | Mapping) or not isinstance(loader, Iterable):
        raise O2Error(
            f"hessian_over() needs batches of (inputs, target), not a {type(loader).__name__}. "
            "Pass a DataLoader, or a list of such pairs."
        )


def _names_arguments(inputs: Any, net: nn.Module) -> bool:
    """Whether `inputs` is a mapping of keywords for the net's `forward`, and not its one argument.

    It is if its keys name several parameters, or one of several that are all optional.
    """
    if not isinstance(inputs, Mapping):
        return False
    try:
        signature = inspect.signature(net.forward)
        signature.bind(**inputs)
    except (TypeError, ValueError):  # A traced module has no signature.
        return False
    if not (named := sum(name in signature.parameters for name in inputs)):
        return False
    first, *others = signature.parameters.values()
    return named > 1 or (bool(others) and first.default is not first.empty)


def _takes_one_argument(net: nn.Module) -> bool:
    try:
        inspect.signature(plain_module(net).forward).bind(None)
    except TypeError:
        return False
    return True
