"""The forms in which the `get_hessian` methods return a Hessian."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from o2grad.blocks import sinks
from o2grad.blocks.file_sink import FileMatrix
from o2grad.curvature import spectrum
from o2grad.curvature.hessian import Hessian
from o2grad.curvature.operator import Operator, empty_block
from o2grad.errors import O2Error
from o2grad.files import as_path, replacing
from o2grad.linalg import eigen
from o2grad.memory import allocation
from o2grad.memory.limits import applying
from o2grad.state.modes import exact_arithmetic
from o2grad.timing import progress


def is_sparse(as_type: str) -> bool:
    if as_type not in ("dense", "sparse"):
        raise O2Error(f"Unknown as_type {as_type!r}. Use 'dense' or 'sparse'.")
    return as_type == "sparse"


def file_path(as_file: Any, sparse: bool) -> Path | None:
    """The path in an `as_file` argument; `None` for a result in memory."""
    if as_file is False or as_file is None:
        return None
    if as_file is True or sparse:
        raise O2Error(
            "as_file takes the path of a .npy file, for a dense result. Pass as_file='hessian.npy' "
            "and as_type='dense'; pass diagonal_blocks by keyword."
        )
    return as_path(as_file)


def as_matrix(hessian: Hessian, sparse: bool, path: Path | None, diagonal_blocks: bool) -> Tensor:
    """The result of `O2Model.get_hessian`."""
    if path is not None:
        return _in_file(hessian._operator, path, diagonal_blocks)
    if sparse:
        hessian = _counting_dense(hessian, diagonal_blocks)
    layout = hessian._layout
    if not diagonal_blocks:
        dense = hessian.to_dense()
        return _to_sparse(dense) if sparse else dense
    layers = layout.by_layer().values()
    if sparse:
        blocks = [_to_sparse(block) for block in _diagonal_blocks(hessian).values()]
        starts = [layout.span_of(owned).start for owned in layers]
        indices = torch.cat(
            [b.indices() + start for b, start in zip(blocks, starts, strict=True)], 1
        )
        values = torch.cat([block.values() for block in blocks])
        with torch.sparse.check_sparse_tensor_invariants():
            return torch.sparse_coo_tensor(
                indices, values, hessian.shape, device=layout.device, is_coalesced=True
            )
    whole = empty_block(layout, layout, hessian._operator.pages)
    whole.begin(overwritten=False)
    views = []
    for owned in layers:
        span = layout.span_of(owned)
        views.append(
            sinks.Matrix(whole.matrix[span, span], owned.offsets, owned.offsets, is_zero=True)
        )
    hessian._operator.fill(sinks.Blocks(views))
    return whole.matrix


def as_dict(
    hessian: Hessian, sparse: bool, diagonal_blocks: bool, device: torch.device | str | None
) -> dict[str, dict[str, Tensor]]:
    """The result of `O2Model.get_hessian_as_dict`."""
    if sparse:
        hessian = _counting_dense(hessian, diagonal_blocks)
    layout = hessian._layout
    if diagonal_blocks:
        blocks = {name: {name: b.to(device)} for name, b in _diagonal_blocks(hessian).items()}
    else:
        matrix = hessian.to_dense().to(device)
        spans = {name: layout.span_of(owned) for name, owned in layout.by_layer().items()}
        blocks = {a: {b: matrix[spans[a], spans[b]] for b in spans} for a in spans}
    if sparse:
        return {a: {b: _to_sparse(block) for b, block in row.items()} for a, row in blocks.items()}
    return blocks


def as_eigenpairs(hessian: Hessian, diagonal_blocks: bool) -> tuple[Tensor, Tensor]:
    """All P eigenvalues, ascending, and the P × P eigenvectors, null space included."""
    layout = hessian._layout
    whole = empty_block(layout, layout, hessian._operator.pages)
    with exact_arithmetic(layout.device):
        whole.begin(overwritten=False)
        if not diagonal_blocks:
            cost = eigen.cost(hessian._exact.rank, vectors=True)
            with progress.before(cost, layout.dtype, layout.device):
                factors = hessian._exact.factors
            raw = spectrum.decompose(factors, complete=True)
            spectrum.write_vectors(raw, whole.matrix)
            return spectrum.all_values(raw), whole.matrix
        layers = layout.by_layer().values()
        parts = [part._exact.factors for part in progress.track(hessian.by_layer().values())]
        spectra = [spectrum.decompose(part, complete=True) for part in parts]
        values, order = torch.cat([spectrum.all_values(raw) for raw in spectra]).sort(stable=True)
        places = order.argsort()
        for owned, raw in zip(layers, spectra, strict=True):
            block, span = empty_block(owned, owned, hessian._operator.pages), layout.span_of(owned)
            block.begin(overwritten=False)
            spectrum.write_vectors(raw, block.matrix)
            whole.matrix[span].index_copy_(1, places[span], block.matrix)
        return values, whole.matrix


def _in_file(operator: Operator, path: Path, diagonal_blocks: bool) -> Tensor:
    """Stream the matrix to a ``.npy`` file, and return a tensor that is mapped onto it."""
    layout = operator.layout
    layers = {entry.number: entry.layer for entry in layout.entries}

    def wants(row: int, column: int) -> bool:
        return not diagonal_blocks or layers[row] == layers[column]

    with replacing(path) as draft, draft.open("rb+") as file:
        sink = FileMatrix(file, layout.size, layout.dtype, layout.offsets, wants)
        operator.fill(sink)
        with applying(operator.budget.latest):
            sink.finish()
    with torch.inference_mode(False):
        return torch.from_numpy(np.load(path, mmap_mode="r+"))


def _counting_dense(hessian: Hessian, diagonal_blocks: bool) -> Hessian:
    """`hessian` with room reserved for the dense result, from which a sparse one is made."""
    layout, operator = hessian._layout, hessian._operator
    parts = layout.by_layer().values() if diagonal_blocks else [layout]
    count = sum(part.size**2 for part in parts) * layout.dtype.itemsize
    what = "The dense result, from which a sparse one is made,"
    return Hessian(operator.reserving(count, what, allocation.READ_LESS))


def _diagonal_blocks(hessian: Hessian) -> dict[str, Tensor]:
    """Each layer's own block, all from one read."""
    layout = hessian._layout
    layers = layout.by_layer()
    entries = sum(owned.size**2 for owned in layers.values())
    allocation.require(entries * layout.dtype.itemsize, layout.device, "The set of diagonal blocks")
    blocks = {
        name: empty_block(owned, owned, hessian._operator.pages) for name, owned in layers.items()
    }
    hessian._operator.fill(sinks.Blocks(list(blocks.values())))
    return {name: block.matrix for name, block in blocks.items()}


def _to_sparse(dense: Tensor) -> Tensor:
    # Two indices per entry, which the conversion holds twice.
    count = int(dense.count_nonzero()) * (4 * torch.int64.itemsize + dense.element_size())
    allocation.require(count, dense.device, "The sparse form, which stores indices too,")
    return dense.to_sparse()
