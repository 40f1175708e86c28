"""Time each sample's gradient norm at real size, against one gradient and against `vmap(grad)`."""

import argparse

import torch
import torch.nn.functional as F
from torch.func import functional_call, grad, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks import real_size
from benchmarks.common import interleaved_seconds, run_parts
from o2grad import O2Model


def by_vmap(net, x, y):
    """The norms of the samples' shares of the mean loss's gradient."""

    def share(values, inputs, labels):
        return F.cross_entropy(functional_call(net, values, inputs[None]), labels) / len(x)

    values = {name: p.detach() for name, p in net.named_parameters()}
    with sdpa_kernel(SDPBackend.MATH):  # The fused kernel has no batching rule.
        rows = vmap(grad(share), (None, 0, 0))(values, x, y.view(len(x), -1))
    return sum(each.flatten(1).square().sum(1) for each in rows.values()).sqrt()


def compare(name):
    net, x, y = real_size.MODELS[name]()
    model = O2Model(net, F.cross_entropy)

    loss = model.criterion(model(x), y)
    h = model.hessian(loss)
    ours = {
        "from a Hessian": lambda: h.sample_gradients().norms(),
        "from a loss": lambda: model.hessian(loss).sample_gradients().norms(),
        "from the input": lambda: (
            model.hessian(model.criterion(model(x), y)).sample_gradients().norms()
        ),
    }
    torch.testing.assert_close(h.sample_gradients().norms(), by_vmap(net, x, y), rtol=1e-3, atol=0)
    baselines = lambda: by_vmap(net, x, y), lambda: real_size.gradient(net, x, y)
    *seconds, theirs, gradient = interleaved_seconds(*ours.values(), *baselines, patience=6)
    print(
        f"{name}: a gradient {1e3 * gradient:.0f} ms, vmap(grad) {theirs / gradient:.2f} gradients"
    )
    for start, each in zip(ours, seconds, strict=True):
        print(
            f"  {start}: {each / gradient:.2f} gradients, {theirs / each:.2f}× vmap(grad)'s speed"
        )


def norms(_):
    for name in ("resnet20-b16", "resnet18-b16", "gpt-2m-b8"):
        compare(name)


if __name__ == "__main__":
    run_parts(argparse.ArgumentParser(description=__doc__), norms)
