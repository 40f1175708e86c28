"""The part of a graph that a Hessian depends on, with stand-ins in place and faults refused."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from torch import Tensor

from o2grad import internals
from o2grad.capture import marks
from o2grad.capture.cell import GONE
from o2grad.capture.graph import LEAF, Edge, forward_order, kind
from o2grad.capture.opaque import OpaqueNodes
from o2grad.capture.predictions import predictions
from o2grad.capture.seal import COMPILED
from o2grad.capture.spent import behind
from o2grad.capture.substitutes import has_substitute, redirections
from o2grad.errors import O2Error
from o2grad.internals import Node

_REENTRANT = (
    "The graph has a reentrant checkpoint, which hides what it contains from any second "
    "derivative. Call torch.utils.checkpoint.checkpoint with use_reentrant=False."
)
_THIRD_ORDER = (
    "The loss differentiates the network through {0}, and PyTorch's third derivative of that "
    "layer is wrong. Write the normalisation out with mean() and var()."
)
_REFUSED = {
    COMPILED: (
        "The loss passed through torch.compile, which has no second derivative. Run the steps "
        "that you read under torch.compiler.set_stance('force_eager')."
    ),
    "CudnnRnnBackward0": (
        "An RNN ran in cuDNN, which has no second derivative. Run that module inside an O2Model, "
        "or under torch.backends.cudnn.flags(enabled=False)."
    ),
    "NativeLayerNormBackwardBackward0": _THIRD_ORDER.format("LayerNorm"),
    "NativeBatchNormBackwardBackward0": _THIRD_ORDER.format("BatchNorm"),
    "CudnnBatchNormBackwardBackward0": _THIRD_ORDER.format("BatchNorm"),
}


class ReadableGraph:
    """`nodes` lists what lies between the parameters and the roots, each after its inputs."""

    def __init__(self, roots: Sequence[Edge], parameters: dict[str, Tensor]) -> None:
        self._names = list(parameters)
        self._numbers = {
            id(parameter): index for index, parameter in enumerate(parameters.values())
        }
        self._redirected: dict[Edge, Edge] = {}
        self._state = ExitStack()
        self._applied: OpaqueNodes | None = None
        self._roots = roots
        self.nodes: dict[Node, list[Edge | None]] = {}
        """Each node's input edges, with `None` for those that depend on no parameter."""

    def survey(self) -> None:
        """Fill `nodes`. A stand-in may lead to nodes that need one too, hence the loop."""
        examined: set[Node] = set()
        known = -1
        while known < len(self._redirected):
            known = len(self._redirected)
            self._walk()
            for node in [node for node in self.nodes if node not in examined]:
                examined.add(node)
                if kind(node) in _REFUSED and not _is_frozen_batch_norm(node):
                    raise O2Error(_REFUSED[kind(node)])
                if has_substitute(node):
                    with self.working_on(node):
                        self._redirected.update(redirections(node))
        self._check_frozen(list(examined))
        self.predictions = [self.resolve(edge) for edge in predictions(examined)]

    def _check_frozen(self, nodes: list[Node]) -> None:
        """A parameter that was frozen in the forward pass would look unused, with zero rows."""
        present = {self.parameter(node) for node in self.nodes}
        for call in (call for node in nodes for call in node.metadata.get(marks.EXPOSED, ())):
            for parameter in call.frozen:
                if (
                    number := self._numbers.get(id(parameter))
                ) is not None and number not in present:
                    raise O2Error(
                        f"The parameter {self._names[number]!r} was frozen during the forward "
                        "pass, so the graph does not have it. Freeze it again for this read, or "
                        "repeat the forward pass."
                    )

    def close(self) -> None:
        """Undo what `working_on` put in place."""
        self._state.close()

    def resolve(self, edge: Edge) -> Edge:
        while further := self._redirected.get(edge) or behind(edge):
            edge = further
        return edge

    def parameter(self, node: Node) -> int | None:
        """The number of the parameter that `node` accumulates into, if it is one of ours."""
        return self._numbers.get(id(node.variable)) if kind(node) == LEAF else None

    def _walk(self) -> None:
        inputs: dict[Node, list[Edge]] = {}

        def children(node: Node) -> list[Node]:
            inputs[node] = [self.resolve(edge) for edge in node.next_functions]
            return [child for child, _ in inputs[node] if child is not None]

        self.nodes = {}
        for node in forward_order([self.resolve(root)[0] for root in self._roots], children):
            if kind(node) == "CheckpointFunctionBackward":
                raise O2Error(_REENTRANT)
            edges = [edge if edge[0] in self.nodes else None for edge in inputs[node]]
            if any(edges) or self.parameter(node) is not None:
                self.nodes[node] = edges

    @contextmanager
    def working_on(self, node: Node) -> Iterator[None]:
        """Provide the state that `node` ran in, and explain any failure to differentiate it."""
        if references := node.metadata.get(marks.KEEPERS):
            keeper = next((keeper for reference in references if (keeper := reference())), None)
            if keeper is None:
                raise O2Error(GONE)
            if keeper is not self._applied:
                self._state.close()
                self._state.enter_context(keeper.snapshot.applied())
                self._applied = keeper
        try:
            yield
        except RuntimeError as error:
            raise self._explain(node, error) from error

    def _explain(self, node: Node, error: RuntimeError) -> O2Error:
        reason = str(error).strip().partition("\n")[0]
        if reason == GONE or "backward through the graph a second time" in reason:
            return O2Error(GONE)
        if "modified by an inplace operation" in reason:
            return O2Error(
                "A tensor of this loss's graph has been overwritten since the forward pass, "
                "perhaps by an optimizer step. Take the Hessian before that, or watch the loss "
                "and call its backward() first."
            )
        where = f"{kind(node)}, after the parameter {self._nearest_parameter(node)!r}"
        if isinstance(error, O2Error):
            return O2Error(f"Cannot read the Hessian at {where}. {reason}")
        return O2Error(
            f"PyTorch cannot differentiate twice at {where}: {reason.rstrip('.')}. Write that "
            "operation in simpler ones, or freeze the parameters before it."
        )

    def _nearest_parameter(self, node: Node) -> str:
        queue, seen = [node], {node}
        for current in queue:
            if (number := self.parameter(current)) is not None:
                return self._names[number]
            fresh = [edge[0] for edge in self.nodes[current] if edge and edge[0] not in seen]
            seen.update(fresh)
            queue += fresh
        raise AssertionError("every listed node depends on a parameter")


def _is_frozen_batch_norm(node: Node) -> bool:
    return kind(node) == "NativeBatchNormBackwardBackward0" and not internals.saved(node, "train")
