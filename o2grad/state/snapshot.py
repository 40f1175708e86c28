"""Putting tensors and modules back as they were, for the length of a `with` block.

Checkpoints, custom `Function`s and in-place operations on views keep values where no hook
reaches them. Their backward can only be repeated in the state in which it first ran.
"""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from o2grad import internals
from o2grad.errors import O2Error
from o2grad.graph.walk import tensors_in

_BOOKKEEPING = set(vars(nn.Module())) - {"training"}


class _Kept(NamedTuple):
    tensor: Tensor
    value: Tensor
    version: int
    requires_grad: bool


class Snapshot:
    def __init__(self) -> None:
        self._tensors: dict[int, _Kept] = {}
        self._modules: dict[nn.Module, dict[str, Any]] = {}

    def add_tensors(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            writable = tensor.layout == torch.strided and not nn.parameter.is_lazy(tensor)
            if writable and id(tensor) not in self._tensors and not tensor.is_inference():
                value = _distinct(tensor).clone()
                self._tensors[id(tensor)] = _Kept(
                    tensor, value, internals.version(tensor), tensor.requires_grad
                )

    def add_module(self, module: nn.Module, *, parameters: bool = True) -> None:
        """Keep the module's buffers and attributes, such as `training`; not its children."""
        if module in self._modules or _is_lazy(module):
            return
        attributes = {k: v for k, v in vars(module).items() if k not in _BOOKKEEPING}
        attributes.update(module.named_buffers(recurse=False))
        self._modules[module] = attributes
        self.add_tensors(t for t in attributes.values() if isinstance(t, Tensor) and t.is_leaf)
        if parameters:
            self.add_tensors(module.parameters(recurse=False))

    def _add_lazy(self, module: Any, arguments: tuple[Any, ...]) -> None:
        """Its own hook comes too late: the same call would go on to update its buffers."""
        if buffers := list(module.buffers(recurse=False)):
            module.initialize_parameters(*arguments)
            self.add_tensors(buffers)
            self._modules[module] = {}

    @contextmanager
    def following_calls(self, *, inputs: bool) -> Iterator[None]:
        """Add each module that runs in the block, and with `inputs` all that its call reads."""
        thread = threading.get_ident()

        def note(module: nn.Module, arguments: tuple[Any, ...]) -> None:
            # With `inputs` the block is a backward, which the engine may run on its own threads.
            if inputs or threading.get_ident() == thread:
                if _is_lazy(module) and arguments:
                    self._add_lazy(module, arguments)
                self.add_module(module, parameters=inputs)
            if inputs:
                self.add_tensors(t for t in tensors_in(arguments) if not t.requires_grad)

        with register_module_forward_pre_hook(note):
            yield

    def restore(self) -> None:
        for tensor, value, *_ in self._tensors.values():
            now = _distinct(tensor)
            if (now.shape, now.dtype, now.device) != (value.shape, value.dtype, value.device):
                raise O2Error(
                    "A tensor that this loss used has since changed its dtype, device or shape. "
                    "Run forward and backward() again, or hessian_over(), then read."
                )
        for tensor, value, version, requires_grad in self._tensors.values():
            if not torch.equal(_distinct(tensor), value):
                _distinct(tensor).copy_(value)
            internals.set_version(tensor, version)
            if tensor.is_leaf:
                tensor.requires_grad_(requires_grad)
        for module, attributes in self._modules.items():
            for name, value in attributes.items():
                if getattr(module, name, None) is not value:
                    setattr(module, name, value)

    @contextmanager
    def applied(self) -> Iterator[None]:
        present = Snapshot()
        present.add_tensors(kept.tensor for kept in self._tensors.values())
        for module in self._modules:
            present.add_module(module, parameters=False)
        try:
            self.restore()
            yield
        finally:
            present.restore()

    @contextmanager
    def replaying(self) -> Iterator[None]:
        """`applied`, where any further module that runs is added, and left as it was found."""
        thread, found = threading.get_ident(), Snapshot()

        def note(module: nn.Module, _: Any) -> None:
            if threading.get_ident() == thread and module not in self._modules:
                self.add_module(module)
                found.add_module(module)

        with self.applied(), register_module_forward_pre_hook(note):
            try:
                yield
            finally:
                found.restore()


@contextmanager
def leaving_no_trace(device: torch.device, tensors: Iterable[Tensor] = ()) -> Iterator[None]:
    """Undo what modules run in the block do to their buffers, the random state and `tensors`."""
    before = Snapshot()
    before.add_tensors(tensors)
    devices = [] if device.type == "cpu" else [device]
    try:
        with (
            torch.random.fork_rng(devices, device_type=device.type if devices else "cpu"),
            before.following_calls(inputs=False),
        ):
            yield
    finally:
        before.restore()


def _is_lazy(module: nn.Module) -> bool:
    lazy = isinstance(module, nn.modules.lazy.LazyModuleMixin)
    return lazy and module.has_uninitialized_params()  # type: ignore[operator]


def _distinct(tensor: Tensor) -> Tensor:
    """The tensor's memory without its broadcast repeats, and without its version counter."""
    index = tuple(slice(None) if stride else slice(0, 1) for stride in tensor.stride())
    return tensor.data[index]


def trainable(module: nn.Module) -> dict[str, Tensor]:
    return {
        name: parameter
        for name, parameter in module.named_parameters()
        if parameter.requires_grad and not nn.parameter.is_lazy(parameter)
    }
