"""The wrapped forward pass: running a net so that its graph can be read."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from o2grad import internals
from o2grad.capture.calls import ModuleCalls
from o2grad.capture.custom import CustomLayers, marking_calls
from o2grad.capture.inventory import Inventory
from o2grad.graph import marks
from o2grad.repairs import live, spectral
from o2grad.repairs.unfused import Unfused
from o2grad.state.containers import find, is_data, tensors_in
from o2grad.state.kernels import readable_on


def run_readably(
    net: nn.Module,
    custom_layers: CustomLayers,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    inventory: Callable[[], Inventory],
) -> Any:
    """Call `net` with kernels that a read can differentiate, and mark its results for that read.

    `inventory` returns the net's `Inventory`. It is not called while a compiler traces the net.
    """
    if internals.is_traced():
        return net(*args, **kwargs)
    contents = inventory()
    calls = ModuleCalls(contents.followed)
    with ExitStack() as stack:
        stack.enter_context(readable_on(contents.parameters.values() or net.parameters()))
        if custom_layers:
            stack.enter_context(marking_calls(net, custom_layers))
        if mode := Unfused.if_transformed():
            stack.enter_context(mode)
        if contents.has_users_code:
            stack.enter_context(calls)
            stack.enter_context(live.within_forward())
        output = net(*args, **kwargs)
    results = tensors_in(output)
    frozen = [p for p in contents.parameters.values() if not p.requires_grad]
    marks.expose(results, tensors_in((args, kwargs)), frozen)
    # The results may also be inside an object, such as a distribution.
    nodes = {tensor.grad_fn for tensor in results or find(Tensor, output, objects=is_data)} - {None}
    calls.mark(nodes)
    if contents.spectral_norms:
        spectral.note(net, contents.spectral_norms, nodes)
    live.prepare(nodes)
    return output
