"""Any autograd node as an operation, derived from the node's own backward."""

import math
import warnings
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from o2grad import internals
from o2grad.errors import O2Error, is_out_of_memory
from o2grad.graph.engine import backpropagate, backward_through
from o2grad.graph.walk import LEAF, Edge, edge_of, forward_order, kind
from o2grad.operations.node_view import NodeView
from o2grad.operations.operation import Operation, Seeded, require_zero_at, undefined_entries
from o2grad.state import interrupts

# What the nodes of a linear map multiply or divide by.
_COEFFICIENTS = {"MulBackward0": ("self", "other"), "DivBackward0": ("other",)}
_SELECTIONS = ("GatherBackward0", "IndexBackward0", "IndexSelectBackward0")


class Generic(Operation):
    """The operation for a node without a rule. It differentiates the node's backward.

    That backward is ``g = f'ᵀ δ``. Its transpose by ``δ`` is `push`. Differentiating it along a
    direction `u` of the inputs gives ``f' u`` and ``(δ · f'') u``. Both are linear in `u`, and
    their transposes by `u` add up to `pull`.

    `bind` records these as small autograd graphs. They own copies of all that they need, so nothing
    that is done to the user's graph afterwards can reach them.
    """

    suits_seed_minor = False

    def __init__(self, node: NodeView) -> None:
        self._node = node.grad_fn
        self.linear_unless_curved = kind(self._node) in _SELECTIONS
        self._varies = [slot is not None for slot in node.inputs]
        self._vectorises = True
        """Whether to try `torch.vmap`. It becomes false once that has failed on this node."""
        self.strays: list[Edge] = []
        """The leaves that the backward depends on other than through the node's inputs."""
        self._copies: list[Tensor] = []
        """What the small graphs hold, listed so that a budget can count it."""

    def bind(self, deltas: Seeded, wanted: Sequence[bool]) -> Seeded:
        node = self._node
        self._deltas = [None if d is None else d[0].clone().requires_grad_() for d in deltas]
        with (
            torch.enable_grad(),
            torch.autograd.graph.saved_tensors_hooks(partial(_keep, self._copies), lambda t: t),
        ):
            # A custom backward may work in place, which a leaf would not allow.
            gradients = backward_through(
                node, [d if d is None else d.clone() for d in self._deltas]
            )
            self._gradients = [
                g if v else None for g, v in zip(gradients, self._varies, strict=True)
            ]
            self._differentiate()
        results = [None if g is None else g.detach()[None] for g in self._gradients]
        steep = [None if g is None else undefined_entries(g) for g in results]
        if any(entries is not None for entries in (*steep, *self._undefined)):
            results = self._set_aside(results, steep)
        if functions := [*filter(internals.is_python, self._recorded([node], self._gradients))]:
            self._check_transposes()
        # An author who has made the backward a `Function` too has seen to its derivative.
        self.may_hide_curvature = functions == [node]
        del self._node
        return results

    def _set_aside(self, gradients: list[Tensor | None], steep: Seeded) -> list[Tensor | None]:
        """Take all derivatives that are not finite as zero, and note the entries that have them.

        No tangent touches those, but zero times such a coefficient would spoil the other entries.
        """
        owned = {copy.data_ptr() for copy in self._copies}
        for node in self._recorded([], [*self._gradients, *self._images, *self._hvps]):
            for name in _COEFFICIENTS.get(kind(node), ()):
                value = internals.saved(node, name)
                if value is not None and value.data_ptr() in owned:
                    _drop(value.data, divides=kind(node) == "DivBackward0")
        marks: list[Tensor | None] = [None] * len(steep)
        for index, (gradient, entries) in enumerate(zip(gradients, steep, strict=True)):
            if gradient is not None and entries is not None:
                gradients[index] = gradient.masked_fill(entries, 0)
                marks[index] = entries.to(gradient.dtype)
                self.steep = marks
                if (undefined := self._undefined[index]) is not None:
                    undefined = undefined & ~entries[0]
                    self._undefined[index] = undefined if undefined.any() else None
        self.singular = any(entries is not None for entries in self._undefined)
        return gradients

    def _differentiate(self) -> None:
        """Record ``f' u`` and ``(δ · f'') u``, for a random `u`."""
        edges = self._node.next_functions
        self._directions = _noise(self._gradients, seed=0)
        pairs = zip(self._gradients, self._directions, strict=True)
        varying = [(g, u) for g, u in pairs if g is not None and u is not None and g.requires_grad]
        found = backpropagate([(edge_of(g), u) for g, u in varying], edges)
        # The images f' u, and below the products (δ · f'') u, each with its graph.
        self._images = [None if d is None else found.pop(edge_of(d), None) for d in self._deltas]
        self._hvps: list[Tensor | None] = []
        for edge, varies in zip(edges, self._varies, strict=True):
            hvp = found.pop(edge, None)
            # A linear map that sends a random direction to zero is zero.
            self._hvps.append(hvp if varies and hvp is not None and hvp.any() else None)
        self.curved = any(hvp is not None for hvp in self._hvps)
        self._undefined = [None if hvp is None else undefined_entries(hvp) for hvp in self._hvps]
        self.strays = [edge for edge, hvp in found.items() if hvp.any()]

    def _recorded(self, nodes: list[internals.Node], values: Seeded) -> list[internals.Node]:
        """These `nodes`, and those behind some recorded `values`, back to this node's inputs."""
        ends = {child for child, _ in self._node.next_functions}

        def inner(node: internals.Node) -> list[internals.Node]:
            return [c for c, _ in node.next_functions if c and c not in ends and kind(c) != LEAF]

        roots = [g.grad_fn for g in values if g is not None and g.grad_fn is not None]
        return forward_order([*nodes, *roots], inner)

    def _check_transposes(self) -> None:
        """Raise an `O2Error` unless ``<A x, y> = <x, Aᵀ y>`` holds for the recorded maps.

        A custom backward that computes outside autograd would otherwise drop terms silently.
        """
        values = [*self._images, *self._hvps]
        weights = _noise(values, seed=1)
        back = _transpose(values, self._directions, weights)
        sides = [
            [(self._gradients, self._directions), (self._images, self._deltas)],
            [(values, weights), (back, self._directions)],
        ]
        for left, right in sides:
            (first, first_size), (second, second_size) = _inner(*left), _inner(*right)
            if abs(first - second) > 1e-4 * (first_size + second_size):
                raise O2Error(
                    "Its backward is not a differentiable linear function of the incoming "
                    "gradient. Write it in differentiable PyTorch operations, without detach(), "
                    "NumPy or clipping."
                )

    def push(self, tangents: Seeded) -> Seeded:
        return self._map(self._gradients, self._deltas, tangents)

    def pull(self, cotangents: Seeded, tangents: Seeded, wanted: Sequence[bool]) -> Seeded:
        # The transposed graph can mask a NaN that stands for missing curvature.
        for tangent, entries in zip(tangents, self._undefined, strict=True):
            require_zero_at(tangent, entries)
        directions = [u if w else None for u, w in zip(self._directions, wanted, strict=True)]
        return self._map([*self._images, *self._hvps], directions, [*cotangents, *tangents])

    def _map(self, outputs: Seeded, leaves: Seeded, seeded: Seeded) -> Seeded:
        """`_transpose` for each seed, by `torch.vmap`, or in a loop where that fails."""
        given = {
            index: weight
            for index, (output, weight) in enumerate(zip(outputs, seeded, strict=True))
            if output is not None and output.requires_grad and weight is not None
        }
        if not given:
            return [None] * len(leaves)
        reached: list[bool] = []

        def one_seed(*weights: Tensor) -> list[Tensor]:
            results = _transpose([outputs[index] for index in given], leaves, weights)
            reached[:] = [result is not None for result in results]
            return [result for result in results if result is not None]

        batches = list(given.values())
        stacked = None
        if self._vectorises and len(batches[0]) > 1:
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "There is a performance drop")
                    # Strided views of a batch need the seeds to be outermost in memory.
                    stacked = torch.vmap(one_seed)(*(batch.contiguous() for batch in batches))
            except (RuntimeError, ValueError) as error:
                if is_out_of_memory(error):
                    raise
                self._vectorises = False
        if stacked is None:
            looped = []
            for weights in zip(*batches, strict=True):
                interrupts.deliver()
                looped.append(one_seed(*weights))
            stacked = [torch.stack(results) for results in zip(*looped, strict=True)]
        results = iter(stacked)
        return [next(results) if hit else None for hit in reached]


def _drop(coefficient: Tensor, divides: bool) -> None:
    """Change a factor or a divisor in place, so that it gives zero instead of infinity or NaN."""
    if coefficient.is_floating_point():
        factor = coefficient.reciprocal() if divides else coefficient
        coefficient.masked_fill_(~factor.isfinite(), torch.inf if divides else 0)


def _keep(saved: list[Tensor], tensor: Tensor) -> Tensor:
    saved.append(tensor.detach().clone())
    return saved[-1]


def _transpose(outputs: Seeded, leaves: Seeded, weights: Seeded) -> list[Tensor | None]:
    """The gradient of ``Σ weights · outputs`` by each leaf. No node of the user's graph runs."""
    pairs = [
        (output, weight)
        for output, weight in zip(outputs, weights, strict=True)
        if output is not None and output.requires_grad and weight is not None
    ]
    targets = [leaf for leaf in leaves if leaf is not None]
    if not pairs or not targets:
        return [None] * len(leaves)
    roots, seeds = zip(*pairs, strict=True)
    found = iter(torch.autograd.grad(roots, targets, seeds, retain_graph=True, allow_unused=True))
    results = [None if leaf is None else next(found) for leaf in leaves]
    return [r.to_dense() if r is not None and r.is_sparse else r for r in results]


def _noise(tensors: Seeded, seed: int) -> list[Tensor | None]:
    """Random leaves shaped like `tensors`, drawn without touching the global random state."""
    noise: list[Tensor | None] = [None] * len(tensors)
    for index, like in enumerate(tensors):
        if like is not None:
            generator = torch.Generator(like.device).manual_seed(2 * index + seed)
            empty = torch.empty(like.shape, dtype=like.dtype, device=like.device)
            noise[index] = empty.normal_(generator=generator).requires_grad_()
    return noise


def _inner(left: Seeded, right: Seeded) -> tuple[float, float]:
    """An inner product, and the size that its rounding error scales with."""
    products = [
        (a.detach().conj() * b.detach()).real
        for a, b in zip(left, right, strict=True)
        if a is not None and b is not None
    ]
    return sum(float(p.sum()) for p in products), math.hypot(*(float(p.norm()) for p in products))
