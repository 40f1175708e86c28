"""The independence probe, which proves or tests that samples do not interact.

Where every operation on the way guarantees it, that is the proof. Otherwise there is a test with
about log₂ N probes. Each sample gets a code: half of the probes, in a combination of its own. A
probe puts noise into the samples whose code contains it. No code contains another, so if one sample
reaches another, some probe leaves a non-zero in a sample that it did not seed.
"""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache

import torch
from torch import Tensor

from o2grad.backprop.sweep import ActiveInstruction, Reach, Sweep
from o2grad.backprop.tape import Tape
from o2grad.blocks.sample_axes import trace_samples
from o2grad.blocks.sites import Site
from o2grad.linalg.contract import BatchLayout
from o2grad.linalg.tiles import length, spans
from o2grad.tuning import tuning

_guesses: ContextVar[list[int] | None] = ContextVar("guesses", default=None)


@contextmanager
def guessing() -> Iterator[list[int]]:
    """Plan for a forecast: a dear test is not run, and the first axis is taken for the samples.

    It yields a list of the sample counts that went untested. Unless that stays empty, the plans
    from this block must never be carried out.
    """
    guesses: list[int] = []
    token = _guesses.set(guesses)
    try:
        yield guesses
    finally:
        _guesses.reset(token)


def sweep_to(tape: Tape, reach: Reach, sites: Collection[Site]) -> Sweep:
    """The sweep that gives the responses at `sites`."""
    inputs = [site.input for site in sites if site.input is not None]
    return Sweep(tape, reach, inputs, [site.output for site in sites])


def probe(
    tape: Tape,
    steps: list[ActiveInstruction],
    sources: Mapping[Site, BatchLayout],
    targets: Collection[Site],
    *,
    backward: bool = False,
) -> dict[Site, BatchLayout] | None:
    """Where each target holds each sample, or `None` if a seed leaks from one sample to another.

    `sources` gives the batch layout to assume at each seeded site, all with equally many samples.
    The seeds are tangents, or if `backward` is set, cotangents.
    """
    count = next(iter(sources.values())).number
    slots = [site.output for site in sources]
    sweep = sweep_to(tape, Reach(steps, (), slots) if backward else Reach(steps, slots), targets)
    in_order = {site: BatchLayout.in_order(count, site.grid.items) for site in (*sources, *targets)}
    if (
        all(in_order[site] == samples for site, samples in sources.items())
        and all(site.layer.independent_parts % count == 0 for site in in_order)
        and all(step.separates(count) for step in sweep.steps)
    ):
        return in_order  # The operations guarantee it.
    if backward and (traced := trace_samples(tape, sweep.steps, sources, targets)) is not None:
        return traced
    codes = _codes(count, next(iter(sources)).layer.delta.device)
    if (guesses := _guesses.get()) is not None and sweep.cost > tuning.forecast_probe_cost:
        guesses.append(count)
        # The call with the most axes is the least likely to have merged the samples with tokens.
        axes = max((call.item_axes for call in tape.calls), key=len, default=(count,))
        return in_order if axes[:1] == (count,) else None
    options = {
        site: [sources[site]] if site in sources else site.layouts(count) for site in targets
    }
    pairs = [(site, samples) for site, layouts in options.items() for samples in layouts]
    leaks = codes.new_zeros(len(pairs))
    for span, touched in _touched(sweep, codes, sources, targets, backward):
        unseeded = ~codes[span].view(-1, 1, count, 1)
        for index, (site, samples) in enumerate(pairs):
            if site in touched:
                leaks[index] |= (touched[site].unflatten(1, samples) & unseeded).any()
        # Asking an accelerator after each chunk would cost more than finishing the test.
        if codes.is_cpu and span.stop < len(codes) and len(_leak_free(pairs, leaks)) < len(options):
            return None
    found = _leak_free(pairs, leaks)
    return found if len(found) == len(options) else None


def shares_no_item(
    tape: Tape,
    steps: list[ActiveInstruction],
    sources: Mapping[Site, BatchLayout],
    targets: Collection[Site],
) -> bool:
    """Whether no item of the `targets` gets a cotangent from two samples of the `sources`."""
    sweep = sweep_to(tape, Reach(steps, (), [site.output for site in sources]), targets)
    first, samples = next(iter(sources.items()))
    codes = _codes(samples.number, first.layer.delta.device)
    counts: dict[Site, Tensor] = {}
    for _, touched in _touched(sweep, codes, sources, targets, backward=True):
        counts |= {site: each.sum(0) + counts.get(site, 0) for site, each in touched.items()}
    # Two codes together have more than half of the probes.
    return all(each.max() <= len(codes) // 2 for each in counts.values())


def _touched(
    sweep: Sweep,
    codes: Tensor,
    sources: Mapping[Site, BatchLayout],
    targets: Collection[Site],
    backward: bool,
) -> Iterator[tuple[slice, dict[Site, Tensor]]]:
    """Each chunk of probes, and by target ``[probe, item]``: whether anything there responded."""
    devices, count = {site.layer.delta.device for site in sources}, codes.shape[1]
    generators = {device: torch.Generator(device).manual_seed(0) for device in devices}
    for span in spans(0, len(codes), sweep.chunk()):
        seeds = {}
        for site, samples in sources.items():
            grid = site.layer.zero_grid(length(span))
            noise = grid.new_empty(grid.shape[1:]).uniform_(
                -1, 1, generator=generators[grid.device]
            )
            seeded = codes[span].view(-1, 1, count, 1, 1, 1, 1).to(grid.device)
            torch.mul(noise.unflatten(0, samples), seeded, out=grid.unflatten(1, samples))
            seeds[site.output] = site.layer.from_grid(grid)
        tangents, cotangents = sweep.run({}, seeds) if backward else sweep.run(seeds)
        touched = {}
        for site in targets:
            responses = (tangents.get(site.input), cotangents.get(site.output))
            sizes = [site.layer.to_grid(r).abs().sum((2, 3, 4)) for r in responses if r is not None]
            if sizes:
                touched[site] = (sum(sizes[1:], sizes[0]) != 0).to(codes.device)
        del tangents, cotangents
        yield span, touched


def _leak_free(pairs: list[tuple[Site, BatchLayout]], leaks: Tensor) -> dict[Site, BatchLayout]:
    """For each site that has one, the first batch layout without a leak."""
    passed = [pair for pair, leak in zip(pairs, leaks.tolist(), strict=True) if not leak]
    return dict(reversed(passed))


@lru_cache(maxsize=16)
def _codes(count: int, device: torch.device) -> Tensor:
    """``[probe, sample]``: whether the probe seeds the sample."""
    probes = next(n for n in itertools.count(2) if math.comb(n, n // 2) >= count)
    members = list(itertools.islice(itertools.combinations(range(probes), probes // 2), count))
    codes = torch.zeros(probes, count, dtype=torch.bool, device=device)
    return codes.scatter_(0, torch.tensor(members, device=device).T, True)
