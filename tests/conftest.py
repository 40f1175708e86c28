import math
import os
import signal

import pytest
import torch

from o2grad.tuning import tuning


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="the default device of the tests, as cuda")


def pytest_configure(config):
    config.addinivalue_line("markers", "cpu: keeps its tensors on the CPU whatever --device is")
    if config.getoption("device") == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(autouse=True)
def seeded_float64(request, monkeypatch):
    device = request.config.getoption("device")
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    if device != "cpu" and not request.node.get_closest_marker("cpu"):
        torch.set_default_device(device)
        for name, constant in list(vars(request.module).items()) if request.module else ():
            if type(constant) is torch.Tensor:
                monkeypatch.setattr(request.module, name, constant.to(device))
    yield
    torch.set_default_device(None)
    torch.set_default_dtype(torch.float32)


@pytest.fixture(autouse=True)
def usual_ctrl_c():
    """A background job starts with Ctrl-C ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.fixture
def tune(monkeypatch):
    """Sets fields of `tuning` until the test ends, as in ``tune(tile_entries=40)``."""

    def set_fields(**fields):
        for name, value in fields.items():
            monkeypatch.setattr(tuning, name, value)

    return set_fields


TINY_TILES = {
    "tile_entries": 40,
    "joined_entries": 0,
    "mirror_terms": 1,
    "sample_gradient_entries": 1,
    "chunk_tensor_bytes": 3000,
    "unfold_entries": 0,
    "fibre_matrix_width": 0,
}
PER_PARAMETER = {"curvature_seeds": False, "output_seeds": False}
PER_OUTPUT = {"curvature_seeds": False, "output_seeds": True, "unlinking_factor": 0}
CONTRACT_FIRST = PER_OUTPUT | {"mix_first": False}
MIX_FIRST = PER_OUTPUT | {"mix_first": True}
SEED_MAJOR = {"seed_minor_least_seeds": math.inf}
# Even two seeds lie innermost, and the smallest tensors are treated like large ones.
SEED_MINOR = {
    "seed_minor_least_seeds": 2,
    "seed_minor_exit_factor": 0,
    "seed_minor_convolution_cost": 0,
    "shuffle_entries": 0,
    "zero_search_entries": 0,
    "widened_entries": 0,
    "flat_product_ratio": 0,
}
NO_MATRICES = {"convolution_matrix_entries": 0, "fibre_matrix_width": 0}

STRATEGIES = {
    "by cost": {},
    "at the curvature": {"curvature_seeds": True},
    "tiny tiles": TINY_TILES,
    "per parameter": PER_PARAMETER | SEED_MAJOR,
    "contract first": CONTRACT_FIRST | SEED_MAJOR,
    "mix first": MIX_FIRST | SEED_MAJOR,
    "per parameter, seed-minor": PER_PARAMETER | SEED_MINOR | NO_MATRICES,
    "contract first, seed-minor": CONTRACT_FIRST | SEED_MINOR | NO_MATRICES,
    "mix first, seed-minor": MIX_FIRST | SEED_MINOR,
    "tiny tiles, seed-minor": TINY_TILES | SEED_MINOR,
    "contract first, tiny tiles": CONTRACT_FIRST | TINY_TILES,
    "mix first, tiny tiles": MIX_FIRST | TINY_TILES,
}


@pytest.fixture
def every_strategy():
    """Steps through the routes that sizes choose between, so that small models take them all.

    Tiny tiles take most of the time. So in a family of similar cases, each passes its number as
    `turn`, and takes only one of the strategies that have them. Other keywords change the
    fields of those strategies.
    """
    with pytest.MonkeyPatch.context() as patch:

        def each(turn=None, **tiny):
            slow = [name for name in STRATEGIES if "tiny tiles" in name]
            for name, fields in STRATEGIES.items():
                if turn is not None and name in slow and name != slow[turn % len(slow)]:
                    continue
                for field, value in (fields | tiny if name in slow else fields).items():
                    patch.setattr(tuning, field, value)
                print("strategy:", name)
                yield name
                patch.undo()

        yield each
