"""Operators as the dispatcher sees them."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _python_dispatch


class OperatorMode(_python_dispatch.TorchDispatchMode):
    """Sees each operator below autograd and autocast, in `__torch_dispatch__`."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or the first call would import the compiler, which takes seconds.


class _Unchanged(OperatorMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


@contextmanager
def recomputing_all(frames: Iterable[Any]) -> Iterator[None]:
    """Have selective checkpoints do without their caches, which give out each value only once."""
    cells = {
        id(cell): (cell, cell.cell_contents)
        for frame in frames
        if vars(frame)  # Or `free_checkpoint` has cleared it.
        for name, cell in _closure(frame.recompute_fn)
        if name == "recompute_context"
        and type(cell.cell_contents).__name__ == "_CachedTorchDispatchMode"
    }
    try:
        for cell, _ in cells.values():
            # Still a mode, since under one some operators decompose in another way.
            cell.cell_contents = _Unchanged()
        yield
    finally:
        for cell, mode in cells.values():
            cell.cell_contents = mode


def _closure(function: Any) -> Iterable[tuple[str, Any]]:
    if isinstance(function, partial):  # From `recompute_within`.
        function = function.args[-1]
    return zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)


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


def mode_is_on(family: type[OperatorMode]) -> bool:
    """Whether this code runs within a mode of that class."""
    stack = _python_dispatch._get_current_dispatch_mode_stack()
    return any(isinstance(mode, family) for mode in stack)


class OperatorInfo(NamedTuple):
    """What an operator's schema and tags say about it."""

    function: Any
    replayable: bool
    """False for extensions, which may communicate or keep state."""
    only_views: bool = False
    allocates: bool = True
    blank: bool = False
    """Whether its result is uninitialised, as that of `empty` is."""
    random: bool = False
    writes: tuple[tuple[int, str], ...] = ()
    """The position and name of each argument that it may overwrite."""

    def written(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        """The values, among those of a call, that the operator may overwrite."""
        if not self.replayable:
            return [*args, *kwargs.values()]
        return [args[i] if i < len(args) else kwargs.get(name) for i, name in self.writes]

    def flops(self, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> int:
        """The arithmetic of a call by PyTorch's formula, or zero where none suits."""
        from torch.utils import flop_counter  # It imports Triton, which is slow.

        try:
            formula = flop_counter.flop_registry[self.function.overloadpacket]
            return int(formula(*args, **kwargs, out_val=result))
        except Exception:
            return 0


# Normalisation and cuDNN's recurrent kernels update these, although no schema says so.
_STATE_ARGUMENTS = ("running_mean", "running_var", "dropout_state")


@cache
def describe(function: Any) -> OperatorInfo:
    """The facts about an operator that an `OperatorMode` is given."""
    if not isinstance(function, torch._ops.OpOverload) or function.namespace != "aten":
        return OperatorInfo(function, replayable=False)
    schema = function._schema
    return OperatorInfo(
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
