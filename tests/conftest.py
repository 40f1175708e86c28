import math
import os

import pytest
import torch

from o2grad.backprop import sweep
from o2grad.blocks import plan
from o2grad.tuning import tuning


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="the default device of the tests, as cuda")


def pytest_configure(config):
    config.addinivalue_line("markers", "cpu: keeps its tensors on the CPU whatever --device is")
    if config.getoption("device") == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(autouse=True)
def seeded_float64(request):
    device = request.config.getoption("device")
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    if device != "cpu" and not request.node.get_closest_marker("cpu"):
        torch.set_default_device(device)
    yield
    torch.set_default_device(None)
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def tune(monkeypatch):
    """Sets fields of `tuning` until the test ends, as in ``tune(tile_entries=40)``."""

    def set_fields(**fields):
        for name, value in fields.items():
            monkeypatch.setattr(tuning, name, value)

    return set_fields


def _tiny_tiles(patch):
    patch.setattr(tuning, "tile_entries", 40)
    patch.setattr(tuning, "joined_entries", 0)
    patch.setattr(tuning, "mirror_terms", 1)
    patch.setattr(tuning, "sample_gradient_entries", 1)
    patch.setattr(tuning, "tile_entries", 40)
    patch.setattr(tuning, "chunk_tensor_bytes", 3000)
    patch.setattr(tuning, "unfold_entries", 0)
    patch.setattr(tuning, "fibre_matrix_width", 0)


def _prefer(patch, mix_first):
    """Seed outputs wherever the test of independence allows, at any cost."""
    patch.setattr(plan.BlockRow, "_cost_with", lambda block_row, count: -count)
    patch.setattr(tuning, "shared_backward_factor", 10**9 if mix_first else 0)
    patch.setattr(plan.BlockRow, "mixes_first", lambda block_row, target: mix_first)


def _lanes(patch):
    """Lay even two seeds innermost, and treat the smallest tensors like large ones."""
    patch.setattr(tuning, "seed_minor_least_seeds", 2)
    patch.setattr(sweep.Sweep, "gains_from_seed_minor", lambda sweep, seeds: True)
    patch.setattr(tuning, "shuffle_entries", 0)
    patch.setattr(tuning, "zero_search_entries", 0)


def _no_lanes(patch):
    patch.setattr(tuning, "seed_minor_least_seeds", math.inf)


def _no_matrices(patch):
    patch.setattr(tuning, "convolution_matrix_entries", 0)
    patch.setattr(tuning, "fibre_matrix_width", 0)


def _per_parameter(patch):
    patch.setattr(plan.BlockRow, "gains_from", lambda block_row, count: False)


STRATEGIES = {
    "by cost": lambda patch: None,
    "tiny tiles": _tiny_tiles,
    "per parameter": lambda patch: (_per_parameter(patch), _no_lanes(patch)),
    "rows first": lambda patch: (_prefer(patch, False), _no_lanes(patch)),
    "mix first": lambda patch: (_prefer(patch, True), _no_lanes(patch)),
    "per parameter in lanes": lambda patch: (
        _per_parameter(patch),
        _lanes(patch),
        _no_matrices(patch),
    ),
    "rows first in lanes": lambda patch: (
        _prefer(patch, False),
        _lanes(patch),
        _no_matrices(patch),
    ),
    "mix first in lanes": lambda patch: (_prefer(patch, True), _lanes(patch)),
    "tiny tiles in lanes": lambda patch: (_tiny_tiles(patch), _lanes(patch)),
    "rows first in tiny tiles": lambda patch: (_prefer(patch, False), _tiny_tiles(patch)),
    "mix first in tiny tiles": lambda patch: (_prefer(patch, True), _tiny_tiles(patch)),
}


@pytest.fixture
def every_strategy():
    """Steps through the routes that sizes choose between, so that small models take them all."""
    with pytest.MonkeyPatch.context() as patch:

        def each():
            for name, apply in STRATEGIES.items():
                apply(patch)
                print("strategy:", name)
                yield name
                patch.undo()

        yield each
