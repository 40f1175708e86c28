"""Repairs of operators on sparse tensors that vary. On a tape, all values are dense."""

import torch
from torch import Tensor

from o2grad.graph.engine import backward_through
from o2grad.graph.walk import placeholder
from o2grad.internals import Node, output_type, saved, sparse_indices
from o2grad.repairs.repair import Repair


def _dense_input(node: Node) -> Tensor:
    """Stands for the first input, in which the node is linear."""
    return placeholder(node.next_functions[0])


def _places(sparse: Tensor) -> tuple[Tensor, ...]:
    return tuple(sparse_indices(sparse.detach().to_sparse_coo()).clone())


def _pattern(sparse: Tensor) -> Tensor:
    """Ones at the stored entries. Autograd takes the others for constants."""
    zeros = torch.zeros(sparse.shape, dtype=sparse.dtype, device=sparse.device)
    return zeros.index_put_(_places(sparse), zeros.new_ones(()))


def change_of_layout(node: Node) -> Repair:
    return Repair(torch.clone, [_dense_input(node)], node.next_functions)


def to_dense(node: Node) -> Repair:
    shape, dtype, device = output_type(node, 0)
    # Only the backward shows whether the entries that are not stored count as constants.
    (kept,) = backward_through(node, [torch.ones(shape, dtype=dtype, device=device)])
    return Repair(
        lambda x, kept: (x * kept).to(dtype), [_dense_input(node), kept], node.next_functions
    )


def from_values(node: Node) -> Repair:
    """A sparse tensor that is made of indices and values. Those at one place add up."""
    places, shape = _places(saved(node, "result")), output_type(node, 0).shape

    def place(values: Tensor) -> Tensor:
        return values.new_zeros(shape).index_put(places, values, accumulate=True)

    return Repair(place, [_dense_input(node)], node.next_functions)


def values(node: Node) -> Repair | None:
    if (sparse := saved(node, "self")).layout not in (torch.sparse_coo, torch.sparse_csr):
        return None
    places = _places(sparse)
    return Repair(lambda x: x[places], [_dense_input(node)], node.next_functions)


def product(node: Node) -> Repair | None:
    """`torch.sparse.mm` or `addmm`, if the sparse matrix varies."""
    by_start, by_matrix, _ = node.next_functions
    if by_matrix[0] is None:
        return None
    matrix, alpha, beta = (saved(node, name) for name in ("mat1", "alpha", "beta"))
    pattern = _pattern(matrix)

    def dense(start: Tensor | None, matrix: Tensor, other: Tensor) -> Tensor:
        result = alpha * (matrix * pattern) @ other
        return result if start is None else result + beta * start

    start = None if by_start[0] is None else _dense_input(node)
    return Repair(dense, [start, matrix.to_dense(), saved(node, "mat2")], node.next_functions)
