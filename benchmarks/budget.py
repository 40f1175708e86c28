"""Measure real peaks under a memory budget, each in a fresh process. Needs Linux."""

import argparse
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

from benchmarks.common import in_fresh_process, run_parts, status
from benchmarks.workloads import WORKLOADS, lenet, mlp, small_cnn, workload
from o2grad import O2Model
from o2grad.memory.meter import Meter
from o2grad.memory.sizes import parse_bytes

CASES = WORKLOADS | {
    "lenet-b256": workload(lenet, 256, 1, 28, 28),
    "usps-cnn-b2048": workload(small_cnn, 2048, 1, 16, 16),
}
RUNS = [
    ("lenet-b256", {}),
    ("lenet-b256", {"memory_budget": "256MB"}),
    ("usps-cnn-b2048", {}),
    ("usps-cnn-b2048", {"memory_budget": "128MB"}),
    ("usps-cnn-b2048", {"memory_budget": "64MB"}),
    ("transformer-b16", {}),
    ("transformer-b16", {"memopt": True}),
]


def warm_up(net, inputs, labels):
    """Load the kernels' code, which is part of the process but not of a read."""
    model = O2Model(net, nn.CrossEntropyLoss(), memopt=True)
    model.hessian(model.criterion(model(inputs[:2]), labels[:2])).explain()


def peak_of(read):
    """Its result; how far it raised the resident set, less the code it loaded; its seconds."""
    before, start = status("VmRSS") - status("RssFile"), time.perf_counter()
    Path("/proc/self/clear_refs").write_text("5")
    result = read()
    return result, status("VmHWM") - status("RssFile") - before, time.perf_counter() - start


def from_input(name, options):
    net, inputs, labels = CASES[name]()
    warm_up(net, inputs, labels)
    model = O2Model(net, nn.CrossEntropyLoss(), **options)
    result, peak, seconds = peak_of(lambda: model.get_hessian_from_input(inputs, labels))
    return peak - result.nbytes, seconds


def after_backward(name, options):
    net, inputs, labels = CASES[name]()
    warm_up(net, inputs, labels)
    model = O2Model(net, nn.CrossEntropyLoss(), **options)
    model.criterion(model(inputs), labels).backward()
    result, resident, _ = peak_of(model.get_hessian)
    hessian = model.hessian()
    with Meter() as meter:
        model.hessian().to_dense(out=result)
    predicted = parse_bytes(hessian.explain().rpartition(": ")[2], "peak")
    return predicted, meter.peak, resident - result.nbytes


def to_file(folder):
    net, inputs, labels = workload(lambda: mlp(784, 40, 10), 32, 784)()
    model = O2Model(net, nn.CrossEntropyLoss())
    model.criterion(model(inputs), labels).backward()
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        start = time.perf_counter()
        matrix = model.get_hessian(as_file=Path(scratch) / "hessian.npy")
        peak, seconds = status("VmHWM"), time.perf_counter() - start
        rows = torch.arange(0, len(matrix), 997)
        expected = model.hessian() @ nn.functional.one_hot(rows, len(matrix)).T
        error = (matrix[rows] - expected.T).abs().max() / expected.abs().max()
        return matrix.nbytes, peak, seconds, error.item()


def budgets(_):
    print(f"{'from the input':18}{'setting':26}{'peak':>11}{'time':>9}")
    for name, options in RUNS:
        peak, seconds = in_fresh_process(from_input, name, options)
        print(f"{name:18}{_text(options):26}{peak / 1e6:8.0f} MB{seconds:7.1f} s", flush=True)


def forecasts(_):
    print(f"{'after backward':18}{'explain()':>11}{'tensors':>11}{'resident':>11}")
    for name in [*WORKLOADS, "usps-cnn-b2048"]:
        sizes = in_fresh_process(after_backward, name, {"memory_budget": "500MB"})
        print(f"{name:18}" + "".join(f"{size / 1e6:8.0f} MB" for size in sizes), flush=True)


def file(arguments):
    size, peak, seconds, error = in_fresh_process(to_file, arguments.folder)
    print(f"{size / 1e9:.2f} GB to a file in {seconds:.0f} s, error {error:.0e}")
    print(f"  the whole process peaks at {peak / 1e6:.0f} MB")


def _text(options):
    return ", ".join(f"{name}={value}" for name, value in options.items()) or "none"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--folder", help="where to put the 4 GB file; by default, the temporary one"
    )
    run_parts(parser, budgets, forecasts, file)


if __name__ == "__main__":
    main()
