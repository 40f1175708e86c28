"""Finding the call of one of PyTorch's loss functions that a loss came from."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode

from o2grad import internals


class LossCall(NamedTuple):
    """A call without its first argument, the prediction."""

    function: Callable[..., Tensor]
    others: tuple[Any, ...]
    options: dict[str, Any]


class LossCalls(TorchFunctionMode):
    """Notes the last call in its block of a function that has a `reduction`."""

    _last: tuple[Tensor, LossCall] | None = None
    _node: object = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = internals.all_keywords(func, kwargs)
        result = func(*args, **kwargs)
        if args and "reduction" in kwargs:
            self._last = args[0], LossCall(func, args[1:], kwargs)
            self._node = getattr(result, "grad_fn", None)
        return result

    def behind(self, loss: Tensor) -> tuple[Tensor, LossCall] | None:
        """That prediction and call, if `loss` is their result. After ``loss += x`` it is not."""
        return self._last if loss.grad_fn is self._node else None
