"""References from plain autograd, for other derivatives and larger nets than oracle.py has."""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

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


def batched_hessian(compute_loss, net):
    """The result of `loop_hessian` from one batched double backward, for nets that allow it."""
    parameters = [p for p in net.parameters() if p.requires_grad]
    devices = range(min(torch.cuda.device_count(), 1))
    with torch.random.fork_rng(devices=devices), sdpa_kernel(SDPBackend.MATH):
        loss = compute_loss()
    gradient = flat(torch.autograd.grad(loss, parameters, create_graph=True), parameters)
    rows = torch.autograd.grad(
        gradient, parameters, torch.eye(len(gradient)), is_grads_batched=True
    )
    return torch.cat([part.reshape(len(gradient), -1) for part in rows], 1)
