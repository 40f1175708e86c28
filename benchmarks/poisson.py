"""Time the dense Hessian of a loss that differentiates the net, beside tuned autograd.

The loss is the mean squared residual of `Poisson`. The baseline takes Hessian-vector products
through one kept graph or by `torch.func`, in the way and chunk size that is fastest in a trial.
"""

import argparse
import itertools
import time

import torch
from torch.func import functional_call, grad, vjp, vmap

from benchmarks.common import print_hardware
from benchmarks.real_size import Poisson, flat
from benchmarks.workloads import best_seconds
from o2grad import O2Model

CHUNKS = [1, 4, 16, 32]


def through_kept_graph(problem):
    """``rows -> rows @ H``, by a second backward."""
    parameters = list(problem.net.parameters())
    loss = problem.residuals(problem.net).square().mean()
    first = flat(torch.autograd.grad(loss, parameters, create_graph=True))

    def product(v):
        return flat(torch.autograd.grad(first, parameters, v, retain_graph=True))

    return lambda rows: vmap(product)(rows) if len(rows) > 1 else product(rows[0])[None]


def by_transforms(problem):
    """The same by `torch.func`, which needs the Laplacian restated."""
    named = {name: p.detach() for name, p in problem.net.named_parameters()}
    inside, axes = problem.inside, torch.eye(2, dtype=problem.inside.dtype)

    def loss(theta):
        pieces = zip(named.items(), theta.split([p.numel() for p in named.values()]), strict=True)
        values = {name: piece.view_as(p) for (name, p), piece in pieces}

        def u(x):
            return functional_call(problem.net, values, (x,))[:, 0]

        pull_back = vjp(grad(lambda x: u(x).sum()), inside)[1]
        laplacian = sum(pull_back(axis.expand_as(inside))[0] @ axis for axis in axes)
        source = 2 * torch.pi**2 * problem.solution(inside)
        return torch.cat([laplacian + source, 10 * u(problem.edge)]).square().mean()

    pull_back = vjp(grad(loss), flat(named.values()))[1]
    return lambda rows: vmap(pull_back)(rows)[0]


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    print_hardware()
    problem = Poisson()
    model = O2Model(problem.net)
    model.disable_progressbar()

    def read():
        model.clear_cache()
        model.watch(problem.residuals(model).square().mean()).backward()
        return model.get_hessian()

    found, seconds = read(), best_seconds(read, 2)
    units = torch.eye(len(found), dtype=found.dtype)

    def products(way, chunk, rows):
        return torch.cat([way(part) for part in rows.split(chunk)])

    settings = itertools.product([through_kept_graph(problem), by_transforms(problem)], CHUNKS)
    best = min(settings, key=lambda s: best_seconds(lambda: products(*s, units[: max(CHUNKS)]), 2))
    start = time.perf_counter()
    expected = products(*best, units)
    baseline = time.perf_counter() - start
    error = (found - expected).abs().max() / expected.abs().max()
    print(
        f"P = {len(found):,}: autograd {baseline:.1f} s in chunks of {best[1]}, o2grad "
        f"{seconds:.1f} s, {baseline / seconds:.1f}×, error {error:.0e}"
    )


if __name__ == "__main__":
    main()
