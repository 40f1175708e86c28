"""Running a network's forward pass so that its graph can be read."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from o2grad import internals
from o2grad.capture import marks
from o2grad.capture.backward import readable_attention
from o2grad.capture.calls import Calls, users_modules
from o2grad.capture.cuda import full_precision, plain_recurrences
from o2grad.capture.custom import CustomLayers, recording_calls
from o2grad.capture.graph import tensors_in
from o2grad.capture.replacements import live, spectral


def run_readably(
    net: nn.Module, custom_layers: CustomLayers, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if torch.compiler.is_compiling():
        return net(*args, **kwargs)
    own, calls = dict(users_modules(net)), Calls()
    with ExitStack() as stack:
        if torch.accelerator.is_available():
            for device in {p.device.type: p.device for p in net.parameters()}.values():
                stack.enter_context(readable_attention(device))
                stack.enter_context(full_precision(device))
                stack.enter_context(plain_recurrences(net, device))
        if custom_layers:
            stack.enter_context(recording_calls(net, custom_layers))
        # PyTorch's own layers take no derivatives in their forward.
        if own or internals.has_function_transform():
            stack.enter_context(calls.following(own))
            stack.enter_context(live.DerivativesInForward())
        output = net(*args, **kwargs)
    parameters = dict(net.named_parameters())
    marks.expose(output, (args, kwargs), parameters.values())
    nodes = {tensor.grad_fn for tensor in tensors_in(output)} - {None}
    calls.leave_on(nodes)
    spectral.note(net, parameters, nodes)
    live.prepare(nodes)
    return output


@contextmanager
def own_pass(net: nn.Module) -> Iterator[None]:
    """The modes of a forward pass that o2grad makes for a read: eager, and in full precision."""
    with ExitStack() as stack:
        stack.enter_context(internals.uncompiled())
        for device_type in {parameter.device.type for parameter in net.parameters()}:
            stack.enter_context(torch.autocast(device_type, enabled=False))
        yield
