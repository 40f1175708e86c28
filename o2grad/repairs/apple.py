"""The operators that have nodes of their own on Apple's MPS, restated as on other devices."""

import torch
import torch.nn.functional as F
from torch import Tensor

from o2grad import internals
from o2grad.internals import Node, saved
from o2grad.repairs.repair import Repair, blank, of_saved


def linear(node: Node) -> Repair:
    """`linear` as a matrix product, which keeps the fast path."""
    shape, weight = internals.output_type(node, 0).shape, saved(node, "weight")
    edges = node.next_functions

    def product(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        rows, matrix = x.reshape(-1, x.shape[-1]), weight.reshape(-1, x.shape[-1])
        return torch.addmm(bias, rows, matrix.t()).view(shape)

    has_bias = edges[2][0] is not None
    bias_shape = internals.output_type(*edges[2]).shape if has_bias else ()
    return Repair(product, [saved(node, "input"), weight, blank(node, bias_shape)], edges)


def max_pool(node: Node) -> Repair:
    """`max_pool2d` with its indices. Without them it has no second derivative."""
    kernel, stride, *options = (
        saved(node, name) for name in ("kernel_size", "stride", "padding", "dilation", "ceil_mode")
    )

    def pool(x: Tensor) -> Tensor:
        result: Tensor = F.max_pool2d_with_indices(x, kernel, stride or kernel, *options)[0]
        return result

    return of_saved(node, pool, "self")
