"""A shortcut to the diagonal of the *flat* layers, as in a ReLU net.

A layer is flat if no curved operation lies between it and the last layer. Its own block is then
``Σ_n J_nᵀ Λ_n J_n``. Here ``Λ_n`` is the Hessian by sample `n`'s output of the last layer, and
``J_n`` is that output's Jacobian. So all flat layers share one backward pass per entry of that
output.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from o2grad.backprop.sweep import ActiveInstruction, Reach, Sweep
from o2grad.backprop.tape import ParameterSlice, Tape
from o2grad.blocks.independence import probe
from o2grad.blocks.sinks import Diagonal
from o2grad.blocks.sites import Site, covered_once, find_sites
from o2grad.errors import require_finite
from o2grad.linalg.contract import BatchLayout, total
from o2grad.linalg.tiles import length, spans
from o2grad.memory.limits import budgeted_limit
from o2grad.operations.node_view import Slot
from o2grad.state import interrupts
from o2grad.tuning import tuning


def add_flat_layers(tape: Tape, sink: Diagonal, scale: float) -> set[int]:
    """Add `scale` times the diagonal of flat layers, where cheaper; return their parameters."""
    sites, steps = find_sites(tape, sink.parameters, generic=())
    if not sites or not (last := sites[-1]).size or (count := last.layer.independent_parts) < 2:
        return set()
    outputs, whole = tape.sizes[last.output] // count, covered_once(tape, sites)
    flat = _flat_slots(tape, steps, last.output, count)
    chosen = [
        site
        for site in sites
        if site.output in flat
        and site.size
        and site.layer.independent_parts % count == 0
        and all(part.parameter in whole for part in site.slices)
        and outputs
        <= tuning.shared_backward_factor * min(site.size, tape.sizes[site.output] // count)
    ]
    # `head` applies Λ, and `back` applies Jᵀ.
    head = Sweep(tape, Reach(steps, [last.output]), (), [last.output])
    if not chosen or head.singular or head.couples_samples:
        return set()
    if probe(tape, steps, {last: BatchLayout.in_order(count, last.grid.items)}, [last]) is None:
        return set()
    back = Sweep(tape, Reach(steps, (), [last.output]), (), [site.output for site in chosen])
    shape, dtype, device = tape.types[last.output]
    # With all seeds at hand, Λ can be applied at each layer instead of being swept back too.
    chunk = outputs if outputs <= 8 * back.chunk() else back.chunk()
    for span in sink.iterate(spans(0, outputs, chunk)):
        units = torch.zeros(length(span), 1, outputs, dtype=dtype, device=device)
        units[:, 0].diagonal(span.start).fill_(1)
        seeds = {last.output: units.expand(-1, count, -1).reshape(-1, *shape)}
        if (responses := head.run(seeds)[1].get(last.output)) is None:
            break
        left = back.run({}, seeds)[1]
        right = {} if length(span) == outputs else back.run({}, {last.output: responses})[1]
        curvature = responses.reshape(length(span), count, outputs).transpose(0, 1)  # Rows of Λ_n
        for site in chosen:
            if (first := left.get(site.output)) is not None:
                pair = first, right.get(site.output)
                for part, values in _entries(site, *pair, curvature):
                    sink.add_entries(part, values if scale == 1 else values * scale)
    require_finite(sink.vector.sum())
    for site in chosen:
        site.finish()
    return {part.parameter for site in chosen for part in site.slices}


def _flat_slots(tape: Tape, steps: list[ActiveInstruction], last: Slot, count: int) -> set[Slot]:
    """The slots that reach the loss only through `last`, linearly and sample by sample."""
    flat, ruled_out = {last}, set(tape.roots)
    for step in reversed(steps):
        straight = not step.curved and step.separates(count)
        if straight and step.writes <= flat and ruled_out.isdisjoint(step.writes - {last}):
            flat |= step.reads
        else:
            ruled_out |= step.reads
    return flat - ruled_out | {last}


def _entries(
    site: Site, left: Tensor, right: Tensor | None, curvature: Tensor
) -> Iterator[tuple[ParameterSlice, Tensor]]:
    """A flat site's diagonal entries, summed over one chunk of the last layer's outputs.

    `left` is ``Jᵀ`` and `right` is ``Jᵀ Λ`` of the chunk's unit vectors, at the site's output. If
    the chunk has all outputs, `right` may be `None`: it is `curvature`, ``[sample, seed, seed]``,
    times `left`.
    """
    samples = BatchLayout.in_order(len(curvature), site.grid.items)
    sides = [site.layer.to_grid(side) for side in (left, right) if side is not None]

    def paired(gradients: list[Tensor]) -> Tensor:
        """The product of both sides' ``[sample, group, seed, ...]``, summed over the seeds."""
        first, *given = (side.transpose(1, 2).flatten(2) for side in gradients)
        second = given[0] if given else torch.bmm(curvature.to(first), first)
        return torch.linalg.vecdot(first, second, dim=1).unflatten(1, (site.grid.groups, -1))

    one_location = site.locations(samples) == 1
    if site.bias or one_location:
        units = paired([total(side, samples) for side in sides])
        if site.bias:
            yield site.bias, units.sum(0)
        if site.weight and one_location:
            patches = site.layer.patches[:, 0].transpose(0, 1)
            yield site.weight, torch.bmm(units.permute(1, 2, 0), patches * patches)
    if site.weight and not one_location:
        per_channel = samples.number * len(left) * site.grid.groups * site.fan_in
        limit = budgeted_limit(tuning.sample_gradient_entries) // per_channel
        for channels in spans(0, site.grid.channels, limit):
            interrupts.deliver()
            gradients = [
                site.cotangent(site.weight, side, None, samples, channels) for side in sides
            ]
            yield site.weight.cut(1, channels), paired(gradients).sum(0)
