"""Nodes that keep tensors where a seal cannot take them over."""

import sys
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge

from o2grad import internals
from o2grad.capture.fingerprint import GradientFingerprint
from o2grad.graph import marks
from o2grad.graph.walk import MODULE_HOOK
from o2grad.internals import Node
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
