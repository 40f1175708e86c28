"""Running a model on what a loader yields."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from o2grad import internals
from o2grad.checkpointing.seam import plain_module
from o2grad.curvature.dataset import keywords
from o2grad.curvature.dataset.probes import Criterion, Pair
from o2grad.errors import O2Error
from o2grad.state.containers import find
from o2grad.state.modes import exact_arithmetic
from o2grad.state.snapshot import Snapshot, preserved, trainable


class Run(NamedTuple):
    """`forward` takes a batch's arguments and runs `net`, whose `parameters` the tapes follow."""

    net: nn.Module
    forward: Callable[..., Any]
    criterion: Criterion
    parameters: dict[str, Tensor]

    @property
    def devices(self) -> set[torch.device]:
        return {parameter.device for parameter in self.net.parameters()}

    def __call__(self, batch: Pair) -> Pair:
        """The output for a batch, and its target."""
        first = next(self.net.parameters()).device
        # Inputs that are partly on the model's device have been placed on purpose.
        placed = any(tensor.device == first for tensor in find(Tensor, batch[0]))
        copy = partial(_copy, device=None if placed else first)
        inputs, target = map_once(copy, batch)
        if self.criterion is keywords.own_loss:
            return keywords.run_to_own_loss(self.forward, inputs, target)
        if isinstance(inputs, keywords.Keywords):
            output = self.forward(**inputs.named)
        else:
            spread = type(inputs) is tuple or (type(inputs) is list and not _takes_one(self.net))
            output = self.forward(*(inputs if spread else [inputs]))
        # The last layer may sit on another device than the first.
        device = next((tensor.device for tensor in find(Tensor, output)), first)
        return output, internals.tree_map(
            lambda t: t.to(device) if isinstance(t, Tensor) else t, target, is_leaf=_is_packed
        )


def as_pair(batch: Any, net: nn.Module) -> Pair:
    if isinstance(batch, Mapping):
        return keywords.split(batch)
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        kind = type(batch).__name__
        found = f"a {kind} of {len(batch)}" if isinstance(batch, Sized) else f"a {kind}"
        raise O2Error(
            f"Each batch must be a pair (inputs, target) or a mapping, not {found}. Put several "
            "inputs in a tuple, and pass a single batch as [(inputs, target)]."
        )
    inputs, target = batch
    by_name = keywords.names_arguments(inputs, net)
    return keywords.Keywords(dict(inputs)) if by_name else inputs, target


def check_loader(loader: Any) -> None:
    if isinstance(loader, Iterator):
        raise O2Error(
            "hessian_over() goes through the batches again for each read, but an iterator or a "
            "generator runs only once. Pass the DataLoader itself, or list(batches)."
        )
    if isinstance(loader, Tensor | str | Mapping) or not isinstance(loader, Iterable):
        raise O2Error(
            f"hessian_over() needs batches of (inputs, target), not a {type(loader).__name__}. "
            "Pass a DataLoader, or a list of such pairs."
        )


def map_once(function: Callable[[Any], Any], batch: Pair) -> Pair:
    """An input that is also the target stays one tensor: a criterion may differentiate by it."""
    results: dict[int, Any] = {}

    def once(leaf: Any) -> Any:
        if id(leaf) not in results or not getattr(leaf, "requires_grad", False):
            results[id(leaf)] = function(leaf)
        return results[id(leaf)]

    return internals.tree_map(once, batch, is_leaf=_is_packed)


def _copy(leaf: Any, device: torch.device | None) -> Any:
    """A net that works in place would otherwise change the data for the next pass."""
    movable = isinstance(leaf, Tensor) or _is_packed(leaf)
    return leaf.to(device=device, copy=True) if movable else leaf


def moved(pair: Any, device: torch.device) -> Any:
    """A copy without its graph."""

    def move(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        copy = leaf.detach().to(device, copy=True)
        is_parameter = isinstance(leaf, nn.Parameter)
        return (nn.Parameter(copy) if is_parameter else copy).requires_grad_(leaf.requires_grad)

    return internals.tree_map(move, pair)


def _is_packed(value: Any) -> bool:
    """Its batch sizes must stay on the CPU."""
    return isinstance(value, nn.utils.rnn.PackedSequence)


def _takes_one(net: nn.Module) -> bool:
    """A DataLoader turns a tuple of inputs into a list, so the net's signature has to tell."""
    try:
        inspect.signature(plain_module(net).forward).bind(None)
    except TypeError:
        return False
    return True


def sized(run: Run, loader: Iterable[Any]) -> Run:
    """Run as many batches as the lazy layers need. Nothing else keeps a trace of them."""
    if not (lazy := list(filter(_is_lazy, run.net.modules()))):
        return run
    check_loader(loader)
    device = next(run.net.parameters()).device
    with exact_arithmetic(device), ExitStack() as afterwards:
        afterwards.callback(_reset_statistics, lazy)
        with preserved(Snapshot.of(run.net, loader)), torch.enable_grad():
            for batch in loader:
                run(as_pair(batch, run.net))
                if not any(map(_is_lazy, lazy)):
                    break
    return run._replace(parameters=trainable(run.net))


def _reset_statistics(layers: list[Any]) -> None:
    """No snapshot has the values that a lazy layer's buffers started with."""
    for layer in layers:
        if hasattr(layer, "reset_running_stats") and not _is_lazy(layer):
            layer.reset_running_stats()


def _is_lazy(layer: nn.Module) -> bool:
    own = (*layer.parameters(recurse=False), *layer.buffers(recurse=False))
    return any(map(nn.parameter.is_lazy, own))
