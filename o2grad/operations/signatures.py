"""Telling a module's calls in the graph, for the modules whose output is a layer's output."""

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
# By `forward`, so that a subclass counts exactly if it computes the same.
_FAMILIES: dict[object, tuple[type[Layer], ...]] = {
    nn.Linear.forward: (Linear, Shift),
    nn.Embedding.forward: (Embedding,),
    **{kind.forward: (Convolution,) for kind in _CONVOLUTIONS},
    **{kind.forward: (Scale,) for kind in _NORMS},
}


class Signature(NamedTuple):
    """A call is a layer of one of the `families` that has `parameter` as its input `role`."""

    families: tuple[type[Layer], ...]
    parameter: int
    role: int


def signatures(net: nn.Module, numbers: Mapping[str, int]) -> dict[str, Signature]:
    """By module name, from the parameters' numbers. A `Sequential` has that of its last module."""
    modules = dict(net.named_modules())
    own: dict[nn.Module, Signature] = {}
    owners: Counter[Signature] = Counter()
    for name, module in modules.items():
        if families := _FAMILIES.get(_forward_of(type(module))):
            for part, role in (("weight", WEIGHT), ("bias", BIAS)):
                if (number := numbers.get(f"{name}.{part}" if name else part)) is not None:
                    signature = own[module] = Signature(families, number, role)
                    owners[signature] += 1
    found = {}
    for name, module in modules.items():
        while isinstance(module, nn.Sequential) and _is_plain(module):
            module = module[-1]
        if module in own and owners[own[module]] == 1:
            found[name] = own[module]
    return found


def _forward_of(family: type) -> object:
    """Without running descriptors, as TorchScript's raises when it is read from the class."""
    return next(vars(base)["forward"] for base in family.__mro__ if "forward" in vars(base))


def _is_plain(chain: nn.Sequential) -> bool:
    distinct = len(set(chain)) == len(chain) > 0
    return distinct and type(chain).forward is nn.Sequential.forward
