"""What the callbacks share: a `Monitor` that exists only once training has made its optimizer."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import nn

from o2grad.dynamics.monitor import Log, Monitor
from o2grad.errors import O2Error
from o2grad.model import O2Model


class DeferredMonitor:
    """Holds a `Monitor`'s options and state until `_start`, and its results after `_stop`."""

    def __init__(self, **options: Any) -> None:
        inspect.signature(Monitor).bind(None, None, **options)
        self._options = options
        self._monitor: Monitor | None = None
        self._loaded: Mapping[str, Any] = {}

    @property
    def history(self) -> list[dict[str, float]]:
        """The entries so far, as in `Monitor`."""
        return self._monitor.history if self._monitor else self._loaded.get("history", [])

    def _start(self, model: O2Model, optimizer: Any, log: Log, step: int) -> None:
        """Follow a run that has taken `step` steps. A `log` among the options replaces this one."""
        self._stop()
        state = self._loaded or (self._monitor.state_dict() if self._monitor and step else None)
        options: dict[str, Any] = {"log": log} | self._options
        self._monitor, self._loaded = Monitor(model, optimizer, **options), {}
        self._monitor.load_state_dict({**(state or self._monitor.state_dict()), "step": step})

    def _stop(self) -> None:
        if self._monitor:
            self._monitor.close()


def only_model(module: nn.Module) -> O2Model:
    """The one `O2Model` that `module` is or has, apart from any inside it."""
    found = [each for each in module.modules() if isinstance(each, O2Model)]
    if not found or not set(found) <= set(found[0].modules()):
        raise O2Error(
            f"This callback needs one O2Model in the module that is trained, but there are "
            f"{len(found)}. Wrap the net, or make a Monitor(model, optimizer) for each yourself."
        )
    return found[0]
