"""Refusing batches with the samples on the second axis, where that would change their weights.

A mean over the first axis and a sum over the second is a mean over the samples if those come first,
and a sum over them if time does. The criterion cannot tell which, but the net can: time steps
affect each other, and samples do not.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from o2grad.curvature.batch import Batch, Criterion, Pair
from o2grad.curvature.dataset.probes import FAILURES, Unsplittable, map_tensors, tensors_of
from o2grad.state.containers import find


def refuse_time_major(
    batch: Batch, pair: Pair, criterion: Criterion, averages: bool, predict: Callable[[Batch], Pair]
) -> None:
    """Raise if the samples come second, and only one of the first two axes is averaged.

    The `criterion` `averages` over the first axis, or sums. `pair` has its arguments for the
    `batch`. `predict` gives them too, always from one random state, and with the net in evaluation
    mode so that BatchNorm does not mix the samples.
    """
    tensors = tensors_of(pair)
    output = next((tensor for tensor in tensors if tensor.requires_grad and tensor.ndim), None)
    if output is None or (grid := (tensors[-1] if tensors[-1].ndim > 1 else output)).ndim < 2:
        return
    axes = _LeadingAxes(*grid.shape[:2])
    inputs = find(Tensor, (batch.args, batch.kwargs))
    if axes.rows < 2 or not any(axes.has_columns(tensor) for tensor in inputs):
        return
    try:
        is_wrong = (
            axes.unfold(output) is not None
            and axes.sums_columns(criterion, pair) == averages
            and axes.has_samples_in_columns(batch, predict)
        )
    except FAILURES:  # The net or the criterion does not take the columns for samples.
        return
    if is_wrong:
        raise Unsplittable(
            "These batches are time-major: the net treats the second axis as the samples. The "
            "criterion averages over only one of the first two axes, so the batches cannot be "
            "weighted. Let it sum over both, and multiply the Hessian by the factor that you need.",
            "its samples lie along the second axis",
        )


class _LeadingAxes:
    """The first two axes of an output, which the net may have flattened into one."""

    def __init__(self, rows: int, columns: int) -> None:
        self.rows, self.columns = rows, columns

    def has_columns(self, tensor: Tensor) -> bool:
        return tensor.shape[1:2] == (self.columns,)

    def unfold(self, tensor: Tensor) -> Tensor | None:
        """The tensor with both axes, if it has them."""
        if tensor.shape[:2] == (self.rows, self.columns):
            return tensor
        is_flat = tensor.shape[:1] == (self.rows * self.columns,)
        return tensor.reshape(self.rows, self.columns, *tensor.shape[1:]) if is_flat else None

    def sums_columns(self, criterion: Criterion, pair: Pair) -> bool:
        """Whether the loss changes if each column is there twice."""

        def loss(times: int) -> float:
            def repeat(tensor: Tensor) -> Tensor:
                # Shrinking keeps a probability in range, and gives a perfect fit a loss.
                own = 0.9 * tensor if tensor.requires_grad else tensor.clone()
                if (unfolded := self.unfold(own)) is None:
                    return own.repeat(times) if own.shape == (self.columns,) else own
                wider = torch.cat([unfolded] * times, 1)
                return wider if unfolded is own else wider.flatten(0, 1)

            return float(criterion(*map_tensors(repeat, pair)).item())

        return not math.isclose(loss(1), loss(2), rel_tol=1e-3)

    def has_samples_in_columns(self, batch: Batch, predict: Callable[[Batch], Pair]) -> bool:
        """Whether the first row of the inputs affects other rows, and no column affects others."""
        inputs = find(Tensor, (batch.args, batch.kwargs))
        columns = [tensor for tensor in inputs if self.has_columns(tensor)]
        rows = [tensor for tensor in inputs if tensor.shape[:1] == (self.rows,)]

        def output(changed: list[Tensor], axis: int) -> Tensor:
            def change(tensor: Tensor) -> Tensor:
                if not any(tensor is each for each in changed):
                    return tensor
                copy = tensor.detach().clone()
                first, *others = copy.unbind(axis)
                # The last may equal the first, as where one token begins and ends each text.
                first.copy_(next((o for o in reversed(others) if not o.equal(first)), first))
                return copy

            found = next(t for t in tensors_of(predict(batch.map(change))) if t.requires_grad)
            if (unfolded := self.unfold(found.detach())) is None:
                raise ValueError("The output has another shape in evaluation mode.")
            return unfolded

        original = output([], 0)
        tolerance = 100 * torch.finfo(original.dtype).eps * original.abs().max()

        def spreads(changed: list[Tensor], axis: int) -> bool:
            gaps = (output(changed, axis) - original).movedim(axis, 0)[1:]
            return bool((gaps.abs() > tolerance).any())

        return (not rows or spreads(rows, 0)) and not spreads(columns, 1)
