"""Time a training step whose Hessian is not read, wrapped and unwrapped, in alternation."""

import copy
import statistics
import time

import torch
from torch import nn

from benchmarks.common import ALL, chosen_workloads
from o2grad import O2Model

STEPS = 300


def stepper(model, criterion, inputs, labels):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step():
        start = time.perf_counter()
        optimizer.zero_grad()
        criterion(model(inputs), labels).backward()
        optimizer.step()
        return time.perf_counter() - start

    return step


def measure(name):
    """The median seconds of a plain step and of a wrapped one."""
    net, inputs, labels = ALL[name]()
    model = O2Model(copy.deepcopy(net), nn.CrossEntropyLoss())
    plain = stepper(net, nn.CrossEntropyLoss(), inputs, labels)
    wrapped = stepper(model, model.criterion, inputs, labels)
    pairs = [(plain(), wrapped()) for _ in range(STEPS)]
    return [statistics.median(times) for times in zip(*pairs, strict=True)]


def main():
    names = chosen_workloads(__doc__)
    print(f"{'workload':20}{'plain':>11}{'wrapped':>11}{'allowed':>11}")
    for name in names:
        plain, wrapped = measure(name)
        times = (plain, wrapped, 1.3 * plain + 1e-3)
        print(f"{name:20}" + "".join(f"{seconds * 1e3:8.2f} ms" for seconds in times), flush=True)


if __name__ == "__main__":
    main()
