"""The tangent map of any optimizer's step, from autograd's record of that step."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from o2grad.dynamics.differentiable import DifferentiableStep
from o2grad.dynamics.updates import THETA, TangentByName, TangentUpdate
from o2grad.linalg.tiles import spans

_GRADIENT = "gradient"
# The directions that go through a graph at once may hold about this many entries between them.
_CHUNK_ENTRIES = 2**23


def differentiate(
    step: Callable[[Tensor, dict[str, Any]], None], parameter: Tensor, state: Mapping[str, Any]
) -> TangentUpdate:
    """The derivative of ``step(parameter, state)``, which reads ``.grad`` and updates both.

    The step runs on float64 copies.
    """
    assert parameter.grad is not None

    def varies(name: str, value: Any) -> bool:
        """Whether a state may depend on the parameters, unlike a counter or a scheduled rate."""
        return name != "step" and isinstance(value, Tensor) and value.ndim >= min(parameter.ndim, 1)

    saved: list[Tensor] = []

    def save(tensor: Tensor) -> Tensor:
        # A copy, because the step may go on to overwrite what autograd has saved.
        saved.append(tensor.detach().clone())
        return saved[-1]

    given = {THETA: parameter, _GRADIENT: parameter.grad}
    given |= {name: value for name, value in state.items() if varies(name, value)}
    inputs = {
        name: value.detach().to_dense().to(torch.float64, copy=True).requires_grad_()
        for name, value in given.items()
    }
    with torch.enable_grad():
        own = {name: inputs.get(name, value) for name, value in state.items()}
        own = {name: v.clone() if isinstance(v, Tensor) else v for name, v in own.items()}
        theta = inputs[THETA].clone()
        theta.grad = inputs[_GRADIENT].clone()
        with (
            torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor),
            DifferentiableStep(parameter.dtype),
        ):
            step(theta, own)
        outputs = {name: value for name, value in own.items() if varies(name, value)}
        # A new state that the step has not written is a constant.
        outputs = {name: value.requires_grad_() for name, value in outputs.items()}
        outputs[THETA] = theta
        slopes = _slopes(inputs, outputs)
        if slopes is None:
            return _GraphUpdate(inputs, outputs, saved)
    return _EntrywiseUpdate(slopes, list(inputs))


def _slopes(
    inputs: dict[str, Tensor], outputs: dict[str, Tensor]
) -> dict[str, dict[str, Tensor]] | None:
    """The slope of each output by each input, if the step treats every entry by itself.

    Just then does scaling each cotangent by its own power of two scale the results alike, exactly.
    """
    ones = torch.ones_like(inputs[THETA])
    if any(value.shape != ones.shape for value in outputs.values()):
        return None
    powers = (torch.arange(ones.numel(), device=ones.device) % 61).to(ones).exp2().view_as(ones)
    slopes: dict[str, dict[str, Tensor]] = {}
    for name, output in outputs.items():
        plain, scaled = (
            torch.autograd.grad(output, [*inputs.values()], seed, True, allow_unused=True)
            for seed in (ones, powers)
        )
        slopes[name] = {}
        for source, slope, probe in zip(inputs, plain, scaled, strict=True):
            if slope is not None:
                if not torch.equal(slope * powers, probe):
                    return None
                slopes[name][source] = slope.reshape(-1, 1)
    return slopes


class _EntrywiseUpdate(TangentUpdate):
    """A step that treats every entry by itself, as ``slopes[output][input]``."""

    def __init__(self, slopes: dict[str, dict[str, Tensor]], inputs: list[str]) -> None:
        self._slopes, self._inputs = slopes, inputs

    def push(self, tangent: TangentByName, gradient: Tensor) -> None:
        _combine(self._slopes, _with_gradient(tangent, gradient))

    def pull(self, cotangent: TangentByName, gradient: Tensor) -> None:
        transposed = {
            source: {name: row[source] for name, row in self._slopes.items() if source in row}
            for source in dict.fromkeys([*self._inputs, *self._slopes])
        }
        _combine(transposed, _with_gradient(cotangent, gradient))


def _combine(slopes: dict[str, dict[str, Tensor]], tangent: TangentByName) -> None:
    """Replace each tangent that has a row in `slopes` by that combination of the present ones."""
    results = {name: torch.zeros_like(tangent(name)) for name in slopes}
    for name, row in slopes.items():
        for source, slope in row.items():
            results[name].addcmul_(slope, tangent(source))
    for name, result in results.items():
        tangent(name).copy_(result)


class _GraphUpdate(TangentUpdate):
    """A step that mixes a parameter's entries, as Muon's and Adafactor's do.

    A state that is smaller than its parameter has its tangents in the first of that one's rows.
    """

    def __init__(
        self, inputs: dict[str, Tensor], outputs: dict[str, Tensor], saved: list[Tensor]
    ) -> None:
        self._inputs, self._outputs = inputs, outputs
        # The backward pass is linear in its seeds, and its own backward pass is its transpose.
        self._seeds = {n: torch.zeros_like(v, requires_grad=True) for n, v in outputs.items()}
        pulled = _backward(outputs, inputs, [*self._seeds.values()], create_graph=True)
        self._pulled = dict(zip(inputs, pulled, strict=True))
        self._held = saved
        """What the graphs hold, listed so that a budget can count it."""

    def push(self, tangent: TangentByName, gradient: Tensor) -> None:
        self._apply(self._pulled, self._seeds, _with_gradient(tangent, gradient))

    def pull(self, cotangent: TangentByName, gradient: Tensor) -> None:
        self._apply(self._outputs, self._inputs, _with_gradient(cotangent, gradient))
        for name in self._outputs.keys() - self._inputs.keys():
            cotangent(name).zero_()

    def _apply(
        self, ends: dict[str, Tensor], starts: dict[str, Tensor], tangent: TangentByName
    ) -> None:
        """Send the tangents named in `ends` back through a graph, to those named in `starts`."""
        size, count = tangent(THETA).shape
        for columns in spans(0, count, max(_CHUNK_ENTRIES // (8 * size), 1)):
            seeds = [
                tangent(name)[: end.numel(), columns].T.unflatten(1, (*end.shape, 1)).squeeze(-1)
                for name, end in ends.items()
            ]
            results = torch.vmap(lambda seeds: _backward(ends, starts, seeds))(seeds)
            # A result may be a view of a seed, and so of a tangent that is about to be overwritten.
            copies = [result.reshape(len(result), -1).T.clone() for result in results]
            for name, result in zip(starts, copies, strict=True):
                tangent(name)[: len(result), columns] = result


def _backward(
    ends: dict[str, Tensor], starts: dict[str, Tensor], seeds: Sequence[Tensor], **options: bool
) -> tuple[Tensor, ...]:
    return torch.autograd.grad(
        [*ends.values()], [*starts.values()], seeds, True, materialize_grads=True, **options
    )


def _with_gradient(tangent: TangentByName, gradient: Tensor) -> TangentByName:
    return lambda name: gradient if name == _GRADIENT else tangent(name)
