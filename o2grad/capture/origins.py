"""Noticing that one model is given another's result without its graph, as in ``D(G(z).detach())``.

`Lyapunov` and `game_jacobian` refuse that, since they would take the players' coupling for zero.
The graph cannot show it, but the two tensors share their memory.
"""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from o2grad.graph import marks
from o2grad.state.containers import tensors_in

_makers: weakref.WeakKeyDictionary[torch.UntypedStorage, weakref.ref[nn.Module]]
_makers = weakref.WeakKeyDictionary()
"""The net that made each result. An entry goes with the result's memory."""


def note(module: nn.Module, results: Any, arguments: Any) -> Any:
    """Note that `module` made `results`, mark them if an argument was detached, and return them."""
    if torch.compiler.is_compiling():
        return results
    given = dict(_with_memory(arguments))
    detached = [
        _makers[memory]
        for memory, tensor in given.items()
        if memory in _makers and tensor.grad_fn is None and not isinstance(tensor, nn.Parameter)
    ]
    for memory, tensor in _with_memory(results):
        if memory not in given:
            _makers.setdefault(memory, weakref.ref(module))
        if detached and tensor.grad_fn is not None:
            marks.on(tensor.grad_fn).setdefault(marks.DETACHED, []).extend(detached)
    return results


def _with_memory(value: Any) -> Iterator[tuple[torch.UntypedStorage, Tensor]]:
    for tensor in tensors_in(value):
        if tensor.is_floating_point():
            try:
                yield tensor.untyped_storage(), tensor
            except RuntimeError:  # Sparse tensors and those of torch.func have none.
                continue
