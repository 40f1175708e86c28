"""An optimizer's closure as a function of the parameters alone."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from o2grad.capture.record import Record
from o2grad.curvature.arguments import describe, real
from o2grad.curvature.hessian import Hessian
from o2grad.errors import NO_PARAMETER, O2Error, not_scalar
from o2grad.graph.saved import GraphFreedError
from o2grad.model import O2Model
from o2grad.state.reach import is_function, reached_from
from o2grad.state.snapshot import Snapshot, preserved

# Two losses count as the same within this share, since some GPU kernels sum in no fixed order.
SAME_LOSS = 1e-4
# Through how many functions the generators that a closure draws from are looked for.
_DEPTH = 3

_ONE_BACKWARD = (
    "Add up all the losses from model.criterion, and return that sum as a tensor. The closure "
    "needs no backward(), and may call it only on that sum."
)
_TRIED = (
    "The last backward() was at parameters that GaussNewton only tried. Run forward and "
    "backward() again, or pass a loss to model.hessian(loss)."
)


class RepeatedClosure:
    """One step's calls of a `closure`, of which only the first leaves a trace.

    The others start from the same buffers and random state, so they see the same dropout masks and
    sampled points.
    """

    result: Any
    """What the first call returned, without its graph."""
    loss: float

    def __init__(self, model: O2Model, closure: Callable[[], Any]) -> None:
        self._model, self._closure = model, closure
        self._before = Snapshot.of(model, *reached_from([closure], _DEPTH, is_function))

    def start(self) -> Hessian:
        """Make the first call, and return the Hessian of its loss."""
        earlier = self._record()
        result, self.loss = self._call()
        self.result = result.detach() if isinstance(result, Tensor) else result
        record = None if self._record() is earlier else self._record()
        if isinstance(result, Tensor) and result.requires_grad:
            try:
                return self._model.hessian(result)
            except GraphFreedError as error:
                raise O2Error(f"The closure has freed its loss's graph. {_ONE_BACKWARD}") from error
        if record is None:
            raise O2Error(f"{NO_PARAMETER} The closure must return it without item().")
        total = sum(
            (r.value if r.weight is None else r.value * r.weight).sum() for r in record.roots
        )
        if math.isfinite(self.loss) and not _are_same(float(total), self.loss):
            raise O2Error(
                f"The closure returned {self.loss:g}, but its last backward() was of a loss of "
                f"{float(total):g}. {_ONE_BACKWARD}"
            )
        return self._model.hessian()

    def at(self, values: Mapping[Tensor, Tensor]) -> float:
        """The loss with other `values` for some parameters."""
        gradients, record = {p: p.grad for p in self._model.parameters()}, self._record()
        try:
            with preserved(self._before):
                with torch.no_grad():
                    for parameter, value in values.items():
                        parameter.copy_(value)
                for parameter in gradients:
                    parameter.grad = None
                return self._call()[1]
        finally:
            for parameter, gradient in gradients.items():
                parameter.grad = gradient
            if self._record() is not record:
                self._model._watcher.forget(_TRIED)

    def check_repeatable(self) -> None:
        """Raise unless a second call at the same parameters gives the same loss."""
        if not _are_same(again := self.at({}), self.loss):
            raise O2Error(
                f"The closure gave the losses {self.loss:g} and {again:g} at the same parameters, "
                "so no step can be judged by it. Fetch the batch outside the closure."
            )

    def _call(self) -> tuple[Any, float]:
        with torch.enable_grad():
            result = self._closure()
        if isinstance(result, Tensor) and result.numel() != 1:
            raise not_scalar(result.shape)
        if (loss := real(result)) is None:
            raise O2Error(
                f"The closure must return a real scalar tensor, not {describe(result)}. End it "
                "with `return loss`."
            )
        return result, loss

    def _record(self) -> Record | None:
        """The model's last watched backward, if it has one."""
        with suppress(O2Error):
            return self._model._watcher.record()
        return None


def _are_same(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=SAME_LOSS)
