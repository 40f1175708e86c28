"""Time forward, backward and get_hessian() beside the tuned autograd baseline."""

import statistics

from torch import nn

from benchmarks.common import ALL, chosen_workloads
from benchmarks.workloads import WORKLOADS, autograd_hessian, baseline_seconds, best_seconds
from o2grad import O2Model

PLAIN = [name for name in WORKLOADS if not name.startswith(("bn-", "transformer"))]


def measure(name):
    """``(P, baseline seconds, o2grad seconds, relative difference)``"""
    net, inputs, labels = ALL[name]()
    model = O2Model(net, nn.CrossEntropyLoss())

    def read():
        model.criterion(model(inputs), labels).backward()
        return model.get_hessian()

    baseline, setting = baseline_seconds(net, inputs, labels)
    seconds = best_seconds(read)
    expected = autograd_hessian(net, inputs, labels, *setting)
    error = read().sub_(expected).abs_().max() / expected.abs_().max()
    return len(expected), baseline, seconds, error.item()


def main():
    names = chosen_workloads(__doc__)
    print(f"{'workload':20}{'P':>7}{'autograd':>12}{'o2grad':>12}{'ratio':>8}{'error':>9}")
    ratios = {}
    for name in names:
        size, baseline, seconds, error = measure(name)
        ratios[name] = baseline / seconds
        times = f"{baseline * 1e3:9.0f} ms{seconds * 1e3:9.1f} ms"
        print(f"{name:20}{size:7}{times}{ratios[name]:7.1f}×{error:9.0e}", flush=True)
    if set(PLAIN) <= set(ratios):
        mean = statistics.geometric_mean(ratios[name] for name in PLAIN)
        print(f"geometric mean of the MLP, CNN and LeNet workloads: {mean:.1f}×")


if __name__ == "__main__":
    main()
