"""The switches of TF32. They are PyTorch's own state, which the CPU build has too."""

import subprocess
import sys
import threading

import pytest
import torch

from o2grad.state.precision import full_convolutions, full_precision, training_epsilon
from o2grad.state.switches import Switch

pytestmark = pytest.mark.cpu
CUDA = torch.device("cuda")
backends, cudnn = torch.backends, torch.backends.cudnn


def settings():
    return [s.fp32_precision for s in (backends.cuda.matmul, backends.mkldnn.matmul, cudnn.conv)]


@pytest.fixture(autouse=True)
def restored():
    yield
    torch.set_float32_matmul_precision("highest")
    backends.cuda.matmul.fp32_precision = backends.mkldnn.matmul.fp32_precision = "none"


def test_the_defaults_still_follow_the_general_switch_afterwards():
    """In a new process, since nothing can restore a default that another test has overwritten."""
    script = """
import torch
from o2grad.state.precision import full_precision
with full_precision(torch.device("cuda")):
    print(torch.backends.cudnn.conv.fp32_precision)
print(torch.backends.cudnn.conv.fp32_precision)
torch.backends.fp32_precision = "ieee"
print(torch.backends.cudnn.conv.fp32_precision)
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert output.stdout.split() == ["ieee", "tf32", "ieee"], output.stderr


@pytest.mark.parametrize("context", [full_convolutions, full_precision])
def test_the_older_switches_work_within_the_block(context):
    before = settings()
    for _ in range(2):  # The first `flags` replaces the defaults by explicit values.
        with pytest.raises(KeyError), context(CUDA):
            assert cudnn.conv.fp32_precision == "ieee" and not cudnn.allow_tf32
            with cudnn.flags(enabled=False):
                pass
            assert cudnn.conv.fp32_precision != "tf32"
            raise KeyError
        assert settings() == before and cudnn.allow_tf32


@pytest.mark.parametrize(
    "ask",
    [
        lambda: torch.set_float32_matmul_precision("high"),
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(backends.cuda.matmul, "allow_tf32", True),
        lambda: setattr(backends.cuda.matmul, "fp32_precision", "tf32"),
    ],
)
def test_tf32_that_was_asked_for_holds_in_training_but_not_in_a_read(ask):
    assert training_epsilon(torch.float32, CUDA) == 2**-23
    ask()
    before = settings()
    with full_convolutions(CUDA):
        assert settings() == before
        assert training_epsilon(torch.float32, CUDA) == 2**-10
        assert training_epsilon(torch.float64, CUDA) == 2**-52
    with full_precision(CUDA):
        assert settings() == ["ieee"] * 3 and not backends.cuda.matmul.allow_tf32
        assert torch.get_float32_matmul_precision() == "highest"
    assert settings() == before


def test_a_switch_stays_on_until_the_last_thread_leaves():
    events = []
    switch = Switch(lambda undo: (events.append("on"), undo.callback(events.append, "off")))
    entered, may_leave = threading.Event(), threading.Event()

    def other():
        with switch:
            entered.set()
            may_leave.wait(10)

    with switch:
        (thread := threading.Thread(target=other)).start()
        entered.wait(10)
    assert events == ["on"]
    may_leave.set()
    thread.join()
    assert events == ["on", "off"]
