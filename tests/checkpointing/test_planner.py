"""The planner against every plan of small random graphs."""

import itertools
import random

import pytest

from o2grad.checkpointing.planner import Activation, Planner, Profile


def random_profile(rng, count):
    """Activations that reach over several calls are skips and branches."""
    activations = [
        Activation(
            rng.randint(1, 30),
            birth,
            min(birth + rng.choice([0, 1, 1, 1, 2, 5]), count - 1),
            rng.random() < 0.7,
        )
        for birth in range(count)
        for _ in range(rng.randint(0, 3))
    ]
    costs, working = ([rng.randint(0, 20) for _ in range(count)] for _ in range(2))
    return Profile(activations, costs, working)


def simulate(profile, segments):
    """The peak and the cost of ``(start, stop, recomputed)`` segments, call by call."""
    held = peak = cost = 0
    for start, stop, recomputed in segments:
        own = [a for a in profile.activations if start <= a.birth < stop]
        for call in range(start, stop):
            saved = sum(a.size for a in own if a.saved and a.birth <= call)
            peak = max(peak, held + saved + profile.working[call])
        held += sum(a.size for a in own if a.last >= stop or (a.saved and not recomputed))
        cost += recomputed * sum(profile.costs[start:stop])
    return peak, cost


def every_plan(count):
    for cuts in itertools.product([False, True], repeat=count - 1):
        bounds = [0, *itertools.compress(range(1, count), cuts), count]
        for modes in itertools.product([False, True], repeat=len(bounds) - 1):
            yield list(zip(bounds, bounds[1:], modes, strict=False))


def outcome(profile, segments):
    assert [s.start for s in segments] + [len(profile.costs)] == [0] + [s.stop for s in segments]
    peak, cost = simulate(profile, [segment[:3] for segment in segments])
    assert peak == max(segment.peak for segment in segments)
    return peak, cost


@pytest.mark.parametrize("seed", range(40))
def test_against_brute_force(seed):
    profile = random_profile(random.Random(seed), count := 1 + seed % 7)
    outcomes = {simulate(profile, plan) for plan in every_plan(count)}
    planner = Planner(profile)
    assert planner.plain_peak == simulate(profile, [(0, count, False)])[0]
    assert outcome(profile, planner.smallest())[0] == planner.least_peak == min(outcomes)[0]
    for budget in {peak for peak, _ in outcomes}:
        peak, cost = outcome(profile, planner.cheapest(budget))
        assert peak <= budget
        assert cost == min(cost for peak, cost in outcomes if peak <= budget)


def test_a_thinned_search_still_meets_every_budget(tune):
    tune(planner_cuts=20, planner_states=3)
    planner = Planner(profile := random_profile(random.Random(0), 200))
    assert 3 * planner.least_peak < planner.plain_peak
    for budget in range(planner.least_peak, planner.plain_peak, 200):
        assert outcome(profile, planner.cheapest(budget))[0] <= budget
