"""The one exception type that o2grad raises on purpose."""

import math
from collections.abc import Sequence

from torch import Tensor


class O2Error(RuntimeError):
    """A request that o2grad cannot answer exactly. The message gives the cause and a remedy."""


NOT_FINITE = (
    "The loss is finite, but its derivatives are not. Look for a sqrt, log, norm or division at "
    "zero, or an exp that overflows, and add an epsilon or use float64."
)
NO_PARAMETER = (
    "The loss reaches no trainable parameter of this model. Compute it from the model's output, "
    "outside torch.no_grad() and without detach(), and check that the parameters require grad."
)


def not_finite_at(places: list[str]) -> O2Error:
    listed = "; or at ".join([*dict.fromkeys(places)][:3])
    return O2Error(
        f"The loss is finite, but its derivatives are not, at {listed}. Keep that operation away "
        "from its singular point with an epsilon, or, if it overflows, use float64."
    )


def require_finite(checksum: Tensor) -> None:
    if not math.isfinite(checksum.item()):
        raise O2Error(NOT_FINITE)


def not_scalar(shape: Sequence[int]) -> O2Error:
    return O2Error(
        f"The loss has shape {tuple(shape)}, but a Hessian needs a scalar. Reduce it with .mean() "
        "or .sum(), or give the criterion reduction='mean'."
    )
