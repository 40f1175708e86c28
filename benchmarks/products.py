"""Time products and top eigenpairs at real size, beside plain PyTorch and ARPACK."""

import argparse
import time

import torch
import torch.nn.functional as F

from benchmarks import real_size
from benchmarks.common import interleaved_seconds, run_parts
from benchmarks.workloads import WORKLOADS
from o2grad import O2Model

MODELS = real_size.MODELS | WORKLOADS
FOR_TOP = ["usps-mlp-b8", "usps-cnn-b64", "mlp-200k-b5000", "resnet20-b16"]


def hessian(net, x, y):
    model = O2Model(net, F.cross_entropy)
    model.criterion(model(x), y).backward()
    return model.hessian()


def timed(job):
    start = time.perf_counter()
    result = job()
    return result, time.perf_counter() - start


def difference(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


def compare(name, ours, theirs):
    error = difference(ours(), theirs())
    mine, other = interleaved_seconds(ours, theirs, patience=6)
    print(f"{name:20}{1e3 * other:10.1f} ms{1e3 * mine:8.1f} ms{other / mine:7.2f}×{error:12.0e}")


def product(arguments):
    """One product, against a second backward through a kept graph."""
    print(f"\n{'one product':20}{'autograd':>13}{'o2grad':>11}{'ratio':>8}{'difference':>12}")
    for name in arguments.names or real_size.MODELS:
        problem = MODELS[name]()
        h, times = hessian(*problem), real_size.product(*problem)
        v = torch.randn(h.shape[0])
        compare(name, lambda h=h, v=v: h @ v, lambda times=times, v=v: times(v))


def dataset(arguments):
    """One product over 8 batches of 32, against a loop of double backwards."""
    print(f"\n{'8 batches of 32':20}{'plain loop':>13}{'o2grad':>11}{'ratio':>8}{'difference':>12}")
    torch.manual_seed(0)
    net = real_size.resnet([16, 32, 64], 1)
    batches = [(torch.randn(32, 3, 32, 32), torch.randint(10, (32,))) for _ in range(8)]
    v = torch.randn(sum(parameter.numel() for parameter in net.parameters()))

    def loop():
        return sum(real_size.product(net, x, y)(v) for x, y in batches) / len(batches)

    for name, options in {"tapes kept": {}, "memopt, none kept": {"memopt": True}}.items():
        h = O2Model(net, F.cross_entropy, **options).hessian_over(batches)
        compare(name, lambda h=h: h @ v, loop)


def residual(h, values, vectors):
    """The largest residual, relative to the largest of the `values`."""
    return ((h @ vectors - vectors * values).norm(dim=0).max() / values.abs().max()).item()


def top(arguments):
    """``top(3)`` with its tape, against ARPACK with its graph, at the same tolerance."""
    print(
        f"\n{'top(3)':20}{'ARPACK':>10}{'residual':>10}{'o2grad':>10}{'residual':>10}{'ratio':>8}"
    )
    real_size.top(*MODELS["usps-mlp-b8"](), 1, 0.1)  # The first call imports for a while.
    for name in arguments.names or FOR_TOP:
        problem = MODELS[name]()
        h = hessian(*problem)
        jobs = (
            lambda problem=problem: hessian(*problem).top(3, tol=arguments.tol),
            lambda problem=problem: real_size.top(*problem, 3, arguments.tol),
        )
        (ours, mine), (theirs, other) = map(timed, jobs)
        if mine < 1:
            mine, other = interleaved_seconds(*jobs, patience=2)
        print(
            f"{name:20}{other:8.3f} s{residual(h, *theirs):10.0e}"
            f"{mine:8.3f} s{residual(h, *ours):10.0e}{other / mine:7.2f}×"
        )


def warm(arguments):
    """``top(3)`` one step of SGD later, from the earlier vectors and from none."""
    print(f"\n{'one step later':20}{'cold':>10}{'warm':>10}{'ratio':>8}{'not exhaustive':>24}")
    for name in arguments.names or FOR_TOP:
        net, x, y = MODELS[name]()
        _, start = hessian(net, x, y).top(3, tol=arguments.tol)
        torch.optim.SGD(net.parameters(), arguments.lr).step()
        h = hessian(net, x, y)
        jobs = [
            lambda h=h, options=options: h.top(3, tol=arguments.tol, **options)
            for options in ({}, {"start": start}, {"start": start, "exhaustive": False})
        ]
        cold, full, quick = interleaved_seconds(*jobs, patience=2)
        print(
            f"{name:20}{cold:8.3f} s{full:8.3f} s{cold / full:7.2f}×"
            f"{quick:14.3f} s{cold / quick:7.2f}×"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {', '.join(MODELS)}")
    parser.add_argument("--tol", type=float, default=1e-5, help="the tolerance of top")
    parser.add_argument("--lr", type=float, default=0.01, help="the size of the step")
    run_parts(parser, product, dataset, top, warm)
