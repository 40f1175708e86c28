"""The gradient and Hessian-vector products of a tape. Each is one sweep from the parameters."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

from torch import Tensor

from o2grad.backprop.sweep import ActiveInstruction, Reach, Sweep, Values, activate, connect
from o2grad.backprop.tape import Tape
from o2grad.errors import require_finite
from o2grad.linalg.tiles import length, spans
from o2grad.memory import heap
from o2grad.operations.layer import Layer
from o2grad.operations.node_view import Slot
from o2grad.operations.pointwise import Multiply
from o2grad.timing import progress
from o2grad.tuning import tuning


class Products:
    """Computes a tape's gradient and Hessian-vector products, and adds them to flat results.

    `offsets` gives the index of each parameter's first entry in a flat vector. Other parameters are
    held constant. `cost` is the `Sweep.cost` of one product, in `calls` pushes and pulls.
    """

    def __init__(self, tape: Tape, offsets: Mapping[int, int]) -> None:
        # A twin, so that a weak table from tapes to their products does not keep `tape` alive.
        self._tape = replace(tape)
        self._spans: Mapping[Slot, slice] = {
            slot: slice(offsets[parameter], offsets[parameter] + tape.sizes[slot])
            for parameter, slot in tape.parameter_slots
            if parameter in offsets and tape.sizes[slot]
        }
        self._steps = activate(tape.instructions, self._spans)

    @cached_property
    def _sweep(self) -> Sweep:
        return Sweep(self._tape, Reach(self._steps, self._spans), (), self._spans)

    @property
    def cost(self) -> int:
        return self._sweep.cost

    @property
    def calls(self) -> int:
        return len(self._sweep.steps)

    @property
    def chunk(self) -> int:
        """How many vectors one sweep takes."""
        is_large = self.cost >= tuning.single_product_cost * self.calls
        # On the CPU, one vector fills large kernels, and takes the operations' shortest routes.
        return 1 if is_large and self._tape.types[0].device.type == "cpu" else self._sweep.chunk()

    def total_cost(self, vectors: int) -> int:
        """The cost of the products with this many vectors."""
        return vectors * self.cost + -(-vectors // self.chunk) * self._sweep.fixed_cost

    def bytes(self, vectors: int) -> int:
        """About the most memory that their sweeps hold."""
        return min(vectors, self.chunk) * self._sweep.bytes_per_seed

    def add_gradient(self, result: Tensor, scale: float) -> None:
        """Add `scale` times the gradient to the vector `result`."""
        roots = dict(zip(self._tape.roots, self._tape.root_deltas, strict=True))
        # A layer has kept its δ, so nothing has to be pulled from one layer to the one before.
        known = {
            slot: step.operation.delta
            for step in self._steps
            if isinstance(step.operation, Layer)
            for slot in step.writes
        }
        steps = [
            step
            if step.reads.isdisjoint(known)
            else connect(
                step.operation, tuple(None if s in known else s for s in step.inputs), step.outputs
            )
            for step in self._steps
        ]
        self._add_pullback(result, steps, roots | known, scale)

    def add_slope_rounding(self, result: Tensor, scale: float) -> None:
        """Add `scale` times the gradient's change if each nonlinearity's slope were larger by one.

        Autograd forms slopes such as ``p - 1`` of a softmax, whose rounding stays the same however
        small they are. The tape avoids that, so its gradient differs by about ε times this.
        """
        tape = self._tape
        pairs = [
            (input, output)
            for step in self._steps
            if _has_slopes(step)
            for input, output in itertools.product(step.reads, step.writes)
            if tape.types[input] == tape.types[output]
        ]
        roots = dict(zip(tape.roots, tape.root_deltas, strict=True))
        sweep = Sweep(tape, Reach(self._steps, (), roots), (), [output for _, output in pairs])
        deltas, cotangents = sweep.run({}, roots)[1], dict[Slot, Tensor]()
        for input, output in pairs:
            if (delta := deltas.get(output)) is not None:
                cotangents[input] = delta + cotangents.get(input, 0)
        self._add_pullback(result, self._steps, cotangents, scale)

    def _add_pullback(
        self,
        result: Tensor,
        steps: list[ActiveInstruction],
        roots: dict[Slot, Tensor],
        scale: float,
    ) -> None:
        sweep = Sweep(self._tape, Reach(steps, (), roots), (), self._spans)
        self._add(result.unsqueeze(1), sweep.run({}, roots)[1], scale)
        require_finite(result.sum())

    def add_product(self, result: Tensor, vectors: Tensor, scale: float) -> None:
        """Add `scale` times ``H @ vectors`` to `result`. Both are P × k."""
        heap.keep_temporaries_mapped()
        for columns in progress.track(spans(0, vectors.shape[1], self.chunk)):
            seeds = {}
            for slot, span in self._spans.items():
                shape, dtype, device = self._tape.types[slot]
                seed = vectors[span, columns].T.contiguous().to(device, dtype)
                seeds[slot] = seed.view(length(columns), *shape)
            self._add(result[:, columns], self._sweep.run(seeds)[1], scale)
        require_finite(result.sum())

    def _add(self, result: Tensor, cotangents: Values, scale: float) -> None:
        for slot, span in self._spans.items():
            if (cotangent := cotangents.get(slot)) is not None:
                # A view of the result in the cotangent's shape, which may be in any memory order.
                rows = result[span].T.view(cotangent.shape)
                rows.add_(cotangent.to(result), alpha=scale)


def _has_slopes(step: ActiveInstruction) -> bool:
    """Whether `step` is a nonlinearity, or a product in which a repair may state one's slopes."""
    if isinstance(step.operation, Multiply):
        return not step.operation.has_scalar
    return step.curved and not isinstance(step.operation, Layer)
