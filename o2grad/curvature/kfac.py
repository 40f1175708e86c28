"""Finding a `Kronecker` over all tapes: KFAC's factors, and then EKFAC's eigenvalues."""

from collections.abc import Callable, Iterator

from torch import Tensor

from o2grad.backprop.tape import Tape
from o2grad.blocks.factor_sums import FactorSums
from o2grad.blocks.loss_columns import LossColumns, chunks
from o2grad.blocks.sample_backward import Iterate
from o2grad.blocks.sinks import first_two
from o2grad.curvature.dataset.ranks import AllReduce
from o2grad.curvature.fisher import Squares
from o2grad.curvature.kronecker import Kronecker
from o2grad.curvature.operator import Operator
from o2grad.curvature.sample_gradients import placed
from o2grad.errors import O2Error, require_finite
from o2grad.linalg.kronecker import Eigenbasis, Product
from o2grad.linalg.outer_sums import OuterSums
from o2grad.linalg.tiles import spans
from o2grad.memory import allocation
from o2grad.memory.budget import DryRun
from o2grad.memory.limits import budgeted_limit
from o2grad.timing import progress
from o2grad.tuning import tuning

FOR_KRONECKER = "It takes a backward pass for each output of a sample. kind='sampled' takes one."
_REMEDY = "Restrict the Hessian to fewer layers."


def kronecker(operator: Operator, squares: Squares, corrected: bool) -> Kronecker:
    """`Hessian.kronecker`."""
    if any(term.scale < 0 for term in operator.terms):
        raise O2Error(
            "kronecker() approximates a sum of squares, but this Hessian has a negative factor. "
            "Take it of each term before you subtract."
        )
    operator = squares.weighted(operator)
    with progress.part(1 / 3 if corrected else 1):
        blocks = _blocks(operator, squares)
    found = Kronecker(operator.zeros(0), operator.layout.size, blocks)
    if corrected:
        found._correct(_eigenvalues(operator, squares, found._basis))
    return found


def _blocks(operator: Operator, squares: Squares) -> dict[str, Product]:
    layout, exact = operator.layout, set[int]()
    # Batches may use a parameter in ways that conflict. Each round settles one at least.
    while wrong := (sums := _sum_factors(operator, squares, exact)).wrongly_factored():
        exact |= wrong
    blocks = {}
    for entry, span in layout.spans.items():
        own = sums.products(entry.number, span.start)
        for index, block in enumerate(own):
            blocks[entry.name if block.place.size == entry.size else f"{entry.name}[{index}]"] = (
                block
            )
    return blocks


def _sum_factors(operator: Operator, squares: Squares, exact: set[int]) -> FactorSums:
    layout, ranks = operator.layout, operator.ranks
    sizes = {entry.number: entry.size for entry in layout.entries}
    sums, results = FactorSums(sizes, exact, operator.zeros(0)), list[Tensor]()

    def add(sums: FactorSums, tape: Tape, weight: float, iterate: Iterate = iter) -> None:
        if columns := _columns(operator, squares, tape):
            # Their eigenvectors and a copy of them must fit too.
            count = 3 * sums.missing_bytes(columns.backward.sites)
            allocation.require(count, layout.device, "This Kronecker approximation", _REMEDY)
            sums.add(columns, weight, iterate)

    def list_results() -> None:
        # A rank may have missed a layer, as it can an expert's.
        known = {use for each in ranks.gather("listing factors", [*sums.sums]) for use in each}
        results.extend(tensor for use in sorted(known) for tensor in sums[use])

    def try_one(tape: Tape) -> None:
        add(FactorSums(sizes, exact, operator.zeros(0)), tape, 1, first_two)

    _over_tapes(
        operator,
        try_one,
        lambda *pair: add(sums, *pair),
        AllReduce(results, squares, flush=list_results),
    )
    for each in sums.sums.values():
        require_finite(each.outputs.sum() + each.inputs.sum())
    return sums


def _eigenvalues(operator: Operator, squares: Squares, basis: Eigenbasis) -> Tensor:
    """The diagonal of the whole sum of squares, in the coordinates of `basis`."""
    layout = operator.layout

    def add(values: Tensor, tape: Tape, weight: float, iterate: Iterate = iter) -> None:
        if not (columns := _columns(operator, squares, tape)):
            return
        for span in iterate(chunks(columns)):
            rows = placed(
                columns.backward.rows(columns.seeds(span), iterate, layout.offsets), layout
            )
            while rows:
                start, part = rows.popitem()
                for some in _sample_tiles(part):
                    weights = values.new_full((some.count,), weight)
                    own = values[start:][: part.size]
                    basis.project_rows({start: some})[start].add_squares(own, weights)

    values = operator.zeros(layout.size)
    _over_tapes(
        operator,
        lambda tape: add(operator.zeros(layout.size), tape, 1, first_two),
        lambda *pair: add(values, *pair),
        AllReduce([values], squares),
    )
    require_finite(values.sum())
    return values


def _sample_tiles(rows: OuterSums) -> Iterator[OuterSums]:
    """The rows of a few samples at a time, since projecting them makes several copies."""
    each = rows.left[0].numel() + rows.right[0].numel()
    most = budgeted_limit(tuning.sample_gradient_entries) // each
    return map(rows.of_samples, spans(0, len(rows.left), most))


def _columns(operator: Operator, squares: Squares, tape: Tape) -> LossColumns | None:
    layout = operator.layout
    with progress.aside():
        columns = squares.columns(tape, set(layout.offsets))
    if columns:
        progress.expect(columns.backward.cost(columns.passes), layout.dtype, layout.device)
    return columns


def _over_tapes(
    operator: Operator,
    try_one: Callable[[Tape], None],
    add: Callable[[Tape, float], None],
    all_reduce: AllReduce,
) -> None:
    with operator.tapes(DryRun(object(), try_one), all_reduce) as tapes:
        for tape, weight in tapes:
            add(tape, weight)
            del tape
