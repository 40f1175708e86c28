"""`SampleGradients`, the lazy matrix of each sample's gradient."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from o2grad.backprop.tape import Tape
from o2grad.blocks.loss_columns import chunks
from o2grad.blocks.sample_backward import Iterate
from o2grad.blocks.shares import Shares
from o2grad.blocks.sinks import first_two
from o2grad.curvature.arguments import as_columns, as_rows
from o2grad.curvature.layout import Layout
from o2grad.curvature.operator import Operator
from o2grad.errors import O2Error, require_finite
from o2grad.linalg.outer_sums import OuterSums, mirrored
from o2grad.linalg.sample_rows import SampleRows, inner_products
from o2grad.linalg.tiles import length
from o2grad.memory import allocation, heap
from o2grad.memory.budget import DryRun
from o2grad.memory.meter import bytes_held
from o2grad.state.modes import exact_arithmetic
from o2grad.timing import progress

T = TypeVar("T")


class Census(NamedTuple):
    """What a pass over a loss's tapes has found of its samples."""

    samples: int = 0
    averages: bool = True
    """Whether the loss is their mean, and not their sum."""
    outputs: int = 0
    """The entries of all their predictions."""

    @staticmethod
    def of(tape: Tape, shares: Shares) -> "Census":
        return Census(shares.count, shares.averages, sum(tape.sizes[s] for s in tape.predictions))

    @property
    def to_own_loss(self) -> int:
        """The factor that turns a sample's share of the loss into its own loss."""
        return self.samples if self.averages else 1

    def joined(self, other: "Census") -> "Census":
        averages = self.averages and other.averages
        return Census(self.samples + other.samples, averages, self.outputs + other.outputs)


class SampleGradients:
    """The N × P matrix of each sample's share of the gradient, from `Hessian.sample_gradients`.

    Its rows sum to `Hessian.gradient`, so for a mean loss they are each sample's own gradient
    divided by N. They follow the order of the samples, and a weight penalty is shared equally among
    those of a batch. Each method goes through the batches again, and works on their layers' inputs
    and output gradients. ``s @ v`` and ``w @ s`` multiply. The constructor is private.

    >>> from o2grad import O2Model
    >>> model = O2Model(torch.nn.Linear(2, 1, bias=False))
    >>> x = torch.tensor([[3.0, 4.0], [1.0, 0.0]])
    >>> s = model.hessian(model(x).sum()).sample_gradients()
    >>> s.norms(), s.gram().tolist()
    (tensor([5., 1.]), [[25.0, 3.0], [3.0, 1.0]])
    """

    __array_ufunc__ = None

    def __init__(self, operator: Operator) -> None:
        if operator.ranks.size > 1:
            raise O2Error(
                "Each rank has only its own samples' gradients. Call hessian_over() without the "
                "group, and gather what you need of the results."
            )
        self._operator, self._layout = operator, operator.layout
        self._kept: WeakKeyDictionary[Tape, Shares] = WeakKeyDictionary()
        self._census = Census()
        with operator.tapes(self._dry_run(lambda rows: None)) as tapes:
            for tape, _ in tapes:
                self._census = self._census.joined(Census.of(tape, self._shares(tape)))
                del tape
        self._check_rows(self._census.samples)

    @property
    def shape(self) -> torch.Size:
        """``(N, P)``, for N samples and P trainable entries."""
        return torch.Size([self._census.samples, self._layout.size])

    def __repr__(self) -> str:
        return f"SampleGradients({self.shape[0]} × {self.shape[1]}, {self._layout.dtype})"

    @progress.read()
    def to_dense(self) -> Tensor:
        """The N × P matrix.

        Raises:
            O2Error: If it does not fit in memory.
        """
        result = self._zeros(self.shape[0], self.shape[1], "Use norms(), gram() or s @ v.")
        for span, rows in self._each(lambda rows: rows, tried=lambda rows: None):
            rows.write(result[span])
        require_finite(result.sum())
        return result

    @progress.read()
    def norms(self) -> Tensor:
        """The Euclidean norm of each row, as a vector of N entries."""
        return self._stacked(SampleRows.squares).sqrt_()

    @progress.read()
    def gram(self, other: "SampleGradients | None" = None) -> Tensor:
        """The inner product of each row with each of the M rows of `other`, as N × M.

        Args:
            other: The gradients of other samples, by the same parameters; by default, these. Its
                factors are held in memory, so pass the smaller set here.

        Raises:
            O2Error: If `other` has other parameters, or if the result or those factors do not fit.
        """
        other = self if other is None else other
        if not isinstance(other, SampleGradients) or not self._layout.is_like(other._layout):
            raise O2Error(
                f"gram() needs the sample_gradients() of the same parameters, not {other!r}. Take "
                "both from one model, and restrict them alike."
            )
        remedy = "Take fewer samples, or restrict the Hessian to fewer layers."
        result = self._zeros(self.shape[0], other.shape[0], remedy=remedy)
        with progress.part(1 / 4):
            held = other._held(remedy)
        with exact_arithmetic(self._layout.device):
            if other is self:
                for index, (span, rows) in enumerate(progress.track(held)):
                    for columns, earlier in held[: index + 1]:
                        result[span, columns] = inner_products(rows, earlier)
                require_finite(result.sum())
                return mirrored(result)
            return self._stacked(
                lambda rows: torch.cat([inner_products(rows, each) for _, each in held], 1),
                self._operator.reserving(bytes_held(held), "The factors of `other`", remedy),
                result,
            )

    @progress.read(name="s @ v")
    def __matmul__(self, v: Tensor) -> Tensor:
        """Each row's inner product with `v`.

        Args:
            v: A vector of P entries, or a P × k matrix. The result has N entries, or is N × k.

        Raises:
            O2Error: If `v` has another shape, or is not finite.
        """
        columns = as_columns(v, self._layout.size, "s @ v").to(self._operator.zeros(0))
        return self._stacked(lambda rows: rows.times(columns)).reshape(-1, *v.shape[1:])

    @progress.read(name="w @ s")
    def __rmatmul__(self, w: Tensor) -> Tensor:
        """The sum of the rows with the weights `w`, such as factors that clip them.

        Args:
            w: A vector of N entries, or a k × N matrix. The result has P entries, or is k × P.

        Raises:
            O2Error: If `w` has another shape, or is not finite.
        """
        weights = as_rows(w, self.shape[0], "w @ s").to(self._operator.zeros(0))
        result = self._operator.zeros(len(weights), self._layout.size)
        for span, rows in self._each(lambda rows: rows, tried=SampleRows.squares):
            rows.add_transposed_times(result.T, weights[:, span].T)
        require_finite(result.sum())
        return result.reshape(*w.shape[:-1], -1)

    def _shows_progress(self) -> bool | None:
        return self._operator.shows_progress()

    def _zeros(self, rows: int, columns: int, remedy: str) -> Tensor:
        count = rows * columns * self._layout.dtype.itemsize
        what = f"A {rows:,} × {columns:,} result"
        allocation.require(count, self._layout.device, what, remedy)
        return self._operator.zeros(rows, columns)

    def _held(self, remedy: str) -> list[tuple[slice, SampleRows]]:
        """All rows as factors. The first batch tells whether those of the others will fit."""
        held: list[tuple[slice, SampleRows]] = []
        for span, rows in self._each(lambda rows: rows):
            if not held:
                count = bytes_held([rows]) * self.shape[0] // length(span)
                allocation.require(count, self._layout.device, "The gradients' factors", remedy)
                self._operator.budget.require(count, DryRun("factors", id))
            held.append((span, rows))
        return held

    def _stacked(
        self,
        read: Callable[[SampleRows], Tensor],
        operator: Operator | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """The results of `read`, which gives something for each row, for all rows."""
        for span, part in self._each(read, operator):
            out = self._operator.zeros(self.shape[0], *part.shape[1:]) if out is None else out
            out[span] = part
        assert out is not None
        require_finite(out.sum())
        return out

    def _each(
        self,
        read: Callable[[SampleRows], T],
        operator: Operator | None = None,
        tried: Callable[[SampleRows], object] | None = None,
    ) -> Iterator[tuple[slice, T]]:
        """What `read` makes of each run of rows. A budget measures that, or what is `tried`."""
        heap.keep_temporaries_mapped()
        operator, stop = operator or self._operator, 0
        with operator.tapes(self._dry_run(tried or read)) as tapes:
            for tape, weight in tapes:
                for rows in self._rows(tape, weight):
                    if (stop := stop + rows.count) > self.shape[0]:
                        self._check_rows(stop)
                    yield slice(stop - rows.count, stop), read(rows)
                    del rows
                del tape
        self._check_rows(stop)

    def _dry_run(self, read: Callable[[SampleRows], object]) -> DryRun:
        def run(tape: Tape) -> None:
            for rows in self._rows(tape, 1, first_two):
                read(rows)

        return DryRun(object(), run)

    def _shares(self, tape: Tape) -> Shares:
        budget = self._operator.budget
        # From a twin, since a value that refers to its key would never be dropped.
        shares = self._kept.get(tape) or Shares(replace(tape.origin), self._layout.offsets)
        if budget.limit is None and not budget.frugal:
            self._kept[tape] = shares
        return shares

    def _rows(self, tape: Tape, weight: float, iterate: Iterate = iter) -> Iterator[SampleRows]:
        shares, layout, common = self._shares(tape), self._layout, None
        if penalties := shares.penalty_gradients():
            common, offsets = self._operator.zeros(layout.size), layout.offsets
            for parameter, gradient in penalties.items():
                own = common[offsets[parameter] :][: gradient.numel()]
                own.add_(gradient.flatten().to(own), alpha=weight / shares.count)
        for span in iterate(chunks(shares)):
            parts = placed(shares.rows(span, iterate), layout)
            if weight != 1:
                parts = {start: replace(p, left=weight * p.left) for start, p in parts.items()}
            count = shares.backward.count * length(span)
            yield SampleRows(self._operator.zeros(count, 0), layout.size, parts, common)
            del parts

    def _check_rows(self, count: int) -> None:
        require_all_samples(self._operator)
        if count != self.shape[0]:
            raise O2Error(
                f"This pass over the batches has not found the {self.shape[0]:,} samples of the "
                "first. Pass list(batches), and leave out the memory_budget."
            )


def require_all_samples(operator: Operator) -> None:
    """After a pass, raise unless each sample has been on a tape."""
    sources = [term.source for term in operator.terms]
    if any(not isinstance(source, Tape) and source.omits_samples for source in sources):
        raise O2Error(
            "Every target of one batch is ignored, or of a piece that the memory_budget cut from "
            "it, so its samples cannot be counted. Leave out the samples without a target."
        )


def placed(rows: dict[int, OuterSums], layout: Layout) -> dict[int, OuterSums]:
    """Rows by parameter as rows by their first entry in a `layout`, with its dtype and device."""
    offsets = layout.offsets
    return {offsets[p]: part.to(layout.dtype, layout.device) for p, part in rows.items()}
