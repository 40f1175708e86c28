import os

import pytest
import torch

from o2grad.backprop import blocks, flat, plan, squares, sweep
from o2grad.modules import convolution
from o2grad.rules import normalise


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


def _tiny_tiles(patch):
    patch.setattr(blocks, "TILE", 40)
    patch.setattr(blocks, "JOINED", 0)
    patch.setattr(blocks, "MIRROR_TERMS", 1)
    patch.setattr(flat, "GRADIENT_ENTRIES", 1)
    patch.setattr(squares, "TILE", 40)
    patch.setattr(sweep, "TENSOR_BYTES", 3000)
    patch.setattr(convolution, "UNFOLD_LIMIT", 0)
    patch.setattr(normalise, "DENSE_WIDTH", 0)


def _prefer(patch, mix_first):
    """Seed outputs wherever the test of independence allows, at any cost."""
    patch.setattr(plan.Job, "_cost_with", lambda job, count: -count)
    patch.setattr(flat, "PATIENCE", 10**9 if mix_first else 0)
    patch.setattr(plan.Job, "mixes_first", lambda job, target: mix_first)


STRATEGIES = {
    "by cost": lambda patch: None,
    "tiny tiles": _tiny_tiles,
    "per parameter": lambda patch: patch.setattr(plan.Job, "gains_from", lambda job, count: False),
    "rows first": lambda patch: _prefer(patch, False),
    "mix first": lambda patch: _prefer(patch, True),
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
