"""Time `GaussNewton` beside a step by `torch.func`, and fit a PDE beside Adam and L-BFGS.

The step by `torch.func` only finds the direction. That of `GaussNewton` also tries it and moves.
"""

import argparse
import copy
import time

import torch
from torch import nn
from torch.func import functional_call, jacrev, vmap

from benchmarks.common import interleaved_seconds, run_parts
from benchmarks.real_size import Poisson, flat
from benchmarks.workloads import mlp
from o2grad import GaussNewton, O2Model

# So large that the first trial is accepted.
DAMPING = 100.0
STEPS = 200
REGRESSIONS = {
    "regression, 20,000 × 1 outputs": ((4, 24, 24, 1), 20_000, torch.float32),
    "regression, 300 × 5 outputs": ((20, 128, 128, 5), 300, torch.float32),
    "regression, 500 × 1 outputs": ((1, 16, 16, 1), 500, torch.float64),
}


def mean_square(model, residuals):
    return model.criterion(residuals, torch.zeros_like(residuals))


def compare(name, net, residuals, direction):
    """Print the time of one step from the net's present parameters, and that of `direction`."""
    model, start = O2Model(net, nn.MSELoss()), copy.deepcopy(net.state_dict())
    model.disable_progressbar()
    optimizer, found = GaussNewton(model), {}

    def step():
        optimizer.param_groups[0]["damping"] = DAMPING
        optimizer.step(lambda: mean_square(model, residuals(model)))
        found["after"] = flat(net.parameters()).detach()
        net.load_state_dict(start)

    def baseline():
        found["expected"] = direction(DAMPING)

    step(), Poisson(2).gauss_newton_step(DAMPING)  # The first calls import for seconds.
    # Each runs twice in a row, so that it finds the heap as it would in a training loop.
    _, ours, _, theirs = interleaved_seconds(step, step, baseline, baseline, patience=3)
    gap = flat(net.parameters()) - found["after"] - found["expected"]
    print(
        f"{name}, P = {len(gap):,}: torch.func {theirs:.3f} s, o2grad {ours:.3f} s, "
        f"{theirs / ours:.2f}×, error {gap.norm() / found['expected'].norm():.0e}"
    )


def poisson(_):
    for width in (32, 64, 256):
        problem = Poisson(width)
        compare(f"Poisson({width})", problem.net, problem.residuals, problem.gauss_newton_step)


def regression_step(net, x, y, damping):
    """``(G + damping I)⁻¹ g`` for the mean squared error, by the smaller of the two systems."""
    values = {name: p.detach() for name, p in net.named_parameters()}
    parts = vmap(jacrev(lambda p, x: functional_call(net, p, x)), (None, 0))(values, x)
    J = torch.cat([part.flatten(2) for part in parts.values()], 2).flatten(0, 1)
    r, is_tall = (net(x) - y).detach().view(-1, 1), J.shape[0] > J.shape[1]
    gram = J.T @ J if is_tall else J @ J.T
    gram.diagonal().add_(damping * len(J) / 2)
    solution = torch.cholesky_solve(J.T @ r if is_tall else r, torch.linalg.cholesky(gram))
    return (solution if is_tall else J.T @ solution)[:, 0]


def regression(_):
    for name, (widths, samples, dtype) in REGRESSIONS.items():
        torch.manual_seed(0)
        net = mlp(*widths, activation=nn.Tanh).to(dtype)
        x, y = (torch.randn(samples, width, dtype=dtype) for width in (widths[0], widths[-1]))
        compare(
            name,
            net,
            lambda model, x=x, y=y: model(x) - y,
            lambda damping, net=net, x=x, y=y: regression_step(net, x, y, damping),
        )


def fit(_):
    """All three start from the same net. The others get as long as `GaussNewton` took."""
    problem = Poisson()
    model = O2Model(problem.net, nn.MSELoss())
    optimizer, start = GaussNewton(model), time.perf_counter()
    for _ in range(STEPS):
        optimizer.step(lambda: mean_square(model, problem.residuals(model)))
    seconds = time.perf_counter() - start
    print(f"GaussNewton: {STEPS} steps in {seconds:.1f} s, relative error {problem.error():.1e}")
    for name in ("Adam", "L-BFGS"):
        steps, error = first_order(name, seconds)
        print(f"{name}: {steps:,} gradients, relative error {error:.1e}")


def first_order(name, seconds):
    """The gradients that an optimizer takes on the bare net in this time, and its error then."""
    problem, gradients = Poisson(), 0
    if name == "Adam":
        optimizer = torch.optim.Adam(problem.net.parameters())
    else:
        optimizer = torch.optim.LBFGS(
            problem.net.parameters(),
            tolerance_grad=0,
            tolerance_change=0,
            line_search_fn="strong_wolfe",
        )

    def closure():
        nonlocal gradients
        gradients += 1
        optimizer.zero_grad()
        (loss := problem.residuals(problem.net).square().mean()).backward()
        return loss

    start = time.perf_counter()
    while (share := (time.perf_counter() - start) / seconds) < 1:
        if name == "Adam":
            optimizer.param_groups[0]["lr"] = 1e-2 * (1 - share)
        optimizer.step(closure)
    return gradients, problem.error()


if __name__ == "__main__":
    run_parts(argparse.ArgumentParser(description=__doc__), poisson, regression, fit)
