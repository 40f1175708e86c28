"""The state of the generators that one operator may draw from."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from o2grad.checkpointing.nested import find

Source = torch.Generator | torch.device
"""A generator, or a device that stands for its default one."""
States = dict[Source, Tensor]


def states_for(arguments: Any) -> States:
    devices = [*find(torch.device, arguments), *(t.device for t in find(Tensor, arguments))]
    sources: list[Source] = [torch.default_generator, *find(torch.Generator, arguments)]
    sources += [device for device in devices if device.type not in ("cpu", "meta")]
    return {source: _state(source) for source in sources}


def restore(states: States) -> None:
    for source, state in states.items():
        if isinstance(source, torch.device):
            torch.get_device_module(source).set_rng_state(state, source)
        else:
            source.set_state(state)


@contextmanager
def rewound(states: States) -> Iterator[None]:
    present = {source: _state(source) for source in states}
    try:
        restore(states)
        yield
    finally:
        restore(present)


def _state(source: Source) -> Tensor:
    if isinstance(source, torch.device):
        return torch.get_device_module(source).get_rng_state(source)
    return source.get_state()
