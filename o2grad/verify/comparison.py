"""`check`: the directions along which it compares, and what it reports."""

import warnings
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from o2grad import internals
from o2grad.backprop.hidden_curvature import HiddenCurvatureWarning
from o2grad.backprop.readable import readable_graph
from o2grad.curvature.arguments import whole_number
from o2grad.errors import O2Error
from o2grad.graph.walk import LEAF, MODULE_HOOK, Root, children, edge_of, forward_order, kind
from o2grad.model import O2Model
from o2grad.state.snapshot import trainable
from o2grad.timing import progress
from o2grad.verify.differences import Precision, Verdicts, judge
from o2grad.verify.flat_loss import FlatLoss

# How far the later directions start from the model's parameters, which may sit on a kink.
OFFSET = 1e-3
# A layer's error is relative to its own size, but to no less than this share of the whole.
NEGLIGIBLE = 1e-3


def check(model: O2Model, x: Any, y: Any = None, *, directions: int = 3, seed: int = 0) -> None:
    """Compare a model's Hessian on one batch with finite differences, and raise if they differ.

    Run it once on a new architecture. It finds what no read can see in the graph, such as a
    custom `Function` whose backward is not differentiable, or a detached value. It works on a
    float64 copy of the parameters, draws the same random numbers in each pass, and leaves the
    model as it was.

    Args:
        model: The model, with its criterion.
        x: The net's argument or arguments, as in `O2Model.get_hessian_from_input`.
        y: The criterion's second argument.
        directions: The number of random directions in parameter space to compare along.
        seed: The seed of those directions. The global generators are not used.

    Raises:
        O2Error: If the Hessian or the gradient differs, with the layers and the likely cause; if
            a read refuses the model; or if two passes over the batch give different losses.

    Warns:
        UserWarning: If kinks or rounding leave some layers neither confirmed nor refuted.

    >>> net = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.ReLU(), torch.nn.Linear(4, 2))
    >>> check(O2Model(net, torch.nn.MSELoss()), torch.randn(5, 3), torch.randn(5, 2))
    """
    model = internals.before_compiling(model)
    if not isinstance(model, O2Model):
        raise O2Error(
            f"check() needs an O2Model, not a {type(model).__name__}. Pass O2Model(net, criterion)."
        )
    directions = whole_number(directions, "directions")
    unwarned = warnings.catch_warnings(action="ignore", category=HiddenCurvatureWarning)
    bar = progress.reading("check()", model._shows_progress())
    with torch.inference_mode(False), torch.no_grad(), unwarned, bar:
        # Whatever a read refuses is refused here too.
        with progress.aside():
            hessian = model._hessian_from(x, y)
            hessian @ hessian.gradient
        del hessian
        try:
            comparison = _Comparison(FlatLoss(model, x, y, widened=True), seed)
        except (RuntimeError, TypeError, ValueError):
            # The net insists on its own dtype, or holds other references to its parameters.
            comparison = _Comparison(FlatLoss(model, x, y, widened=False), seed)
        confirmed: set[str] = set()
        for number in progress.track(range(directions)):
            with progress.aside():
                confirmed |= comparison.along_a_direction(moved=number > 0)
    if unconfirmed := [layer for layer in comparison.layers if layer not in confirmed]:
        warnings.warn(
            f"check() found no error, but kinks or rounding kept it from confirming "
            f"{_listed(unconfirmed)}. Try a smaller batch, in float64.",
            stacklevel=2,
        )


class _DifferenceSetup(NamedTuple):
    """What the loss's graph says about how to take differences."""

    precision: Precision
    movable: Tensor
    """One for each entry that may be varied: not in an embedding's padding row, nor overwritten."""


class _Comparison:
    """Compares ``H v`` with differences of the gradient, and that with differences of the loss."""

    def __init__(self, flat_loss: FlatLoss, seed: int) -> None:
        self._flat_loss, layout = flat_loss, flat_loss.layout
        self.layers = {name: layout.span_of(part) for name, part in layout.by_layer().items()}
        self._generator = torch.Generator().manual_seed(seed)
        self._precision, self._scales = flat_loss.at(flat_loss.point, self._inspect)
        # Vectors just within an embedding's `max_norm` are on its kink, and must stay fixed too.
        with suppress(O2Error):
            self._scales *= flat_loss.at(
                grown := 1.05 * flat_loss.point, partial(self._kept, grown)
            )
        for span in layout.spans.values():
            self._scales[span] *= flat_loss.point[span].square().mean().sqrt().clamp_min(0.01)
        first, second = (flat_loss.at(flat_loss.point, self._derivatives) for _ in range(2))
        if not torch.allclose(first[0], second[0], rtol=self._precision.epsilon**0.7, atol=0):
            raise O2Error(
                "Two passes over this batch gave different losses, so finite differences mean "
                "nothing. Draw random numbers from a global generator or from one that a module "
                "holds, and keep state in buffers."
            )

    def along_a_direction(self, *, moved: bool) -> set[str]:
        """Compare along one random direction, and return the layers whose rows were confirmed.

        If `moved`, it does so a little away from the model's parameters.
        """
        flat_loss, direction = self._flat_loss, self._direction()
        point = flat_loss.point + OFFSET * self._direction() if moved else flat_loss.point
        try:
            loss, gradient, product = flat_loss.at(
                point, partial(self._derivatives, along=direction)
            )
        except O2Error:
            if moved:  # The parameters were at the edge of the loss's domain.
                return set()
            raise

        @cache
        def nearby(step: float) -> list[Tensor] | None:
            with suppress(O2Error):
                return flat_loss.at(point + step * direction, self._derivatives)
            return None

        def part(index: int, step: float) -> Tensor | None:
            return found[index] if (found := nearby(step)) else None

        unit = NEGLIGIBLE * float(product.norm() + gradient.norm())
        rows = judge(partial(part, 1), gradient, product, self.layers, self._precision, unit)
        if rows.wrong:
            raise self._error("Hessian", rows)
        if self._judge_slope(partial(part, 0), loss, gradient * direction).wrong:
            raise self._error("gradient", self._slope_by_layer(point, direction, loss, gradient))
        return rows.right

    def _judge_slope(
        self, losses: Callable[[float], Tensor | None], loss: Tensor, terms: Tensor
    ) -> Verdicts[str]:
        """Judge the loss's slope along a direction, which should be the sum of `terms`."""
        whole = {"": slice(None)}
        return judge(losses, loss, terms.sum()[None], whole, self._precision, float(terms.norm()))

    def _slope_by_layer(
        self, point: Tensor, direction: Tensor, loss: Tensor, gradient: Tensor
    ) -> Verdicts[str]:
        """Judge the gradient along each layer's part of `direction`, to find the wrong layers."""

        def loss_along(own: Tensor, step: float) -> Tensor:
            return self._flat_loss.at(point + step * own, lambda loss: loss.detach().reshape(1))

        verdicts: Verdicts[str] = Verdicts(set(), {})
        for layer, span in self.layers.items():
            own = torch.zeros_like(direction)
            own[span] = direction[span]
            found = self._judge_slope(partial(loss_along, own), loss, gradient * own)
            if found.right:
                verdicts.right.add(layer)
            elif found.wrong:
                verdicts.wrong[layer] = found.wrong[""]
        return verdicts

    def _direction(self) -> Tensor:
        noise = torch.randn(len(self._scales), generator=self._generator, device="cpu")
        return noise.to(self._scales) * self._scales

    def _derivatives(self, loss: Tensor, along: Tensor | None = None) -> list[Tensor]:
        """The loss, its gradient, and the Hessian's product with `along`."""
        hessian = self._flat_loss.model.hessian(loss)
        product = [] if along is None else [hessian @ along]
        return [loss.detach().reshape(1), hessian.gradient, *product]

    def _kept(self, point: Tensor, _: Tensor) -> Tensor:
        """A mask of the entries of `point` that the forward pass has not overwritten."""
        parameters = trainable(self._flat_loss.model.module).values()
        return torch.cat([p.detach().flatten().to(point) for p in parameters]) == point

    def _inspect(self, loss: Tensor) -> _DifferenceSetup:
        """Inspect the graph of `loss`. It raises if the loss bypasses the float64 copies."""
        flat_loss = self._flat_loss
        parameters = list(trainable(flat_loss.model.module).values())
        unchanged = self._kept(flat_loss.point, loss)
        originals = set(map(id, flat_loss.layout.parameters)) if flat_loss.widened else ()
        spans = dict(zip(map(id, parameters), flat_loss.layout.spans.values(), strict=True))
        coarsest = torch.float64
        for node in forward_order([edge_of(loss)[0]]):
            if any(value.dtype == torch.float32 for value in internals.output_types(node)):
                coarsest = torch.float32
            if kind(node) == LEAF and id(node.variable) in originals:
                raise O2Error("The loss has its own references to the parameters.")
            if kind(node) == "EmbeddingBackward0" and kind(leaf := children(node)[0]) == LEAF:
                row, table = internals.saved(node, "padding_idx"), leaf.variable
                if row >= 0 and id(table) in spans:
                    unchanged[spans[id(table)]].view(table.shape)[row] = False
        return _DifferenceSetup(Precision.of(coarsest), unchanged.to(flat_loss.point))

    def _error(self, what: str, verdicts: Verdicts[str]) -> O2Error:
        """The report that `what`, the Hessian or the gradient, is wrong."""
        wrong = [layer for layer in self.layers if layer in verdicts.wrong]
        extent = f", by up to {max(verdicts.wrong.values()):.1e} relative," if wrong else ""
        suspects = self._flat_loss.at(
            self._flat_loss.point, partial(self._suspects, verdicts.right)
        )
        remedy = (
            f"Suspect {'; or '.join(suspects[:3])}. Its backward must give the true gradient, "
            "computed in differentiable operations from the inputs and outputs in "
            "ctx.saved_tensors, and not from other values that its forward stored."
            if suspects
            else "Look in or after the last of them for a value that depends on the parameters "
            "without a graph: detach(), .data, .item(), torch.no_grad() or a detour through "
            "NumPy. The Hessian takes such a value for a constant; keep it in the graph."
        )
        return O2Error(
            f"The {what} differs from finite differences{extent} in "
            f"{_listed(wrong or self.layers)}. {remedy}"
        )

    def _suspects(self, right: set[str], loss: Tensor) -> list[str]:
        """The places of the custom `Function`s that no `right` layer feeds, the latest first."""
        parameters = trainable(self._flat_loss.model.module)
        layers = [name.rpartition(".")[0] for name in parameters]
        with readable_graph([Root.of(loss)], parameters) as graph:
            graph.examine()
            cleared = set()
            for node, edges in graph.nodes.items():
                number = graph.parameter(node)
                fed = any(edge and edge[0] in cleared for edge in edges)
                if fed or (number is not None and layers[number] in right):
                    cleared.add(node)
            custom = (n for n in graph.nodes if internals.is_python(n) and kind(n) != MODULE_HOOK)
            return [graph.place(node) for node in custom if node not in cleared][::-1]


def _listed(layers: Collection[str]) -> str:
    names = [repr(layer) if layer else "(root)" for layer in layers]
    shown = names if len(names) <= 6 else [*names[:2], "...", *names[-3:]]
    return f"the layer{'s' * (len(names) > 1)} {', '.join(shown)}"
