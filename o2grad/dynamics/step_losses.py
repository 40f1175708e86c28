"""The watched losses whose gradients an optimizer's next step takes."""

from collections.abc import Iterator
from contextlib import contextmanager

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
        self._is_in_step = self._has_own = self._is_complete = False

    def mark(self, *, is_in_step: bool) -> None:
        """Note that the optimizer's step begins, or is over."""
        self._is_in_step, self._has_own, self._is_complete = is_in_step, False, False

    @contextmanager
    def around(self, roots: list[Root], survey: Survey, seal: Seal | None) -> Iterator[None]:
        if not self.is_on or is_replay():
            yield
            return
        parameters = [p for group in self._optimizer.param_groups for p in group["params"]]
        # Holding the old gradients keeps their ids from going to new ones.
        gradients = [p.grad for p in parameters]
        stamps = [*map(gradient_stamp, parameters)]
        if self.kept and not any(g is not None and g.to_dense().any() for g in gradients):
            self._is_complete = self._has_own
            if not self._is_complete:
                self.kept.clear()
        yield
        if not self._is_complete and stamps != [*map(gradient_stamp, parameters)]:
            self.kept.append((roots, seal))
            self._has_own = self._is_in_step
