"""Marking the calls of custom layers, so that a read can restate each as a linear layer."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from o2grad.errors import O2Error
from o2grad.graph import hooks, marks
from o2grad.graph.saved import SavedTensorBox
from o2grad.graph.walk import Edge, edge_of
from o2grad.modules.custom import O2Module
from o2grad.state.containers import tensors_in

CustomLayers = Mapping[type[nn.Module], type[O2Module]]


def checked_layers(custom_layers: CustomLayers | None) -> CustomLayers:
    """A copy of the user's `custom_layers`. It raises unless that maps classes as it should."""
    pairs = dict(custom_layers or {})
    for layer, wrapper in pairs.items():
        classes = isinstance(layer, type) and isinstance(wrapper, type)
        if not (classes and issubclass(layer, nn.Module) and issubclass(wrapper, O2Module)):
            raise O2Error(
                f"custom_layers maps {layer!r} to {wrapper!r}. It must map an nn.Module class to "
                "an O2Module subclass, as in {MyLayer: MyWrapper}."
            )
    return pairs


class CustomCall:
    """One call of a declared layer: its input, weight and bias with their edges, and its output."""

    def __init__(self, wrapper: O2Module, operands: list[Tensor], output: Tensor) -> None:
        self.wrapper = wrapper
        self.output_number = output.output_nr
        self.edges: list[Edge | None] = [edge_of(t) if t.requires_grad else None for t in operands]
        self.boxes = [SavedTensorBox(copy := t.detach().clone(), copy) for t in (*operands, output)]

    def operands(self) -> list[Tensor]:
        """The input, the weight and any bias, as they were in the call."""
        return [box.read() for box in self.boxes[:-1]]

    def restate(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """The call as its `O2Module` declares it. It raises unless that gives the same output."""
        expected = self.boxes[-1].read()
        try:
            rows = F.linear(self.wrapper.unfold(input).contiguous(), weight, bias)
            output = self.wrapper.fold(rows, expected.shape)
        except (RuntimeError, IndexError) as error:
            raise self._mismatch(f"it fails with: {error}") from error
        if output.shape != expected.shape:
            raise self._mismatch(f"it has shape {tuple(output.shape)}, not {tuple(expected.shape)}")
        gap = (output.detach() - expected).norm()
        if gap > torch.finfo(expected.dtype).eps ** 0.7 * expected.norm():
            raise self._mismatch(f"they differ by {gap / expected.norm():.1e}, relative")
        return output

    def _mismatch(self, detail: str) -> O2Error:
        return O2Error(
            f"{type(self.wrapper).__name__} does not describe {type(self.wrapper.layer).__name__}: "
            f"fold(unfold(input) @ weight().T + bias()) must be the layer's output, but {detail}. "
            "Correct those methods, or remove the layer from custom_layers."
        )


@contextmanager
def marking_calls(model: nn.Module, custom_layers: CustomLayers) -> Iterator[None]:
    """Within the block, mark each output of a declared layer with its `CustomCall`."""
    with ExitStack() as stack:
        for layer in model.modules():
            if wrapper := custom_layers.get(type(layer)):
                hook = partial(_mark_call, wrapper(layer))
                stack.enter_context(
                    hooks.own(layer.register_forward_hook(hook, prepend=True, with_kwargs=True))
                )
        yield


def _mark_call(wrapper: O2Module, _: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
    inputs = tensors_in((args, kwargs))
    if not inputs or not isinstance(output, Tensor) or any(t.requires_grad for t in inputs[1:]):
        raise O2Error(
            f"The custom layer {type(wrapper.layer).__name__} must map its first tensor argument "
            "to one tensor, and take no other that requires grad. Remove it from custom_layers: "
            "it is exact without a declaration."
        )
    if output.grad_fn is not None:
        operands = [t for t in (inputs[0], wrapper.weight(), wrapper.bias()) if t is not None]
        # Where one custom layer ends in another, the inner declaration stands.
        marks.on(output.grad_fn).setdefault(marks.CUSTOM, CustomCall(wrapper, operands, output))
