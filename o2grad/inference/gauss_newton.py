"""`GaussNewton`, the Levenberg-Marquardt optimizer."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from o2grad.curvature.arguments import positive, whole_number
from o2grad.curvature.damped import damped_system
from o2grad.curvature.layout import Layout
from o2grad.errors import O2Error
from o2grad.inference.closure import RepeatedClosure
from o2grad.linalg.damped import DampedSystem
from o2grad.linalg.wide import widened
from o2grad.model import O2Model
from o2grad.state import interrupts
from o2grad.state.modes import exact_arithmetic
from o2grad.timing import progress

STATE_VERSION = 1
# The damping grows by 2, 4, 8, ... between the trials of one step, so these span 36 digits.
MOST_TRIALS = 16
# The most by which one step lowers the damping.
DECAY = 3
# A bound on a step's relative error, far below that of the quadratic model that it minimises.
# Within it, no time is spent on refining the step, or on float64 products for a float32 net.
STEP_TOLERANCE = 1e-3


class GaussNewton(Optimizer):
    """Levenberg-Marquardt: steps ``−(G + damping·I)⁻¹ g``, with the exact Gauss-Newton matrix `G`.

    It fits a small net on a fixed batch to many digits, as a physics-informed loss needs. The loss
    must come from ``model.criterion``, and may be a weighted sum of several calls. Their arguments
    may contain derivatives of the net. A term that bypasses the criterion, such as a weight
    penalty, is in the gradient `g` and not in `G`. The criterion should be convex. Where it
    is not, its negative curvature is taken as positive, or outweighed by more damping.

    Each step solves a system with a row for each residual or for each trainable entry, whichever
    are fewer. It never raises the loss: it tries again with more damping, and at a minimum leaves
    the parameters as they are. The damping then follows the ratio of the actual to the predicted
    decrease, by Nielsen's rule.

    Args:
        model: The wrapped net, all of whose trainable parameters are optimized.
        damping: The first damping, a positive number. The present one is
            ``param_groups[0]["damping"]``.

    Raises:
        O2Error: If `model` is not an `O2Model` with parameters, or `damping` is not positive.

    >>> model = O2Model(torch.nn.Linear(1, 1), torch.nn.MSELoss())
    >>> x = torch.tensor([[0.0], [1.0], [2.0]])
    >>> optimizer = GaussNewton(model)
    >>> for _ in range(3):
    ...     loss = optimizer.step(lambda: model.criterion(model(x), 2 * x + 1))
    >>> round(model.module.weight.item(), 4), round(model.module.bias.item(), 4)
    (2.0, 1.0)
    """

    def __init__(self, model: O2Model, damping: float = 1e-3) -> None:
        if not isinstance(model, O2Model):
            raise O2Error(
                f"GaussNewton takes the wrapped model itself, not a {type(model).__name__}. Write "
                "GaussNewton(O2Model(net, criterion)), and freeze the parameters that should stay."
            )
        if not (parameters := list(model.module.parameters())):
            raise O2Error("This model has no parameters to optimize. Wrap the net that has them.")
        self._model = model
        # All state is in the group, since some checkpoint formats keep no other keys.
        options = {"damping": positive(damping, "damping"), "steps": 0, "version": STATE_VERSION}
        super().__init__(parameters, options)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Refuse a second group, since one system is solved for all of the model's parameters.

        Args:
            param_group: As for any optimizer.

        Raises:
            O2Error: If it is called after the constructor.
        """
        if self.param_groups:
            raise O2Error(
                "GaussNewton has one group, with all of the model's parameters. Make further ones "
                "attributes of the net, and then make a new optimizer."
            )
        super().add_param_group(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from an earlier run, whose steps this one then repeats exactly.

        Args:
            state_dict: From `state_dict` of a `GaussNewton` on a model of the same kind.

        Raises:
            O2Error: If it is another optimizer's or another model's, or from a later release.
        """
        groups = state_dict.get("param_groups") if isinstance(state_dict, dict) else None
        needed = {"params", "damping", "steps", "version"}
        if not (groups and len(groups) == 1 and needed <= set(groups[0])):
            raise O2Error(
                "This is not the state of a GaussNewton. Pass what its state_dict() gave."
            )
        (group,) = groups
        if group["version"] != STATE_VERSION:
            raise O2Error(
                f"This state has version {group['version']}, and this release of o2grad reads "
                f"version {STATE_VERSION}. Upgrade o2grad."
            )
        if (count := len(group["params"])) != (own := len(self.param_groups[0]["params"])):
            raise O2Error(
                f"This state is for {count} parameters, and the model has {own}. Load it into an "
                "optimizer on the same kind of model."
            )
        positive(group["damping"], "damping")
        whole_number(group["steps"], "steps", 0)
        super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_model": self._model}

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step that lowers the loss, if there is one.

        The closure runs again for each trial, from the same buffers and random state. Afterwards,
        those and ``.grad`` are as its first call left them.

        Args:
            closure: A function that computes the loss and returns it. It may also call
                ``zero_grad()`` and one ``backward()``, but need not.

        Returns:
            The loss before the step, detached.

        Raises:
            O2Error: Before any parameter moves, if the loss did not come from the criterion or is
                not finite, if the system does not fit in memory, or if in the first step the
                closure gives two different losses at the same parameters.
        """
        if not callable(closure):
            raise O2Error(
                "GaussNewton evaluates the loss several times, so step() needs a function for it: "
                "optimizer.step(lambda: model.criterion(model(x), y))."
            )
        model, group = self._model, self.param_groups[0]
        damping = positive(group["damping"], "damping")
        repeated = RepeatedClosure(model, closure)
        operator = repeated.start().gauss_newton()._operator
        self._check_parameters(layout := operator.layout)
        if not group["steps"]:
            repeated.check_repeatable()
        with progress.reading("GaussNewton.step()", model._shows_progress()):
            with progress.aside():
                gradient = widened(operator.gradient()).unsqueeze(1)
            system = damped_system(operator, STEP_TOLERANCE * damping)
        del operator  # The trials can take the memory of its tape.
        values, damping = _search(system, gradient, layout, repeated, damping)
        with interrupts.deferred(), torch.no_grad():
            for parameter, value in values.items():
                parameter.copy_(value)
            group["damping"], group["steps"] = damping, group["steps"] + 1
        return repeated.result

    def _check_parameters(self, layout: Layout) -> None:
        if self._model._ranks().size > 1:
            raise O2Error(
                "GaussNewton needs all residuals in one process, and the ranks of "
                "DistributedDataParallel would drift apart. Run it on the unwrapped net."
            )
        own = set(self.param_groups[0]["params"])
        for entry, parameter in zip(layout.entries, layout.parameters, strict=True):
            if parameter not in own:
                raise O2Error(
                    f"The parameter {entry.name!r} came into the model after this optimizer was "
                    "made. Make a new GaussNewton."
                )


def _search(
    system: DampedSystem, gradient: Tensor, layout: Layout, closure: RepeatedClosure, damping: float
) -> tuple[dict[Tensor, Tensor], float]:
    """New values of the parameters that lower the loss, if there are any, and the next damping."""
    # Below the matrix's rounding, less damping would only magnify that.
    wide = torch.finfo(torch.float64)
    first = damping = max(damping, wide.eps * system.norm, wide.tiny**0.5)
    rounding = torch.finfo(layout.dtype).eps * abs(closure.loss)
    for trial in range(MOST_TRIALS):
        with exact_arithmetic(layout.device):
            step = system.solve(gradient, damping, STEP_TOLERANCE)
        if step is not None:
            # The decrease of the quadratic model, g·x − x·G x / 2, where G x = g − damping · x.
            predicted = (step * (gradient + damping * step)).sum().item() / 2
            values = _moved(layout, step)
            if 0 <= predicted <= rounding or all(map(torch.equal, values, values.values())):
                # Either this is a minimum, or the step is too short for the loss to show it.
                return {}, first if trial or not gradient.any() else first / DECAY
            if predicted > 0 and 0 < (decrease := closure.loss - closure.at(values)) < math.inf:
                gain = min(decrease / predicted, 1)
                return values, damping * max(1 - (2 * gain - 1) ** 3, 1 / DECAY)
        damping *= 2 ** (trial + 1)
    return {}, first


def _moved(layout: Layout, step: Tensor) -> dict[Tensor, Tensor]:
    """Each parameter's value, less its part of `step`."""
    parts = (step[span] for span in layout.spans.values())
    return {
        parameter: parameter.detach() - part.to(parameter.dtype).to(parameter).view_as(parameter)
        for parameter, part in zip(layout.parameters, parts, strict=True)
    }
