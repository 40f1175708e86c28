"""The part of a graph that a Hessian depends on, with replacements in place and faults refused."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress

import torch
from torch import Tensor

from o2grad import internals
from o2grad.backprop import places
from o2grad.capture.opaque import OpaqueNodes
from o2grad.capture.predictions import predictions
from o2grad.capture.spent import behind
from o2grad.errors import O2Error
from o2grad.graph import marks, saved
from o2grad.graph.engine import ONCE_DIFFERENTIABLE
from o2grad.graph.saved import GONE
from o2grad.graph.walk import LEAF, Edge, Root, forward_order, kind
from o2grad.internals import Node
from o2grad.repairs import frozen, table
from o2grad.state import interrupts
from o2grad.state.modes import exact_arithmetic, readable_attention
from o2grad.state.rng import RandomState
from o2grad.state.snapshot import Snapshot, preserved

_FROZEN = (
    "The loss contains a derivative of this layer that PyTorch took with its statistics held "
    "constant, which is wrong from there on. Call the O2Model itself instead of the module inside "
    "it. Where you do, as with a checkpoint, TorchScript or torch.func within forward(), write the "
    "normalisation out in simpler operations."
)


@contextmanager
def readable_graph(
    roots: Sequence[Root], parameters: dict[str, Tensor]
) -> Iterator["ReadableGraph"]:
    """The graph of some losses, whose nodes give the values of their backward within the block."""
    device = roots[0].value.device
    with (
        exact_arithmetic(device),
        internals.plain_tensors(),
        readable_attention(device),
        saved.reading(),
        closing(ReadableGraph([root.edge[:2] for root in roots], parameters)) as graph,
    ):
        yield graph


class ReadableGraph:
    """`nodes` lists what lies between the parameters and the roots, each after its inputs."""

    def __init__(self, roots: Sequence[Edge], parameters: dict[str, Tensor]) -> None:
        self._names = list(parameters)
        self._numbers = {
            id(parameter): index for index, parameter in enumerate(parameters.values())
        }
        self._redirected: dict[Edge, Edge] = {}
        self._state = ExitStack()
        self._applied: OpaqueNodes | Snapshot | None = None
        self._roots = roots
        self._replaced: list[tuple[range, Node]] = []
        """The numbers of the nodes that stand for each of the user's."""
        self._original: dict[Node, list[Edge | None]] = {}
        self.nodes: dict[Node, list[Edge | None]] = {}
        """Each node's input edges, with `None` for those that depend on no parameter."""

    def survey(self) -> None:
        """Fill `nodes`. A replacement may lead to nodes that need one too, hence the loop."""
        examined: set[Node] = set()
        known = -1
        while known < len(self._redirected):
            known = len(self._redirected)
            self._walk()
            fresh = [node for node in self.nodes if node not in examined]
            examined.update(fresh)
            self._refuse_faults(fresh)
            for node in filter(table.may_be_replaced, fresh):
                start = internals.sequence_number()
                with self.working_on(node):
                    self._redirected.update(table.redirections(node, examined))
                self._replaced.append((range(start, internals.sequence_number()), node))
        self._check_frozen(list(examined))
        self.predictions = [self.resolve(edge) for edge in predictions(examined)]

    def _refuse_faults(self, nodes: list[Node]) -> None:
        for node in nodes:
            if reason := table.REFUSED.get(kind(node)):
                raise self.refusal(node, reason)
        for node, suspects in frozen.with_frozen_statistics(nodes):
            with self.working_on(node):
                if frozen.holds_statistic(node, suspects):
                    raise O2Error(_FROZEN)

    def place(self, node: Node) -> str:
        """The user's operation behind `node`, and its layer."""
        for numbers, replaced in reversed(self._replaced):
            if internals.sequence_number(node) in numbers:
                node = replaced
        return places.place(node, self.nodes | self._original, self._name)

    def refusal(self, node: Node, reason: str) -> O2Error:
        return O2Error(f"Cannot read the Hessian at {self.place(node)}. {reason}")

    def first_not_finite(self) -> str | None:
        """The earliest place that kept a NaN or, failing that, an infinity."""
        with suppress(RuntimeError):  # The graph may be gone.
            self._walk()
            for test in (torch.isnan, torch.isinf):
                for node in self.nodes:
                    with self.working_on(node):
                        if any(test(value).any() for value in internals.saved_values(node)):
                            return self.place(node)
        return None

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

    def _name(self, node: Node) -> str | None:
        return None if (number := self.parameter(node)) is None else self._names[number]

    def _walk(self) -> None:
        inputs: dict[Node, list[Edge]] = {}

        def children(node: Node) -> list[Node]:
            inputs[node] = [self.resolve(edge) for edge in node.next_functions]
            return [child for child, _ in inputs[node] if child is not None]

        self.nodes = {}
        for node in forward_order([self.resolve(root)[0] for root in self._roots], children):
            edges = [edge if edge[0] in self.nodes else None for edge in inputs[node]]
            # The parameters inside a reentrant checkpoint are in no graph yet.
            if any(edges) or kind(node) == table.REENTRANT or self.parameter(node) is not None:
                self.nodes[node] = edges
            elif node.next_functions and (kind(node) == "Error" or marks.ONCE in node.metadata):
                name = node.metadata.get(marks.ONCE, "a custom Function").removesuffix("Backward")
                raise O2Error(f"The loss contains a derivative of {name}. {ONCE_DIFFERENTIABLE}")
        self._original = self._original or self.nodes

    @contextmanager
    def working_on(self, node: Node) -> Iterator[None]:
        """Provide the state that `node` ran in, and explain any failure to differentiate it."""
        if references := node.metadata.get(marks.KEEPERS):
            keeper = next((keeper for reference in references if (keeper := reference())), None)
            if keeper is None:
                raise O2Error(GONE)
            if keeper is not self._applied:
                self._state.close()
                self._state.enter_context(preserved(keeper.snapshot))
                self._applied = keeper
        elif self._applied is None and saved.may_run_modules(node):
            self._applied = Snapshot(RandomState.of([internals.output_type(node, 0).device]))
            self._state.enter_context(preserved(self._applied))
        interrupts.deliver()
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
        if isinstance(error, O2Error):
            return self.refusal(node, reason)
        return O2Error(
            f"PyTorch cannot differentiate twice at {self.place(node)}: {reason.rstrip('.')}. "
            "Write that operation in simpler ones, or freeze the parameters before it."
        )
