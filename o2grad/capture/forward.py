"""Running a network's forward pass so that its graph can be read."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from o2grad import internals
from o2grad.capture.calls import Calls, eager_modules
from o2grad.capture.custom import CustomLayers, recording_calls
from o2grad.graph import marks
from o2grad.repairs import live, spectral, unfused
from o2grad.state.containers import find, is_data
from o2grad.state.modes import full_precision, plain_recurrences, readable_attention


def run_readably(
    net: nn.Module, custom_layers: CustomLayers, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if internals.is_traced():
        return net(*args, **kwargs)
    modules = eager_modules(net)
    # PyTorch's own layers take no derivatives in their forward, and need no name in an error.
    has_users_code = any(_is_users(module) for _, module in modules)
    followed = {m: name for name, m in modules if has_users_code and _is_followed(m)}
    calls = Calls(followed, unfused.Unfused.if_transformed)
    with ExitStack() as stack:
        if torch.accelerator.is_available():
            for device in {p.device.type: p.device for p in net.parameters()}.values():
                stack.enter_context(readable_attention(device))
                stack.enter_context(full_precision(device))
                stack.enter_context(plain_recurrences(net, device))
        if custom_layers:
            stack.enter_context(recording_calls(net, custom_layers))
        if mode := unfused.Unfused.if_transformed():
            stack.enter_context(mode)
        if has_users_code:
            stack.enter_context(calls.following())
            stack.enter_context(live.within_forward())
        output = net(*args, **kwargs)
    parameters = dict(net.named_parameters())
    marks.expose(output, (args, kwargs), parameters.values())
    results = find(Tensor, output) or find(Tensor, output, objects=is_data)
    nodes = {tensor.grad_fn for tensor in results} - {None}
    calls.leave_on(nodes)
    spectral.note(net, parameters, nodes)
    live.prepare(nodes)
    return output


def _is_users(module: nn.Module) -> bool:
    return not type(module).__module__.startswith(("torch.", "o2grad."))


def _is_followed(module: nn.Module) -> bool:
    """Hooks cost time, and a module with children is named well enough by their parameters."""
    if isinstance(module, unfused.LAYERS):
        return True
    return _is_users(module) and next(module.children(), None) is None


@contextmanager
def own_pass(net: nn.Module) -> Iterator[None]:
    """The modes of a forward pass that o2grad makes for a read: eager, and in full precision."""
    with ExitStack() as stack:
        stack.enter_context(internals.uncompiled())
        if any(map(internals.is_compiled, net.modules())):
            # The global hook is the one that puts buffers back, and may well fire twice.
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "Using `torch.compile.*global hooks")
        for device_type in {parameter.device.type for parameter in net.parameters()}:
            stack.enter_context(torch.autocast(device_type, enabled=False))
        yield
