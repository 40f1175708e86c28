"""Time the dense Hessian over USPS on single-threaded ranks. Start it with torchrun.

Rank 0 first reads the whole set alone, and then all ranks share it.
"""

import argparse
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from benchmarks.common import print_hardware
from benchmarks.spectrum import usps
from benchmarks.workloads import WORKLOADS
from o2grad import O2Model

BATCH = 512


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--usps", type=Path, help=usps.__doc__)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    model = O2Model(WORKLOADS["usps-mlp-b8"]()[0], nn.CrossEntropyLoss())
    model.disable_progressbar()
    x, y = usps(arguments.usps)

    def read(rows, group):
        batches = list(zip(x[rows].split(BATCH), y[rows].split(BATCH), strict=True))
        return model.hessian_over(batches, group=group).to_dense()

    def seconds(job):
        dist.barrier()
        start = time.perf_counter()
        job()
        return time.perf_counter() - start

    matrix = torch.zeros(5350, 5350)
    jobs = (
        lambda: rank or read(slice(None), None),
        lambda: read(slice(rank, None, size), dist.group.WORLD),
        lambda: dist.all_reduce(matrix),
    )
    alone, shared, summing = map(min, zip(*(map(seconds, jobs) for _ in range(4)), strict=True))
    found = jobs[1]()
    if rank == 0:
        print_hardware()
        expected = read(slice(None), None)
        error = (found - expected).abs().max() / expected.abs().max()
        print(f"1 rank {alone:.2f} s, {size} ranks {shared:.2f} s: {alone / shared:.2f}×")
        print(f"summing the result takes {summing:.2f} s of that; error {error:.0e}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
