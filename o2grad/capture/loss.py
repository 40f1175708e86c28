"""The watched loss, and the criterion wrapper that makes one."""

import inspect
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn

from o2grad import internals
from o2grad.capture import resizing, scaler, spent
from o2grad.capture.backward import backward
from o2grad.capture.predictions import CriterionCall
from o2grad.capture.record import Watcher
from o2grad.errors import NO_PARAMETER, O2Error, not_scalar
from o2grad.graph import marks
from o2grad.state.containers import tensors_in
from o2grad.state.kernels import readable_on

_LOSS_OPTIONS = ("reduction", "weight", "pos_weight", "ignore_index", "label_smoothing")
OF_A_LAYER = ("weight", "bias", "reset_parameters", "reset_running_stats")
"""Wrappers hide these, or a loop over ``modules()`` that finds layers by them would act twice."""

_eagerly: Callable[[Callable[..., Any]], Callable[..., Tensor]] = torch.compiler.disable


class WatchedLoss(Tensor):
    """A loss, or a result of arithmetic on one, whose `backward` keeps the graph readable.

    It has no state of its own: marks on the graph say which models watch it. It prints and pickles
    as a plain tensor.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling() and internals.compiles_plainly():
            return _eagerly(cls.__torch_function__)(func, types, args, kwargs)
        kwargs = kwargs or {}
        with internals.plain_tensors():
            if func is Tensor.backward:
                return _tensor_backward(*args, **kwargs)
            if func is torch.autograd.backward:
                return backward(*args, **kwargs)
            start = 0 if torch.compiler.is_compiling() else internals.sequence_number()
            result = func(*args, **kwargs)
            if func is Tensor.mul and len(args) == 2:
                scaler.mark_product(result, args[1])
            if func is not torch.autograd.grad:
                changed = args[0] if func is Tensor.__setitem__ else result
                for item in changed if type(changed) is tuple else (changed,):
                    if type(item) in (Tensor, WatchedLoss):
                        _classify(item, start)
            return result

    def __repr__(self) -> str:  # type: ignore[override]
        with _as_plain(self):
            return repr(self)

    def __format__(self, format_spec: str) -> str:
        with _as_plain(self):
            return format(self, format_spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().requires_grad_(self.requires_grad).__reduce_ex__(protocol)


def _classify(tensor: Tensor, start: int) -> None:
    """Make a result of arithmetic on a watched loss a `WatchedLoss`, unless it has no graph."""
    if tensor.grad_fn is None:
        tensor.__class__ = Tensor
    else:
        tensor.__class__ = WatchedLoss
        spent.track_result(tensor, start)


def _tensor_backward(loss: Tensor, gradient: Tensor | None = None, **options: Any) -> None:
    backward(loss, gradient, **options)


@contextmanager
def _as_plain(loss: Tensor) -> Iterator[None]:
    loss.__class__ = Tensor
    try:
        yield
    finally:
        loss.__class__ = WatchedLoss


def check_loss(loss: Any) -> None:
    """Raise unless `loss` is a scalar tensor with a graph."""
    if not isinstance(loss, Tensor):
        raise O2Error(
            f"The loss must be a scalar tensor, not a {type(loss).__name__}. Pass the tensor "
            "itself, without .item()."
        )
    if loss.numel() != 1:
        raise not_scalar(loss.shape)
    if not loss.requires_grad:
        raise O2Error(NO_PARAMETER)


def watch(loss: Tensor, watcher: Watcher) -> Tensor:
    """`loss`, watched by `watcher`. A leaf, a view or another subclass is copied first."""
    if _leaves_compiler(watcher):
        return _eagerly(watch)(loss, watcher)
    if not watcher.takes_loss():
        return loss
    with internals.plain_tensors():
        if not (loss.requires_grad and torch.is_grad_enabled()):
            return loss
        # A view would lose its node, and the mark on it, at the first in-place operation.
        foreign = type(loss) not in (Tensor, WatchedLoss)
        if foreign or loss.is_leaf or internals.view_base(loss) is not None:
            loss = loss.clone()
        _mark(loss, watcher)
        return loss


def _leaves_compiler(watcher: Watcher) -> bool:
    """Whether to break a compiled graph for the loss: the eager backend's nodes can be read."""
    if not (torch.compiler.is_dynamo_compiling() and watcher.is_on):
        return False
    resizing.check_all()
    return torch.is_grad_enabled() and internals.compiles_plainly()


def _mark(loss: Tensor, watcher: Watcher) -> None:
    marks.on(loss.grad_fn).setdefault(marks.WATCHERS, []).append(weakref.ref(watcher))
    loss.__class__ = WatchedLoss
    spent.track_loss(loss)


class O2Loss(nn.Module):
    """A criterion whose results an `O2Model` watches. `O2Model.criterion` is one of these.

    One that belongs to no model only calls the criterion. Options such as ``reduction`` are read
    from the criterion, and set on it.

    Args:
        criterion: Any callable that returns the loss, such as ``nn.MSELoss()``, or `None`.

    Attributes:
        function: That callable.

    Raises:
        O2Error: If `criterion` is a class, or is not callable.
    """

    def __init__(self, criterion: Callable[..., Any] | None) -> None:
        super().__init__()
        if isinstance(criterion, type) or not (criterion is None or callable(criterion)):
            raise O2Error(
                f"The criterion must be a function or a module instance, not {criterion!r}. "
                "Pass, for example, nn.CrossEntropyLoss(), with the parentheses."
            )
        self.function: Callable[..., Any] | None = (
            criterion.function if isinstance(criterion, O2Loss) else criterion
        )
        self._watcher: Watcher | None = None

    def __getattr__(self, name: str) -> Any:
        is_option = self._may_be_option(name) and hasattr(self.function, name)
        if is_option and name in OF_A_LAYER:  # The weights of classes are an option all the same.
            value = getattr(self.function, name)
            is_option = not (isinstance(value, nn.Parameter) or callable(value))
        return getattr(self.function, name) if is_option else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if not self._may_be_option(name):
            super().__setattr__(name, value)
        elif isinstance(self.function, nn.Module) or hasattr(self.function, name):
            setattr(self.function, name, value)
        elif name in _LOSS_OPTIONS or name in _argument_names(self.function):
            raise O2Error(
                f"This criterion is a function, so setting {name!r} on it would change nothing. "
                f"Assign another: model.criterion = functools.partial(function, {name}=...)."
            )
        else:
            super().__setattr__(name, value)

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        """Call a function on each module inside. The wrapper would show it the options twice.

        Args:
            fn: As for `torch.nn.Module.apply`.
        """
        for child in self.children():
            child.apply(fn)
        return self

    def _may_be_option(self, name: str) -> bool:
        if name.startswith("_") or name == "function" or "_watcher" not in vars(self):
            return False
        return not internals.has_own(self, name)

    def _require(self) -> Callable[..., Any]:
        if self.function is None:
            raise O2Error(
                "This model has no criterion. Pass one, as in O2Model(net, nn.MSELoss()), or "
                "compute the loss yourself and pass it through model.watch(loss)."
            )
        return self.function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The criterion's result, whose `backward()` leaves the Hessian readable.

        Args:
            *args: The criterion's arguments, usually the net's output and the target.
            **kwargs: Its keyword arguments.

        Raises:
            O2Error: If there is no criterion.
        """
        function = self._require()
        if self._watcher is not None and _leaves_compiler(self._watcher):
            return _eagerly(O2Loss.forward)(self, *args, **kwargs)
        if self._watcher is None or not self._watcher.takes_loss():
            return function(*args, **kwargs)
        with internals.plain_tensors():
            call = CriterionCall((args, kwargs))
            kernels = readable_on(tensors_in(args))
        with kernels:
            result = function(*args, **kwargs)
        with internals.plain_tensors():
            call.mark(result)
            if isinstance(result, Tensor):
                result = watch(result, self._watcher)
            else:
                for loss in tensors_in(result):
                    if loss.grad_fn is not None and type(loss) in (Tensor, WatchedLoss):
                        _mark(loss, self._watcher)
            marks.expose(tensors_in(result), tensors_in((args, kwargs)), [])
        return result


def _argument_names(function: Any) -> Collection[str]:
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):
        return ()


def bound_loss(criterion: Callable[..., Any] | None, watcher: Watcher) -> O2Loss:
    """`criterion` as an `O2Loss` whose results `watcher` watches."""
    wrapper = O2Loss(criterion)
    wrapper._watcher = watcher
    return wrapper
