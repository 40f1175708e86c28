"""Time CGD, the whole tangent map, ten growth rates and `TangentMap` on an MLP, at batch 8."""

import argparse
import json
import statistics
import sys
import time
from pathlib import Path

import torch
from torch import nn

from benchmarks.common import in_fresh_process, print_hardware, status
from benchmarks.workloads import WORKLOADS, autograd_hessian, baseline_seconds, best_seconds, mlp
from experiments import __main__ as experiments
from o2grad import CGD, Lyapunov, O2Model, TangentMap

WORKLOAD = "usps-mlp-b8"
RATE = 1e-3
STEPS = 1000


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


def training_run(hidden=20):
    """A 256-`hidden`-10 MLP, its SGD, and step `t` on 8 noisy copies of ten random patterns."""
    torch.manual_seed(0)
    model = O2Model(mlp(256, hidden, 10), nn.CrossEntropyLoss())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    labels = torch.randint(10, (STEPS, 8))
    inputs = 0.15 * torch.randn(10, 256)[labels] + 0.5 * torch.randn(STEPS, 8, 256)

    def step(t):
        optimizer.zero_grad()
        model.criterion(model(inputs[t]), labels[t]).backward()
        optimizer.step()

    return model, optimizer, step


def top_three(hidden=20):
    """The top exponents by `TangentMap`, the seconds with the run, and the process's peak."""
    run, start = training_run(hidden), time.perf_counter()
    exponents = TangentMap(*run, STEPS).exponents(3)
    return exponents.tolist(), time.perf_counter() - start, status("VmHWM")


def top():
    """Takes several minutes and 4 GB, nearly all for `k="all"`."""
    ours, seconds, _ = top_three()
    (model, optimizer, step), start = training_run(), time.perf_counter()
    with Lyapunov(model, optimizer, k="all", every=STEPS + 1) as run:
        for t in range(STEPS):
            step(t)
    expected = run.exponents()[:3]
    whole = time.perf_counter() - start
    error = (expected.new_tensor(ours) / expected - 1).abs().max()
    return f'{seconds:.1f} s, k="all" {whole:.0f} s: {whole / seconds:.0f}×, off by {error:.1e}'


def large():
    _, seconds, peak = in_fresh_process(top_three, 380)
    return f"101,470 parameters in {seconds:.0f} s, the process peaks at {peak / 1e6:.0f} MB"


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
    "top": (top, "at least 5×, within 1e-2"),
    "large": (large, "under 1,000 MB"),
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
