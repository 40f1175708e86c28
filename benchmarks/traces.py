"""Estimates of each layer's trace, against Hutchinson's estimator in plain PyTorch.

An estimate's variance falls as one over its time. So at equal error, the speed-up is the ratio of
variance × time. Both sides take equally many probes, and are timed from the forward pass on.
"""

import argparse
import time

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

from benchmarks.common import print_hardware
from benchmarks.real_size import MODELS, hutchinson, resnet
from benchmarks.workloads import mlp
from o2grad import O2Model

EPOCHS, TRAINING_BATCH, BATCH = 6, 100, 64
# The opening of Lewis Carroll's Alice's Adventures in Wonderland (1865), in the public domain.
TEXT = (
    "Alice was beginning to get very tired of sitting by her sister on the bank, and of having "
    "nothing to do: once or twice she had peeped into the book her sister was reading, but it had "
    "no pictures or conversations in it"
)


def trained(build, training=False):
    """A maker of a net that has learnt scikit-learn's digits, with a batch of them."""

    def make():
        torch.manual_seed(0)
        digits, net = load_digits(), build().train()
        x, y = torch.tensor(digits.images / 16).float()[:, None], torch.tensor(digits.target)
        optimizer = torch.optim.Adam(net.parameters(), 3e-3)
        for _ in range(EPOCHS):
            for batch in torch.randperm(len(x)).split(TRAINING_BATCH):
                optimizer.zero_grad()
                F.cross_entropy(net(x[batch]), y[batch]).backward()
                optimizer.step()
        return net.train(training), x[:BATCH], y[:BATCH]

    return make


class ByRows(nn.Module):
    """A recurrent net that reads an image row by row."""

    def __init__(self, kind):
        super().__init__()
        self.first, self.second = kind(8, 48, batch_first=True), kind(48, 48, batch_first=True)
        self.head = nn.Linear(48, 10)

    def forward(self, x):
        return self.head(self.second(self.first(x[:, 0])[0])[0][:, -1])


class Logits(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, tokens):
        return self.net(tokens).logits.flatten(0, 1)


def distilgpt2():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    tokens = AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    net = AutoModelForCausalLM.from_pretrained(name).eval()
    return Logits(net), tokens[:, :-1], tokens[0, 1:]


TRAINED = {
    "digits-resnet": trained(lambda: resnet([8, 16, 32], 2, 1)),
    "digits-resnet-silu": trained(lambda: resnet([8, 16, 32], 2, 1, nn.SiLU)),
    "digits-resnet-training": trained(lambda: resnet([8, 16, 32], 2, 1), training=True),
    "digits-mlp": trained(
        lambda: nn.Sequential(nn.Flatten(), mlp(64, 256, 256, 256, 10, activation=nn.Tanh))
    ),
    "digits-rnn": trained(lambda: ByRows(nn.RNN)),
    "digits-lstm": trained(lambda: ByRows(nn.LSTM)),
}
NETS = TRAINED | MODELS | {"distilgpt2": distilgpt2}


def timed(function, clock):
    start = clock()
    return function(), clock() - start


def compare(name, probes, clock):
    net, x, y = NETS[name]()
    model = O2Model(net)

    def ours(count):
        return model.hessian(F.cross_entropy(model(x), y)).traces(count)

    ours(2), hutchinson(net, x, y, 1)  # Both import and allocate at their first call.
    found, seconds = timed(lambda: ours(probes), clock)
    samples, baseline = timed(lambda: hutchinson(net, x, y, probes), clock)
    values, errors = torch.tensor([found[layer] for layer in samples]).double().T
    means = torch.stack([each.mean() for each in samples.values()])
    variances = torch.stack([each.double().var() for each in samples.values()]) / probes
    gains = variances * baseline / (errors.square() * seconds)
    gap = ((values - means).abs() / (variances + errors.square()).sqrt()).max()
    print(
        f"{name:24}{len(gains):7}{baseline:10.2f} s{seconds:8.2f} s{gains.median():11,.1f}×"
        f"{gains.min():9,.1f}×{(errors / values.abs()).median():9.2%}{gap:6.1f}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {', '.join(NETS)}")
    parser.add_argument("--probes", type=int, default=32, help="for each side")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in NETS]:
        parser.error(f"unknown net {unknown[0]!r}; see --help for the names")
    print_hardware()
    print("The speed-up of the median and the worst layer, the median relative standard error, and")
    print("the largest gap between the two estimates, in standard errors.")
    columns = f"{'Hutchinson':>12}{'o2grad':>10}{'median':>12}{'worst':>10}{'error':>9}{'gap':>6}"
    print(f"{'net':24}{'layers':>7}{columns}")
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    for name in arguments.names or [*TRAINED, "gpt-2m-b8"]:
        compare(name, arguments.probes, clock)


if __name__ == "__main__":
    main()
