"""Measure the peak memory of a dense read, each in a fresh process. Needs Linux."""

from torch import nn

from benchmarks.common import ALL, chosen_workloads, in_fresh_process, status
from o2grad import O2Model

MB = 1e6


def measure(name):
    """The result's bytes, and how far the resident set rose above its size before the read."""
    net, inputs, labels = ALL[name]()
    model = O2Model(net, nn.CrossEntropyLoss())
    model.criterion(model(inputs), labels).backward()
    before = status("VmRSS")
    return model.get_hessian().nbytes, status("VmHWM") - before


def main():
    names = chosen_workloads(__doc__)
    print(f"{'workload':20}{'result':>11}{'peak':>11}{'allowed':>11}")
    for name in names:
        result, peak = in_fresh_process(measure, name)
        sizes = (result, peak, 1.25 * result + 200 * MB)
        print(f"{name:20}" + "".join(f"{size / MB:8.0f} MB" for size in sizes), flush=True)


if __name__ == "__main__":
    main()
