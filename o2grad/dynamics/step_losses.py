"""The watched losses whose gradients an optimizer's next step takes."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor
from torch.optim import Optimizer

from o2grad.capture.seal import Seal, Survey
from o2grad.dynamics.ledger import gradient_stamp
from o2grad.dynamics.tracker import is_replay
from o2grad.graph.walk import Root


class StepLosses:
    """A `Follower` that keeps each backward into the optimizer's gradients, until they are zeroed.

    Unlike a `Ledger`, it copies no gradient, and does not mind if they are clipped afterwards. If
    a step calls its closure several times, as L-BFGS does, it keeps the first call's.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self.is_on = True
        self.kept: list[tuple[list[Root], Seal | None]] = []
        """The roots of each backward, with the seal that keeps their graph readable."""
        self.is_in_step = False
        """Whether the optimizer's step has begun, and is not over."""
        self._has_own = False
        """Whether a backward inside the step, and so of its closure, has been kept."""
        self._is_complete = False
        """Whether the closure has been called again since."""
        self._stamps: list[tuple[int, int] | None] = []
        """The gradients' stamps after the last kept backward. They tell zeroed from merely zero."""

    def mark(self, *, is_in_step: bool) -> None:
        """Note that the optimizer's step begins, or is over."""
        self.is_in_step, self._has_own, self._is_complete = is_in_step, False, False

    def has_gradient(self) -> bool:
        """Whether any entry of the optimizer's gradients is not zero."""
        return any(p.grad is not None and p.grad.to_dense().any() for p in self._parameters())

    def drop_zeroed(self) -> None:
        """Forget the backwards whose gradients have been zeroed, unless by a closure's repeat."""
        if not self.kept or self.has_gradient():
            return
        if [*map(gradient_stamp, self._parameters())] != self._stamps:
            self._is_complete = self._has_own
            if not self._is_complete:
                self.kept.clear()

    def _parameters(self) -> list[Tensor]:
        return [p for group in self._optimizer.param_groups for p in group["params"]]

    @contextmanager
    def around(self, roots: list[Root], survey: Survey, seal: Seal | None) -> Iterator[None]:
        if not self.is_on or is_replay():
            yield
            return
        parameters = self._parameters()
        # Holding the old gradients keeps their ids from going to new ones.
        _held = [p.grad for p in parameters]
        before = [*map(gradient_stamp, parameters)]
        self.drop_zeroed()
        yield
        after = [*map(gradient_stamp, parameters)]
        if not self._is_complete and after != before:
            self.kept.append((roots, seal))
            self._has_own, self._stamps = self.is_in_step, after
