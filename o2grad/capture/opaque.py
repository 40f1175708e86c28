"""Nodes that keep tensors where a seal cannot take them over."""

import sys
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge

from o2grad import internals
from o2grad.errors import O2Error
from o2grad.graph import marks
from o2grad.graph.engine import backward_through
from o2grad.graph.walk import MODULE_HOOK
from o2grad.internals import Node, output_types
from o2grad.state.containers import find
from o2grad.state.rng import RandomState
from o2grad.state.snapshot import Snapshot, before_module_calls

# In-place operations on views; TorchScript and C++ extensions.
HIDING_KINDS = ("CopySlices", "CppFunction")


class OpaqueNodes:
    """The state that such nodes need to run again. Dropping it frees what they hold."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._nodes: list[Node] = []
        self.snapshot = Snapshot(RandomState.of({tensor.device for tensor in tensors}))
        self.snapshot.add_tensors(tensors)

    def add(self, node: Node) -> None:
        if internals.is_python(node):
            self.snapshot.add_tensors(find(Tensor, vars(node)))
        node.metadata.setdefault(marks.KEEPERS, []).append(weakref.ref(self))
        self._nodes.append(node)

    @contextmanager
    def observing(self, retain: bool) -> Iterator[None]:
        """Note what the nodes read and do in the backward that runs in this block."""
        fingerprints = []
        with ExitStack() as hooks:
            hooks.enter_context(before_module_calls(self._add_call))
            for node in self._nodes:
                fingerprint = node.metadata[marks.FINGERPRINT] = GradientFingerprint()
                hooks.enter_context(node.register_hook(fingerprint.observe))
                fingerprints.append(fingerprint)
            yield
        for fingerprint in fingerprints:
            fingerprint.spent = fingerprint.seen is not None and not retain

    def _add_call(self, module: torch.nn.Module, arguments: object) -> None:
        self.snapshot.add_module(module)
        self.snapshot.add_tensors(t for t in find(Tensor, arguments) if not t.requires_grad)

    def __del__(self) -> None:
        if sys.is_finalizing():
            return  # Autograd's engine aborts the process if it is run this late.
        checkpoints: Counter[object] = Counter()
        for node in self._nodes:
            fingerprint, keepers = (
                node.metadata.get(marks.FINGERPRINT),
                node.metadata[marks.KEEPERS],
            )
            if (
                fingerprint
                and fingerprint.spent
                and all(keeper() in (None, self) for keeper in keepers)
            ):
                if frames := internals.checkpoint_frames(node):
                    checkpoints.update(frames)
                elif not internals.is_python(node):
                    _free(node)
        for frame, tensors in checkpoints.items():
            internals.free_checkpoint(frame, tensors)


@cache
def is_opaque(family: type) -> bool:
    """Whether nodes of this class may hold values besides their saved tensors."""
    name = family.__name__
    return name in HIDING_KINDS or (issubclass(family, BackwardCFunction) and name != MODULE_HOOK)


def _free(node: Node) -> None:
    """Run the node alone, on no gradient: only the engine can make it drop its tensors."""
    shape, dtype, device = internals.output_types(node)[0]
    edge = GradientEdge(node, 0)
    with suppress(RuntimeError), node.register_prehook(lambda given: (None,) * len(given)):
        zeros = torch.zeros((), dtype=dtype, device=device).expand(shape)
        torch.autograd.backward([edge], [zeros], inputs=[edge])


Gradients = Sequence[Tensor | None]

# A prime, so that the sums do not line up with the axes of a tensor.
_SUMS = 61


class GradientFingerprint:
    """Sketches of the gradients that entered and left a node, as a hook on it sees them."""

    def __init__(self) -> None:
        self.seen: tuple[list[Tensor | None], list[Tensor | None]] | None = None
        self.spent = False
        """Whether that backward would have freed the node's tensors."""

    def observe(self, leaving: Gradients, entering: Gradients) -> None:
        self.seen = [*map(_sketch, entering)], [*map(_sketch, leaving)]

    def verify(self, node: Node, entering: Gradients) -> None:
        if self.seen is None or not (pairs := _pairs(self.seen[0], entering)):
            return
        then, now = (torch.cat(sketches) for sketches in zip(*pairs, strict=True))
        precision = torch.finfo(now.dtype).eps ** 0.5
        factor = (then @ now) / (then @ then)
        # The user's hooks, or another loss, may have sent a gradient that is no multiple of ours.
        if not (now - factor * then).norm() <= 0.1 * precision * now.norm():
            return
        # A custom backward may work in place, and takes one gradient for every output.
        copies = [None if gradient is None else gradient.clone() for gradient in entering]
        copies += [None] * (len(output_types(node)) - len(copies))
        pairs = _pairs(self.seen[1], backward_through(node, copies))
        scale = max([0.1 * now.norm(), *(new.norm() for _, new in pairs)])
        if any((new - factor * old).norm() > 3 * precision * scale for old, new in pairs):
            raise O2Error(
                "Its backward no longer gives what it gave in training, so something that it "
                "reads or recomputes has changed. Take model.hessian() right after backward()."
            )


def _sketch(gradient: Tensor | None) -> Tensor | None:
    """Interleaved sums, which change about as much as the tensor does."""
    if gradient is None or gradient.layout != torch.strided or gradient.is_complex():
        return None
    flat = gradient.detach().reshape(-1)
    return F.pad(flat, (0, -len(flat) % _SUMS)).view(-1, _SUMS).sum(0)


def _pairs(sketches: Gradients, gradients: Gradients) -> list[tuple[Tensor, Tensor]]:
    both = zip(sketches, map(_sketch, gradients), strict=False)
    return [(old.to(new), new) for old, new in both if old is not None and new is not None]
