"""Two small modules for writing a network as one `Sequential`."""

import math
import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from o2grad.errors import O2Error


class Residual(nn.Sequential):
    """A skip connection, ``x + f(x)``, where `f` runs some modules in order.

    Args:
        *args: The modules of `f`, or one `OrderedDict` of them, as for `nn.Sequential`.

    Example:
        >>> import torch
        >>> Residual(nn.ReLU())(torch.tensor([-1.0, 2.0])).tolist()
        [-1.0, 4.0]
    """

    def forward(self, input: Tensor) -> Tensor:
        """`input` plus the modules' result for it."""
        # The copy keeps a branch that starts with an in-place operation from changing the skip.
        output: Tensor = super().forward(input.clone())
        return input + output


class Reshape(nn.Module):
    """Reshapes each sample of a batch.

    Args:
        *shape: A sample's new shape, as integers or as one sequence. A leading -1 before other
            sizes names the batch axis, so ``Reshape(-1, 2, 3)`` is ``Reshape(2, 3)``. Any other -1
            is inferred, and ``Reshape(-1)`` flattens each sample.

    Attributes:
        shape: A sample's new shape, without the batch axis.

    Raises:
        O2Error: If a size is not a positive integer, apart from one -1 to infer.

    Example:
        >>> import torch
        >>> Reshape(2, 3)(torch.zeros(5, 6)).shape
        torch.Size([5, 2, 3])
    """

    def __init__(self, *shape: int | Sequence[int]) -> None:
        super().__init__()
        given: Any = shape[0] if len(shape) == 1 and isinstance(shape[0], Sequence) else shape
        try:
            sizes = tuple(operator.index(size) for size in given)
        except TypeError:
            sizes = (0,)
        self.shape = sizes[1:] if len(sizes) > 1 and sizes[0] == -1 else sizes
        if self.shape.count(-1) > 1 or any(size < 1 and size != -1 for size in self.shape):
            raise O2Error(
                f"Reshape cannot use the shape {shape}. Give positive integers, or one sequence "
                "of them, with at most one -1 besides a leading one for the batch."
            )

    def forward(self, input: Tensor) -> Tensor:
        """`input` with its first axis kept, and the others reshaped.

        Raises:
            O2Error: If a sample's entries do not fill the shape.
        """
        entries, known = math.prod(input.shape[1:]), abs(math.prod(self.shape))
        shape = [entries // known if size == -1 else size for size in self.shape]
        if input.ndim == 0 or math.prod(shape) != entries:
            raise O2Error(
                f"Reshape{self.shape} cannot hold the {entries} entries that each sample has in "
                f"an input of shape {tuple(input.shape)}. The first axis is the batch and is "
                "kept: add one to the input, or correct the shape."
            )
        return input.reshape(len(input), *shape)

    def extra_repr(self) -> str:
        """The shape, for ``repr``."""
        return ", ".join(map(str, self.shape))
