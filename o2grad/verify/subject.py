"""A model's loss as a function of a flat vector, which leaves the model as it is."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from o2grad import internals
from o2grad.capture.forward import own_pass
from o2grad.capture.record import trainable
from o2grad.capture.snapshot import leaving_no_trace
from o2grad.checkpointing.randomness import rewound
from o2grad.curvature.dataset.chance import states_around
from o2grad.curvature.layout import Layout
from o2grad.model import O2Model

T = TypeVar("T")


class Subject:
    """Each evaluation has copies of the parameters and buffers, and draws the same numbers."""

    def __init__(self, model: O2Model, x: Any, y: Any, *, widened: bool) -> None:
        self.model, self._widened = model, widened
        self._batch = model._as_batch(x, y)
        self.layout: Layout = model._layout(parameters := trainable(model.module))
        self._owners = [id(parameter) for parameter in parameters.values()]
        self._states = states_around(model.modules(), model._as_run().devices)
        self.point = torch.cat([self._copy(p).flatten() for p in parameters.values()])
        """The model's own parameters."""

    def at(self, point: Tensor, read: Callable[[Tensor], T]) -> T:
        """Call `read` on the loss, while the model holds the parameters in `point`."""
        spans = zip(self._owners, self.layout.spans.values(), strict=True)
        given = {owner: point[span] for owner, span in spans}
        state = {}
        for name, tensor in (*self.model.named_parameters(), *self.model.named_buffers()):
            value = self._copy(tensor)
            if id(tensor) in given:
                value.copy_(given[id(tensor)].view(value.shape))
            is_parameter = isinstance(tensor, nn.Parameter)
            copy = nn.Parameter(value, id(tensor) in given) if is_parameter else value
            state[f"model.{name}"] = copy
        return torch.func.functional_call(_Holder(self.model), state, partial(self._read, read))

    def _read(self, read: Callable[[Tensor], T]) -> T:
        run = self.model._as_run()
        with ExitStack() as stack:
            stack.enter_context(rewound(self._states))
            stack.enter_context(leaving_no_trace(self.layout.device))
            stack.enter_context(own_pass(self.model.module))
            stack.enter_context(torch.enable_grad())
            if self._widened:
                stack.enter_context(_float64_by_default())
            with _Widening() if self._widened else ExitStack():
                batch = internals.tree_map(self._widen, self._batch)
                loss = run.criterion(*run(batch))
            return read(loss)

    def _copy(self, tensor: Tensor) -> Tensor:
        return self._widen(tensor.detach()).clone()

    def _widen(self, value: Any) -> Any:
        return _widened(value) if self._widened else value


class _Holder(nn.Module):
    """Lets `functional_call` run any code, and not only the model's forward."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, action: Callable[[], T]) -> T:
        return action()


class _Widening(TorchFunctionMode):
    """Turns the float32 that code asks for, or brings along, into float64."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if func is Tensor.float:
            func = Tensor.double
        elif not name.endswith("_"):  # That leaves out attributes and work in place.
            args, kwargs = internals.tree_map(_widened, (args, kwargs))
        return func(*args, **(kwargs or {}))


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor) and value.dtype == torch.float32:
        return value.double()
    return torch.float64 if value is torch.float32 else value


@contextmanager
def _float64_by_default() -> Iterator[None]:
    previous = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)
