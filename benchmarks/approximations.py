"""How far the structures are from the exact Gauss-Newton matrix, and `influence` from retraining.

The model is a 64-32-10 MLP with tanh, trained to a minimum on 1,000 of scikit-learn's digits.
"""

import argparse
import copy

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

from benchmarks.common import run_parts
from benchmarks.workloads import mlp
from o2grad import O2Model, Posterior, influence

COUNT, DECAY = 1000, 1e-3
STRUCTURES = {
    "diagonal": {"structure": "diagonal"},
    "KFAC": {},
    "EKFAC": {"corrected": True},
    "exact": {"structure": "full"},
}


def minimise(net, x, y, steps):
    """Train on a loss in which each sample counts 1 / COUNT, and return the gradient's norm."""
    optimizer = torch.optim.LBFGS(
        net.parameters(),
        max_iter=steps,
        tolerance_grad=1e-8,
        tolerance_change=0,
        history_size=30,
        line_search_fn="strong_wolfe",
    )

    def closure():
        optimizer.zero_grad()
        penalty = DECAY / 2 * sum(p.square().sum() for p in net.parameters())
        loss = F.cross_entropy(net(x), y, reduction="sum") / COUNT + penalty
        loss.backward()
        return loss

    optimizer.step(closure)
    closure()
    return torch.cat([p.grad.flatten() for p in net.parameters()]).norm().item()


def trained():
    torch.manual_seed(0)
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    first, rest = torch.randperm(len(x)).tensor_split([COUNT])
    train, test = (x[first] / 16, y[first]), (x[rest] / 16, y[rest])
    net = mlp(64, 32, 10, activation=nn.Tanh).double()
    norm = minimise(net, *train, steps=4000)
    accuracy = (net(test[0]).argmax(1) == test[1]).double().mean()
    print(f"trained to a gradient of {norm:.0e}, with a test accuracy of {accuracy:.1%}")
    return O2Model(net, nn.CrossEntropyLoss()), train, test


def distances(arguments):
    model, train, test = trained()
    h = model.hessian_over([train])
    exact = h.gauss_newton().to_dense()
    identity = torch.eye(len(exact), dtype=exact.dtype)
    matrices = {
        "diagonal": exact * identity,
        "KFAC": h.kronecker() @ identity,
        "EKFAC": h.kronecker(corrected=True) @ identity,
        "exact": exact,
    }
    blocks = torch.block_diag(*(exact.new_ones(p.numel(), p.numel()) for p in model.parameters()))
    floor = (exact * (1 - blocks)).norm() / exact.norm()
    print(f"the entries outside the parameters' own blocks have {floor:.2f} of the Frobenius norm")

    def variances(posterior):
        # A shift of all logits changes no probability, so only the prior bounds it.
        centre = torch.eye(10, dtype=exact.dtype) - 0.1
        return (centre @ posterior.predict(test[0])[1]).diagonal(0, 1, 2).sum(1)

    fits = {k: Posterior(model, train, prior=COUNT * DECAY, **v) for k, v in STRUCTURES.items()}
    reference = variances(fits["exact"])
    print(
        f"{'':10}{'error':>8}{'in blocks':>11}{'evidence':>10}{'variance':>10}{'tuned prior':>13}"
    )
    for name, matrix in matrices.items():
        error, fit = matrix - exact, fits[name]
        whole, own = error.norm() / exact.norm(), (error * blocks).norm() / (exact * blocks).norm()
        evidence, ratio = fit.log_evidence(), (variances(fit) / reference).median()
        print(f"{name:10}{whole:8.2f}{own:11.2f}{evidence:10.0f}{ratio:9.2f}×{fit.tune():13.2f}")


def retraining(arguments):
    """The change of every test loss without one sample, predicted and after training again."""
    model, (x, y), test = trained()
    predicted = {
        name: influence(model, (x, y), test, damping=DECAY, **options) / COUNT
        for name, options in STRUCTURES.items()
    }

    def losses(net):
        return F.cross_entropy(net(test[0]), test[1], reduction="none").detach()

    def change_without(sample):
        net, others = copy.deepcopy(model.module), torch.arange(COUNT) != sample
        minimise(net, x[others], y[others], steps=500)
        return losses(net) - losses(model.module)

    groups = {
        "random": torch.randperm(COUNT)[: arguments.samples],
        "most influential": predicted["exact"].norm(dim=0).topk(arguments.samples).indices,
    }
    for group, samples in groups.items():
        real = torch.stack([change_without(sample) for sample in samples], 1)
        print(f"{group}, by the median sample: correlation, and real / predicted size")
        for name, matrix in predicted.items():
            own = matrix[:, samples]
            correlations = F.cosine_similarity(own - own.mean(0), real - real.mean(0), dim=0)
            ratio = (real.norm(dim=0) / own.norm(dim=0)).median()
            print(f"  {name:10}{correlations.median():6.2f}{ratio:7.2f}×")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=15, help="how many to leave out, per group")
    run_parts(parser, distances, retraining)


if __name__ == "__main__":
    main()
