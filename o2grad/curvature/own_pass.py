"""The forward pass that a read makes itself: `*_from_input`, `hessian_over` and `check`."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import PackedSequence

from o2grad import internals
from o2grad.capture.loss import check_loss
from o2grad.capture.predictions import CriterionCall
from o2grad.curvature.batch import Batch, Criterion, Pair, Targets
from o2grad.curvature.dataset.items import ItemReader
from o2grad.curvature.dataset.ranks import check_local
from o2grad.curvature.own_loss import own_loss, split_own_loss
from o2grad.graph import hooks
from o2grad.graph.walk import Root
from o2grad.repairs import spectral
from o2grad.state.autocast import autocast_ignored
from o2grad.state.containers import find, replace
from o2grad.state.kernels import readable_on
from o2grad.state.loaders import LoaderState
from o2grad.state.modes import exact_arithmetic
from o2grad.state.snapshot import Snapshot, is_uninitialised, preserved, trainable

# A packed sequence moves as a whole, because its batch sizes must stay on the CPU.
_MOVABLE: tuple[type, ...] = (Tensor, PackedSequence)
_HALF = (torch.float16, torch.bfloat16)

_running: ContextVar[nn.Module | None] = ContextVar("running", default=None)


def is_running(model: nn.Module) -> bool:
    """Whether this thread is in an own pass of `model`."""
    # An own pass is never compiled, and the compiler cannot trace a context variable.
    return not torch.compiler.is_compiling() and _running.get() is model


def local_net(module: nn.Module) -> nn.Module:
    """`module` without a `DistributedDataParallel`, whose forward would wait for other ranks."""
    return module.module if isinstance(module, DistributedDataParallel) else module


def root_of(loss: Tensor, module: nn.Module, parameters: dict[str, Tensor]) -> Root:
    """The root of a loss whose graph is alive, with the marks that `spectral_norm` needs."""
    with internals.plain_tensors(), torch.inference_mode(False):
        root = Root.of(loss)
        spectral.note(module, parameters, [root.edge[0]])
    return root


class OwnPass:
    """Computes a model's loss on a batch, and leaves the model and the batch as they were.

    `model` is the `O2Model`, which is called with its hooks, and `module` is what it wraps. Without
    a `criterion`, the net must return its own loss. Each use looks like this::

        with own_pass.isolated():
            loss = own_pass.loss(own_pass.predict(batch))
    """

    def __init__(self, model: nn.Module, module: nn.Module, criterion: Criterion | None) -> None:
        self._model, self.module, self.net = model, module, local_net(module)
        self.criterion: Criterion = own_loss if criterion is None else criterion

    @property
    def device(self) -> torch.device:
        """The device of the first parameter, to which the inputs go."""
        return next((p.device for p in self.net.parameters()), torch.device("cpu"))

    def parameters(self) -> dict[str, Tensor]:
        return trainable(self.module)

    def snapshot(self, loader: Iterable[Any]) -> Snapshot:
        """The net's state, and the generators that the net, criterion or `loader` may draw from."""
        return Snapshot.of(self.net, self.criterion, loader)

    @contextmanager
    def isolated(self, snapshot: Snapshot | None = None) -> Iterator[None]:
        """Run a block eagerly, in full precision and with gradients, then undo its effects.

        With a `snapshot`, the block starts from that state.
        """
        device = self.device
        with ExitStack() as stack:
            stack.enter_context(exact_arithmetic(device))
            for other in {p.device.type for p in self.net.parameters()} - {device.type}:
                stack.enter_context(torch.autocast(other, enabled=False))
            stack.enter_context(readable_on(self.net.parameters()))
            # A frozen part in half precision cannot run without the net's own autocast.
            if not any(parameter.dtype in _HALF for parameter in self.net.parameters()):
                stack.enter_context(autocast_ignored())
            stack.enter_context(internals.uncompiled())
            if any(map(internals.is_compiled, self._model.modules())):
                # PyTorch warns that a global hook fires twice, which `preserved` tolerates.
                stack.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", "Using `torch.compile.*global hooks")
            stack.enter_context(preserved(self._model if snapshot is None else snapshot))
            stack.enter_context(torch.enable_grad())
            stack.callback(_running.reset, _running.set(self._model))
            yield

    def predict(self, batch: Batch, *, move: bool = True) -> Pair:
        """Run the model on a copy of `batch`, and return the criterion's arguments.

        The copies keep their graphs. With `move`, the inputs go to the model's device, and the
        target to the output's.
        """
        check_local(self.net)
        hooks.look_for_new()  # So that earlier hooks cast no suspicion on this graph.
        inputs, first = (batch.args, batch.kwargs), self.device
        # Inputs that are partly on the model's device have been placed on purpose.
        placed = not move or any(tensor.device == first for tensor in find(Tensor, inputs))
        copier, device = _Copier(), None if placed else first
        args, kwargs = copier.inputs(inputs, device)
        if self.criterion is own_loss:
            labels = copier.target(batch.target, device)
            return split_own_loss(self._model, Batch(args, kwargs, labels))
        output = self._model(*args, **kwargs)
        # The last layer may sit on another device than the first.
        last = next((tensor.device for tensor in find(Tensor, output)), first) if move else None
        target = copier.target(batch.target, last)
        return (output, *target) if isinstance(target, Targets) else (output, target)

    def loss(self, pair: Pair) -> Tensor:
        """The criterion's result, with its arguments marked as the net's predictions."""
        with internals.plain_tensors():
            call = CriterionCall(pair)
        loss: Tensor = self.criterion(*pair)
        check_loss(loss)
        with internals.plain_tensors():
            call.mark(loss)
        return loss

    def initialise_lazy_layers(self, loader: Iterable[Any]) -> None:
        """Run as many batches as it takes to give the lazy layers their sizes."""
        if not (lazy := list(filter(is_uninitialised, self.net.modules()))):
            return
        state = LoaderState(loader)
        with exact_arithmetic(self.device), ExitStack() as afterwards:
            afterwards.callback(_reset_statistics, lazy)
            with self.isolated(self.snapshot(loader)), state.rewound():
                for batch in map(ItemReader(self.net, self.criterion), state.loader):
                    self.predict(batch)
                    if not any(map(is_uninitialised, lazy)):
                        break


class _Copier:
    """Copies the tensors of one batch, since a net or a criterion may overwrite them."""

    def __init__(self) -> None:
        self._inputs: dict[int, Any] = {}

    def inputs(self, inputs: Any, device: torch.device | None) -> Any:
        """Copy the inputs. A tensor that is passed twice stays one tensor."""

        def copy(value: Any) -> Any:
            if id(value) not in self._inputs:
                self._inputs[id(value)] = _copy(value, device)
            return self._inputs[id(value)]

        return replace(_MOVABLE, copy, inputs)

    def target(self, target: Any, device: torch.device | None) -> Any:
        """Copy the target, except what requires grad: the criterion may differentiate by that."""

        def copy(value: Any) -> Any:
            used: Any = self._inputs.get(id(value))
            # The net itself may have called `requires_grad_` on its copy.
            tracked = isinstance(used, Tensor) and used.requires_grad
            if tracked and (value.requires_grad or used.is_leaf):
                return used.to(device=device)
            needs_grad = isinstance(value, Tensor) and value.requires_grad
            return value.to(device=device) if needs_grad else _copy(value, device)

        return replace(_MOVABLE, copy, target)


def _copy(value: Any, device: torch.device | None) -> Any:
    """A copy of a tensor, with its graph and its attributes, or of a packed sequence."""
    if isinstance(value, PackedSequence):
        packed: Any = value._replace(data=value.data.clone())
        return packed if device is None else packed.to(device)
    copy = value.to(device=device, copy=True)
    if type(copy) is Tensor:  # A subclass copies its own.
        vars(copy).update(vars(value))
    return copy


def _reset_statistics(layers: list[Any]) -> None:
    """Reset the running statistics of lazy layers, whose first values no snapshot can hold."""
    for layer in layers:
        if hasattr(layer, "reset_running_stats") and not is_uninitialised(layer):
            layer.reset_running_stats()
