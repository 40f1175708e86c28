"""Every private PyTorch name that o2grad uses. `tests/test_internals.py` pins each one."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.utils import _python_dispatch, _pytree, flop_counter

T = TypeVar("T")

Node = Any
"""A `torch.autograd.graph.Node`, whose attributes differ from one operator to the next."""


# Nested containers, among them those that libraries register, such as Hugging Face's outputs.
tree_flatten, tree_unflatten = _pytree.tree_flatten, _pytree.tree_unflatten
tree_map = _pytree.tree_map


class OperatorMode(_python_dispatch.TorchDispatchMode):
    """Sees each operator below autograd and autocast, in `__torch_dispatch__`."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or the first call would import the compiler, which takes seconds.


class ValueType(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


def output_types(node: Node) -> list[ValueType]:
    """The types of the outputs of the forward operation behind `node`."""
    return [ValueType(tuple(m.shape), m.dtype, m.device) for m in node._input_metadata]


def saved(node: Node, name: str) -> Any:
    """An argument or result that the forward operation stored for its backward."""
    return _signed(getattr(node, "_saved_" + name))


def _signed(value: Any) -> Any:
    # Negative axes and indices come back as unsigned 64-bit integers.
    if type(value) is tuple:
        return tuple(map(_signed, value))
    return value - 2**64 if type(value) is int and value >= 2**63 else value


@cache
def saved_names(kind: type) -> tuple[tuple[str, str], ...]:
    """For each tensor that such a node saves, the attributes of its slot and of its value."""
    raw = [name for name in dir(kind) if name.startswith("_raw_saved_")]
    public = issubclass(kind, torch.autograd.function.BackwardCFunction)
    return tuple((name, "saved_tensors" if public else name.removeprefix("_raw")) for name in raw)


def saved_slots(node: Node) -> Iterator[tuple[Any, Tensor | None]]:
    """The node's stored tensors as ``(SavedTensor, value)``.

    The value is `None` where hooks hold it, since unpacking may then run a recomputation.
    Tensors that autograd has freed, or has seen overwritten, are left for it to report.
    """
    for raw_name, name in saved_names(node.__class__):
        try:
            raw = getattr(node, raw_name)
            if type(raw) is not tuple:
                if raw.unpack_hook is not None:
                    yield raw, None
                elif (value := getattr(node, name)) is not None:
                    yield raw, value
            elif hooked := [slot for slot in raw if slot.unpack_hook is not None]:
                yield from ((slot, None) for slot in hooked)
            else:
                pairs = zip(raw, getattr(node, name), strict=True)
                yield from (pair for pair in pairs if pair[1] is not None)
        except RuntimeError:
            continue


def saved_values(node: Node) -> list[Tensor]:
    """The node's stored tensors, unpacked."""
    found = [getattr(node, name) for _, name in saved_names(node.__class__)]
    flat = (item for value in found for item in (value if type(value) is tuple else [value]))
    return [value for value in flat if value is not None]


def version(tensor: Tensor) -> int:
    return tensor._version


def set_version(tensor: Tensor, number: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((tensor,), (number,))


def running_data_parallel() -> torch.nn.Module | None:
    """The `DistributedDataParallel` whose forward is running, if there is one."""
    return torch.nn.parallel.DistributedDataParallel._get_active_ddp_module()


def sequence_number(node: Node | None = None) -> int:
    """When `node` was made, by a count of this thread's nodes; by default, the count so far.

    The nodes of leaves have the highest number.
    """
    return torch._C._autograd._get_sequence_nr() if node is None else node._sequence_nr()


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def plain_tensors() -> AbstractContextManager[Any]:
    """A context in which tensor subclasses behave as plain tensors."""
    context: AbstractContextManager[Any] = torch._C.DisableTorchFunctionSubclass()
    return context


def is_python(node: Node) -> bool:
    """Whether `node` belongs to a custom `torch.autograd.Function`."""
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def run_node(node: Node, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Run one node's backward outside the engine, so that none of the user's hooks fire.

    The results follow `node.next_functions`, and may still be broadcast.
    """
    if not is_python(node):
        results = node(*gradients)
        return list(results) if isinstance(results, tuple) else [results]
    filled = [
        torch.zeros(kind.shape, dtype=kind.dtype, device=kind.device) if given is None else given
        for given, kind in zip(gradients, output_types(node), strict=True)
    ]
    results = node.apply(*filled)
    results = results if isinstance(results, tuple) else (results,)
    needed = (result for result, need in zip(results, node.needs_input_grad, strict=False) if need)
    return [None if child is None else next(needed) for child, _ in node.next_functions]


@cache
def has_onednn_matmul() -> bool:
    available = torch.backends.mkldnn.is_available()
    return bool(available) and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def onednn_matmul(left: Tensor, right: Tensor) -> Tensor:
    """``left @ right`` for float32 matrices on the CPU, by oneDNN."""
    product: Tensor = torch.ops.mkldnn._linear_pointwise.default(
        left, right.T, None, "none", [], ""
    )
    return product


def _storage_users(storage: torch.UntypedStorage) -> int:
    return torch._C._storage_Use_Count(storage._cdata)


@cache
def _users_of_a_lone_tensor() -> int:
    lone = torch.empty(1, device="cpu")
    return _storage_users(lone.untyped_storage())


def tensors_sharing(storage: torch.UntypedStorage) -> int:
    """How many tensors, views and NumPy arrays use this memory."""
    return _storage_users(storage) - _users_of_a_lone_tensor() + 1


def checkpoint_frames(node: Node) -> list[object]:
    """For each tensor that the node would recompute, the checkpoint that holds the inputs."""
    hooks = [slot.unpack_hook for slot, value in saved_slots(node) if value is None]
    cells = [cell for hook in hooks for cell in getattr(hook, "__closure__", None) or ()]
    return [c.cell_contents for c in cells if type(c.cell_contents).__name__ == "_CheckpointFrame"]


def free_checkpoint(frame: Any, spent: int) -> None:
    """Drop a checkpoint's inputs, if its `spent` tensors are all that it has left to recompute."""
    if sum(holder() is not None for holder in getattr(frame, "weak_holders", ())) == spent:
        vars(frame).clear()


def output_count(node: Node) -> int:
    return len(node._input_metadata)


def output_type(node: Node, number: int) -> ValueType:
    kind = node._input_metadata[number]
    return ValueType(tuple(kind.shape), kind.dtype, kind.device)


def fit_gradient(gradient: Tensor, node: Node, number: int) -> Tensor:
    """Sum and cast a gradient to the type of the node's output, as the engine would."""
    kind = node._input_metadata[number]
    if list(gradient.shape) != (shape := kind.shape):
        gradient = gradient.sum_to_size(shape)
    same = gradient.dtype == kind.dtype and gradient.device == kind.device
    return gradient if same else gradient.to(kind.device, kind.dtype)


def running_node() -> Node:
    """The node whose hook is calling. A hook that held its node would keep the graph for ever."""
    return torch._C._current_autograd_node()


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def backward_keeps_graph() -> bool:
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
    """That of the innermost `saved_tensors_hooks`."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks and hooks[0]


def has_function_transform() -> bool:
    """Whether `torch.func` or forward-mode differentiation is following this code."""
    return (
        torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    )


def is_transformed() -> bool:
    """Whether such a transform or a compiler is."""
    tracing = torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined]
    return tracing or has_function_transform()


def before_compiling(module: T) -> T:
    """The module that `torch.compile` was given, if this is its result."""
    return getattr(module, "_orig_mod", module)


def is_compiled(module: torch.nn.Module) -> bool:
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


def is_scale_of(holder: object, tensor: Tensor) -> bool:
    """Whether `holder` is a `GradScaler`, or the dictionary of one, whose factor is `tensor`."""
    state = vars(holder) if isinstance(holder, torch.amp.GradScaler) else holder
    return type(state) is dict and state.get("_scale") is tensor and "_growth_tracker" in state


def uncompiled() -> AbstractContextManager[Any]:
    """Run compiled functions eagerly, so that the compiler does not trace an `OperatorMode`."""
    loaded = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if loaded else nullcontext()


def mode_is_on(family: type[OperatorMode]) -> bool:
    stack = _python_dispatch._get_current_dispatch_mode_stack()
    return any(isinstance(mode, family) for mode in stack)


class Operator(NamedTuple):
    """What an operator's schema and tags say about it."""

    function: Any
    replayable: bool
    """False for extensions, which may communicate or keep state."""
    only_views: bool = False
    allocates: bool = True
    blank: bool = False
    """Whether its result is uninitialised."""
    random: bool = False
    writes: tuple[tuple[int, str], ...] = ()

    def written(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        """The arguments that it may overwrite."""
        if not self.replayable:
            return [*args, *kwargs.values()]
        return [args[i] if i < len(args) else kwargs.get(name) for i, name in self.writes]

    def flops(self, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> int:
        """PyTorch's count, where it has one that suits these arguments."""
        try:
            formula = flop_counter.flop_registry[self.function.overloadpacket]
            return int(formula(*args, **kwargs, out_val=result))
        except Exception:
            return 0


# Normalisation and cuDNN's recurrent kernels update these, although no schema says so.
_STATE_ARGUMENTS = ("running_mean", "running_var", "dropout_state")


@cache
def describe(function: Any) -> Operator:
    if not isinstance(function, torch._ops.OpOverload) or function.namespace != "aten":
        return Operator(function, replayable=False)
    schema = function._schema
    return Operator(
        function,
        replayable=True,
        only_views=function.is_view or torch.Tag.inplace_view in function.tags,
        allocates=any(result.alias_info is None for result in schema.returns),
        blank="empty" in schema.name,
        random=torch.Tag.nondeterministic_seeded in function.tags,
        writes=tuple(
            (index, argument.name)
            for index, argument in enumerate(schema.arguments)
            if argument.is_write or argument.name in _STATE_ARGUMENTS
        ),
    )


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
    """The vmap behind `is_grads_batched` forbids random operators and `backward`."""
    depth = torch._C._vmapmode_increment_nesting()
    for _ in range(depth):
        torch._C._vmapmode_decrement_nesting()
    try:
        yield
    finally:
        for _ in range(depth - 1):
            torch._C._vmapmode_increment_nesting()


def has_own_memory(tensor: Tensor) -> bool:
    """Whether the tensor is a strided view of one storage, which its operators work on."""
    return (
        torch._C._has_storage(tensor)
        and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and not (tensor.is_nested or tensor.is_quantized or tensor._is_zerotensor())
    )


@contextmanager
def unobserved() -> Iterator[None]:
    """Hide operators on plain tensors from every mode."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        yield


def alias(tensor: Tensor) -> Tensor:
    """`detach`, which shares the version counter even if an `OperatorMode` calls it."""
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False):
        if not has_own_memory(tensor):
            return tensor.detach()
        with unobserved():
            return tensor.detach()


def set_memory(tensor: Tensor, source: Tensor | None) -> None:
    """Point `tensor` at the memory of `source`, or at none, and keep its version counter."""
    with unobserved():
        tensor.data = tensor.new_empty(0) if source is None else source
