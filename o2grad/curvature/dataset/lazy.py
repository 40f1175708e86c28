"""Giving lazy layers their sizes, without which a Hessian has no rows."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from o2grad.curvature.dataset.run import Run, as_pair, check_loader
from o2grad.state.modes import exact_arithmetic
from o2grad.state.snapshot import Snapshot, preserved, trainable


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
