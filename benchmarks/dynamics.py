"""Time CGD, the whole tangent map and ten growth rates on the 256-20-10 MLP, at batch 8."""

import argparse
import json
import statistics
import sys
import time
from pathlib import Path

import torch
from torch import nn

from benchmarks.common import print_hardware
from benchmarks.workloads import WORKLOADS, autograd_hessian, baseline_seconds, best_seconds
from experiments import __main__ as experiments
from o2grad import CGD, Lyapunov, O2Model

WORKLOAD = "usps-mlp-b8"
RATE = 1e-3


def stepper(kind, k=None):
    """A function that times one training step: `plain`, by CGD, or followed by a `Lyapunov`."""
    model, inputs, labels = WORKLOADS[WORKLOAD]()
    criterion = nn.CrossEntropyLoss()
    if kind != "plain":
        model = O2Model(model, criterion)
        criterion = model.criterion
    optimizer = (CGD if kind == "cgd" else torch.optim.SGD)(model.parameters(), lr=RATE)
    options = {"hessian": model.hessian} if kind == "cgd" else {}
    if k:
        Lyapunov(model, optimizer, k=k)

    def step():
        start = time.perf_counter()
        optimizer.zero_grad()
        criterion(model(inputs), labels).backward()
        optimizer.step(**options)
        return time.perf_counter() - start

    return step


def median(step, count):
    return statistics.median(step() for _ in range(count))


def cgd():
    workload = WORKLOADS[WORKLOAD]()
    step = stepper("cgd")
    # The baseline is a best time too.
    seconds = min(median(step, 30) for _ in range(5))
    hessian = autograd_hessian(*workload)
    baseline = baseline_seconds(*workload)[0] + best_seconds(lambda: torch.linalg.eigh(hessian))
    return f"{seconds * 1e3:.1f} ms, autograd and eigh {baseline:.1f} s: {baseline / seconds:.0f}×"


def tangent():
    # Too few steps for the first QR.
    seconds = median(stepper("lyapunov", "all"), 21)
    hessian = autograd_hessian(*WORKLOADS[WORKLOAD]()).double()
    tangents = torch.randn_like(hessian)
    dense = best_seconds(lambda: hessian @ tangents, patience=8)
    return f"{seconds * 1e3:.0f} ms, H @ Y in float64 {dense:.2f} s: {dense / seconds:.0f}×"


def rates():
    steps = stepper("lyapunov", 10), stepper("plain")
    pairs = [[median(step, 50) for step in steps] for _ in range(20)]
    followed, plain = (statistics.median(times) for times in zip(*pairs, strict=True))
    return f"{followed * 1e3:.2f} ms, plain {plain * 1e3:.3f} ms: {followed / plain:.1f} steps"


def figure2a(folder):
    """Runs or resumes the experiment, which takes about half an hour."""
    out = Path("runs/figure2a-usps-seed0")
    if experiments.main(["figure2a", "--data", "usps", "--data-dir", folder, "--out", str(out)]):
        sys.exit(1)
    summary = json.loads((out / "summary.json").read_text())
    sgd, pruned = (summary[name]["step 18000"] for name in ("SGD", "CGD from 2000"))
    print(
        f"Figure 2a at step 18,000: SGD {sgd:.2f} (target: at least .80), "
        f"CGD from 2,000 {sgd - pruned:.2f} below (target: at least .25)"
    )


CASES = {
    "cgd": (cgd, "at least 1,000×"),
    "tangent": (tangent, "at least 40×"),
    "rates": (rates, "at most 15"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=CASES, help="run this case alone")
    parser.add_argument("--figure2a", metavar="DATA_DIR", help="check Figure 2a on USPS instead")
    arguments = parser.parse_args()
    if arguments.figure2a:
        return figure2a(arguments.figure2a)
    only = arguments.only
    print_hardware()
    for name in [only] if only else CASES:
        measure, target = CASES[name]
        print(f"{name:8}{measure()} (target: {target})", flush=True)


if __name__ == "__main__":
    main()
