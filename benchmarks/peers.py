"""Time top eigenpairs beside curvlinops, and the exact diagonal beside BackPACK.

It needs the packages in `peers.txt`, which `make bench-peers` installs.
"""

import argparse
import copy
import warnings

import numpy as np
import torch
from backpack import backpack, extend
from backpack.extensions import DiagHessian
from curvlinops import HessianLinearOperator
from scipy.sparse.linalg import eigsh
from threadpoolctl import threadpool_limits
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.common import interleaved_seconds, print_hardware
from benchmarks.resnets import resnet
from benchmarks.spectrum import reader
from benchmarks.workloads import WORKLOADS, best_seconds, workload
from o2grad import O2Model

CASES = WORKLOADS | {"resnet18-b16": workload(lambda: resnet(18).eval(), 16, 3, 32, 32)}
COUNT = 10


def curvlinops_top(net, inputs, labels, tol):
    # SciPy's idle threads would otherwise spin against PyTorch's, and triple the time.
    with sdpa_kernel(SDPBackend.MATH), threadpool_limits({"libscipy_openblas": 1}):
        operator = HessianLinearOperator(
            *(net, nn.CrossEntropyLoss(), list(net.parameters()), [(inputs, labels)]),
            check_deterministic=False,
        )
        start = np.random.default_rng(0).standard_normal(operator.shape[0], np.float32)
        return map(torch.tensor, eigsh(operator.to_scipy(), COUNT, which="LA", tol=tol, v0=start))


def top(name):
    """Both get a tolerance of 1e-5; then o2grad gets the residual that curvlinops reached."""
    case, found = CASES[name](), {}
    read = reader(*case)

    def residual(values, vectors):
        return ((read() @ vectors - vectors * values).norm(dim=0).max() / values.max()).item()

    theirs = best_seconds(lambda: found.update(theirs=list(curvlinops_top(*case, 1e-5))))
    tol = min(max(residual(*found["theirs"]), 1e-6), 1e-5)
    ours = best_seconds(lambda: found.update(ours=read().top(COUNT, tol=tol)))
    gap = (found["theirs"][0].flip(0) - found["ours"][0]).abs().max() / found["ours"][0][0]
    errors = "".join(f"{residual(*found[side]):9.0e}" for side in found)
    print(f"{name:18}{theirs:9.3f} s{ours:9.3f} s{theirs / ours:7.1f}×{errors}{gap:9.0e}")


def diagonal(name):
    net, inputs, labels = CASES[name]()
    extended, criterion = extend(copy.deepcopy(net)), extend(nn.CrossEntropyLoss())

    def backpack_diagonal():
        loss = criterion(extended(inputs), labels)
        with backpack(DiagHessian()):
            loss.backward()
        return torch.cat([p.diag_h.flatten() for p in extended.parameters()])

    try:
        expected = backpack_diagonal()
    except (RuntimeError, AssertionError):
        print(f"{name:18}BackPACK does not support it")
        return
    model = O2Model(net)

    def own_diagonal():
        return model.hessian(nn.functional.cross_entropy(net(inputs), labels)).diagonal()

    theirs, ours = interleaved_seconds(backpack_diagonal, own_diagonal)
    gap = (own_diagonal() - expected).abs().max() / expected.abs().max()
    print(f"{name:18}{theirs * 1e3:9.1f} ms{ours * 1e3:9.1f} ms{theirs / ours:7.1f}×{gap:9.0e}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=["top", "diagonal"], help="run only this one")
    parser.add_argument("--workloads", nargs="+", choices=CASES, default=list(CASES))
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "Full backward hook")
    print_hardware()
    if arguments.part != "diagonal":
        print(
            f"{'top 10':18}{'curvlinops':>11}{'o2grad':>11}{'ratio':>8}{'residuals':>18}{'gap':>9}"
        )
        for name in arguments.workloads:
            top(name)
    if arguments.part != "top":
        print(f"{'diagonal':18}{'BackPACK':>12}{'o2grad':>12}{'ratio':>8}{'gap':>9}")
        for name in arguments.workloads:
            diagonal(name)


if __name__ == "__main__":
    main()
