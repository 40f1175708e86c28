"""The sweep of `torch.nn` against finite differences. Run it to rewrite docs/support.md."""

from pathlib import Path

import torch
from torch import nn

from o2grad import O2Error, O2Model
from o2grad.state.containers import find
from tests.helpers.catalogue import CASES, noise
from tests.helpers.oracle import assert_matches_differences
from tests.helpers.tapes import generic_parameters
from tests.helpers.zoo import shake

PAGE = Path(__file__).parents[2] / "docs/support.md"
START = "| Module | Path | Under an input derivative |\n|---|---|---|\n"
NO_TRAINING = "PyTorch cannot train it"
USUAL = "| fast path | exact |"


class Sandwich(nn.Module):
    """The case between a linear layer and a curved loss, which may hold its slope by the input."""

    def __init__(self, case, gain):
        super().__init__()
        self.before = nn.Linear(case.shape[-1], case.shape[-1])
        self.layer, self.case, self.slope, self.gain = case.build(), case, False, gain

    def forward(self):
        x = noise(*self.case.shape).requires_grad_(self.slope)
        results = find(torch.Tensor, self.case.call(self.layer, self.gain * self.before(x)))
        loss = sum((y + noise(*y.shape)).square().mean() for y in results if y.is_floating_point())
        if not self.slope:
            return loss
        return loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()


def prepared(case, slope=False, gain=2):
    torch.manual_seed(0)
    net = Sandwich(case, gain)
    net()  # Lazy layers take shape.
    net.slope = slope
    return O2Model(shake(net))


def trains(net):
    try:
        net().backward()
    except RuntimeError:
        return False
    return True


def outcome(case, slope):
    """The path of a case whose Hessian matches finite differences. Any other one is an error."""
    model = prepared(case, slope)
    # The wrapper lends `hardsigmoid` and fused attention the second derivative that they lack.
    reference = model.module if trains(model.module) else model
    if slope and not trains(reference):
        return NO_TRAINING
    torch.manual_seed(0)
    model.watch(model()).backward()
    try:
        hessian = model.get_hessian()
    except O2Error:
        return "refused"
    assert_matches_differences(hessian, reference, model, count=1)
    if slope:
        return "exact"
    return "generic path" if generic_parameters(model(), model) else "fast path"


def rows(name):
    """The table's lines for one class. It lists only the cases that are not fast and exact."""
    found = {}
    for case in (case for case in CASES if case.name == name):
        columns = found.setdefault(f"`{name}` {case.remark}".strip(), (set(), set()))
        for slope, column in zip((False, True), columns, strict=True):
            column.add(outcome(case, slope))
    cells = [[title, *(" or ".join(sorted(c)) for c in found[title])] for title in found]
    lines = (f"| {' | '.join(line)} |" for line in cells)
    return [line for line in lines if not line.endswith(USUAL)]


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    lines = [row for name in sorted({case.name for case in CASES}) for row in rows(name)]
    PAGE.write_text(PAGE.read_text().partition(START)[0] + START + "\n".join(lines) + "\n")
