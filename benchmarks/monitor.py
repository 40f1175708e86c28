"""Time a training step with a `Monitor` against a plain one, and check its sharpness."""

import argparse
import copy
import time

import torch
import torch.nn.functional as F

from benchmarks import real_size
from benchmarks.common import ALL, print_hardware
from o2grad import Monitor, O2Model

MODELS = real_size.MODELS | ALL
# A model, its learning rate, and the steps. Each is gradient descent on the model's one batch.
RUNS = {"usps-mlp-b1024": (0.1, 96), "mlp-200k-b5000": (0.5, 48), "resnet20-silu-b16": (0.05, 24)}


def compare(name, lr, steps):
    net, x, y = MODELS[name]()
    model = O2Model(copy.deepcopy(net), F.cross_entropy)
    model.disable_progressbar()
    pairs = (net, F.cross_entropy), (model, model.criterion)
    runs = [(each, loss, torch.optim.SGD(each.parameters(), lr)) for each, loss in pairs]
    monitor, seconds, errors = Monitor(model, runs[1][2]), [0, 0], []
    for step in range(steps + 1):
        for index, (each, criterion, optimizer) in enumerate(runs):
            start = time.perf_counter()
            optimizer.zero_grad()
            criterion(each(x), y).backward()
            optimizer.step()
            seconds[index] += (time.perf_counter() - start) * bool(step)  # The first starts cold.
        if step % 16 == 7 or step == steps - 1:  # Just before a search, when the guard is oldest.
            exact = model.hessian().top(1, tol=1e-3)[0].item()
            errors.append(abs(monitor.history[-1]["sharpness"] / exact - 1))
    first, last = (monitor.history[index]["sharpness"] for index in (0, -1))
    print(
        f"{name}: {seconds[1] / seconds[0]:.1f} plain steps of {1e3 * seconds[0] / steps:.1f} ms, "
        f"error {max(errors):.0e}, sharpness from {first:.2f} to {last:.2f}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=RUNS, help="run only this one")
    chosen = parser.parse_args().model
    print_hardware()
    for name in [chosen] if chosen else RUNS:
        compare(name, *RUNS[name])
