"""Time the exact spectrum beside a dense eigh, and see how it grows."""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.common import in_fresh_process, interleaved_seconds, run_parts, status
from benchmarks.workloads import (
    WORKLOADS,
    autograd_hessian,
    baseline_seconds,
    best_seconds,
    mlp,
    workload,
)
from o2grad import O2Model

USPS_SIZE = 7291
# (inputs, width, batch) of an MLP with ten classes.
GROWTH = [(256, 20, 8), (256, 20, 80), (256, 200, 8), (784, 128, 8)]


def reader(net, inputs, labels):
    """A function that goes from the input to the lazy Hessian."""
    model = O2Model(net, nn.CrossEntropyLoss())

    return lambda: model.hessian(model.criterion(model(inputs), labels))


def headline(_):
    case = WORKLOADS["usps-mlp-b8"]()
    read, (dense, setting) = reader(*case), baseline_seconds(*case)
    matrix = autograd_hessian(*case, *setting)
    baseline = dense + best_seconds(lambda: torch.linalg.eigh(matrix))
    model = O2Model(case[0], nn.CrossEntropyLoss())
    print(f"usps-mlp-b8: autograd and eigh {baseline:.1f} s")
    for name, job in {
        "eigh().vectors": lambda: read().eigh().vectors,
        "get_hessian_eigs_from_input": lambda: model.get_hessian_eigs_from_input(*case[1:]),
    }.items():
        seconds = best_seconds(job, runs=200)
        print(f"  {name:30}{seconds * 1e3:7.1f} ms{baseline / seconds:7.0f}×", flush=True)


def dense(arguments):
    heads = f"{'dense eigh':>12}{'eigh()':>11}{'ratio':>8}{'error':>8}"
    print(f"{'workload':18}{'P':>6}{'core':>6}{heads}")
    for name in arguments.workloads or WORKLOADS:
        read = reader(*WORKLOADS[name]())
        if (size := read().shape[0]) < 7000:
            _beside_dense(name, size, read)


def _beside_dense(name, size, read):
    found = {}
    jobs = (
        lambda: found.update(dense=torch.linalg.eigh(read().to_dense())[0]),
        lambda: (s := read().eigh(), s.vectors, found.update(values=s.values, nullity=s.nullity)),
    )
    before, after = interleaved_seconds(*jobs, patience=20)
    values = torch.cat([found["values"], torch.zeros(found["nullity"])]).sort().values
    error = (values - found["dense"]).abs().max() / values.abs().max()
    times = f"{before:10.2f} s{after:9.3f} s{before / after:7.1f}×"
    print(f"{name:18}{size:6}{read()._exact.rank:6}{times}{error:8.0e}", flush=True)


def _all_eigenvalues(inputs, width, batch):
    read = reader(*workload(lambda: mlp(inputs, width, 10), batch, inputs)())
    before = status("VmRSS")
    seconds = best_seconds(lambda: read().eigvalsh())
    return read().shape[0], read()._exact.rank, seconds, status("VmHWM"), status("VmHWM") - before


def growth(_):
    print(f"{'MLP':12}{'batch':>6}{'P':>8}{'core':>6}{'eigvalsh':>11}{'process':>11}{'read':>11}")
    for inputs, width, batch in GROWTH:
        size, rank, seconds, *peaks = in_fresh_process(_all_eigenvalues, inputs, width, batch)
        shape = f"{f'{inputs}-{width}-10':12}{batch:6}{size:8}{rank:6}{seconds * 1e3:8.0f} ms"
        print(shape + "".join(f"{peak / 1e6:8.0f} MB" for peak in peaks), flush=True)


def usps(path):
    """The training set from an .npz with x_train and y_train; without one, noise of its size."""
    if path is None:
        return workload(lambda: None, USPS_SIZE, 256)()[1:]
    with np.load(path) as data:
        x, y = torch.tensor(data["x_train"]).flatten(1).float(), torch.tensor(data["y_train"])
    return (x - x.mean()) / x.std(), y.long()


def dataset(arguments):
    net, (x, y) = WORKLOADS["usps-mlp-b8"]()[0], usps(arguments.usps)
    baseline, setting = baseline_seconds(net, x, y, [("reverse", 32), ("reverse", 128)])
    print(f"all of USPS: autograd {baseline:.1f} s")
    expected, model = autograd_hessian(net, x, y, *setting), O2Model(net, nn.CrossEntropyLoss())
    model.disable_progressbar()
    for size in (64, 256, 1024):
        loader = DataLoader(TensorDataset(x, y), size, shuffle=True)
        start = time.perf_counter()
        found = model.hessian_over(loader).to_dense()
        seconds = time.perf_counter() - start
        error = (found - expected).abs().max() / expected.abs().max()
        print(f"  batches of {size:<6}{seconds:6.2f} s{baseline / seconds:6.1f}×{error:8.0e}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, help="those for `dense`")
    parser.add_argument("--usps", type=Path, help=usps.__doc__)
    run_parts(parser, headline, dense, growth, dataset)


if __name__ == "__main__":
    main()
