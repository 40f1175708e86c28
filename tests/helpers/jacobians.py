"""References for derivatives by other tensors than the parameters, from loops of autograd."""

import torch

from tests.helpers.oracle import flat


def jacobian(values, leaves):
    rows = [
        torch.autograd.grad(entry, leaves, retain_graph=True, allow_unused=True)
        for entry in values.flatten()
    ]
    return torch.stack([flat(row, leaves) for row in rows])


def hessian_by(loss, leaves):
    gradients = torch.autograd.grad(loss, leaves, create_graph=True)
    # The added zero gives a constant gradient a graph.
    return jacobian(flat(gradients, leaves) + 0 * leaves[0].sum(), leaves)
