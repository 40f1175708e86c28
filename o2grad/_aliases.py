"""The import paths of the paper's O2Grad."""

import importlib
import sys
from types import ModuleType

from o2grad.model import O2Model
from o2grad.modules.containers import Reshape

_MODULES = {
    "o2grad.backprop.o2model": {"O2Model": O2Model},
    "o2grad.modules.o2layer": {"__path__": []},
    "o2grad.modules.o2layer.o2reshape": {"Reshape": Reshape},
}


def install() -> None:
    for name, contents in _MODULES.items():
        module = sys.modules[name] = ModuleType(name)
        vars(module).update(contents)  # type: ignore[call-overload]
        parent, _, child = name.rpartition(".")
        setattr(importlib.import_module(parent), child, module)
