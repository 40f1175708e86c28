"""A model's loss on one batch, as a function of a flat vector of parameters."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from o2grad import internals
from o2grad.curvature.batch import Batch
from o2grad.curvature.layout import Layout
from o2grad.model import O2Model
from o2grad.state.containers import replace
from o2grad.state.snapshot import NetContents

T = TypeVar("T")


class FlatLoss:
    """Evaluates the loss at any parameters, each time from the same state and random numbers.

    If `widened`, the model computes in float64, on copies of its parameters and buffers.
    """

    def __init__(self, model: O2Model, x: Any, y: Any, *, widened: bool) -> None:
        self.model, self.widened = model, widened
        self._own_pass = model._own_pass()
        self._batch = Batch.of_input(x, y, self._own_pass.net)
        self.layout = layout = Layout.of(model.module, self._own_pass.parameters())
        point = torch.cat([p.detach().flatten().to(layout.device) for p in layout.parameters])
        self.point: Tensor = _widened(point) if widened else point
        """The model's own parameters."""

    def at(self, point: Tensor, read: Callable[[Tensor], T]) -> T:
        """Call `read` on the loss, while the model holds the parameters in `point`."""
        own_pass = self._own_pass
        with own_pass.isolated(), _in_float64(self.model) if self.widened else nullcontext():
            spans = self.layout.spans.values()
            for parameter, span in zip(own_pass.parameters().values(), spans, strict=True):
                parameter.data.copy_(point[span].view(parameter.shape))
            batch = self._batch.map(_widened) if self.widened else self._batch
            with _Widening() if self.widened else nullcontext():
                loss = own_pass.loss(own_pass.predict(batch))
            return read(loss)


@contextmanager
def _in_float64(model: nn.Module) -> Iterator[None]:
    """Make float64 the default, and give `model` float64 copies of its parameters and buffers.

    A cast would cut the originals off from their graphs, and from the hooks on those. Whatever
    the block leaves in the modules is dropped too, since it would be in float64.
    """
    copies: dict[int, Tensor] = {}
    with ExitStack() as undo:
        undo.callback(NetContents(model).restore)
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float64)
        for module in model.modules():
            tables = internals.tensor_tables(module)
            found = [(table, *item) for table in tables for item in table.items()]
            if any(nn.parameter.is_lazy(tensor) for _, _, tensor in found):
                continue  # It never runs, and no snapshot keeps it.
            for table, name, tensor in found:
                if tensor is None:
                    continue
                if not isinstance(table, dict):  # TorchScript's are out of reach of `NetContents`.
                    undo.callback(table.__setitem__, name, tensor)
                if id(tensor) not in copies:
                    copies[id(tensor)] = _wide_copy(tensor)
                table[name] = copies[id(tensor)]
        yield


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
        elif not name.endswith("_"):  # Attributes and work in place need the tensor itself.
            args, kwargs = replace((Tensor, torch.dtype), _widened, (args, kwargs))
        return func(*args, **kwargs)


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor) and value.dtype == torch.float32:
        return value.double()
    return torch.float64 if value is torch.float32 else value
