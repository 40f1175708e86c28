"""Recognising a module's calls on a tape, for modules whose output is that of a layer call."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from torch import nn

from o2grad.operations.convolution import Convolution
from o2grad.operations.embedding import Embedding
from o2grad.operations.layer import BIAS, WEIGHT, Layer
from o2grad.operations.linear import Linear
from o2grad.operations.scale import Scale, Shift

_CONVOLUTIONS = [getattr(nn, f"Conv{kind}{n}d") for kind in ("", "Transpose") for n in (1, 2, 3)]
_NORMS: list[type[nn.Module]] = [nn.BatchNorm1d, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm]
# The key is the `forward` method, so that a subclass counts only if it does not override that.
_FAMILIES: dict[object, tuple[type[Layer], ...]] = {
    nn.Linear.forward: (Linear, Shift),
    nn.Embedding.forward: (Embedding,),
    **{kind.forward: (Convolution,) for kind in _CONVOLUTIONS},
    **{kind.forward: (Scale,) for kind in _NORMS},
}


class Signature(NamedTuple):
    """What marks a module's calls: a layer of one of the `families`, with its parameter.

    `parameter` is that parameter's number, and `role` is `WEIGHT` or `BIAS`.
    """

    families: tuple[type[Layer], ...]
    parameter: int
    role: int


def signatures(net: nn.Module, numbers: Mapping[str, int]) -> dict[str, Signature]:
    """The signatures by module name. `numbers` gives the parameters' numbers by name.

    A `Sequential` has the signature of its last module.
    """
    modules = dict(net.named_modules())
    own: dict[nn.Module, Signature] = {}
    owners: Counter[Signature] = Counter()
    for name, module in modules.items():
        if families := _FAMILIES.get(_forward_of(type(module))):
            for part, role in (("weight", WEIGHT), ("bias", BIAS)):
                if (number := numbers.get(f"{name}.{part}" if name else part)) is not None:
                    signature = own[module] = Signature(families, number, role)
                    owners[signature] += 1
    # The calls of two modules that share a parameter cannot be told apart.
    found = {}
    for name, module in modules.items():
        while isinstance(module, nn.Sequential) and _is_plain(module):
            module = module[-1]
        if module in own and owners[own[module]] == 1:
            found[name] = own[module]
    return found


def _forward_of(family: type) -> object:
    """A class's `forward`, found without running descriptors: TorchScript's would raise."""
    return next(vars(base)["forward"] for base in family.__mro__ if "forward" in vars(base))


def _is_plain(chain: nn.Sequential) -> bool:
    """Whether the container runs each of its modules once, in order."""
    distinct = len(set(chain)) == len(chain) > 0
    return distinct and type(chain).forward is nn.Sequential.forward
