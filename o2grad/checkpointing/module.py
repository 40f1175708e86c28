"""`recompute`, and the module that it returns."""

import warnings
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.hooks import RemovableHandle

from o2grad import internals
from o2grad.checkpointing.chain import chained
from o2grad.checkpointing.measure import ExampleProfiler, Profiler
from o2grad.checkpointing.plan import Plan
from o2grad.checkpointing.recorder import Recorder
from o2grad.checkpointing.recurrent import AlongTime
from o2grad.checkpointing.replay import PackedTensor
from o2grad.errors import O2Error
from o2grad.memory.sizes import format_bytes, parse_bytes
from o2grad.state.containers import replace

_SHARED_TABLES = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")
_MOST_PLANS = 8
_FORMAT = 1


def recompute(
    module: nn.Module, /, *example_inputs: Any, budget: int | str | None = None, **keywords: Any
) -> "RecomputedModule":
    """A module with the same results and parameters as `module` that stores fewer activations.

    It computes the others again during the backward pass, and saves memory in Hessian-vector
    products too. To plan that, it runs ``module(*example_inputs, **keywords)`` once, leaving the
    inputs, the module and the random state as they were. Later inputs may have other shapes. It
    warns if recomputation can save nothing on the example.

    Args:
        module: Any `nn.Module`. It stays unchanged, and shares its state with the result.
        *example_inputs: The positional arguments of one call.
        budget: A bound on one training step's activations, in bytes or as text such as ``"2GB"``.
            The plan is then the least recomputation that fits. With `None`, it is the least memory
            for at most one extra forward pass.
        **keywords: The keyword arguments of that call.

    Returns:
        A `RecomputedModule`, to use in place of `module`. Its ``explain()`` describes the plan.

    Raises:
        O2Error: If the module has lazy parameters or fails on the example, or if the budget is too
            small. The message then gives the least that would do.

    Example:
        >>> net = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(16)))
        >>> lean = recompute(net, x := torch.randn(32, 8))
        >>> torch.equal(lean(x), net(x)), list(lean.state_dict()) == list(net.state_dict())
        (True, True)
    """
    internals.require_names(for_recompute=True)
    if isinstance(module, RecomputedModule):
        module = module._original
    if not isinstance(module, nn.Module):
        raise O2Error(
            f"recompute takes an nn.Module instance, not {module!r}. Put the parameters and the "
            "forward computation in one."
        )
    if any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
        raise O2Error("The module has lazy parameters. Run it once before recompute().")
    limit = None if budget is None else parse_bytes(budget, "budget")
    with torch.inference_mode(False), torch.enable_grad():
        plan = _plan_for_example(module, example_inputs, keywords, limit)
    if limit is not None and plan.peak > limit:
        raise O2Error(
            f"A budget of {format_bytes(limit)} is too small for this example. The least that "
            f"would do is {plan.peak} bytes ({format_bytes(plan.peak)}). Raise the budget, or "
            "use a smaller batch."
        )
    if not plan.can_save:
        warnings.warn(plan.describe(), stacklevel=2)
    return RecomputedModule(module, plan, limit)


class RecomputedModule(nn.Module):
    """The module that `recompute` returns, which runs the original and stores fewer activations.

    It has the original's parameters, buffers, children and attributes, under the same names. Its
    inputs and parameters must stay unchanged between a forward pass and its backward.

    Attributes:
        module: The original, unless that has an attribute of this name itself.
    """

    _original: nn.Module
    _budget: int | None
    _plans: dict[int, Plan]
    """The plans by `_settings_digest`. The first is the example's."""

    def __init__(self, original: nn.Module, plan: Plan, budget: int | None) -> None:
        own = vars(self)
        own.update(vars(nn.Module()), _original=original, _budget=budget)
        own.update(
            {name: vars(original)[name] for name in _SHARED_TABLES},
            _plans={_settings_digest(original): plan},
        )
        del own["training"]

    def explain(self) -> str:
        """The present plan as a table: its segments, its predicted peak and its extra work."""
        example = next(iter(self._plans.values()))
        return self._plans.get(_settings_digest(self._original), example).describe()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The original's result for `args` and `kwargs`.

        The first call after a change of training mode, dtype, device type, autocast or frozen
        parameters is measured, and makes a new plan.
        """
        module = self._original
        if (
            not torch.is_grad_enabled()
            or internals.is_transformed()
            or internals.mode_is_on(Recorder)
        ):
            return module(*args, **kwargs)
        plan = self._plans.get(settings := _settings_digest(module))
        if plan is not None and not plan.segments:
            return module(*args, **kwargs)
        recorder = Profiler() if plan is None else Recorder(plan)
        output_list, hooked = _record(module, recorder, args, kwargs)
        if isinstance(recorder, Profiler):
            if len(self._plans) == _MOST_PLANS:
                self._plans.popitem()
            self._plans[settings] = Plan.of(
                recorder.profile(output_list), recorder.layers, self._budget
            )
        # Only autograd's engine calls hooks, and the chain runs its hidden nodes without it.
        return (
            chained(output_list, recorder) if recorder.chainable and not hooked else output_list[0]
        )

    def train(self, mode: bool = True) -> Self:
        """Put the original in training mode, or in evaluation mode if `mode` is false."""
        self._original.train(mode)
        return self

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        """Call `fn` on each submodule of the original, and on the original."""
        self._original.apply(fn)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The original's state, for the `args` and `kwargs` of `nn.Module.state_dict`."""
        return self._original.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Load the original's state, by the `args` and `kwargs` of `nn.Module.load_state_dict`."""
        return self._original.load_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._original._load_from_state_dict(*args, **kwargs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._original._apply(fn, *(() if recurse else (False,)))
        return self

    def _replicate_for_data_parallel(self) -> Self:
        raise O2Error("DataParallel cannot copy a recomputed module. Use DistributedDataParallel.")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_original" not in vars(self):
            raise AttributeError(name)
        if name == "module":
            return getattr(self._original, name, self._original)
        return getattr(self._original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or (name != "training" and hasattr(type(self), name)):
            object.__setattr__(self, name, value)
        else:
            setattr(self._original, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._original, name)

    def __getitem__(self, key: Any) -> Any:
        return self._original[key]  # type: ignore[index]

    def __len__(self) -> int:
        return len(self._original)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return bool(self._original)

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in _SHARED_TABLES}
        return state | {"_plans": dict([next(iter(self._plans.items()))]), "format": _FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.pop("format") != _FORMAT:
            raise O2Error("A later release of o2grad saved this module. Upgrade to load it.")
        vars(self).update(
            state, **{name: vars(state["_original"])[name] for name in _SHARED_TABLES}
        )


def _settings_digest(module: nn.Module) -> int:
    """A digest of the settings that change which operators run."""
    parameters = [(p.dtype, p.device.type, p.requires_grad) for p in module.parameters()]
    devices = sorted(filter(torch.amp.is_autocast_available, {kind for _, kind, _ in parameters}))
    casts = [torch.is_autocast_enabled(device) for device in devices]
    return zlib.crc32(repr((parameters, casts, [m.training for m in module.modules()])).encode())


def _record(
    module: nn.Module, recorder: Recorder, args: Any, kwargs: Any
) -> tuple[list[Any], bool]:
    """Run `module` under `recorder`.

    It returns the output as the only item of a list, which `chained` can empty, and whether the
    pass registered any hook.
    """
    with ExitStack() as stack:
        if isinstance(recorder, Profiler):
            stack.enter_context(recorder.naming_layers(module))
        if any(isinstance(part, nn.RNNBase) for part in module.modules()):
            stack.enter_context(AlongTime())
        stack.enter_context(internals.uncompiled())
        stack.enter_context(saved_tensors_hooks(recorder.pack, PackedTensor.unpack))
        stack.enter_context(recorder)
        # A node does not list its hooks, but each hook's handle takes the next number.
        next_hook = RemovableHandle.next_id
        output_list = [module(*args, **kwargs)]
    recorder.finish(module.buffers())
    return output_list, RemovableHandle.next_id != next_hook


def _plan_for_example(module: nn.Module, args: Any, kwargs: Any, budget: int | None) -> Plan:
    profiler = ExampleProfiler()
    with profiler.undone(module):
        try:
            output_list, _ = _record(
                module, profiler, *replace(Tensor, torch.clone, (args, kwargs))
            )
        except Exception as error:
            raise O2Error(
                f"The module fails on the example, with {type(error).__name__}: {error}\n"
                "Pass the arguments of one call, as in recompute(net, x, mask=mask)."
            ) from error
    return Plan.of(profiler.profile(output_list), profiler.layers, budget)
