"""Opaque nodes: those that keep values where a seal cannot put a box.

They come from checkpoints, custom `Function`s, TorchScript and in-place operations on views. Their
backward can be repeated only in the state in which it first ran, so the seal takes a snapshot of
that state. A fingerprint then tells whether the snapshot has missed anything.
"""

import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge

from o2grad import internals
from o2grad.errors import O2Error
from o2grad.graph import hooks, marks
from o2grad.graph.engine import Gradients, backward_through
from o2grad.graph.saved import may_run_modules
from o2grad.graph.walk import MODULE_HOOK, children, kind, placeholder
from o2grad.internals import Node
from o2grad.state.containers import alive, find
from o2grad.state.precision import training_epsilon
from o2grad.state.snapshot import Snapshot, before_module_calls

# The nodes of in-place operations on views, and of TorchScript and C++ extensions.
_NATIVE_KINDS = ("CopySlices", "CppFunction")
# The length of a sketch. A prime, so that its sums do not line up with the axes of a tensor.
_SUMS = 61


@cache
def is_opaque(family: type) -> bool:
    """Whether nodes of this class may hold values besides the saved tensors that they show."""
    name = family.__name__
    return name in _NATIVE_KINDS or (issubclass(family, BackwardCFunction) and name != MODULE_HOOK)


class OpaqueNodes:
    """A graph's opaque `nodes`, with a `snapshot` of the state that they run in."""

    def __init__(self, nodes: list[Node], tensors: list[Tensor]) -> None:
        self.nodes = nodes
        self.snapshot = Snapshot()
        self.snapshot.add_tensors(tensors)
        for node in nodes:
            if internals.is_python(node):
                self.snapshot.add_tensors(find(Tensor, vars(node)))
            node.metadata.setdefault(marks.KEEPERS, []).append(weakref.ref(self))

    @contextmanager
    def observing(self) -> Iterator[None]:
        """Note what the nodes read and give in the backward that runs in this block."""
        with ExitStack() as stack:
            if any(map(may_run_modules, self.nodes)):
                stack.enter_context(before_module_calls(self._add_call))
            for node in self.nodes:
                fingerprint = node.metadata[marks.FINGERPRINT] = GradientFingerprint()
                stack.enter_context(hooks.own(node.register_hook(fingerprint.observe)))
            yield

    def _add_call(self, module: nn.Module, arguments: object) -> None:
        # The engine has threads of its own, so the thread does not tell which calls are its.
        if internals.in_backward():
            self.snapshot.add_module(module)
            self.snapshot.add_tensors(t for t in find(Tensor, arguments) if not t.requires_grad)


class GradientFingerprint:
    """Sketches of the gradients that entered and left a node in training.

    A snapshot restores tensors and modules, but a node may also read a variable of any other kind.
    """

    def __init__(self) -> None:
        self.sketches: tuple[Gradients, Gradients] | None = None
        self._epsilon = 0.0

    def observe(self, leaving: Gradients, entering: Gradients) -> None:
        """Keep the sketches of one backward. It is registered as a hook on the node."""
        self.sketches = [*map(sketch, entering)], [*map(sketch, leaving)]
        for each in (each for each in self.sketches[0] if each is not None):
            self._epsilon = max(self._epsilon, training_epsilon(each.dtype, each.device))

    def verify(self, node: Node, entering: Gradients) -> None:
        """Run the node on a read's gradients, and raise unless it does what it did in training."""
        if self.sketches is None or not (pairs := _pairs(self.sketches[0], entering)):
            return
        then, now = (torch.cat(sketches) for sketches in zip(*pairs, strict=True))
        precision = self._epsilon**0.5
        factor = (then @ now) / (then @ then)
        # The user's hooks, or another loss, may have sent a gradient that is no multiple of ours.
        if not (now - factor * then).norm() <= 0.1 * precision * now.norm():
            return
        # A custom backward may work in place, and takes one gradient for every output.
        copies = [None if gradient is None else gradient.clone() for gradient in entering]
        copies += [None] * (internals.output_count(node) - len(copies))
        pairs = _pairs(self.sketches[1], backward_through(node, copies))
        scale = max([0.1 * now.norm(), *(new.norm() for _, new in pairs)])
        if any((new - factor * old).norm() > 3 * precision * scale for old, new in pairs):
            raise O2Error(
                "Its backward no longer gives what it gave in training, so something that it "
                "reads or recomputes has changed. Take model.hessian() right after backward()."
            )


def sketch(gradient: Tensor | None) -> Tensor | None:
    """A few interleaved sums of the entries, which change about as much as the tensor does."""
    if gradient is None or gradient.layout != torch.strided or gradient.is_complex():
        return None
    flat = gradient.detach().reshape(-1)
    return F.pad(flat, (0, -len(flat) % _SUMS)).view(-1, _SUMS).sum(0)


def _pairs(sketches: Gradients, gradients: Gradients) -> list[tuple[Tensor, Tensor]]:
    both = zip(sketches, map(sketch, gradients), strict=False)
    return [(old.to(new), new) for old, new in both if old is not None and new is not None]


class _Sentinel:
    """Stands for a node, which takes no weak references, in that node's metadata."""


class SpentNodes:
    """What a backward would have freed in its opaque nodes, had the seal not retained the graph.

    It normally goes with the graph. But a tensor that the user keeps, such as an output, keeps the
    graph too, and training would then grow by these activations at each step.
    """

    def __init__(self, opaque: OpaqueNodes, graph: list[Node]) -> None:
        ran = [node for node in opaque.nodes if node.metadata[marks.FINGERPRINT].sketches]
        self._keepers = {keeper for node in ran for keeper in node.metadata[marks.KEEPERS]}
        counts = Counter(frame for node in ran for frame in internals.checkpoint_frames(node))
        self._checkpoints = [
            weakref.ref(frame)
            for frame, count in counts.items()
            if count == internals.checkpoint_size(frame)
        ]
        native = sorted((n for n in ran if kind(n) in _NATIVE_KINDS), key=internals.sequence_number)
        self._users: dict[Node, list[weakref.ref[_Sentinel]]] = {node: [] for node in native}
        for user in graph if native else ():
            for child in self._users.keys() & children(user):
                sentinel = user.metadata.setdefault(marks.ALIVE, _Sentinel())
                self._users[child].append(weakref.ref(sentinel))

    def free(self) -> bool:
        """Free what the user's tensors still hold. While a seal needs it, return `False`."""
        if alive(self._keepers):
            return False
        while self._users:
            # The latest first, so that our own reference keeps no user of the next one alive.
            node, users = self._users.popitem()
            if alive(users):
                _free_in_engine(node)
            del node
        for frame in alive(self._checkpoints):
            internals.free_checkpoint(frame)
        return True


def _free_in_engine(node: Node) -> None:
    """Run the node alone, on no gradient: only autograd's engine can make it drop its tensors."""
    edge = GradientEdge(node, 0)
    with suppress(RuntimeError), node.register_prehook(lambda given: (None,) * len(given)):
        torch.autograd.backward([edge], [placeholder((node, 0))], inputs=[edge])
