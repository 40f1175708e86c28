"""Batches that are mappings, and nets that compute their own loss, as Hugging Face's do."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from o2grad.curvature.dataset.probes import Pair
from o2grad.curvature.own_loss import LossCall, LossCalls
from o2grad.errors import O2Error

TARGET = "labels"


class Keywords(NamedTuple):
    """Inputs that the net takes by name."""

    named: dict[str, Any]


def split(batch: Mapping[str, Any]) -> Pair:
    named = dict(batch)
    target = named.pop(TARGET, None)
    return Keywords(named), target


def names_arguments(inputs: Any, net: nn.Module) -> bool:
    """Whether `inputs` is a mapping that is meant for several parameters, and not for the first."""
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


def own_loss(prediction: Tensor, call: LossCall) -> Tensor:
    """The criterion for what `run_to_own_loss` returns."""
    return call.function(prediction, *call.others, **call.options)


def run_to_own_loss(forward: Callable[..., Any], inputs: Any, target: Any) -> Pair:
    """The net's prediction, and the call by which it made its loss of that.

    Only that call can tell how much the batch counts, and where the Gauss-Newton part ends.
    """
    loss = None
    if isinstance(inputs, Keywords):
        with LossCalls() as calls:
            output = forward(**inputs.named | ({} if target is None else {TARGET: target}))
        loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if not isinstance(loss, Tensor):
        raise O2Error(
            "This model has no criterion. Pass one, as in O2Model(net, nn.MSELoss()). A net that "
            f"returns its own `loss` needs none, if each batch is a mapping with the {TARGET!r}."
        )
    if (found := calls.behind(loss)) is None:
        raise O2Error(
            "The net's own loss is not simply the result of one of PyTorch's loss functions, so "
            "its batches cannot be weighted. Give the O2Model a criterion(output, labels), or take "
            "model.hessian(loss) of each batch, and add those with weights of your own."
        )
    return found
