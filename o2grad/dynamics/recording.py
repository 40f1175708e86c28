"""A training run whose steps' tangent maps can be visited in either order, within a budget."""

import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import closing, contextmanager

import torch

from o2grad.backprop.tape import Tape
from o2grad.curvature.hessian import Hessian
from o2grad.dynamics.checkpoints import Checkpoint, Stateful, fingerprint
from o2grad.dynamics.step import TangentStep
from o2grad.dynamics.tracker import Tracker, Training, replaying
from o2grad.errors import O2Error
from o2grad.memory.allocation import free_bytes
from o2grad.memory.budget import KEPT_SHARE
from o2grad.memory.meter import bytes_held
from o2grad.memory.sizes import format_bytes
from o2grad.operations.generic import Generic
from o2grad.state.modes import exact_arithmetic
from o2grad.timing import progress

Call = list[TangentStep]
"""The optimizers' steps within one call of the user's `step`."""

# Python's objects for each instruction of a tape, and for the rest of a Hessian.
_INSTRUCTION_BYTES, _HESSIAN_BYTES = 2**12, 2**14
# The most that is kept by default, unless on a GPU. A repeated step costs only a few products.
_DEFAULT_BYTES = 2**28
_REPEATABLE = (
    "Make step(t) depend only on t, the models, the optimizers, their schedulers and random "
    "generators: take batch t from a list, not from an iterator, and use t in place of a counter. "
    "On a GPU, call torch.use_deterministic_algorithms(True)."
)
_REPLAYED = (
    "A TangentMap has repeated steps of training since the last backward. Run forward and "
    "backward() again, then read."
)


class _Recorder:
    """Calls the user's `step`, and collects the tangent maps of the optimizers' steps in it."""

    def __init__(self, training: Training) -> None:
        self._call: Call = []
        self._tracker = Tracker(training, self)
        self._tracker.mark_boundary()

    def record(self, step: Callable[[int], object], t: int) -> Call:
        step(t)
        self._tracker.mark_boundary()
        call, self._call = self._call, []
        if not call:
            raise O2Error(
                f"step({t}) has stepped none of the optimizers. Make each call a whole step: "
                "zero_grad(), every backward() that it accumulates, and optimizer.step()."
            )
        # A gradient that leaks into another player is usually just zeroed.
        used = {hessian for own in call for hessian in own.sources}
        for own in call:
            own.put_aside = [hessian for hessian in own.put_aside if hessian in used]
            own.kept &= used
        return call

    def before_step(self, step: TangentStep) -> None:
        pass

    def after_step(self, step: TangentStep, optimizer: int) -> None:
        self._call.append(step)

    def close(self) -> None:
        self._tracker.close()


class Recording:
    """Runs ``step(0) … step(count − 1)``, and keeps what is needed to visit their tangent maps.

    Those of the first calls are kept for as long as they fit in the `budget`, which is in bytes.
    The others are made again from checkpoints, and going back may need further checkpoints between
    those. The default budget grows to the least that will do.
    """

    def __init__(
        self, training: Training, step: Callable[[int], object], count: int, budget: int | None
    ) -> None:
        self._training, self._step, self.count = training, step, count
        self._stateful = Stateful(training, step)
        self._kept: list[Call] = []
        self._checkpoints: dict[int, Checkpoint] = {}
        """The states before some of the calls that are not kept, and before the first of those."""
        self._fingerprints: list[list[float]] = []
        self._is_binding = budget is not None
        self._room = budget or _default_budget(training.players.layout.device)
        """What is left of the budget beside `_kept`."""
        self._call_bytes = self._checkpoint_bytes = 0
        """The most that a call's tangent maps, or a checkpoint, has taken so far."""
        self._tape_bytes: dict[Hashable, int] = {}
        start = Checkpoint(self._stateful)
        self._run(start)
        # A run that is kept whole is never repeated, but should not be accepted by its size alone.
        with self._replay():
            start.restore()
            self._repeat(0)

    def visit(self, visitor: Callable[[TangentStep], None], backward: bool) -> None:
        """Call `visitor` with each optimizer step's tangent map, in the modes of a read."""
        left = self.count

        def take(call: Call) -> None:
            nonlocal left
            with progress.part(1 / left), exact_arithmetic(self._training.players.layout.device):
                for step in reversed(call) if backward else call:
                    visitor(step)
            left -= 1

        if not backward:
            for call in self._kept:
                take(call)
        if self._checkpoints:
            with self._replay():
                if backward:
                    self._go_back(self._checkpoints, self.count, self._room, take)
                else:
                    first = len(self._kept)
                    self._record_again(self._checkpoints[first], range(first, self.count), take)
        if backward:
            for call in reversed(self._kept):
                take(call)

    def _run(self, start: Checkpoint) -> None:
        """The run itself, which leaves everything as the user's own loop would."""
        due = 0
        with closing(_Recorder(self._training)) as recorder:
            for t in progress.track(range(self.count)):
                if t and t >= due and (self._checkpoints or not self._may_keep(self.count - t)):
                    self._checkpoints[t] = Checkpoint(self._stateful)
                    due = t + self._spacing(self.count - min(self._checkpoints), self._room)
                call = recorder.record(self._step, t)
                self._fingerprints.append(fingerprint(self._training))
                self._call_bytes = max(self._call_bytes, size := self._bytes_of(call))
                if not t:
                    # By now the optimizers have their states.
                    self._checkpoint_bytes = Checkpoint(self._stateful).nbytes()
                    # This is for `start`, and later for the state that a replay goes back to.
                    self._room -= 2 * self._checkpoint_bytes
                    self._require_room()
                    if not self._may_keep(self.count):
                        self._checkpoints[0], due = start, self._spacing(self.count, self._room)
                if not self._checkpoints:
                    self._kept.append(call)
                    self._room -= size
                del call

    def _require_room(self) -> None:
        """Raise unless the budget holds one call, and a checkpoint for each halving of the run."""
        halving = self._call_bytes + (self.count.bit_length() + 1) * self._checkpoint_bytes
        if (least := min(halving, self.count * self._call_bytes)) <= self._room:
            return
        if self._is_binding:
            needed = least + 2 * self._checkpoint_bytes
            raise O2Error(
                f"This run needs a memory_budget of at least {format_bytes(needed)} ({needed} "
                "bytes). Raise the budget to that, or take smaller batches."
            )
        self._room = least

    def _may_keep(self, count: int) -> bool:
        """Whether to keep the first of the last `count` calls. The rest need room for a replay."""
        spacing = self._best_spacing(rest := count - 1)
        replayed = spacing * self._call_bytes + math.ceil(rest / spacing) * self._checkpoint_bytes
        return self._call_bytes + min(replayed, rest * self._call_bytes) <= self._room

    def _best_spacing(self, count: int) -> int:
        """The spacing of checkpoints that needs the least memory, if none are made between them."""
        return max(round(math.sqrt(count * self._checkpoint_bytes / self._call_bytes)), 1)

    def _spacing(self, count: int, room: float) -> int:
        """The calls between checkpoints, for going back over `count` of them in `room` bytes."""
        spacing = self._best_spacing(count)
        if spacing * self._call_bytes + math.ceil(count / spacing) * self._checkpoint_bytes > room:
            spare = int(room - self._call_bytes) // self._checkpoint_bytes - count.bit_length()
            spacing = math.ceil(count / (2 + max(spare // 2, 0)))
        return max(min(spacing, count - 1), 1)

    def _go_back(
        self,
        checkpoints: dict[int, Checkpoint],
        end: int,
        room: float,
        take: Callable[[Call], None],
    ) -> None:
        """Take the calls from before `end` down to the first checkpoint. Those count in `room`."""
        room -= len(checkpoints) * self._checkpoint_bytes
        for first, checkpoint in reversed(checkpoints.items()):
            times, end = range(first, end), first
            if len(times) == 1 or len(times) * self._call_bytes <= room:
                calls: list[Call] = []
                self._record_again(checkpoint, times, calls.append)
                while calls:
                    take(calls.pop())
                continue
            # The first of the inner checkpoints has been counted already.
            inner_room = room + self._checkpoint_bytes
            inner, spacing = {first: checkpoint}, self._spacing(len(times), inner_room)
            checkpoint.restore()
            for t in times[spacing::spacing]:
                for earlier in range(t - spacing, t):
                    self._repeat(earlier)
                inner[t] = Checkpoint(self._stateful)
            self._go_back(inner, times.stop, inner_room, take)
            del inner

    def _record_again(
        self, checkpoint: Checkpoint, times: range, take: Callable[[Call], None]
    ) -> None:
        checkpoint.restore()
        with closing(_Recorder(self._training)) as recorder:
            for t in times:
                take(recorder.record(self._repeat, t))

    def _repeat(self, t: int) -> None:
        """Call ``step(t)`` again, and raise unless it does the same as in the run."""
        try:
            with progress.aside():
                self._step(t)
        except (StopIteration, LookupError) as error:
            raise O2Error(f"step({t}) fails when it is repeated. {_REPEATABLE}") from error
        if fingerprint(self._training) != self._fingerprints[t]:
            raise O2Error(f"step({t}) does not repeat: its result has changed. {_REPEATABLE}")

    @contextmanager
    def _replay(self) -> Iterator[None]:
        """A block that may restore checkpoints and repeat steps, all of which is then undone."""
        with torch.inference_mode(False), torch.enable_grad():
            try:
                with self._stateful.undone(), replaying():
                    yield
            finally:
                for model in self._training.models:
                    model._watcher.forget(_REPLAYED)

    def _bytes_of(self, call: Call) -> int:
        hessians = {hessian for step in call for hessian in step.sources}
        own = [(step.updates, step.clips, step.pruning and step.pruning[1:]) for step in call]
        return bytes_held(own) + sum(map(self._hessian_bytes, hessians))

    def _hessian_bytes(self, hessian: Hessian) -> int:
        """The memory of a step's Hessian, which is measured once for each shape of tape."""
        operator = hessian._operator
        tape = operator.terms[0].source
        assert isinstance(tape, Tape)
        if tape.sizes not in self._tape_bytes:
            # Operations cache values at their first product.
            with progress.aside():
                operator.times(operator.zeros(operator.layout.size, 1))
            # A generic operation also keeps the forward pass's graph.
            has_graph = any(isinstance(own.operation, Generic) for own in tape.instructions)
            objects = _HESSIAN_BYTES + _INSTRUCTION_BYTES * len(tape.instructions)
            self._tape_bytes[tape.sizes] = (1 + has_graph) * bytes_held([tape]) + objects
        return self._tape_bytes[tape.sizes]


def _default_budget(device: torch.device) -> float:
    share = KEPT_SHARE * free_bytes(device)
    return share if device.type == "cuda" else min(share, _DEFAULT_BYTES)
