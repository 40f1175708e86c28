"""The search for channels that the seeds have not reached."""

import torch

from o2grad.linalg import seed_minor
from o2grad.linalg.seed_minor import seeds_first


def test_nonzero_span_misses_nothing_beyond_the_first_item(tune):
    tune(zero_search_entries=0)
    seeded = seeds_first(torch.zeros(3, 8, 4, 16))
    seeded[0, 0, 2] = 1
    assert seed_minor.nonzero_span(seeded, 2) == slice(2, 3)
    seeded[5, 2, 4] = torch.tensor([1e-300, -1e-300, 0, 0])
    assert seed_minor.nonzero_span(seeded, 2) == slice(2, 5)
    seeded[1, 1, 7, 0] = torch.nan
    assert seed_minor.nonzero_span(seeded, 2) == slice(0, 8)
