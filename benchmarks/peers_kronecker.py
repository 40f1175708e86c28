"""Time KFAC and EKFAC beside curvlinops, and `Posterior` beside laplace-torch, and compare results.

It needs the packages in `peers.txt`, which `make bench-peers` installs. Times are from the batches
on, in float32. Gaps are relative to the largest entry, and from float64: in float32, EKFAC's
eigenvectors of nearly equal eigenvalues differ by more than rounding.
"""

import argparse
import copy
import warnings

import torch
from curvlinops import EKFACLinearOperator, KFACLinearOperator
from laplace import Laplace
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.common import interleaved_seconds, run_parts
from benchmarks.workloads import lenet, mlp, workload
from o2grad import O2Model, Posterior


def cnn():
    layers = []
    for fan_in, width in ((3, 16), (16, 32), (32, 64)):
        layers += [nn.Conv2d(fan_in, width, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.AvgPool2d(2), nn.Flatten(), nn.Linear(256, 10))


# Each with the size of its batches.
CASES = {
    "mlp-51k-n2000": (workload(lambda: mlp(256, 128, 128, 10), 2000, 256), 500),
    "mlp-51k-n2000-b64": (workload(lambda: mlp(256, 128, 128, 10), 2000, 256), 64),
    "mlp-670k-n2048": (workload(lambda: mlp(784, 512, 512, 10), 2048, 784), 256),
    "lenet-n512": (workload(lenet, 512, 1, 28, 28), 128),
    "cnn-26k-n256": (workload(cnn, 256, 3, 32, 32), 64),
}
MLPS = [name for name in CASES if name.startswith("mlp")]


def gap(ours, theirs):
    return ((ours - theirs).abs().max() / theirs.abs().max()).item()


def report(title, sides, net, x, y, patience):
    """Print a row for the two functions that `sides` makes, each of which returns some tensors."""
    theirs, ours = (side() for side in sides(copy.deepcopy(net).double(), x.double(), y))
    gaps = "".join(f"{gap(*pair):9.0e}" for pair in zip(ours, theirs, strict=True))
    theirs, ours = interleaved_seconds(*sides(net, x, y), patience=patience)
    print(f"{title:42}{theirs * 1e3:9.0f} ms{ours * 1e3:9.0f} ms{theirs / ours:7.1f}×{gaps}")


def kronecker_sides(size, corrected):
    def sides(net, x, y):
        batches = list(zip(x.split(size), y.split(size), strict=True))
        parameters, model = list(net.parameters()), O2Model(net, nn.CrossEntropyLoss())
        v = torch.linspace(0, 1e4, sum(p.numel() for p in parameters), dtype=x.dtype).sin()

        def theirs():
            operator = (EKFACLinearOperator if corrected else KFACLinearOperator)(
                *(net, nn.CrossEntropyLoss(), parameters, batches),
                check_deterministic=False,
                fisher_type="type-2",
                num_per_example_loss_terms=1,
                num_data=len(x),
            )
            return [operator @ v]

        return theirs, lambda: [model.hessian_over(batches).kronecker(corrected=corrected) @ v]

    return sides


def kronecker(arguments):
    print(f"{'factors and one product':42}{'curvlinops':>12}{'o2grad':>12}{'ratio':>8}{'gap':>9}")
    for name in arguments.workloads or CASES:
        make, size = CASES[name]
        for kind in ("KFAC", "EKFAC"):
            sides = kronecker_sides(size, corrected=kind == "EKFAC")
            report(f"{name}, {kind}", sides, *make(), arguments.patience)


def posterior_sides(size, noise, tests):
    """Fit, and give the evidence and the covariances of some `tests`; a regression has `noise`."""

    def sides(net, x, y):
        targets = nn.functional.one_hot(y).to(x.dtype) if noise else y
        loader = DataLoader(TensorDataset(x, targets), size)
        model = O2Model(net, nn.MSELoss() if noise else nn.CrossEntropyLoss())

        def theirs():
            likelihood = "regression" if noise else "classification"
            laplace = Laplace(net, likelihood, "all", "kron", sigma_noise=noise or 1.0)
            laplace.fit(loader)
            results = [laplace.log_marginal_likelihood()]
            # It holds the Jacobians of all inputs that it gets at once, and is fastest with few.
            pieces = [
                laplace._glm_predictive_distribution(p)[1] for p in x[:tests].split(8) if tests
            ]
            return [*results, torch.cat(pieces)] if tests else results

        def ours():
            fitted = Posterior(model, loader, noise=noise)
            results = [fitted.log_evidence()]
            return [*results, fitted.predict(x[:tests])[1]] if tests else results

        return theirs, ours

    return sides


def posterior(arguments):
    print(f"{'Laplace':42}{'laplace':>12}{'o2grad':>12}{'ratio':>8}{'evidence':>9}{'variance':>9}")
    for name in [name for name in arguments.workloads or MLPS if name in MLPS]:
        make, size = CASES[name]
        for task, noise in (("classes", None), ("noise 0.3", 0.3)):
            for tests in (0, 32):
                title = f"{name}, {task}, {f'+{tests} tests' if tests else 'fit'}"
                report(title, posterior_sides(size, noise, tests), *make(), arguments.patience)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=CASES)
    parser.add_argument("--patience", type=float, default=4, help="seconds to spend on each row")
    warnings.filterwarnings("ignore", module="laplace")
    run_parts(parser, kronecker, posterior)


if __name__ == "__main__":
    main()
