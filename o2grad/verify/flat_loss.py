"""A model's loss as a function of a flat vector, which leaves the model as it is."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from o2grad import internals
from o2grad.capture.forward import own_pass
from o2grad.curvature.layout import Layout
from o2grad.curvature.own_pass import map_once
from o2grad.model import O2Model
from o2grad.state.snapshot import preserved, trainable

T = TypeVar("T")


class FlatLoss:
    """Each evaluation starts from the same state, and draws the same numbers.

    If `widened`, it has float64 copies of the parameters and buffers in their place.
    """

    def __init__(self, model: O2Model, x: Any, y: Any, *, widened: bool) -> None:
        self.model, self.widened = model, widened
        self._batch = model._as_batch(x, y)
        self.parameters = trainable(model.module)
        self.layout: Layout = model._layout(self.parameters)
        flat = [p.detach().flatten().to(self.layout.device) for p in self.parameters.values()]
        self.point: Tensor = _widened(torch.cat(flat)) if widened else torch.cat(flat)
        """The model's own parameters."""

    def at(self, point: Tensor, read: Callable[[Tensor], T]) -> T:
        """Call `read` on the loss, while the model holds the parameters in `point`."""
        with ExitStack() as stack:
            if self.widened:
                stack.enter_context(_with_float64_copies(self.model))
            run = self.model._as_run()
            stack.enter_context(preserved(self.model))
            for parameter, span in zip(
                run.parameters.values(), self.layout.spans.values(), strict=True
            ):
                parameter.data.copy_(point[span].view(parameter.shape))
            stack.enter_context(own_pass(self.model.module))
            stack.enter_context(torch.enable_grad())
            with _Widening() if self.widened else ExitStack():
                batch = map_once(_widened, self._batch) if self.widened else self._batch
                loss = run.criterion(*run(batch))
            return read(loss)


@contextmanager
def _with_float64_copies(model: nn.Module) -> Iterator[None]:
    """A cast would cut the parameters off from their graphs, and from the hooks on those."""
    copies: dict[int, Tensor] = {}
    with ExitStack() as undo:
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float64)
        for module in model.modules():
            # What a pass leaves in plain attributes would be in float64.
            undo.callback(_reset, vars(module), dict(vars(module)))
            for slots in internals.tensor_tables(module):
                for name, tensor in list(slots.items()):
                    if tensor is not None and not nn.parameter.is_lazy(tensor):
                        undo.callback(slots.__setitem__, name, tensor)
                        slots[name] = copies.setdefault(id(tensor), _wide_copy(tensor))
        yield


def _reset(attributes: dict[str, Any], before: dict[str, Any]) -> None:
    attributes.clear()
    attributes.update(before)


def _wide_copy(tensor: Tensor) -> Tensor:
    value = _widened(tensor.detach()).clone()
    is_parameter = isinstance(tensor, nn.Parameter) or tensor.requires_grad
    return nn.Parameter(value, tensor.requires_grad) if is_parameter else value


class _Widening(TorchFunctionMode):
    """Turns the float32 that code asks for, or brings along, into float64."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = internals.all_keywords(func, kwargs)
        name = getattr(func, "__name__", "")
        if func is Tensor.float:
            func = Tensor.double
        elif not name.endswith("_"):  # That leaves out attributes and work in place.
            args, kwargs = internals.tree_map(_widened, (args, kwargs))
        return func(*args, **kwargs)


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor) and value.dtype == torch.float32:
        return value.double()
    return torch.float64 if value is torch.float32 else value
