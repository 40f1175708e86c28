"""The state of autograd's engine, of function transforms and of the compiler."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch

from o2grad.internals.nodes import Node

T = TypeVar("T")

EXPORTERS = tuple(f"torch.{name}" for name in ("export", "_export", "_dynamo"))
"""The packages whose code looks at a module's signature during `torch.export.export`."""


def plain_tensors() -> AbstractContextManager[Any]:
    """A context in which tensor subclasses behave as plain tensors."""
    context: AbstractContextManager[Any] = torch._C.DisableTorchFunctionSubclass()
    return context


def running_node() -> Node:
    """The node whose hook is running. A hook that held its node would keep the graph for ever."""
    return torch._C._current_autograd_node()


def in_backward() -> bool:
    """Whether autograd's engine has called this code."""
    return torch._C._current_graph_task_id() != -1


def backward_keeps_graph() -> bool:
    """Whether the running backward has `retain_graph`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def in_own_backward(function: Callable[[], T], device: torch.device) -> T:
    """Call `function` in a backward that wants every gradient.

    Within `torch.autograd.grad`, a node skips the gradients that its caller has not asked for.
    """
    results = []
    leaf = torch.nn.Parameter(torch.zeros((), device=device))
    leaf.register_hook(lambda _: results.append(function()))
    with _outside_older_vmap():
        torch.autograd.graph._engine_run_backward(
            (leaf,), (leaf.detach(),), True, False, (), allow_unreachable=True, accumulate_grad=True
        )
    return results.pop()


def pack_hook() -> Any:
    """The pack hook of the innermost `saved_tensors_hooks` block, if this runs in one."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks and hooks[0]


def has_function_transform() -> bool:
    """Whether `torch.func` or forward-mode differentiation is applied to this code."""
    return torch._C._are_functorch_transforms_active() or in_forward_mode()


def in_forward_mode() -> bool:
    """Whether `jvp`, `jacfwd` or a `dual_level` is applied to this code."""
    return torch.autograd.forward_ad._current_level >= 0


def run_while_compiling(function: Callable[[], T]) -> Callable[[], T]:
    """Have `torch.compile` run `function` as it traces a call, and leave it out of the graph.

    The public `assume_constant_result` does the same, but imports the compiler, which is slow.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function


@run_while_compiling
def compiles_plainly() -> bool:
    """Whether the running `torch.compile` has ``backend="eager"``, and may break its graph."""
    try:
        tracer = sys.modules["torch._dynamo"].symbolic_convert.InstructionTranslator.current_tx()
        must_be_whole = tracer.one_graph or tracer.error_on_graph_break
        return not must_be_whole and tracer.output.compiler_fn.__name__ == "eager"
    except (AttributeError, KeyError):
        return False


def is_traced() -> bool:
    """Whether `torch.compile` or `torch.jit.trace` is tracing this call."""
    # `is_compiling` would also be true while another thread compiles.
    compiles = torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting()
    return compiles or torch.jit.is_tracing()  # type: ignore[attr-defined]


def is_transformed() -> bool:
    """Whether this call is being traced, or differentiated other than by a plain backward."""
    return is_traced() or has_function_transform()


def all_keywords(function: object, keywords: dict[str, Any] | None) -> dict[str, Any]:
    """The keywords that a `TorchFunctionMode` should have been given for `function`.

    `l1_loss` does not hand on its `weight`, so that is taken from its own frame.
    """
    frame = inspect.currentframe() if function is torch.nn.functional.l1_loss else None
    while frame and frame.f_code is not torch.nn.functional.l1_loss.__code__:
        frame = frame.f_back
    weight = frame.f_locals.get("weight") if frame else None
    return (keywords or {}) | ({} if weight is None else {"weight": weight})


def uncompiled() -> AbstractContextManager[Any]:
    """Run compiled functions eagerly, so that the compiler does not trace an `OperatorMode`."""
    loaded = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if loaded else nullcontext()


@contextmanager
def bare_operators() -> Iterator[None]:
    """Run operators as an `OperatorMode` saw them: without autocast, on any device, or `vmap`."""
    with (
        torch._C._DisableAutocast(),
        torch._C._DisableFuncTorch(),
        torch._C.DisableTorchFunction(),
        _outside_older_vmap(),
    ):
        yield


@contextmanager
def _outside_older_vmap() -> Iterator[None]:
    """Leave the vmap behind `is_grads_batched`, which forbids random operators and `backward`."""
    depth = torch._C._vmapmode_increment_nesting()
    for _ in range(depth):
        torch._C._vmapmode_decrement_nesting()
    try:
        yield
    finally:
        for _ in range(depth - 1):
            torch._C._vmapmode_increment_nesting()


@contextmanager
def unobserved() -> Iterator[None]:
    """Hide operators on plain tensors from every mode."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        yield
