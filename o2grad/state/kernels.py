"""Avoiding the fused kernels of a GPU that no read can differentiate, one call at a time.

These are cuDNN's RNNs, which have no second derivative, and attention with dropout, whose mask
cannot be recovered. All other calls keep the kernel that PyTorch chooses.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from o2grad import internals
from o2grad.state.containers import tensors_in
from o2grad.state.precision import full_convolutions
from o2grad.state.switches import Switch, assign


class _Thread(threading.local):
    blocks = 0


_thread = _Thread()


@contextmanager
def readable_kernels() -> Iterator[None]:
    """Within the block, this thread avoids those kernels. So does a checkpoint's recomputation."""
    with _stand_ins:
        _thread.blocks += 1
        try:
            yield
        finally:
            _thread.blocks -= 1


def readable_on(tensors: Iterable[Tensor]) -> AbstractContextManager[Any]:
    """A context for the user's code on the devices of `tensors`: `readable_kernels`, no TF32."""
    if internals.is_traced() or not torch.accelerator.is_available():
        return nullcontext()
    return _on_gpus({tensor.device for tensor in tensors if not tensor.is_cpu})


@contextmanager
def _on_gpus(devices: set[torch.device]) -> Iterator[None]:
    with ExitStack() as stack:
        for device in devices:
            stack.enter_context(readable_kernels())
            stack.enter_context(full_convolutions(device))
        yield


def _is_read_on_gpu(tensors: list[Tensor]) -> bool:
    """Whether a call on these tensors runs on a GPU, and leaves a node that a read would accept."""
    device = tensors[0].device.type
    if device == "cpu" or tensors[0].element_size() < 4 or not torch.is_grad_enabled():
        return False
    is_cast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return not is_cast and any(tensor.requires_grad for tensor in tensors)


def _drops(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether these arguments of `scaled_dot_product_attention` ask for dropout."""
    return bool(args[4] if len(args) > 4 else kwargs.get("dropout_p"))


def _stand_in(kernel: Callable[..., Any], switch: Switch, applies: Callable[..., bool]) -> Any:
    """`kernel`, under `switch` if a `readable_kernels` block calls it and that `applies`."""

    def call(*args: Any, **kwargs: Any) -> Any:
        is_wanted = not torch.compiler.is_compiling() and _thread.blocks and applies(args, kwargs)
        if not (is_wanted and _is_read_on_gpu(tensors_in((args, kwargs)))):
            return kernel(*args, **kwargs)
        internals.recompute_within(readable_kernels)
        with switch:
            return kernel(*args, **kwargs)

    return call


def _install(undo: ExitStack) -> None:
    # The public way, a function mode, slows every operator and changes the results of a few.
    attention = (F, "scaled_dot_product_attention", _math_attention, _drops)
    recurrent = [(*place, _no_cudnn, _always) for place in internals.recurrent_kernels()]
    for owner, name, switch, applies in (attention, *recurrent):
        kernel = getattr(owner, name)
        # A compiler would trace the net anew for each new function that it finds there.
        if kernel not in _made:
            _made[kernel] = _stand_in(kernel, switch, applies)
        assign(undo, owner, name, _made[kernel])


def _always(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return True


_made: dict[object, Any] = {}
_stand_ins = Switch(_install)
_math_attention = Switch(lambda undo: undo.enter_context(sdpa_kernel(SDPBackend.MATH)))
_no_cudnn = Switch(lambda undo: assign(undo, torch.backends.cudnn, "enabled", False))
