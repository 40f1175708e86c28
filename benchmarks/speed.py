"""Time forward, backward and get_hessian() beside the tuned autograd baseline."""

import statistics

from torch import nn

from benchmarks.common import ALL, chosen_workloads
from benchmarks.workloads import WORKLOADS, autograd_hessian, baseline_seconds, best_seconds
from o2grad import O2Model

PLAIN = [name for name in WORKLOADS if not name.startswith(("bn-", "transformer"))]


def measure(name):
    """``(P, baseline seconds, o2grad seconds, the same on fresh pages, relative difference)``"""
    net, inputs, labels = ALL[name]()
    model = O2Model(net, nn.CrossEntropyLoss())

    def read():
        model.criterion(model(inputs), labels).backward()
        return model.get_hessian()

    baseline, setting = baseline_seconds(net, inputs, labels)
    seconds = best_seconds(read)
    fresh = best_seconds(lambda: (model.clear_cache(), read()))
    expected = autograd_hessian(net, inputs, labels, *setting)
    error = read().sub_(expected).abs_().max() / expected.abs_().max()
    return len(expected), baseline, seconds, fresh, error.item()


def main():
    names = chosen_workloads(__doc__)
    heads = f"{'autograd':>12}{'o2grad':>12}{'ratio':>8}{'fresh':>8}{'error':>9}"
    print(f"{'workload':20}{'P':>7}{heads}")
    ratios = {}
    for name in names:
        size, baseline, seconds, fresh, error = measure(name)
        ratios[name] = baseline / seconds
        times = f"{baseline * 1e3:9.0f} ms{seconds * 1e3:9.1f} ms"
        gains = f"{ratios[name]:7.1f}×{baseline / fresh:7.1f}×"
        print(f"{name:20}{size:7}{times}{gains}{error:9.0e}", flush=True)
    if set(PLAIN) <= set(ratios):
        mean = statistics.geometric_mean(ratios[name] for name in PLAIN)
        print(f"geometric mean of the MLP, CNN and LeNet workloads: {mean:.1f}×")


if __name__ == "__main__":
    main()
