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
from o2grad.curvature.dataset.ranks import Ranks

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


@pytest.mark.parametrize(
    ("cause", "message"),
    [
        ("Connection closed by peer", "has died"),
        ("Timed out waiting 2000ms for recv operation", "has died"),
        ("No backend type associated with device type cpu", "backend suits"),
        ("CUDA out of memory", "free memory"),
    ],
)
def test_only_a_lost_connection_is_taken_for_a_dead_rank(cause, message, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError(cause)

    monkeypatch.setattr(torch.distributed, "all_gather_object", fail)
    ranks = Ranks()
    ranks.size = 2
    with pytest.raises(O2Error, match=f"{message}.*{cause}"):
        ranks.gather("a topic", None)


def test_sync_batch_norm_is_refused_before_it_can_wait_for_a_rank(monkeypatch):
    net = nn.Sequential(nn.Linear(2, 2), nn.SyncBatchNorm(2))
    model, batches = O2Model(net, nn.MSELoss()), [(torch.randn(3, 2), torch.randn(3, 2))]
    expected = O2Model(net.eval(), nn.MSELoss()).get_hessian_from_input(*batches[0])
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda group=None: 2)
    with pytest.raises(O2Error, match=r"SyncBatchNorm.*eval\(\)"):
        model.train().hessian_over(batches)
    torch.testing.assert_close(model.eval().hessian_over(batches).to_dense(), expected)
