"""What each wrapped step needs to know of a net's modules and parameters.

Listing them takes as long as a small net's forward pass, so the list is kept until the net changes.
"""

from torch import Tensor, nn

from o2grad import internals
from o2grad.repairs import spectral, unfused


class Inventory:
    """The modules and parameters of `net`, for as long as `is_current`."""

    def __init__(self, net: nn.Module) -> None:
        names = {module: name for name, module in net.named_modules()}
        named = dict(net.named_parameters())
        self.parameters: dict[str, Tensor] = {
            name: p for name, p in named.items() if not nn.parameter.is_lazy(p)
        }
        self.shapes = [p.shape for p in self.parameters.values()]
        self.spectral_norms = spectral.candidates(self.parameters)
        """The names of the parameters that may be under a `spectral_norm`."""
        compiled = {m for outer in names if internals.is_compiled(outer) for m in outer.modules()}
        eager = [module for module in names if module not in compiled]
        self.has_users_code = any(map(is_users, eager))
        """Whether any eager module is the user's. Only those may take derivatives in `forward`."""
        self.followed = {m: names[m] for m in eager if self.has_users_code and _is_followed(m)}
        """The modules whose calls a forward pass follows, with their names."""
        # Initialising a lazy parameter would not show in the structure.
        is_complete = len(self.parameters) == len(named)
        self._structure = internals.Structure(list(names)) if is_complete else None

    def is_current(self) -> bool:
        """Whether no module or parameter has been added, replaced, renamed or compiled since."""
        return self._structure is not None and self._structure.is_current()


def is_users(module: nn.Module) -> bool:
    """Whether the module's class is neither PyTorch's nor o2grad's."""
    return not type(module).__module__.startswith(("torch.", "o2grad."))


def _is_followed(module: nn.Module) -> bool:
    """Whether the module needs `Unfused`, or is one of the user's and has no children.

    Hooks cost time, and an error can name any other module by its children's parameters.
    """
    if isinstance(module, unfused.LAYERS):
        return True
    return is_users(module) and next(module.children(), None) is None
