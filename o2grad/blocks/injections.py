"""Injections: noise whose covariance is the curvature of some steps of a tape.

The Hessian is ``Σ_k J_kᵀ M_k J_k`` over the curved steps `k`, where ``M_k`` is a step's curvature
and ``J_k`` the Jacobian of its inputs. If ``E[u wᵀ] = M_k``, then pulling `u` and `w` back gives
two gradients whose product has that term's diagonal as its mean. This is *curvature propagation*.
This file finds the steps for which `u` and `w` can be signs times a square root of ``M_k``.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from o2grad.backprop.sweep import ActiveInstruction, Reach, Sweep
from o2grad.backprop.tape import Tape
from o2grad.linalg import eigen
from o2grad.linalg.tiles import spans
from o2grad.operations.layer import Layer
from o2grad.operations.node_view import Slot
from o2grad.operations.normalise import LogSoftmax
from o2grad.operations.operation import Operation

# The longest fibres whose curvature is factorised, and the most entries of all their matrices.
WIDEST_FIBRE = 32
MOST_FIBRE_ENTRIES = 2**21
# The most curved steps of a loss that are tried as one. It bounds the search in a long loss.
LONGEST_CHAIN = 12
# Differences of up to this many units in the last place are taken for rounding.
ROUNDING = 64


class Injection(NamedTuple):
    """The curvature of some `operations`, as ``Q Λ Qᵀ`` in each fibre of the value in `slot`."""

    operations: frozenset[Operation]
    slot: Slot
    scales: Tensor
    """``sign(Λ) √|Λ|``, flattened."""
    bases: Tensor | None = None
    """`Q`, as ``[fibre, entry, direction]``; `None` for the identity."""

    @property
    def independent_parts(self) -> int:
        """Into how many consecutive parts the noise falls, as for an `Operation`."""
        return 0 if self.bases is None else len(self.bases)

    def is_positive(self) -> bool:
        """Whether `u` and `w` are the same."""
        return not (self.scales < 0).any()

    def noise(self, signs: Tensor, is_positive: bool) -> Tensor:
        """`u` for each row of `signs`, and then, unless the curvature `is_positive`, each `w`."""
        signs = signs.to(self.scales)
        noise = signs * self.scales
        if not is_positive:
            noise = torch.cat([noise, signs * self.scales.abs()])
        if self.bases is None:
            return noise
        by_fibre = noise.unflatten(1, self.bases.shape[:2])
        return torch.einsum("fed,sfd->sfe", self.bases, by_fibre)


def loss_steps(steps: Sequence[ActiveInstruction]) -> list[ActiveInstruction]:
    """The steps that come after all layers."""
    feeds_layer: set[Slot] = set()
    found = []
    for step in reversed(steps):
        if isinstance(step.operation, Layer) or not feeds_layer.isdisjoint(step.writes):
            feeds_layer |= step.reads
        else:
            found.append(step)
    return found[::-1]


def loss_injections(tape: Tape, steps: list[ActiveInstruction]) -> Iterator[Injection]:
    """The injections for the `loss_steps`, where those have any.

    A chain of curved steps, as in a logarithm of a sum of exponentials, is taken as one. Their
    curvatures may nearly cancel, which noise in each of them would not.
    """
    taken: set[Operation] = set()
    for index, step in enumerate(steps):
        if not step.curved or step.operation in taken or len(step.reads) > 1:
            continue
        if (chain := _chain(steps[index:])) and (injection := _chain_injection(tape, chain)):
            taken |= injection.operations
            yield injection


def entrywise_injection(tape: Tape, step: ActiveInstruction) -> Injection | None:
    """The injection for a curved step, if that is a function of each entry alone."""
    operation = step.operation
    if len(step.inputs) > 1 or operation.independent_parts or operation.singular:
        return None
    (slot,) = step.reads
    shape, dtype, device = tape.types[slot]
    ones = torch.ones(1, *shape, dtype=dtype, device=device)
    (curvature,) = operation.pull([None], [ones], [True])
    assert curvature is not None
    return Injection(frozenset([operation]), slot, _root_with_sign(curvature))


def _chain(steps: list[ActiveInstruction]) -> list[ActiveInstruction] | None:
    """The first step, and those that depend on its input alone, up to the last curved one.

    It is `None` if that input also reaches a curved step that has other inputs.
    """
    alone, reached = set(steps[0].reads), set(steps[0].reads)
    chain, end, curved = [], 0, 0
    for step in steps:
        if reached.isdisjoint(step.reads):
            continue
        reached |= step.writes
        if step.reads <= alone:
            alone |= step.writes
            chain.append(step)
        if step.curved:
            end, curved = len(chain), curved + 1
            if not step.reads <= alone or curved > LONGEST_CHAIN:
                return None
    return chain[:end]


def _chain_injection(tape: Tape, chain: list[ActiveInstruction]) -> Injection | None:
    """The injection for a `_chain`, if that mixes no entries, or only those of short fibres."""
    operations = frozenset(step.operation for step in chain if step.curved)
    (slot,), first = chain[0].reads, chain[0].operation
    if len(chain) == 1 and isinstance(first, LogSoftmax):
        # Its curvature is ``f'ᵀ diag(-p Σδ) f'``, which is diagonal at its output.
        curvature = first.probabilities * -first.sum(first.delta)
        return Injection(operations, min(chain[0].writes), _root_with_sign(curvature))
    sweep = Sweep(tape, Reach(chain, [slot]), (), [slot])
    (shape, dtype, _), size = tape.types[slot], tape.sizes[slot]
    if sweep.singular or dtype.is_complex or not size:
        return None
    if (blocks := _fibre_blocks(tape, sweep, slot, 1)) is not None:
        return Injection(operations, slot, _root_with_sign(blocks))
    width = shape[-1] if shape else 1
    if not 1 < width <= WIDEST_FIBRE or size * width > MOST_FIBRE_ENTRIES:
        return None
    if (blocks := _fibre_blocks(tape, sweep, slot, width)) is None:
        return None
    values, bases = eigen.eigh(blocks)
    # A zero that was rounded to a negative number would cost a second backward pass.
    tolerance = ROUNDING * torch.finfo(dtype).eps * values.abs().amax(1, keepdim=True)
    return Injection(operations, slot, _root_with_sign(values * (values.abs() > tolerance)), bases)


def _fibre_blocks(tape: Tape, sweep: Sweep, slot: Slot, width: int) -> Tensor | None:
    """The curvature that `sweep` applies at `slot`, as a matrix for each `width` entries in a row.

    It is `None` if these do not reproduce the product with a random vector, and so miss something.
    """
    (shape, dtype, device), size = tape.types[slot], tape.sizes[slot]

    def times(vectors: Tensor) -> Tensor:
        product = sweep.run({slot: vectors.reshape(-1, *shape)})[1].get(slot)
        return torch.zeros_like(vectors) if product is None else product.reshape(vectors.shape)

    units = torch.eye(width, dtype=dtype, device=device)[:, None].expand(-1, size // width, -1)
    rows = [times(units[span].contiguous()) for span in spans(0, width, sweep.chunk())]
    blocks = torch.cat(rows).transpose(0, 1)
    generator = torch.Generator(device).manual_seed(0)
    vector = blocks.new_empty(1, size // width, width).uniform_(-1, 1, generator=generator)
    error = times(vector)[0] - (blocks * vector[0, :, :, None]).sum(1)
    sizes = blocks.abs().sum(1)
    tolerance = ROUNDING * torch.finfo(dtype).eps * (sizes + sizes.mean())
    return blocks if (error.abs() <= tolerance).all() and sizes.sum().isfinite() else None


def _root_with_sign(values: Tensor) -> Tensor:
    return values.abs().sqrt_().copysign_(values).flatten()
