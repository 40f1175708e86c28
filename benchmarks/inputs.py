"""Dense reads by computed weights and by inputs, and the cost of a preconditioner."""

import argparse
import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.func import grad, vjp, vmap
from torch.nn.utils import prune

from benchmarks.common import interleaved_seconds, run_parts
from benchmarks.workloads import WORKLOADS, mlp, workload
from o2grad import O2Model


def reader(net, inputs, labels):
    """What takes the Hessian of a watched backward."""
    model = O2Model(net, F.cross_entropy)
    model.criterion(model(inputs), labels).backward()
    return model.hessian


def pruned(_):
    print(f"{'dense read':16} {'plain':>9} {'pruned':>9} {'ratio':>6}")
    for name in ("usps-mlp-b8", "usps-mlp-b128", "deep-tanh-b64", "usps-cnn-b8", "lenet-b16"):
        net, *batch = WORKLOADS[name]()
        sparse = copy.deepcopy(net)
        for layer in sparse:
            if isinstance(layer, nn.Linear | nn.Conv2d):
                prune.l1_unstructured(layer, "weight", 0.5)
        readers = [reader(each, *batch) for each in (net, sparse)]
        reads = (lambda read=read: read().to_dense() for read in readers)
        plain, masked = interleaved_seconds(*reads, patience=2)
        print(f"{name:16} {1e3 * plain:6.0f} ms {1e3 * masked:6.0f} ms {masked / plain:5.2f}×")


def preconditioned(_):
    print(f"{'product':16} {'plain':>9} {'scaled':>9} {'ratio':>6}")
    wide = {"wide-mlp-b128": workload(lambda: mlp(784, 512, 512, 10), 128, 784)}
    for name in ("usps-mlp-b128", "lenet-b16", "transformer-b16", *wide):
        hessian = reader(*(WORKLOADS | wide)[name]())()
        v = torch.rand(hessian.shape[0]) + 0.1
        products = (lambda h=h, v=v: h @ v for h in (hessian, hessian.preconditioned(v)))
        plain, scaled = interleaved_seconds(*products, patience=1)
        print(f"{name:16} {1e3 * plain:6.2f} ms {1e3 * scaled:6.2f} ms {scaled / plain:5.2f}×")


def by_inputs(_):
    print(f"{'by inputs':16} {'o2grad':>9} {'all rows':>16} {'per sample':>16}")
    latent = {
        "latent-mlp-b256": workload(lambda: mlp(8, 64, 64, 10, activation=nn.Tanh), 256, 8),
        "wide-latent-b64": workload(lambda: mlp(64, 512, 512, 10, activation=nn.SiLU), 64, 64),
    }
    for name in ("usps-mlp-b8", "deep-tanh-b64", *latent, "usps-cnn-b8", "bn-resnet-b16"):
        net, inputs, labels = (WORKLOADS | latent)[name]()
        jobs = input_reads(net.requires_grad_(False), inputs, labels)
        own, *others = interleaved_seconds(*jobs[: 2 if "bn" in name else 3], patience=2)
        cells = " ".join(f"{1e3 * other:6.0f} ms {other / own:5.1f}×" for other in others)
        print(f"{name:16} {1e3 * own:6.0f} ms {cells}")


def input_reads(net, inputs, labels):
    """o2grad; a vmapped product for each row; and one for each entry of independent samples."""
    model, count = O2Model(net), len(inputs)

    def own():
        x = inputs.clone().requires_grad_()
        return model.hessian(F.cross_entropy(model(x), labels), by={"x": x}).to_dense()

    def products(seeds):
        pull_back = vjp(grad(lambda x: F.cross_entropy(net(x), labels)), inputs)[1]
        return vmap(pull_back, chunk_size=128)(seeds)[0]

    def all_rows():
        return products(torch.eye(inputs.numel()).view(-1, *inputs.shape))

    def per_sample():
        units = torch.eye(inputs[0].numel()).view(-1, 1, *inputs.shape[1:])
        blocks = products(units.expand(-1, *inputs.shape)).view(len(units), count, -1)
        result = torch.zeros(count, len(units), count, len(units))
        result.diagonal(0, 0, 2).copy_(blocks.transpose(1, 2))
        return result

    all_rows()  # The first call of torch.func imports for seconds.
    return own, all_rows, per_sample


if __name__ == "__main__":
    run_parts(argparse.ArgumentParser(description=__doc__), pruned, preconditioned, by_inputs)
