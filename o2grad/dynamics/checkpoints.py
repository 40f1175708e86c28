"""Keeping all that a step of training changes, so that the step can be taken again."""

import copy
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from o2grad.dynamics.tracker import Training, moments
from o2grad.memory.meter import bytes_held
from o2grad.state import interrupts
from o2grad.state.containers import is_ours
from o2grad.state.snapshot import Snapshot

# How many references are followed from the user's function, and through how long a container.
_DEPTH, _LONGEST = 4, 256
_LIBRARIES = {"torch", "numpy", "o2grad"}
# The states of the global generators, with Python's objects around the tensors.
_OVERHEAD = 2**16


class Stateful:
    """The modules, optimizers, schedulers and generators that a function `step` may change.

    They are those of the `training`, and those that the function names.
    """

    def __init__(self, training: Training, step: Callable[..., object]) -> None:
        reached = _reached_from([*training.models, *training.optimizers, step])
        self.net = nn.ModuleList(value for value in reached if isinstance(value, nn.Module))
        self.optimizers = [value for value in reached if isinstance(value, Optimizer)]
        self.schedulers = [value for value in reached if isinstance(value, LRScheduler)]
        self.random = Snapshot.of(self.net, *reached).random


class Checkpoint:
    """The present state of all that is `Stateful`, with the parameters' ``.grad``."""

    def __init__(self, stateful: Stateful) -> None:
        self._snapshot = Snapshot(stateful.random.now())
        for module in stateful.net.modules():
            self._snapshot.add_module(module)
        self._gradients = [(p, p.grad) for p in stateful.net.parameters()]
        tables: list[dict[Any, Any]] = [vars(scheduler) for scheduler in stateful.schedulers]
        for own in stateful.optimizers:
            tables += [vars(own), own.state, *own.state.values(), *own.param_groups]
        self._tables = [(table, copy.copy(table)) for table in tables]
        values = [v for table in tables for v in table.values()] + [g for _, g in self._gradients]
        tensors = [value for value in values if isinstance(value, Tensor)]
        self._snapshot.add_tensors(tensors)
        self._sparse = [(tensor, tensor.detach().clone()) for tensor in tensors if tensor.is_sparse]

    def restore(self) -> None:
        with interrupts.deferred(), torch.no_grad():
            self._snapshot.restore()
            for tensor, value in self._sparse:
                tensor.copy_(value)
            for parameter, gradient in self._gradients:
                parameter.grad = gradient
            for table, items in self._tables:
                table.clear()
                table.update(items)

    def nbytes(self) -> int:
        """About its memory: the copies, and the gradients that training has replaced since."""
        copies = [kept.value for kept in self._snapshot._tensors.values()]
        return bytes_held([copies, [gradient for _, gradient in self._gradients]]) + _OVERHEAD


def fingerprint(training: Training) -> list[float]:
    """Weighted sums of the parameters and of the optimizers' states, which tell two runs apart."""
    states = [value for optimizer in training.optimizers for value in moments(optimizer).values()]
    sums = []
    for tensor in (*training.players.parameters, *states):
        flat = tensor.detach().to_dense().flatten().double()
        sums.append(flat @ torch.linspace(1, 2, len(flat), dtype=flat.dtype, device=flat.device))
    return [total.nan_to_num().item() for total in sums]


def _reached_from(roots: list[Any]) -> list[Any]:
    """The `roots`, and what they lead to through closures, globals, attributes and containers."""
    found = {id(root): root for root in roots}
    for _ in range(_DEPTH):
        new = {id(v): v for root in roots for v in _references(root) if id(v) not in found}
        found |= new
        roots = list(new.values())
    return list(found.values())


def _references(value: Any) -> Iterable[Any]:
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, FunctionType):
        return () if str(value.__module__).partition(".")[0] in _LIBRARIES else _named_by(value)
    if isinstance(value, list | tuple | dict):
        items = dict.values(value) if isinstance(value, dict) else value
        return items if len(items) <= _LONGEST else ()
    if isinstance(value, Tensor | nn.Module | Optimizer | ModuleType | type) or is_ours(value):
        return ()
    return getattr(value, "__dict__", {}).values()


def _named_by(function: FunctionType) -> Iterator[Any]:
    """A function's defaults, and the variables outside it that it uses."""
    yield from (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # The variable has not been assigned yet.
            continue
    codes = [function.__code__]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        yield from (function.__globals__.get(name) for name in code.co_names)
