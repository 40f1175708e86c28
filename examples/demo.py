"""Train an MLP, a CNN and a ResNet on scikit-learn's digits, and read their exact Hessians."""

import argparse
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import nn
from torch.func import functional_call, grad, vjp, vmap

from o2grad import O2Model, Reshape, Residual, plot

TRAINING_BATCH = 128
TRAINING_IMAGES = 1500
RESNET_BATCH = 32


def networks():
    mlp = nn.Sequential(
        nn.Linear(64, 40), nn.Tanh(), nn.Linear(40, 20), nn.Tanh(), nn.Linear(20, 10)
    )
    cnn = nn.Sequential(
        Reshape(1, 8, 8),
        *(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 12, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(48, 10)),
    )
    return {"MLP": mlp, "CNN": cnn}


def resnet():
    """Three stages of two residual blocks, like ResNet-14."""

    def convolution(fan_in, width, stride=1):
        return nn.Conv2d(fan_in, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU()

    net = nn.Sequential(Reshape(1, 8, 8))
    for fan_in, width, stride in [(1, 16, 1), (16, 32, 2), (32, 64, 2)]:
        net.extend(convolution(fan_in, width, stride))
        for _ in range(2):
            net.append(Residual(*convolution(width, width), *convolution(width, width)))
    return net.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)])


def train(model, images, labels, epochs):
    """Train on the first images, and return the accuracy on the others."""
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(epochs):
        for batch in torch.randperm(TRAINING_IMAGES).split(TRAINING_BATCH):
            optimizer.zero_grad()
            model.criterion(model(images[batch]), labels[batch]).backward()
            optimizer.step()
    hits = model.eval()(images[TRAINING_IMAGES:]).argmax(1) == labels[TRAINING_IMAGES:]
    return hits.float().mean()


def autograd_hessian(net, images, labels):
    """Hessian-vector products, vectorised in chunks: the fast way with PyTorch alone."""
    named = {name: p.detach() for name, p in net.named_parameters()}

    def loss(flat):
        parts = flat.split([p.numel() for p in named.values()])
        values = {n: part.view_as(named[n]) for n, part in zip(named, parts, strict=True)}
        return F.cross_entropy(functional_call(net, values, (images,)), labels)

    theta = torch.cat([p.flatten() for p in named.values()])
    return vmap(vjp(grad(loss), theta)[1], chunk_size=128)(torch.eye(len(theta)))[0]


def timed(function, repeats):
    """The function's result, and the seconds of its fastest call."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start)
    return result, min(times)


def report(model, images, labels, repeats):
    """Print each layer's block, and the error and the time against autograd."""

    def read():
        model.criterion(model(images), labels).backward()
        return model.get_hessian()

    hessian, seconds = timed(read, repeats)
    expected, baseline = timed(lambda: autograd_hessian(model.module, images, labels), repeats)
    for name, row in model.get_hessian_as_dict(diagonal_blocks=True).items():
        block, kind = row[name], type(model.module.get_submodule(name)).__name__
        shape = f"{len(block)} × {len(block)}"
        numbers = f"trace {block.trace():7.3f}  norm {block.norm():6.3f}"
        print(f"  layer {name} {kind:7}{shape:>13}  {numbers}")
    error = (hessian - expected).abs().max() / expected.abs().max()
    print(f"  error against autograd: {error:.1e} (relative, float32)")
    times = f"{seconds * 1e3:.0f} ms against {baseline * 1e3:.0f} ms"
    print(f"  speed-up: {baseline / seconds:.1f}× ({times})")


def report_spectra(model, images, labels):
    """Print the exact spectrum and trace of each layer's own block, and their time."""
    start = time.perf_counter()
    model.criterion(model(images), labels).backward()
    hessian = model.hessian()
    found = {name: (own.eigvalsh(), own.trace()) for name, own in hessian.by_layer().items()}
    seconds = time.perf_counter() - start
    print(f"  {'layer':20}{'parameters':>11}{'rank':>6}{'trace':>10}  largest eigenvalues")
    for name, (values, trace) in found.items():
        kind = type(model.module.get_submodule(name)).__name__
        sizes = f"{len(values):11,}{values.count_nonzero():6}{trace:10.4f}"
        print(f"  {name:8}{kind:12}{sizes}" + "".join(f"{v:10.4f}" for v in values.flip(0)[:3]))
    print(f"  all {hessian.shape[0]:,} eigenvalues of {len(found)} layers took {seconds:.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", default="hessian.png", help="where to save the first picture")
    parser.add_argument("--epochs", type=int, default=15, help="of training")
    parser.add_argument("--batch", type=int, default=128, help="images in the Hessian's loss")
    parser.add_argument("--repeats", type=int, default=3, help="timings to take the best of")
    arguments = parser.parse_args()
    if min(arguments.batch, arguments.repeats) < 1:
        parser.error("--batch and --repeats must be at least 1")

    torch.manual_seed(0)
    digits = load_digits()
    images, labels = torch.tensor(digits.data / 16).float(), torch.tensor(digits.target)
    batch = images[: arguments.batch], labels[: arguments.batch]
    figure = Figure(figsize=(14, 6), layout="constrained")
    for axes, (name, net) in zip(figure.subplots(1, 2), networks().items(), strict=True):
        model = O2Model(net, nn.CrossEntropyLoss())
        accuracy = train(model, images, labels, arguments.epochs)
        print(f"{name}: {accuracy:.1%} on held-out digits; Hessian on {len(batch[0])} images")
        report(model, *batch, arguments.repeats)
        hessian = model.hessian()
        plot.hessian(hessian, axes).set_title(f"{name}: Hessian of {hessian.shape[0]:,} parameters")
    figure.savefig(arguments.output, dpi=120)
    print(f"Saved {arguments.output}")

    model = O2Model(resnet(), nn.CrossEntropyLoss())
    accuracy = train(model, images, labels, arguments.epochs)
    batch = images[-RESNET_BATCH:], labels[-RESNET_BATCH:]
    model.criterion(model(batch[0]), batch[1]).backward()
    figure, path = Figure(figsize=(12, 4), layout="constrained"), Path(arguments.output)
    axes = plot.spectrum(model.hessian(), figure.subplots(), by_layer=True)
    axes.set_title("ResNet: the exact spectrum of each layer's own block")
    figure.savefig(path := path.with_stem(f"{path.stem}-spectra"), dpi=100)
    print(f"Saved {path}")
    print(f"ResNet: {accuracy:.1%} on held-out digits; Hessian on {RESNET_BATCH} of them")
    report_spectra(model, *batch)


if __name__ == "__main__":
    main()
