"""Counting the bytes of tensors."""

import pytest
import torch

from o2grad.memory.meter import Meter, bytes_held

pytestmark = pytest.mark.cpu


def test_the_meter_counts_each_allocation_once():
    given = torch.ones(100)
    with Meter() as meter:
        first = given.view(10, 10).add_(1) + 1
        second = first.T * 2
        del first
    assert (meter.peak, meter.live) == (1600, 800)
    assert bytes_held([{"a": second, "b": [second[0], given]}]) == 1600
