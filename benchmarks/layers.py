"""Time exact blocks and spectra at real size, and compare `explain` with the clock."""

import argparse
import re
import time

import torch
import torch.nn.functional as F

from benchmarks import real_size
from benchmarks.common import ALL, in_fresh_process, run_parts, status
from benchmarks.workloads import best_seconds
from o2grad import O2Model

MODELS = real_size.MODELS | ALL
# Autograd's time for a block is this many of its products, scaled up to one for each row.
PRODUCTS = 16
READS = {
    "to_dense": lambda h: h.to_dense(),
    "by_layer": lambda h: [own.eigvalsh() for own in h.by_layer().values()],
    "diagonal": lambda h: h.diagonal(),
    "eigvalsh": lambda h: h.eigvalsh(),
    "eigh": lambda h: h.eigh(),
    "density": lambda h: h.density(),
    "top": lambda h: h.top(1),
    "@": lambda h: h @ torch.ones(h.shape[0]),
}
# A model, what is taken of its Hessian, and the read.
FORECASTS = [
    ("resnet20-b16", "7.body.0", "to_dense"),
    ("resnet20-b16", "", "by_layer"),
    ("resnet20-b16", "", "diagonal"),
    ("resnet20-b16", "", "top"),
    ("resnet20-b16", "gauss_newton", "eigh"),
    ("resnet20-silu-b16", "11.body.1", "to_dense"),
    ("resnet18-b16", "gauss_newton", "eigvalsh"),
    ("gpt-2m-b8", "layers.3.second", "to_dense"),
    ("gpt-2m-b8", "", "@"),
    ("mlp-200k-b5000", "", "diagonal"),
    ("mlp-200k-b5000", "gauss_newton", "diagonal"),
    ("usps-mlp-b128", "", "eigh"),
    ("usps-mlp-b1024", "", "to_dense"),
    ("lenet-b16", "", "density"),
    ("bn-resnet-b16", "", "eigvalsh"),
    ("transformer-b16", "", "to_dense"),
]


def hessian(net, x, y):
    model = O2Model(net, F.cross_entropy)
    model.disable_progressbar()
    return model.hessian(model.criterion(model(x), y))


def gradient_seconds(problem):
    return best_seconds(lambda: real_size.gradient(*problem))


def block(_):
    """One convolution's block, from the input on, against a product for each of its rows."""
    print(f"\n{'block':28}{'rows':>8}{'autograd':>12}{'o2grad':>10}{'ratio':>8}{'error':>8}")
    net, x, y = problem = MODELS["resnet20-b16"]()
    for name in ["3.body.0", "7.body.0", "9.body.0"]:
        weight = net.get_submodule(name).weight
        times, units = real_size.product(net, x, y, [weight]), torch.eye(PRODUCTS, weight.numel())
        theirs = best_seconds(lambda times=times, units=units: [*map(times, units)], 2)
        theirs *= weight.numel() / PRODUCTS
        ours = best_seconds(lambda name=name: hessian(*problem).block(name), 3)
        expected = torch.stack([*map(times, units)])
        error = (hessian(*problem).block(name)[:PRODUCTS] - expected).norm() / expected.norm()
        print(
            f"{'resnet20-b16, ' + name:28}{weight.numel():8,}{theirs:10.0f} s{ours:8.2f} s"
            f"{theirs / ours:7.0f}×{error:8.0e}"
        )


def spectrum_in_gradients(name, part, read):
    problem = MODELS[name]()
    gradient = gradient_seconds(problem)
    seconds = best_seconds(lambda: READS[read](part_of(hessian(*problem), part)), 3)
    return seconds, seconds / gradient, status("VmHWM")


def spectra(_):
    """Exact spectra from the input on, each in a fresh process. Needs Linux."""
    print(f"\n{'spectrum':44}{'time':>8}{'gradients':>11}{'process':>10}")
    for case in [
        ("resnet20-b16", "", "by_layer"),
        ("resnet20-b16", "11.body.3", "eigvalsh"),
        ("resnet20-silu-b16", "gauss_newton", "eigvalsh"),
        ("resnet18-b16", "gauss_newton", "eigvalsh"),
        ("resnet18-b16", "gauss_newton", "eigh"),
    ]:
        seconds, gradients, peak = in_fresh_process(spectrum_in_gradients, *case)
        print(f"{label(*case):44}{seconds:6.2f} s{gradients:11.1f}{peak / 1e9:7.2f} GB", flush=True)


def forecasts(_):
    """The seconds that `explain` gives, beside the read's and its own."""
    print(f"\n{'explain':48}{'forecast':>10}{'measured':>10}{'ratio':>7}{'itself':>9}")
    for name, part, read in FORECASTS:
        problem = MODELS[name]()
        h, start = part_of(hessian(*problem), part), time.perf_counter()
        found = re.search(r"about ([\d,.]+) seconds", h.explain(read).splitlines()[-1])
        itself, forecast = time.perf_counter() - start, float(found[1].replace(",", ""))
        h = part_of(hessian(*problem), part)
        seconds = best_seconds(lambda h=h, read=read: READS[read](h), 1)
        times = f"{forecast:8.2f} s{seconds:8.2f} s{forecast / seconds:7.2f}{itself:7.2f} s"
        print(f"{label(name, part, read):48}{times}", flush=True)


def part_of(h, part):
    if part == "gauss_newton":
        return h.gauss_newton()
    return h.restrict(part) if part else h


def label(*words):
    return ", ".join(filter(None, words))


if __name__ == "__main__":
    run_parts(argparse.ArgumentParser(description=__doc__), block, spectra, forecasts)
