"""Parameters that many interacting calls share, as in an unrolled recurrence.

With a site for each call, the pairs of sites would grow with the square of the length. So the calls
of a `Linear` become the items of one call. That call's input depends on its own output, so the term
``δ ȧᵀ`` gets a site of its own, which is mirrored like any block between two sites.

A loss that differentiates the net by its input also calls each weight many times: transposed in
every other call, and with its bias only in the first. Each kind of call then gets a stack.
"""

from collections import defaultdict
from collections.abc import Collection

import torch

from o2grad.backprop.sweep import Reach, connect
from o2grad.backprop.tape import ParameterSlice, Tape
from o2grad.blocks.network import Network
from o2grad.blocks.sites import Site
from o2grad.linalg.tiles import consecutive
from o2grad.operations.linear import Linear
from o2grad.operations.shapes import Join, Split
from o2grad.tuning import tuning


def without_recurrences(tape: Tape, parameters: Collection[int]) -> Network:
    """The network with interacting calls stacked or, failing that, their parameters generic."""
    generic: set[int] = set()
    while True:
        network = Network(tape, parameters, generic)
        shared = _interacting_calls(network)
        if mixed := [calls for calls in shared.values() if _differ_in_bias(calls)]:
            _part_biases(network, {site for calls in mixed for site in calls})
            shared = _interacting_calls(network)
        stacks = {parameter: _stacks(calls) for parameter, calls in shared.items()}
        if not (unsuited := {parameter for parameter, found in stacks.items() if not found}):
            break
        generic |= unsuited
    # A weight and its bias list the same calls.
    for calls in {calls[0]: calls for found in stacks.values() for calls in found}.values():
        if len(calls) > 1:
            _stack(network, calls)
    return network


def _interacting_calls(network: Network) -> dict[int, list[Site]]:
    """The sites of each parameter that has too many calls which interact."""
    calls = defaultdict(list)
    for site in network.sites:
        for parameter in {part.parameter for part in site.slices}:
            if not site.generic:
                calls[parameter].append(site)

    def interact(sites: list[Site]) -> bool:
        reached = Reach(network.steps, [sites[0].output]).cotangents
        return sum(site.output in reached for site in sites) > tuning.most_interacting_calls

    return {
        p: s for p, s in calls.items() if len(s) > tuning.most_interacting_calls and interact(s)
    }


def _differ_in_bias(calls: list[Site]) -> bool:
    """Whether calls that share a weight differ in their bias, or the other way round."""
    return len({(site.weight, site.bias) for site in calls}) > 1


def _part_biases(network: Network, calls: Collection[Site]) -> None:
    """Give the bias of each of these `calls` a site of its own, after that of the weight."""
    sites = []
    for site in network.sites:
        if site in calls and site.weight and site.bias:
            sites += [site.with_slices(site.weight, None), site.with_slices(None, site.bias)]
        else:
            sites.append(site)
    network.sites = sites


def _stacks(calls: list[Site]) -> list[list[Site]]:
    """The calls of one parameter in a few groups that can be stacked, or else no group."""
    if not all(
        isinstance(site.layer, Linear) and site.layer.delta.ndim == 3 and not site.layer.flipped
        for site in calls
    ):
        return []
    kinds = {site: (site.weight, site.bias, site.layer.delta.device) for site in calls}
    if len(set(kinds.values())) == 1:
        return [calls]
    # Calls on other batches, such as a boundary's points, could not share the seeds.
    groups = defaultdict(list)
    for site, kind in kinds.items():
        groups[kind, site.grid.items].append(site)
    return list(groups.values()) if len(groups) <= 2 * tuning.most_interacting_calls else []


def _stack(network: Network, calls: list[Site]) -> None:
    """Replace the sites of `calls` by one that has all their items, and one for ``δ ȧᵀ``."""
    first, counts = calls[0], [site.grid.items for site in calls]
    items, spans = sum(counts), consecutive(counts)
    item_axes = (len(calls), counts[0]) if len(set(counts)) == 1 else (items,)
    shape = (items, first.channels)
    layer = Linear(
        shape,
        first.grid.fan_in,
        input=torch.cat([site.layer.input for site in calls]) if first.weight else None,
        weight=None,
        delta=torch.cat([site.layer.delta for site in calls], 1),
    )
    output = network.new_slot(first.output, shape)
    outputs, replaced = tuple(site.output for site in calls), set(calls)
    network.steps.insert(0, connect(Split(shape, 1, spans), (output,), outputs))
    network.sites = [site for site in network.sites if site not in replaced]
    stacked = Site(layer, output, first.weight, first.bias, item_axes=item_axes)
    network.sites.insert(sum(site.generic for site in network.sites), stacked)

    inputs = tuple(site.input for site in calls)
    if first.weight and any(slot is not None for slot in inputs):
        # Nothing reads or writes this output, so the site has no term in ``δ̇``.
        unused = network.new_slot(first.output, shape)
        input = network.new_slot(first.output, input_shape := (items, first.fan_in))
        network.steps.append(connect(Join(Split(input_shape, 1, spans)), inputs, (input,)))
        # The slice is copied, because assembly tells a site's own slices by their identity.
        weight = ParameterSlice(*first.weight)
        network.input_sites.append(
            Site(layer, unused, weight, None, input=input, item_axes=item_axes)
        )
