"""Keeping all that a step of training changes, so that the step can be taken again."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from o2grad import internals
from o2grad.dynamics.tracker import Training, moments
from o2grad.memory.meter import bytes_held
from o2grad.state import interrupts
from o2grad.state.reach import Variables, is_installed, reached_from
from o2grad.state.snapshot import Snapshot, is_writable

# How many references are followed from the user's function.
_DEPTH = 7
# The states of the global generators, with Python's objects around the tensors.
_OVERHEAD = 2**16


class Stateful:
    """The modules, optimizers, schedulers and generators that a function `step` may change.

    They are those of the `training`, and those that the function reaches. Only they are rewound for
    a repeat. Any other value that a step hands to the next might depend on the parameters unseen,
    so a step that needs one should fail to repeat.
    """

    def __init__(self, training: Training, step: Callable[..., object]) -> None:
        self._roots = [*training.models, *training.players.modules, *training.optimizers, step]
        reached = reached_from(self._roots, _DEPTH)
        self.net = nn.ModuleList(value for value in reached if isinstance(value, nn.Module))
        self.optimizers = [value for value in reached if isinstance(value, Optimizer)]
        self.schedulers = [value for value in reached if isinstance(value, LRScheduler)]
        self.random = Snapshot.of(self.net, *reached).random
        # A copy of a parameter may be written through `.data`, which leaves its version as it is.
        shapes = {parameter.shape for parameter in training.players.parameters}
        self._versions = {
            id(tensor): internals.version(tensor)
            for tensor in _tensors_among(reached)
            if tensor.shape not in shapes
        }
        """Those of the tensors that may be data, which is too large to copy."""

    @contextmanager
    def undone(self) -> Iterator[None]:
        """Undo a block's steps, also in the logs, counters and averages that `step` reaches."""
        reached = reached_from(self._roots, _DEPTH, _may_be_put_back)
        variables, written = Variables(filter(_may_be_put_back, reached)), Snapshot()
        covered = {id(parameter) for parameter in self.net.parameters()}
        covered |= {id(value) for own in self.optimizers for value in moments(own).values()}
        written.add_tensors(
            tensor
            for tensor in _tensors_among(reached)
            if id(tensor) not in covered
            and internals.version(tensor) != self._versions.get(id(tensor))
        )
        present = Checkpoint(self)
        try:
            yield
        finally:
            with interrupts.deferred():
                present.restore()
                variables.restore()
                written.restore()


def _may_be_put_back(value: Any) -> bool:
    """Whether an object is state of the run, and no iterator or logger that a process serves."""
    if isinstance(value, Iterator):
        return False
    return not is_installed(value) or hasattr(type(value), "load_state_dict")


def _tensors_among(values: list[Any]) -> list[Tensor]:
    return [v for v in values if isinstance(v, Tensor) and is_writable(v) and v.is_leaf]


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
        self._tables = Variables([*tables, *(own.param_groups for own in stateful.optimizers)])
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
            self._tables.restore()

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
