"""The joint parameters of one or several models, and which of them a loss depends on."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from o2grad import internals
from o2grad.backprop.builder import build_tape
from o2grad.capture.record import Follower
from o2grad.capture.spent import behind
from o2grad.curvature.dataset.ranks import Ranks
from o2grad.curvature.hessian import Hessian
from o2grad.curvature.layout import Layout
from o2grad.curvature.operator import Operator, Term
from o2grad.errors import O2Error
from o2grad.graph import marks
from o2grad.graph.walk import LEAF, Root, forward_order, kind
from o2grad.internals import Node
from o2grad.memory.budget import Budget
from o2grad.model import O2Model
from o2grad.state.snapshot import trainable

_REMEDY = (
    "Remove the detach(), torch.no_grad() or requires_grad_(False), and call "
    "loss.backward(inputs=list(player.parameters())), which trains the same."
)


class GraphDependencies(NamedTuple):
    """The parameters and players that a loss's graph reaches, by their numbers."""

    uses: dict[int, list[int]]
    """For each parameter in the graph, the sequence numbers of the nodes that read it."""
    players: set[int]
    """The players that own any parameter in the graph."""
    hidden: str | None
    """In words, a dependence that a detach or a frozen parameter has kept out of the graph."""


class Players:
    """The models of a game, or a single one, with their trainable parameters in one numbering.

    Rows follow the models in order, and within each its parameters.
    """

    def __init__(self, models: Sequence[nn.Module]) -> None:
        self.modules = [m.module if isinstance(m, O2Model) else m for m in models]
        budgets = [model._budget() for model in models if isinstance(model, O2Model)]
        self._limit = min((b.limit for b in budgets if b.limit is not None), default=None)
        self._frugal = any(budget.frugal for budget in budgets)
        self._models = [model for model in models if isinstance(model, O2Model)]
        self.owners: list[int] = []
        """The player of each parameter."""
        for player, module in enumerate(self.modules):
            if not (count := len(trainable(module))):
                raise O2Error(
                    f"Model {player} has no trainable parameter. Unfreeze it, or run its first "
                    "forward if its layers are lazy."
                )
            self.owners += [player] * count
        joint = nn.ModuleList(self.modules) if len(models) > 1 else self.modules[0]
        self._named = trainable(joint)
        if len(self._named) != len(self.owners):
            raise O2Error(
                "Two players share a parameter. Give each parameter to one of them, by wrapping "
                "a shared part as a model of its own."
            )
        self.names, self.parameters = list(self._named), list(self._named.values())
        self.numbers = {id(parameter): number for number, parameter in enumerate(self.parameters)}
        """The number of each parameter, by its `id`."""
        self.layout = Layout.of(joint, self._named)
        self.spans = list(self.layout.spans.values())
        """The rows of each parameter."""

    def follow(self, follower: Follower) -> None:
        """Show `follower` each watched backward through any of the models."""
        for model in self._models:
            model._watcher.follow(follower)

    def unfollow(self, follower: Follower) -> None:
        for model in self._models:
            model._watcher.followers.discard(follower)

    def hessian(self, roots: Sequence[Root], ranks: Ranks | None = None) -> Hessian:
        """The Hessian of a loss by the parameters of all players, averaged over the `ranks`."""
        budget = Budget(self._limit, self._frugal)
        ranks = ranks or Ranks()
        with ranks.together():
            term = Term(1 / ranks.size, build_tape(roots, self._named), shared=ranks.size > 1)
        return Hessian(Operator([term], self.layout, budget, ranks=ranks))

    def ranks(self) -> Ranks:
        """The ranks over which `DistributedDataParallel` averages the players' gradients."""
        first, *others = (model._ranks() for model in self._models)
        if any(other.group is not first.group for other in others):
            raise O2Error(
                "The players' gradients are averaged over different ranks. Wrap all or none of "
                "them in DistributedDataParallel, with one process group."
            )
        return first

    def dependencies_of(self, roots: Iterable[Root]) -> GraphDependencies:
        """What the graph of a loss reaches, and what the marks on it say that it hides."""
        uses: dict[int, list[int]] = {}
        frozen: list[Tensor] = [p for p in self.parameters if not p.requires_grad]
        detached: list[nn.Module | None] = []

        def inputs(node: Node) -> list[Node]:
            edges = [behind(edge) or edge for edge in node.next_functions]
            children = [child for child, _ in edges if child is not None]
            for leaf in (child for child in children if kind(child) == LEAF):
                if (number := self.numbers.get(id(leaf.variable))) is not None:
                    uses.setdefault(number, []).append(internals.sequence_number(node))
            if notes := node.metadata:
                frozen.extend(p for call in notes.get(marks.EXPOSED, ()) for p in call.frozen)
                detached.extend(maker() for maker in notes.get(marks.DETACHED, ()))
            return children

        forward_order([(behind(root.edge[:2]) or root.edge)[0] for root in roots], inputs)
        hidden = [f"{self.names[self.numbers[id(p)]]!r} was frozen" for p in frozen if self._has(p)]
        hidden += [
            f"a result of model {self.owners[self.numbers[id(p)]]} was detached"
            for maker in detached
            if maker is not None and len(self.modules) > 1
            for p in maker.parameters()
            if self._has(p)
        ]
        return GraphDependencies(
            uses, {self.owners[n] for n in uses}, hidden[0] if hidden else None
        )

    def _has(self, parameter: Tensor) -> bool:
        return id(parameter) in self.numbers

    def check_nothing_hidden(self, dependencies: GraphDependencies) -> None:
        """Raise if a loss is known to depend on more than its graph reaches."""
        if dependencies.hidden:
            raise O2Error(
                f"The graph of a loss lacks part of what it depends on: {dependencies.hidden} in "
                f"the forward pass. {_REMEDY}"
            )

    def check_coupled(self, reached_by: Mapping[int, Collection[int]]) -> None:
        """Raise if a player's loss seems to have been detached from another player.

        `reached_by` has, for some players, those that their losses reach. A detach looks the same
        as true independence. So a missing dependence is believed only where two players ignore each
        other within a larger game.
        """
        for player, reached in reached_by.items():
            others = [other for other in range(len(self.modules)) if other != player]
            missing = [other for other in others if other not in reached]
            if missing != others:
                missing = [other for other in missing if player in reached_by.get(other, ())]
            if missing:
                raise O2Error(
                    f"The loss of player {player} does not reach the parameters of player "
                    f"{missing[0]}, so their coupling would be taken as zero. {_REMEDY} If it "
                    "really is zero, add 0 * p.sum() to the loss, for a parameter p of player "
                    f"{missing[0]}."
                )
