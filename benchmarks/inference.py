"""Time `Posterior`, `influence` and sampled KFAC at real size, and measure their memory."""

import argparse
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.common import in_fresh_process, interleaved_seconds, run_parts, status
from benchmarks.real_size import GPT, MODELS, gradient, seeded
from benchmarks.spectrum import usps
from benchmarks.workloads import best_seconds, mlp
from o2grad import O2Model, Posterior, influence


def in_batches(x, y, size):
    return list(zip(x.split(size), y.split(size), strict=True))


def trained_mlp(x, y):
    torch.manual_seed(0)
    net = mlp(256, 128, 128, 10)
    optimizer = torch.optim.Adam(net.parameters(), 3e-3, weight_decay=1e-3)
    for _ in range(100):
        optimizer.zero_grad()
        F.cross_entropy(net(x), y).backward()
        optimizer.step()
    return net


def digits(arguments):
    """An MLP's whole job, in gradients over the same batches."""
    x, y = usps(arguments.usps)
    tests, x, y = x[2000:3000], x[:2000], y[:2000]
    net = trained_mlp(x, y)
    for size in (2000, 500, 100):
        digits_row(net, in_batches(x, y, size), tests)


def digits_row(net, batches, tests):
    model, fitted = O2Model(net, nn.CrossEntropyLoss()), []
    unit, *times = interleaved_seconds(
        lambda: [gradient(net, *batch) for batch in batches],
        lambda: fitted.append(Posterior(model, batches)),
        lambda: fitted[-1].tune(),
        lambda: fitted.pop().predict(tests),
        lambda: influence(model, batches, damping=1e-3),
        patience=3,
    )
    names = "fit", "tune", "1,000 covariances", "2,000 self-influences", "in all"
    pairs = zip(names, [*times, sum(times)], strict=True)
    counts = ", ".join(f"{name} {seconds / unit:.1f}" for name, seconds in pairs)
    print(f"batches of {len(batches[0][0])}, in gradients of {unit * 1e3:.1f} ms: {counts}")


def resnet_job():
    net, x, y = MODELS["resnet20-b16"]()
    start = time.perf_counter()
    posterior = Posterior(O2Model(net, nn.CrossEntropyLoss()), [(x, y)])
    fitted = time.perf_counter()
    posterior.predict(torch.randn(256, *x.shape[1:]))
    return fitted - start, time.perf_counter() - fitted, status("VmHWM")


def resnet(arguments):
    fit, predict, peak = in_fresh_process(resnet_job)
    print(
        f"resnet20: fit on 16 images {fit:.1f} s, predict 256 {predict:.1f} s, {peak / 1e9:.2f} GB"
    )


def tied_gpt():
    net = GPT(words=50_000)
    nn.init.normal_(net.words.weight, std=0.02)
    net.head.weight = net.words.weight
    return net


LANGUAGE_MODELS = {
    "gpt-2m-b8": MODELS["gpt-2m-b8"],
    "gpt-tied-50k-b8": seeded(tied_gpt, 8, 128, words=50_000),
}


def language_job(name, corrected):
    net, x, y = LANGUAGE_MODELS[name]()
    model = O2Model(net, nn.CrossEntropyLoss())
    unit, before = best_seconds(lambda: gradient(net, x, y), 2), status("VmHWM")
    seconds = best_seconds(
        lambda: model.hessian_over([(x, y)]).kronecker("sampled", corrected=corrected), 2
    )
    return unit, before, seconds, status("VmHWM")


def language(arguments):
    for name in LANGUAGE_MODELS:
        for kind in ("KFAC", "EKFAC"):
            unit, before, seconds, peak = in_fresh_process(language_job, name, kind == "EKFAC")
            print(
                f"{name}, sampled {kind}: {seconds:.2f} s, {seconds / unit:.1f} gradients, "
                f"{peak / 1e9:.2f} GB against {before / 1e9:.2f} GB for a gradient"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--usps", type=Path, help=usps.__doc__)
    run_parts(parser, digits, resnet, language)


if __name__ == "__main__":
    main()
