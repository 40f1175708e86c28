"""The insides of modules, of the gradient scaler and of nested containers."""

import operator
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.utils import _pytree

from o2grad.internals.names import lookup

T = TypeVar("T")


ChannelNorm = lookup("torch.nn.modules.batchnorm._NormBase")
"""The base of BatchNorm and InstanceNorm."""
WeightNorm = lookup("torch.nn.utils.parametrizations._WeightNorm")
fused_weight_norm = lookup("torch._weight_norm")


def pytree_items(value: Any) -> list[Any] | None:
    """What a container of a type that is registered with pytree holds; `None` for other types."""
    registered = _pytree.SUPPORTED_NODES.get(type(value))
    return None if registered is None else list(registered.flatten_fn(value)[0])


def pytree_with_items(container: Any, items: list[Any]) -> Any:
    """A copy of a container of a type that is registered with pytree, with other items."""
    registered = _pytree.SUPPORTED_NODES[type(container)]
    return registered.unflatten_fn(items, registered.flatten_fn(container)[1])


def tensor_tables(module: torch.nn.Module) -> tuple[Any, Any]:
    """The mappings that hold the module's own parameters and its own buffers."""
    return module._parameters, module._buffers


def has_own(module: torch.nn.Module, name: str) -> bool:
    """Whether the module has this attribute, apart from what a `__getattr__` of its own adds."""
    tables = vars(module), module._modules, *tensor_tables(module)
    return hasattr(type(module), name) or any(name in table for table in tables)


def pre_hooks(module: torch.nn.Module) -> dict[Any, Any]:
    """The module's forward pre-hooks by their keys. Writing here is faster than registering."""
    return module._forward_pre_hooks


class Structure:
    """Some modules' classes, compiled calls, children and parameters, as they are now."""

    _tables = operator.itemgetter("_modules", "_parameters")
    _compiled_call = operator.methodcaller("get", "_compiled_call_impl")

    def __init__(self, modules: list[torch.nn.Module]) -> None:
        self._modules = modules
        self._attributes = [vars(module) for module in modules]
        # TorchScript's tables are no dictionaries, and make new objects each time.
        is_scripted = any(isinstance(module, torch.jit.ScriptModule) for module in modules)
        self._parts = None if is_scripted else self._list()

    def is_current(self) -> bool:
        """Whether the modules still have the same of all these, under the same names."""
        if self._parts is None:
            return False
        now = self._list()
        return len(now) == len(self._parts) and all(map(operator.is_, now, self._parts))

    def _list(self) -> list[Any]:
        # Each training step does this twice, so no loop runs in Python.
        tables = [*filter(None, chain.from_iterable(map(self._tables, self._attributes)))]
        return [
            *map(type, self._modules),
            *map(self._compiled_call, self._attributes),
            *tables,
            *chain.from_iterable(tables),
            *chain.from_iterable(map(dict.values, tables)),
        ]


def running_data_parallel() -> torch.nn.Module | None:
    """The `DistributedDataParallel` whose forward is running, if there is one."""
    return torch.nn.parallel.DistributedDataParallel._get_active_ddp_module()


def before_compiling(module: T) -> T:
    """The module that `torch.compile` was given, if this is its result."""
    return getattr(module, "_orig_mod", module)


def is_compiled(module: torch.nn.Module) -> bool:
    """Whether `torch.compile` or TorchScript runs this module's `forward`."""
    return (
        module._compiled_call_impl is not None
        or "_orig_mod" in module._modules
        or isinstance(module, torch.jit.ScriptModule)
    )


def power_iteration(net: torch.nn.Module, parameter: str) -> tuple[int, int] | None:
    """For a parameter under either form of `spectral_norm`: its steps per call, and its axis."""
    path, _, name = parameter.rpartition(".")
    owner = net.get_submodule(path)
    for part in owner.children():
        if isinstance(part, torch.nn.utils.parametrizations._SpectralNorm) and name == "original":
            return getattr(part, "n_power_iterations", 0) * part.training, part.dim
    for hook in owner._forward_pre_hooks.values():
        if isinstance(hook, SpectralNorm) and name == f"{hook.name}_orig":
            return hook.n_power_iterations * owner.training, hook.dim
    return None


def scale_of(scaler: torch.amp.GradScaler) -> Tensor | None:
    """The very tensor by which the scaler multiplies losses, once it has scaled one."""
    return getattr(scaler, "_scale", None)
