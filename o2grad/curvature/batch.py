"""One batch as a net's arguments and a target, from the forms in which users pass it."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from o2grad.state.containers import replace

Criterion = Callable[..., Any]
Pair = tuple[Any, ...]
"""The arguments of a criterion: a batch's output, and its target or its `Targets`."""

TARGET = "labels"
"""The key of the target in a batch that is a mapping, as in Hugging Face's collators."""


class Targets(tuple[Any, ...]):
    """In place of a target: the further arguments of a criterion that takes none, or several."""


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

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        """The batch with `function` applied to its tensors. One that occurs twice stays one."""
        results: dict[int, Tensor] = {}

        def once(tensor: Tensor) -> Tensor:
            if id(tensor) not in results:
                results[id(tensor)] = function(tensor)
            return results[id(tensor)]

        mapped: Batch = replace(Tensor, once, self)
        return mapped


def _names_arguments(inputs: Any, net: nn.Module) -> bool:
    """Whether `inputs` is a mapping of keywords for the net's `forward`, and not its one argument.

    It is if its keys name several parameters, or one of several that are all optional. A
    wrapper that names none, as those of `peft` do, is judged by the one module inside it.
    """
    if not isinstance(inputs, Mapping):
        return False
    try:
        signature = inspect.signature(net.forward)
        signature.bind(**inputs)
    except (TypeError, ValueError):  # A traced module has no signature.
        return False
    if not (named := sum(name in signature.parameters for name in inputs)):
        kinds = [parameter.kind.name for parameter in signature.parameters.values()]
        only_passes_on = kinds == ["VAR_POSITIONAL", "VAR_KEYWORD"] and len([*net.children()]) == 1
        return only_passes_on and _names_arguments(inputs, next(net.children()))
    first, *others = signature.parameters.values()
    return named > 1 or (bool(others) and first.default is not first.empty)
