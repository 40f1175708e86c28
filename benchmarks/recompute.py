"""Measure what `recompute` saves and costs, beside the plain model and `torch.utils.checkpoint`.

Each peak is the rise of the resident set during one step, in a fresh process. Needs Linux.
"""

import argparse
import ctypes
import math
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from benchmarks.common import in_fresh_process, interleaved_seconds, print_hardware, status
from benchmarks.memory import MB
from benchmarks.resnets import resnet
from o2grad import recompute

VARIANTS = ("plain", "checkpoint", "recompute")
M_MMAP_THRESHOLD = -3


class Reader(nn.Module):
    """An LSTM with a prediction from each of its last `steps` outputs."""

    def __init__(self, steps):
        super().__init__()
        self.steps = steps
        self.lstm, self.head = nn.LSTM(64, 256), nn.Linear(256, 10)

    def forward(self, x):
        return self.head(self.lstm(x)[0][-self.steps :]).flatten(0, 1)

    def checkpointed(self, x):
        """The loop that a user of `checkpoint` has to write."""
        state, outputs = None, []
        for part in x.split(math.isqrt(len(x))):
            output, state = checkpoint(self.lstm, part, state, use_reentrant=False)
            outputs.append(output)
        return self.head(torch.cat(outputs)[-self.steps :]).flatten(0, 1)


def train(net, run, x, labels):
    F.cross_entropy(run(x), labels).backward()


def hessian_product(net, run, x, labels):
    parameters = list(net.parameters())
    gradient = torch.autograd.grad(F.cross_entropy(run(x), labels), parameters, create_graph=True)
    torch.autograd.grad(gradient, parameters, [p.detach() for p in parameters])


def images(depth):
    return resnet(depth), torch.randn(16, 3, 224, 224), torch.randint(1000, (16,)), train


def sequences(steps):
    return Reader(steps), torch.randn(1000, 64, 64), torch.randint(10, (64 * steps,)), train


def deep_mlp():
    net = nn.Sequential(*(nn.Sequential(nn.Linear(128, 128), nn.Tanh()) for _ in range(64)))
    return net, torch.randn(2048, 128), torch.randint(128, (2048,)), hessian_product


WORKLOADS = {
    "resnet50": partial(images, 50),
    "resnet152": partial(images, 152),
    "lstm": partial(sequences, 1),
    "lstm_every_step": partial(sequences, 1000),
    "hessian_product": deep_mlp,
}


def prepare(name, variants):
    """A function for each variant's step, and one for the plain forward pass."""
    torch.manual_seed(0)
    net, x, labels, step = WORKLOADS[name]()
    for parameter in net.parameters():
        parameter.grad = torch.zeros_like(parameter)

    def runner(variant):
        if variant == "plain":
            return net
        if variant == "recompute":
            return recompute(net, x)
        if isinstance(net, Reader):
            return net.checkpointed
        segments = round(math.sqrt(len(net)))
        return partial(checkpoint_sequential, net, segments, use_reentrant=False)

    steps = {variant: partial(step, net, runner(variant), x, labels) for variant in variants}
    return steps, partial(net, x)


def peak(name, variant):
    # Or glibc keeps freed tensors, and the second step would seem to need nothing.
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, 2**16)
    step = prepare(name, [variant])[0][variant]
    step()
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    step()
    return status("VmHWM") - before


def seconds(name, rounds):
    steps, forward = prepare(name, VARIANTS)
    times = interleaved_seconds(*steps.values(), forward, runs=rounds, patience=math.inf)
    return dict(zip([*steps, "forward"], times, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {', '.join(WORKLOADS)}")
    parser.add_argument("--only", choices=["memory", "time"])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in WORKLOADS]:
        parser.error(f"unknown workload {unknown[0]!r}; see --help for the names")
    print_hardware()
    for name in options.names or WORKLOADS:
        if options.only != "time":
            for variant in VARIANTS:
                size = in_fresh_process(peak, name, variant)
                print(f"{name:16}{variant:12}{size / MB:8.0f} MB", flush=True)
        if options.only != "memory":
            for label, best in in_fresh_process(seconds, name, options.rounds).items():
                print(f"{name:16}{label:12}{best:8.2f} s", flush=True)


if __name__ == "__main__":
    main()
