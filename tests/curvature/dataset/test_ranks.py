"""Real processes on loopback. The scenarios are in helpers/ranks.py."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from o2grad import O2Error, O2Model

pytestmark = pytest.mark.cpu

ROOT = Path(__file__).parents[3]


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_and_three_ranks(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)}
    command, log = [sys.executable, "-m", "tests.helpers.ranks", tmp_path], tmp_path / "log"
    with log.open("w") as file:
        launcher = subprocess.Popen(
            command, env=environment, stdout=file, stderr=file, process_group=0
        )
    try:
        launcher.wait(timeout=400)
    finally:
        if launcher.poll() is None:
            os.killpg(launcher.pid, signal.SIGKILL)  # The ranks too.
            launcher.wait()
    printed = log.read_text()
    assert (launcher.returncode, printed.count("passed death")) == (0, 5), printed


def test_bad_requests():
    model, batches = O2Model(nn.Linear(2, 1), nn.MSELoss()), [(torch.ones(3, 2), torch.ones(3, 1))]
    with pytest.raises(O2Error, match="init_process_group"):
        model.hessian_over(batches, group="world")
    with pytest.raises(O2Error, match="group="):
        model.hessian_over(batches).to_dense(sharded=True)
