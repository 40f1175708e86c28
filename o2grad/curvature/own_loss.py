"""Nets that compute their own loss, as Hugging Face's do, split into a prediction and a criterion.

The split is at the net's call of one of PyTorch's loss functions. Only that call can tell how much
a batch counts, and where the Gauss-Newton part ends.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode

from o2grad import internals
from o2grad.curvature.batch import TARGET, Batch
from o2grad.errors import O2Error


class LossCall(NamedTuple):
    """A call of a loss function, without its first argument, the prediction."""

    function: Callable[..., Tensor]
    others: tuple[Any, ...]
    options: dict[str, Any]


class LossCallRecorder(TorchFunctionMode):
    """Notes the last call in its block of a PyTorch function that has a `reduction`."""

    _last: tuple[Tensor, LossCall] | None = None
    _node: object = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = internals.all_keywords(func, kwargs)
        result = func(*args, **kwargs)
        if args and "reduction" in kwargs:
            self._last = args[0], LossCall(func, args[1:], kwargs)
            self._node = getattr(result, "grad_fn", None)
        return result

    def call_that_gave(self, loss: Tensor) -> tuple[Tensor, LossCall] | None:
        """The prediction and the call, if `loss` is their result. After ``loss += x`` it is not."""
        return self._last if loss.grad_fn is self._node else None


def own_loss(prediction: Tensor, call: LossCall) -> Tensor:
    """The criterion of a net that has its own loss. It takes the result of `split_own_loss`."""
    return call.function(prediction, *call.others, **call.options)


def split_own_loss(forward: Callable[..., Any], batch: Batch) -> tuple[Tensor, LossCall]:
    """Run `forward` with the batch's labels, and return its prediction and its loss call."""
    loss = None
    if batch.kwargs:
        labels = {} if batch.target is None else {TARGET: batch.target}
        with LossCallRecorder() as recorder:
            output = forward(**batch.kwargs | labels)
        loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if not isinstance(loss, Tensor):
        raise O2Error(
            "This model has no criterion. Pass one, as in O2Model(net, nn.MSELoss()). A net that "
            f"returns its own `loss` needs none, if each batch is a mapping with the {TARGET!r}."
        )
    if (found := recorder.call_that_gave(loss)) is None:
        raise O2Error(
            "The net's own loss is not simply the result of one of PyTorch's loss functions, so "
            "its batches cannot be weighted. Give the O2Model a criterion(output, labels), or take "
            "model.hessian(loss) of each batch, and add those with weights of your own."
        )
    return found
