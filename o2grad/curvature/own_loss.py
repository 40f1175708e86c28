"""Nets that compute their own loss, as Hugging Face's do, split into predictions and a criterion.

The split is at the net's calls of PyTorch's loss functions. Only those can tell how much a batch
counts, and where the Gauss-Newton part ends.
"""

import operator
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.overrides import TorchFunctionMode

from o2grad import internals
from o2grad.capture.loss import check_loss
from o2grad.curvature.batch import TARGET, Batch
from o2grad.errors import O2Error
from o2grad.graph.walk import children, kind
from o2grad.internals import Node

# The nodes with which a net may add up its losses.
_ARITHMETIC = ("Add", "Sub", "Neg", "Mul", "Div", "Stack", "Sum", "Mean", "Clone", "ToCopy")


class LossCall(NamedTuple):
    """A call of a loss function, without its first argument, the prediction."""

    function: Callable[..., Tensor]
    others: tuple[Any, ...]
    options: dict[str, Any]
    factor: float = 1
    """What its result is multiplied by in the loss."""

    def __call__(self, prediction: Tensor) -> Tensor:
        loss = self.function(prediction, *self.others, **self.options)
        return loss if self.factor == 1 else self.factor * loss


Terms = tuple[tuple[Tensor, ...], tuple[LossCall, ...]]
"""The terms of a loss: the predictions, and the call that each of them goes into."""


class LossCallRecorder(TorchFunctionMode):
    """Notes the calls in its block of PyTorch's functions that reduce a loss to a scalar."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: dict[Node, tuple[Tensor, LossCall]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = internals.all_keywords(func, kwargs)
        result = func(*args, **kwargs)
        reduces = args and kwargs.get("reduction", "none") != "none"
        if reduces and (node := getattr(result, "grad_fn", None)) is not None:
            self._calls[node] = args[0], LossCall(func, args[1:], kwargs)
        return result

    def call_that_gave(self, loss: Tensor) -> tuple[Tensor, LossCall] | None:
        """The prediction and the call, if `loss` is their result. After ``loss += x`` it is not."""
        return self._calls.get(loss.grad_fn)

    def terms_of(self, loss: Tensor) -> Terms | None:
        """The calls whose results add up to `loss`, with constant factors; else `None`."""
        if found := self.call_that_gave(loss):
            return (found[0],), (found[1],)
        reached, waiting = set(), [loss.grad_fn]
        while waiting:
            if (node := waiting.pop()) is not None and node not in reached:
                reached.add(node)
                if node not in self._calls:
                    if kind(node).partition("Backward")[0] not in _ARITHMETIC:
                        return None
                    waiting += children(node)
        if loss.numel() != 1 or not (ends := [node for node in self._calls if node in reached]):
            return None
        factors = torch.autograd.grad(loss, [GradientEdge(n, 0) for n in ends], create_graph=True)
        if any(factor.requires_grad for factor in factors):
            return None
        predictions, calls = zip(*map(self._calls.__getitem__, ends), strict=True)
        pairs = zip(calls, factors, strict=True)
        return predictions, tuple(call._replace(factor=factor.item()) for call, factor in pairs)


def own_loss(predictions: tuple[Tensor, ...], calls: tuple[LossCall, ...]) -> Tensor:
    """The criterion of a net that has its own loss. It takes the result of `split_own_loss`."""
    return reduce(operator.add, (call(p) for p, call in zip(predictions, calls, strict=True)))


def unweighted(finding: str) -> O2Error:
    return O2Error(
        f"The net's own loss {finding}, so its batches cannot be weighted. Give the O2Model a "
        "criterion(output, labels), or take model.hessian(loss) of each batch, and add those with "
        "weights of your own."
    )


def split_own_loss(forward: Callable[..., Any], batch: Batch) -> Terms:
    """Run `forward` with the batch's labels, and return the terms of its loss."""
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
    check_loss(loss)
    if (terms := recorder.terms_of(loss)) is None:
        raise unweighted("is not a sum of constant multiples of PyTorch's loss functions")
    return terms
