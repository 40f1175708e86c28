"""A loss's graph as a read sees it: with repairs spliced in, and faults refused.

The user's graph is never changed. A *redirection* says which edge to take in place of another: it
leads from a faulty node into the graph of its repair, and from that graph's leaves back out.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress

import torch
from torch import Tensor

from o2grad import internals
from o2grad.backprop import bypass, hook_trials, places, unscaling
from o2grad.backprop.chosen import StandIn, lies_between
from o2grad.capture.predictions import predictions
from o2grad.capture.produced import ProducedGradients
from o2grad.capture.spent import behind
from o2grad.checkpointing import seam
from o2grad.errors import O2Error, is_out_of_memory
from o2grad.graph import marks, saved
from o2grad.graph.engine import OnceDifferentiableError, once_differentiable, refusal_of
from o2grad.graph.saved import GraphFreedError
from o2grad.graph.walk import LEAF, Edge, Root, forward_order, kind
from o2grad.internals import Node
from o2grad.repairs import forward_mode, frozen, table
from o2grad.repairs.repair import Repair
from o2grad.state import interrupts
from o2grad.state.containers import alive
from o2grad.state.modes import exact_arithmetic
from o2grad.state.rng import RandomState
from o2grad.state.snapshot import Snapshot, preserved

_FROZEN_STATISTICS = (
    "The loss contains a derivative of this layer that PyTorch took with its statistics held "
    "constant, which is wrong from there on. Call the O2Model itself instead of the module inside "
    "it. Where you do, as with a checkpoint, TorchScript or torch.func within forward(), write the "
    "normalisation out in simpler operations."
)
_SPARSE = (
    "o2grad cannot read this operation on a sparse tensor. Call to_dense() on that tensor first, "
    "and use the dense operation."
)
_FAILED = (
    "Differentiating its backward failed: {}. Write that operation in simpler ones, or freeze the "
    "parameters before it."
)
_OVERWRITTEN = (
    "A tensor of this loss's graph has been overwritten since the forward pass, perhaps by an "
    "optimizer step. Take the Hessian before that, or watch the loss and call its backward() first."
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
        saved.reading(),
        # A node's backward may start another, which a GPU's thread would run without these modes.
        torch.autograd.set_multithreading_enabled(False),
        ExitStack() as state,
    ):
        yield ReadableGraph(roots, parameters, state)


class ReadableGraph:
    """The nodes between some `parameters` and some losses. `readable_graph` makes one.

    A parameter may be any tensor of the graph. One that is not a leaf gets a `StandIn`.
    `state` holds whatever `working_on` puts in place, and undoes it when the read ends.
    """

    def __init__(
        self, roots: Sequence[Root], parameters: dict[str, Tensor], state: ExitStack
    ) -> None:
        self.nodes: dict[Node, list[Edge | None]] = {}
        """Each node after its inputs, with its edges: `None` where no parameter lies behind."""
        self.predictions: list[Edge] = []
        """The edges that a criterion was given."""
        self._roots, self._state = roots, state
        self._names = list(parameters)
        self.first_parameter = next(iter(parameters.values()), roots[0].value)
        self._redirected: dict[Edge, Edge] = {}
        self._numbers: dict[int, int] = {}
        self._chosen: dict[Edge, Edge] = {}
        """The redirections from computed parameters to their stand-ins, which go before others."""
        self._computed: dict[Edge, StandIn] = {}
        """Each stand-in by its edge `through`."""
        for number, tensor in enumerate(parameters.values()):
            if not tensor.is_leaf:
                stand_in = StandIn(tensor)
                self._computed[stand_in.through] = stand_in
                has_company = len(parameters) > 1
                self._chosen[stand_in.edge] = stand_in.summed if has_company else stand_in.alone
                tensor = stand_in.leaf
            self._numbers[id(tensor)] = number
        self._snapshot: Snapshot | None = None
        """The snapshot whose state the model is now in."""
        self._runs_users_code: dict[Node, bool] = {}
        self._stand_ins: list[tuple[range, Node]] = []
        """Each redirected node, after the sequence numbers of the nodes that replace it."""
        self._original: dict[Node, list[Edge | None]] = {}
        """`nodes` before any redirection."""
        self._outside: list[Node] = []
        """The custom `Function`s that have no parameter behind them."""

    def examine(self) -> None:
        """Fill `nodes` and `predictions`, or raise if the graph cannot be read exactly."""
        for root in self._roots:
            unscaling.check_weight(root.weight)
        examined: set[Node] = set()
        known = -1
        # A repair may lead to nodes that need one too.
        while known < len(self._redirected):
            known = len(self._redirected)
            self._walk()
            fresh = [node for node in self.nodes if node not in examined]
            examined.update(fresh)
            self._refuse_faults(fresh)
            for node in filter(_may_be_redirected, fresh):
                start = internals.sequence_number()
                with self.working_on(node):
                    self._redirected.update(_redirections(node, examined, set(self._chosen)))
                self._stand_ins.append((range(start, internals.sequence_number()), node))
        # A stand-in that no parameter feeds is read directly, so that it can have layer calls.
        if unfed := [s for s in self._computed.values() if None in self.nodes.get(s.summed[0], ())]:
            self._chosen |= {stand_in.edge: stand_in.alone for stand_in in unfed}
            self._walk()
        self._refuse_frozen_parameters(examined)
        examined.update(node for node, _ in self._chosen)
        self.predictions = [self.resolve(edge) for edge in predictions(examined)]

    def refuse_bypasses(self) -> None:
        """Raise if the parameters get other gradients than those of `nodes`. Call it last."""
        names = {key: self._names[number] for key, number in self._numbers.items()}
        reached = set(map(self.parameter, self.nodes))
        is_any_unused = not reached.issuperset(self._numbers.values())
        suspects = [node for node in self._outside if is_any_unused or bypass.holds_layer(node)]
        bypass.refuse_hidden_uses(suspects, names, self.working_on)
        backwards = ProducedGradients.among(inside := self._original)
        for produced in backwards:
            ends = {e for node in inside for e in node.next_functions if e[0] not in inside}
            bypass.compare_with_training(
                produced, names, None if self._chosen else ends, self.working_on
            )
        has_fired = any(produced.sketches for produced in backwards)
        trial = hook_trials.HookTrial(inside, names, has_fired)
        if change := trial.first_change(self._roots, is_any_unused, self.working_on):
            raise self.refusal(*change)

    def resolve(self, edge: Edge) -> Edge:
        """The edge that a read takes for `edge`, after all redirections and cuts."""
        while True:
            if stand_in := self._computed.get(edge):
                edge = stand_in.edge
            elif edge in self._chosen:
                return self._chosen[edge]
            if not (further := self._redirected.get(edge) or behind(edge)):
                return edge
            edge = further

    def hides_parameter(self, strays: Sequence[Edge]) -> bool:
        """Whether a backward that reached these leaves may have used a parameter on its way."""
        return any(self._chosen or self.parameter(node) is not None for node, _ in strays)

    def parameter(self, node: Node) -> int | None:
        """The number of the parameter that `node` accumulates into, if it is one of the read's."""
        return self._numbers.get(id(node.variable)) if kind(node) == LEAF else None

    @contextmanager
    def working_on(self, node: Node) -> Iterator[None]:
        """Provide the state that `node` ran in, and explain any failure to differentiate it."""
        interrupts.deliver()
        if references := node.metadata.get(marks.KEEPERS):
            if not (keepers := alive(references)):
                raise GraphFreedError
            self._run_in(keepers[0].snapshot)
        if node not in self._runs_users_code:
            self._runs_users_code[node] = bool(references) or saved.may_run_modules(node)
        if (is_users := self._runs_users_code[node]) and self._snapshot is None:
            # No seal has its state, so it runs in the present one.
            self._run_in(Snapshot(RandomState.of([internals.output_type(node, 0).device])))
        try:
            with self._guarding(node) if is_users else nullcontext():
                yield
        except GraphFreedError:
            raise
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            raise self._explain(node, error) from error

    def place(self, node: Node) -> str:
        """The user's operation behind `node`, and its layer."""
        for numbers, original in reversed(self._stand_ins):
            if internals.sequence_number(node) in numbers:
                node = original
        return places.place(node, self.nodes | self._original, self._name)

    def refusal(self, node: Node, reason: str) -> O2Error:
        """An error that gives `reason`, and the place of `node`."""
        return O2Error(f"Cannot read the Hessian at {self.place(node)}. {reason}")

    def first_not_finite(self) -> str | None:
        """The earliest place that saved a NaN or, failing that, an infinity."""
        with suppress(RuntimeError):  # The graph may be gone.
            self._walk()
            for test in (torch.isnan, torch.isinf):
                for node in self.nodes:
                    with self.working_on(node):
                        if any(test(value).any() for value in internals.saved_values(node)):
                            return self.place(node)
        return None

    def _walk(self) -> None:
        inputs: dict[Node, list[Edge]] = {}

        def children(node: Node) -> list[Node]:
            inputs[node] = [self.resolve(edge) for edge in node.next_functions]
            return [child for child, _ in inputs[node] if child is not None]

        self.nodes, self._outside = {}, []
        for node in forward_order([self.resolve(r.edge[:2])[0] for r in self._roots], children):
            edges = [edge if edge[0] in self.nodes else None for edge in inputs[node]]
            # The parameters inside a reentrant checkpoint are in no graph yet.
            if any(edges) or kind(node) == table.REENTRANT or self.parameter(node) is not None:
                self.nodes[node] = edges
            elif node.next_functions and (kind(node) == "Error" or marks.ONCE in node.metadata):
                raise _undifferentiable_gradient(node)
            elif internals.is_python(node) and not seam.is_segment(node):
                self._outside.append(node)
        self._original = self._original or self.nodes

    def _refuse_faults(self, nodes: list[Node]) -> None:
        for node in nodes:
            if reason := table.REFUSED.get(kind(node)):
                raise self.refusal(node, reason)
        for node, suspects in frozen.with_frozen_statistics(nodes):
            with self.working_on(node):
                if frozen.holds_statistic(node, suspects):
                    raise O2Error(_FROZEN_STATISTICS)
        for node, solves in forward_mode.suspects(nodes):
            with self.working_on(node):
                if not solves or forward_mode.shares_factors(node, solves):
                    raise O2Error(forward_mode.FAULT)

    def _refuse_frozen_parameters(self, nodes: set[Node]) -> None:
        """Raise if a parameter was frozen in the forward pass, since it would look unused."""
        calls = (call for node in nodes for call in node.metadata.get(marks.EXPOSED, ()))
        numbers = {self._numbers.get(id(parameter)) for call in calls for parameter in call.frozen}
        if missing := numbers - {None} and numbers - {None, *map(self.parameter, self.nodes)}:
            name = next(name for number, name in enumerate(self._names) if number in missing)
            raise O2Error(
                f"The parameter {name!r} was frozen during the forward pass, so the graph does not "
                "have it. Freeze it again for this read, or repeat the forward pass."
            )

    @contextmanager
    def _guarding(self, node: Node) -> Iterator[None]:
        """Keep the user's code that `node` runs from changing what training will need."""
        is_function = internals.is_python(node) and not seam.is_segment(node)
        with (
            internals.recomputing_all(internals.checkpoint_frames(node)),
            bypass.GradGuard(self._numbers) if is_function else nullcontext(),
        ):
            yield

    def _run_in(self, snapshot: Snapshot) -> None:
        if snapshot is not self._snapshot:
            self._state.close()
            self._state.enter_context(preserved(snapshot))
            self._snapshot = snapshot

    def _name(self, node: Node) -> str | None:
        return None if (number := self.parameter(node)) is None else self._names[number]

    def _explain(self, node: Node, error: RuntimeError) -> O2Error:
        reason = str(error).strip().partition("\n")[0]
        if isinstance(error, OnceDifferentiableError):
            reason = once_differentiable(internals.function_class(node))
        if isinstance(error, O2Error):
            return self.refusal(node, reason)
        # Where a node hides its own tensors, the others still show what has happened to the graph.
        lost = {internals.lost_tensors(other) for other in (node, *self._original)}
        if "freed" in lost:
            return GraphFreedError()
        if "overwritten" in lost:
            return O2Error(_OVERWRITTEN)
        if "sparse" in f"{kind(node)} {reason}".lower():
            return self.refusal(node, _SPARSE)
        if not isinstance(error, NotImplementedError) and not internals.is_python(node):
            return self.refusal(node, _FAILED.format(reason.rstrip(".")))
        return O2Error(
            f"PyTorch cannot differentiate twice at {self.place(node)}: {reason.rstrip('.')}. "
            "Write that operation in simpler ones, or freeze the parameters before it."
        )


def _undifferentiable_gradient(node: Node) -> O2Error:
    """The refusal of a gradient in the loss that autograd has cut off from the parameters."""
    if function := node.metadata.get(marks.ONCE):
        name, reason = function.__name__, once_differentiable(function)
    else:
        name, reason = "an operation that has no further one", str(refusal_of(node))
    return O2Error(f"The loss contains a derivative of {name}. {reason}")


def _may_be_redirected(node: Node) -> bool:
    marked = marks.CUSTOM in node.metadata or marks.FACTOR in node.metadata
    return marked or table.may_need_repair(node) or seam.is_segment(node)


def _redirections(node: Node, graph: set[Node], chosen: set[Edge]) -> dict[Edge, Edge]:
    """The redirections that lead around `node`, but around no `chosen` edge. There may be none."""
    if seam.is_segment(node):
        return seam.opened(node)
    factor = node.metadata.get(marks.FACTOR)
    if factor and unscaling.is_scale(factor, internals.saved(node, "other")):
        return {(node, 0): node.next_functions[0]}
    repair: Repair | None
    if call := node.metadata.get(marks.CUSTOM):
        repair = Repair(call.restate, call.operands(), call.edges, call.output_number)
    else:
        repair = table.repair_in_read(node, graph)
    # Only a custom layer and a squared norm span several nodes, and those are exact as they stand.
    if not repair or (chosen and lies_between(node.next_functions, repair.edges, chosen)):
        return {}
    return repair.redirections(node)
