"""The private names without which o2grad cannot work, and which a new PyTorch may have dropped.

If one is missing, a wrapped model trains as a plain one, and each read says why it cannot run.
"""

from typing import Any

import torch

from o2grad.errors import O2Error

FOR_READS = (
    "torch._C.DisableTorchFunction",
    "torch._C.DisableTorchFunctionSubclass",
    "torch._C._DisableTorchDispatch",
    "torch._C._are_functorch_transforms_active",
    "torch._C._autograd._get_sequence_nr",
    "torch._C._autograd._pop_saved_tensors_default_hooks",
    "torch._C._autograd._push_saved_tensors_default_hooks",
    "torch._C._autograd._top_saved_tensors_default_hooks",
    "torch._C._autograd._unsafe_set_version_counter",
    "torch._C._current_autograd_node",
    "torch._C._current_graph_task_id",
    "torch._C._functions.AccumulateGrad._input_metadata",
    "torch._C._functions.AccumulateGrad._sequence_nr",
    "torch._C._functions.MulBackward0._raw_saved_self",
    "torch._C._has_storage",
    "torch._C._storage_Use_Count",
    "torch._weight_norm",
    "torch.autograd.Variable._execution_engine.queue_callback",
    "torch.autograd.forward_ad._current_level",
    "torch.autograd.graph._engine_run_backward",
    "torch.nn.modules.batchnorm._NormBase",
    "torch.nn.parallel.DistributedDataParallel._get_active_ddp_module",
    "torch.nn.utils.parametrizations._SpectralNorm",
    "torch.nn.utils.parametrizations._WeightNorm",
    "torch.utils._pytree.SUPPORTED_NODES",
    "torch.utils.hooks.RemovableHandle.next_id",
)
FOR_RECOMPUTE = (
    "torch._C.DispatchKey.ADInplaceOrView",
    "torch._C._DisableAutocast",
    "torch._C._DisableFuncTorch",
    "torch._C._SetExcludeDispatchKeyGuard",
    "torch._C._autograd._get_current_graph_task_keep_graph",
    "torch._C._vmapmode_decrement_nesting",
    "torch._C._vmapmode_increment_nesting",
    "torch._ops.OpOverload",
    "torch.utils._python_dispatch._get_current_dispatch_mode_stack",
)


class Absent:
    """Stands for a missing name, so that o2grad can still be imported."""


def lookup(path: str) -> Any:
    """The object with this dotted name, or `Absent`."""
    found: Any = torch
    for name in path.split(".")[1:]:
        found = getattr(found, name, Absent)
    return found


_paths = [path.rpartition(".") for path in FOR_READS]
_OWNERS, _NAMES = [lookup(owner) for owner, _, _ in _paths], [name for _, _, name in _paths]


def are_present() -> bool:
    """Whether PyTorch has all the names that a watched step and a read need."""
    return torch.compiler.is_compiling() or all(map(hasattr, _OWNERS, _NAMES))


def require_names(for_recompute: bool = False) -> None:
    """Raise an `O2Error` unless PyTorch has all names for a read, and if so, `for_recompute`."""
    if are_present() and not for_recompute:
        return
    for path in FOR_READS + (FOR_RECOMPUTE if for_recompute else ()):
        if lookup(path) is Absent:
            raise O2Error(
                f"PyTorch {torch.__version__} lacks {path}, which this o2grad needs. Upgrade "
                "o2grad, or install a PyTorch from 2.11 to 2.13."
            )
