"""The damped system of a Gauss-Newton matrix, over its residuals or over its parameters."""

import torch

from o2grad.curvature.frames import Frames
from o2grad.curvature.operator import Operator
from o2grad.linalg.damped import DampedSystem
from o2grad.linalg.wide import wide_device, widened
from o2grad.memory import allocation, heap
from o2grad.timing import progress
from o2grad.tuning import tuning

_REMEDY = "Take fewer samples in a step, freeze some layers, or use L-BFGS or Adam."


def damped_system(operator: Operator, error: float) -> DampedSystem:
    """The system of a semidefinite `operator` by the cheaper route: from its frame, or dense.

    It raises before the work if that does not fit. The matrix may be off by `error`. In a frame,
    negative curvature turns positive.
    """
    heap.keep_temporaries_mapped()
    layout, frames = operator.layout, Frames(operator, [operator.layout], measures_noise=False)
    plan, size = frames.plan, operator.layout.size
    has_frame = bool(plan.layouts)
    if has_frame and plan.rank > size:
        # Where samples interact, a pass for each residual is dearer than one for each parameter.
        dense_cost = size * operator.product_cost() / tuning.dense_gain
        has_frame = frames.fit() and (plan.passes < size or plan.cost < dense_cost)
    rows = min(plan.rank, size) if has_frame else size
    count = DampedSystem.bytes(rows)
    what = f"A Gauss-Newton step solves for {rows:,} unknowns, one for each "
    what += f"{'parameter' if rows == size else 'residual'}. That"
    allocation.require(count, wide_device(layout.device), what, _REMEDY)
    with progress.before(rows**3 / 3, torch.float64, wide_device(layout.device)):
        if not has_frame:
            return DampedSystem(
                widened(operator.reserving(count, what, _REMEDY).block(layout, layout))
            )
        outer_cost = plan.rank * size**2 if rows == size else plan.gram_cost(layout)
        with progress.part(plan.cost / max(plan.cost + outer_cost, 1)):
            # A frame in float32 gets a copy in float64.
            copy = 2 * plan.bytes if layout.dtype != torch.float64 and rows < size else 0
            factors = frames.factors(layout, count + copy)
        return factors.damped_system(error)
