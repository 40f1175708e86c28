"""Time dense reads beside the autograd baseline on a card, and the Triton kernel beside cuBLAS."""

import argparse

import torch
from torch import nn

from benchmarks.workloads import (
    SETTINGS,
    WORKLOADS,
    BatchNormResNet,
    Transformer,
    autograd_hessian,
    best_seconds,
    mlp,
    small_cnn,
    workload,
)
from o2grad import O2Model
from o2grad.linalg import fused
from o2grad.state.modes import full_precision

CASES = WORKLOADS | {
    "mnist-mlp-w64-b512": workload(lambda: mlp(784, 64, 10), 512, 784),
    "deep-tanh-w64-b512": workload(lambda: mlp(*[64] * 7, 10, activation=nn.Tanh), 512, 64),
    "usps-cnn-c16-b256": workload(lambda: small_cnn(16), 256, 1, 16, 16),
    "bn-resnet-w16-b64": workload(lambda: BatchNormResNet(16), 64, 3, 16, 16),
    "transformer-w32-b64": workload(lambda: Transformer(32), 64, 16, tokens=True),
}
# Channels, inputs and samples of a block.
BLOCKS = [(20, 256, 8), (20, 256, 128), (20, 784, 32), (32, 784, 512)]


def seconds(job, device):
    wait = torch.get_device_module(device).synchronize
    return best_seconds(lambda: (job(), wait(device)))


def reads(name, device):
    case = net, inputs, labels = [part.to(device) for part in CASES[name]()]
    model = O2Model(net, nn.CrossEntropyLoss())

    def read():
        model.criterion(model(inputs), labels).backward()
        return model.get_hessian()

    times = {}
    with full_precision(device):
        for setting in [*SETTINGS, ("reverse", 2048)]:
            try:
                times[setting] = seconds(lambda s=setting: autograd_hessian(*case, *s), device)
            except torch.OutOfMemoryError:
                continue
        expected = autograd_hessian(*case, *(best := min(times, key=times.get)))
    own, error = seconds(read, device), read().sub_(expected).abs_().max() / expected.abs_().max()
    figures = f"{times[best] * 1e3:9.1f} ms{own * 1e3:9.1f} ms{times[best] / own:7.1f}×{error:9.0e}"
    print(f"{name:22}{len(expected):7}{figures}", flush=True)


def kernels(device):
    from o2grad.linalg.triton_squares import write_squares

    print(f"{'block':18}{'dtype':15}{'cuBLAS':>12}{'Triton':>12}{'chosen':>8}")
    for dtype in (torch.float32, torch.float64):
        for sizes in BLOCKS:
            operands = fused.problem(*sizes, device, dtype)
            times = [
                fused.seconds(kernel, *operands) for kernel in (fused.by_products, write_squares)
            ]
            chosen = fused.kernel_for(operands[0]) is not None
            figures = "".join(f"{time * 1e3:9.2f} ms" for time in times)
            print(f"{sizes!s:18}{dtype!s:15}{figures}{chosen!s:>8}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--workloads", nargs="+", choices=CASES, default=list(CASES))
    arguments = parser.parse_args()
    device = arguments.device
    if device.type == "cuda":
        if not torch.cuda.is_available():
            parser.error("PyTorch sees no CUDA device; `make bench` measures the CPU")
        print(f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}")
    print(f"{'workload':22}{'P':>7}{'autograd':>12}{'o2grad':>12}{'ratio':>8}{'error':>9}")
    for name in arguments.workloads:
        reads(name, device)
    if device.type == "cuda":
        kernels(device)


if __name__ == "__main__":
    main()
