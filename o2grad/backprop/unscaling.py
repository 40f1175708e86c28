"""Deciding whether a factor of the loss is a `GradScaler`'s, which a read leaves out.

A scaler that multiplies a watched loss is recognised at that moment. Any other factor that looks
like a scale is compared with the scalers that exist, and refused if that leaves a doubt.
"""

import gc
import inspect
import math

from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from o2grad import internals
from o2grad.capture.scaler import LossFactor
from o2grad.errors import O2Error
from o2grad.state.containers import is_ours

# A scale is a round number times a power of two. A weight that was computed has more bits.
_ROUND_BITS = 14
_LEAST_USUAL_SCALE = 2.0**7
_IN_DOUBT = (
    "The loss is multiplied by what may be a GradScaler's factor. Scale the watched loss itself, "
    "as in scaler.scale(model.watch(loss)).backward(), or write your own factor as a float."
)


def is_scale(factor: LossFactor, value: Tensor) -> bool:
    """Whether `factor`, which had this `value` in the backward, is a scaler's."""
    if factor.by_scaler or not _is_round(number := value.item()):
        return bool(factor.by_scaler)
    scalers = _scalers()
    scales = [id(scale) for scale in map(internals.scale_of, scalers) if scale is not None]
    if id(factor.tensor()) in scales:
        factor.by_scaler = True  # Later reads agree, even once the scaler is gone.
        return True
    if _equals_a_scale(number, scalers) or _may_be_orphaned(factor, value):
        raise O2Error(_IN_DOUBT)
    return False


def _may_be_orphaned(factor: LossFactor, value: Tensor) -> bool:
    """Whether a factor that no scaler owns may be that of a scaler which is gone."""
    number = value.item()
    is_usual = number >= _LEAST_USUAL_SCALE and math.log2(number).is_integer()
    if factor.by_scaler is not None or not (is_usual or internals.version(factor.alias) > 0):
        return False
    if (tensor := factor.tensor()) is None:
        return True
    # It is the user's if anything but the graph keeps it alive. Local variables do not show here.
    holders = [holder for holder in gc.get_referrers(tensor) if not inspect.isframe(holder)]
    is_in_graph = tensor is value or bool(holders)
    return is_in_graph and all(map(is_ours, holders))


def check_weight(weight: Tensor | None) -> None:
    """Refuse a ``backward(weight)`` whose weight may be a copy of a scaler's factor."""
    if weight is None or weight.numel() != 1 or weight.is_complex():
        return
    if _is_round(number := weight.item()) and _equals_a_scale(number, _scalers()):
        raise O2Error(_IN_DOUBT)


def _is_round(number: float) -> bool:
    return number > 1 and (math.frexp(number)[0] * 2**_ROUND_BITS).is_integer()


def _equals_a_scale(number: float, scalers: list[GradScaler]) -> bool:
    """Whether a scaler has this scale, or had it before its last `update`."""
    return any(
        math.isclose(number * change, scale.item(), rel_tol=1e-6)
        for scaler in scalers
        if (scale := internals.scale_of(scaler)) is not None
        for change in (1, scaler.get_growth_factor(), scaler.get_backoff_factor())
    )


def _scalers() -> list[GradScaler]:
    """All live scalers. PyTorch keeps no list, so this searches the heap, in milliseconds."""
    families = [GradScaler]
    for family in families:
        families += family.__subclasses__()
    return [holder for holder in gc.get_referrers(*families) if type(holder) in families]
