"""Tapes and plans, for the tests that look inside the engine."""

from o2grad.backprop.builder import build_tape
from o2grad.blocks.plan import SeedPlan
from o2grad.blocks.recurrence import without_recurrences
from o2grad.graph.walk import Root


def trainable(net):
    return {name: p for name, p in net.named_parameters() if p.requires_grad}


def tape_of(loss, net):
    """The tape of a loss that has had no backward yet."""
    return build_tape([Root.of(loss)], trainable(net))


def plan_of(loss, net):
    """The plan of a read of the whole Hessian."""
    return SeedPlan(tape_of(loss, net), range(len(trainable(net))), lambda row, column: True)


def generic_parameters(loss, net):
    """The names of the parameters that take the generic path. It is far quicker than `explain`."""
    names = list(trainable(net))
    sites = without_recurrences(tape_of(loss, net), range(len(names))).sites
    return {names[site.bias.parameter] for site in sites if site.generic}
