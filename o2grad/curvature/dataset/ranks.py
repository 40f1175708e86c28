"""The ranks of a process group, which succeed or fail together.

Every collective starts with an exchange of short messages. A rank that fails sends its error in
that exchange instead, so that the others raise too and none waits for it.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import filterfalse
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from o2grad.errors import SYNCHRONISED_NORM, O2Error
from o2grad.linalg.tiles import spans
from o2grad.linalg.wide import wide_device

T = TypeVar("T")

# The entries in one message of an all-reduce.
MESSAGE = 2**24
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
# How the backends report a rank that is gone. They raise no exception class of its own.
_LOST = re.compile(r"connection|peer|remote process|timed? ?out|abort|broken pipe", re.IGNORECASE)


class _SharedError(O2Error):
    """An error that all the ranks know of."""


class AllReduce(NamedTuple):
    """What a read sums over the ranks, and what those must agree on before it does."""

    results: Sequence[Tensor] = ()
    topic: object = None
    """What tells this read from others with results of the same shapes."""
    vectors: Tensor | None = None
    """What the read multiplies by."""
    flush: Callable[[], None] = lambda: None
    """Completes this rank's `results`."""


class Ranks:
    """The ranks of a process group. Without a group there is one rank, which sends nothing."""

    def __init__(self, group: Any = None) -> None:
        if not (group is None or (dist.is_available() and isinstance(group, dist.ProcessGroup))):
            raise O2Error(
                f"group must be a process group that this rank is in, not {group!r}. Call "
                "torch.distributed.init_process_group(), and pass torch.distributed.group.WORLD."
            )
        self.group = group
        self.size = 1 if group is None else dist.get_world_size(group)
        self.rank = 0 if group is None else dist.get_rank(group)

    def gather(self, topic: object, value: T) -> list[T]:
        """Each rank's `value`. It raises if a rank has failed, or has come with another `topic`."""
        if self.size == 1:
            return [value]
        messages = self._exchange((None, topic, value))
        for rank, (failure, _, _) in enumerate(messages):
            if failure is not None:
                raise _SharedError(
                    f"Rank {rank} failed, so this one stops too. Its error: {failure}"
                )
        for rank, (_, theirs, _) in enumerate(messages):
            if theirs != messages[0][1]:
                raise _SharedError(
                    f"Rank {rank} is at {theirs} while rank 0 is at {messages[0][1]}. All ranks "
                    "must make the same reads, in the same order."
                )
        return [message[2] for message in messages]

    @contextmanager
    def together(self) -> Iterator[None]:
        """Send an error in the block to the other ranks, which raise at their next `gather`."""
        try:
            yield
        except _SharedError:
            raise
        except Exception as error:
            if self.size > 1:
                with suppress(_SharedError):
                    self._exchange((f"{type(error).__name__}: {error}", None, None))
            raise

    def add_up(self, all_reduce: AllReduce) -> None:
        """Replace each result by its sum over the ranks, once they agree on the read."""
        results, topic, vectors, flush = all_reduce
        with self.together():
            flush()
        sketches = self.gather((topic, [tuple(r.shape) for r in results]), _sketch(vectors))
        for rank, (size, projection) in enumerate(sketches):
            if abs(size - sketches[0][0]) + abs(projection - sketches[0][1]) > 1e-4 * size:
                raise _SharedError(
                    f"Ranks 0 and {rank} multiply by different vectors. Seed them alike, or "
                    "broadcast the vector first."
                )
        with self._connected():
            for result in map(torch.atleast_1d, results):
                rows = result.T if result.ndim == 2 and result.T.is_contiguous() else result
                for span in spans(0, len(rows), MESSAGE * len(rows) // max(rows.numel(), 1)):
                    dist.all_reduce(part := rows[span].contiguous(), group=self.group)
                    rows[span] = part

    def check_same(self, net: nn.Module, criterion: Any) -> None:
        """Raise unless all ranks have the same net and criterion, in the same state."""
        if self.size == 1:
            return
        first, *others = self.gather("hessian_over", _fingerprint(net, criterion))
        for rank, theirs in enumerate(others, 1):
            if names := [name for name in first | theirs if first.get(name) != theirs.get(name)]:
                raise _SharedError(
                    f"Ranks 0 and {rank} have different models: they differ in {names[0]!r}. Build "
                    "all from one seed, or load one state_dict, and put them in the same mode."
                )

    def _exchange(self, message: Any) -> list[Any]:
        messages: list[Any] = [None] * self.size
        with self._connected():
            dist.all_gather_object(messages, message, group=self.group)
        return messages

    @contextmanager
    def _connected(self) -> Iterator[None]:
        """Explain the failure of a collective in the block."""
        try:
            yield
        except RuntimeError as error:
            if not _LOST.search(str(error)):
                raise _SharedError(
                    f"Rank {self.rank} could not exchange its result. Check that it has free "
                    "memory, and that the group's backend suits the model's device: gloo for the "
                    f"CPU, or nccl after torch.cuda.set_device. The cause: {error}"
                ) from error
            raise _SharedError(
                "Another rank has died, or did not answer within the process group's timeout. See "
                f"its log, or raise the timeout in init_process_group(). The cause: {error}"
            ) from error


def check_local(net: nn.Module) -> None:
    """Raise if a forward pass of `net` would wait for other ranks, which may never join it."""
    if dist.is_available() and dist.is_initialized():
        layers = (m for m in net.modules() if isinstance(m, nn.SyncBatchNorm) and m.training)
        if any(dist.get_world_size(layer.process_group) > 1 for layer in layers):
            raise O2Error(SYNCHRONISED_NORM)


def _sketch(vectors: Tensor | None) -> tuple[float, float]:
    """Two numbers by which ranks compare vectors: the norm, and a projection about as large."""
    if vectors is None:
        return 0, 0
    vectors = vectors.to(wide_device(vectors.device))
    sums = vectors.sum(1, dtype=torch.float64)
    indices = torch.arange(len(sums), dtype=sums.dtype, device=sums.device)
    # As good as random, and the same on every rank and device.
    wave = indices.square_().mul_(math.e).sin_()
    return torch.linalg.vector_norm(vectors, dtype=sums.dtype).item(), (sums @ wave).item()


def _fingerprint(net: nn.Module, criterion: Any) -> dict[str, Any]:
    """What the ranks compare of each module, under the name by which an error refers to it."""
    name = getattr(criterion, "__qualname__", type(criterion).__name__)
    found: dict[str, Any] = {"the criterion": name}
    modules = list(net.named_modules())
    if isinstance(criterion, nn.Module):
        modules += criterion.named_modules(prefix="the criterion's state")
    for path, module in modules:
        # In training mode, running statistics are each rank's own and have no effect.
        idle = module.training and getattr(module, "track_running_stats", False)
        buffers = () if idle else module.buffers(recurse=False)
        state = _checksums([*module.parameters(recurse=False), *buffers])
        found[path or "the net's own state"] = type(module).__name__, _settings(module), state
    return found


def _settings(module: nn.Module) -> dict[str, Any]:
    """The options of PyTorch's own layers. Other modules may rightly hold a rank's number."""
    if not type(module).__module__.startswith("torch.nn.modules"):
        return {"training": module.training}
    simple = (bool, int, float, str, tuple)
    return {k: repr(v) for k, v in vars(module).items() if isinstance(v, simple) and k[0] != "_"}


def _checksums(tensors: Iterable[Tensor]) -> list[Any]:
    """Integer sums of the bits, which do not depend on the order of summing."""
    found = []
    for tensor in filterfalse(nn.parameter.is_lazy, tensors):
        flat = tensor.detach().to_dense().reshape(-1).contiguous()
        bits = flat.view(_INTEGERS[min(flat.element_size(), 4)])
        found.append((tuple(tensor.shape), str(flat.dtype), tensor.requires_grad, int(bits.sum())))
    return found
