"""Keeping the state of a net, and putting it back: tensors, modules' attributes, random generators.

`preserved` undoes what a block does to that state. Given a `Snapshot`, it also runs the block in
that earlier state.
"""

import threading
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from o2grad import internals
from o2grad.errors import O2Error
from o2grad.state import interrupts
from o2grad.state.rng import RandomState

_BOOKKEEPING = set(vars(nn.Module())) - {"training"}
_MUTABLE = {list, deque, set, dict, OrderedDict, defaultdict}


def trainable(module: nn.Module) -> dict[str, Tensor]:
    """The parameters that are rows of the module's Hessian, by name and in order."""
    return {
        name: parameter
        for name, parameter in module.named_parameters()
        if parameter.requires_grad and not nn.parameter.is_lazy(parameter)
    }


def is_uninitialised(module: nn.Module) -> bool:
    """Whether the module is a lazy layer that still waits for its first input."""
    parameters, buffers = internals.tensor_tables(module)
    return any(map(nn.parameter.is_lazy, (*parameters.values(), *buffers.values())))


def is_writable(tensor: Tensor) -> bool:
    """Whether a tensor has plain memory that a `Snapshot` can copy and write back."""
    if tensor.layout != torch.strided or nn.parameter.is_lazy(tensor):
        return False
    return not (tensor.is_inference() or tensor.is_meta or tensor.is_nested)


class _TensorState(NamedTuple):
    tensor: Tensor
    value: Tensor
    version: int
    requires_grad: bool


class Snapshot:
    """Copies of some tensors and of some modules' attributes, and a `random` state."""

    def __init__(self, random: RandomState | None = None) -> None:
        self.random = random or RandomState()
        self._tensors: dict[int, _TensorState] = {}
        self._modules: dict[nn.Module, dict[str, Any]] = {}

    @staticmethod
    def of(net: nn.Module, *holders: Any) -> "Snapshot":
        """A snapshot of `net`, and of the generators that it or the `holders` may draw from."""
        snapshot = Snapshot()
        snapshot.add_net(net, *holders)
        return snapshot

    def add_net(self, net: nn.Module, *holders: Any) -> None:
        """Keep all modules of `net`, and replace `random` by the state of their generators."""
        modules = list(net.modules())
        devices = {parameter.device for parameter in net.parameters()}
        held = [value for module in modules for value in _attributes(module).values()]
        self.random = RandomState.of(devices, [*holders, *held])
        for module in modules:
            self.add_module(module)

    def add_tensors(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if id(tensor) not in self._tensors and is_writable(tensor):
                self._keep_tensor(tensor)

    def _keep_tensor(self, tensor: Tensor) -> None:
        self._tensors[id(tensor)] = _TensorState(
            tensor, _memory(tensor).clone(), internals.version(tensor), tensor.requires_grad
        )

    def add_module(self, module: nn.Module) -> None:
        """Keep the module's own parameters, buffers and attributes, but not its children's."""
        if module not in self._modules and not is_uninitialised(module):
            self._keep_module(module)

    def _keep_module(self, module: nn.Module, *, parameters: bool = True) -> None:
        own, buffers = internals.tensor_tables(module)
        attributes = _attributes(module)
        attributes.update(buffers.items())
        self._modules[module] = attributes
        values = (*attributes.values(), *(own.values() if parameters else ()))
        self.add_tensors(value for value in values if isinstance(value, Tensor) and value.is_leaf)

    def restore(self) -> None:
        """Write back what has changed. It raises, and writes nothing, if a tensor has been cast."""
        for tensor, value, *_ in self._tensors.values():
            now = _memory(tensor)
            if (now.shape, now.dtype, now.device) != (value.shape, value.dtype, value.device):
                raise O2Error(
                    "A tensor that this loss used has since changed its dtype, device or shape. "
                    "Run forward and backward() again, or hessian_over(), then read."
                )
        for tensor, value, version, requires_grad in self._tensors.values():
            if not torch.equal(now := _memory(tensor), value):
                now.copy_(value)
            internals.set_version(tensor, version)
            if tensor.is_leaf:
                tensor.requires_grad_(requires_grad)
        for module, attributes in self._modules.items():
            for name, value in attributes.items():
                if getattr(module, name, None) is not value:
                    setattr(module, name, value)
        self.random.restore()


class _Present(Snapshot):
    """A snapshot of the present state, which is restored after a block has run.

    Unlike a plain `Snapshot`, it also undoes a tensor's `resize_`, as by a quantiser.
    """

    def __init__(self) -> None:
        super().__init__()
        self._memories: dict[int, tuple[Tensor, Tensor]] = {}

    def _keep_tensor(self, tensor: Tensor) -> None:
        self._keep_memory(tensor)
        super()._keep_tensor(tensor)

    def _keep_memory(self, tensor: Tensor) -> None:
        if internals.has_own_memory(tensor):
            self._memories.setdefault(id(tensor), (tensor, tensor.data))

    def add_all_of(self, past: Snapshot) -> None:
        """Keep all that `past` would overwrite, and at least the global generators."""
        tensors = [kept.tensor for kept in past._tensors.values()]
        self.random = past.random.now() or RandomState.of({tensor.device for tensor in tensors})
        self.add_tensors(tensors)
        for module in past._modules:
            self.add_module(module)

    def add_call(self, module: Any, arguments: tuple[Any, ...]) -> None:
        """Keep the buffers and attributes of a module that is about to run.

        Not its parameters: the caller may have swapped others in for this one call. A lazy module
        stays initialised afterwards.
        """
        if module in self._modules:
            return
        if not is_uninitialised(module):
            self._keep_module(module, parameters=False)
            return
        buffers = list(module.buffers(recurse=False))
        if buffers and arguments and hasattr(module, "initialize_parameters"):
            # Its own hook comes too late: the same call would go on to update these buffers.
            module.initialize_parameters(*arguments)
            self.add_tensors(buffers)
            self._modules[module] = {}

    def restore(self) -> None:
        for tensor, memory in self._memories.values():
            if (tensor.shape, tensor.data_ptr()) != (memory.shape, memory.data_ptr()):
                tensor.data = memory
        super().restore()


class NetContents(_Present):
    """Which objects the modules of `net` hold: in attributes, tables, hooks and plain containers.

    `restore` puts those objects back, and rewinds the generators. It undoes no write to a tensor,
    and so needs no copy of any.
    """

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.add_net(net)
        held = (own for module in self._modules for own in (vars(module), *vars(module).values()))
        self._containers: list[tuple[Any, Any]] = [
            (own, own.copy()) for own in held if type(own) in _MUTABLE
        ]

    def _keep_tensor(self, tensor: Tensor) -> None:
        self._keep_memory(tensor)

    def restore(self) -> None:
        for container, before in self._containers:
            if container or before:
                container.clear()
                (container.update if hasattr(container, "update") else container.extend)(before)
        super().restore()


@contextmanager
def preserved(state: nn.Module | Snapshot) -> Iterator[None]:
    """Undo what the block does to a net, to the other modules that it calls, and to generators.

    If `state` is a `Snapshot`, the block starts from it. The other modules are then added to that
    snapshot, so that each later block finds them as the first one did.
    """
    thread, present = threading.get_ident(), _Present()
    past = state if isinstance(state, Snapshot) else None

    def add_call(module: nn.Module, arguments: tuple[Any, ...]) -> None:
        if threading.get_ident() == thread:
            interrupts.deliver()
            present.add_call(module, arguments)
            if past:
                past.add_module(module)

    with interrupts.deferred():
        if isinstance(state, Snapshot):
            present.add_all_of(state)
        else:
            present.add_net(state)
        try:
            if past:
                past.restore()
            with before_module_calls(add_call):
                yield
        finally:
            present.restore()


@contextmanager
def before_module_calls(hook: Callable[[nn.Module, tuple[Any, ...]], None]) -> Iterator[None]:
    """Show `hook` each module that any thread calls during the block, with its arguments.

    Only a global hook sees the modules that a criterion or a checkpoint reaches by a closure.
    """
    with register_module_forward_pre_hook(hook):
        yield


def _attributes(module: nn.Module) -> dict[str, Any]:
    """The module's own attributes, without the tables and hooks that every module has."""
    return {name: value for name, value in vars(module).items() if name not in _BOOKKEEPING}


def _memory(tensor: Tensor) -> Tensor:
    """The tensor's memory without its broadcast repeats, and without its version counter."""
    if all(strides := tensor.stride()):
        return tensor.data
    return tensor.data[tuple(slice(None) if stride else slice(0, 1) for stride in strides)]
