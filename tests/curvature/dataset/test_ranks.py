"""Real processes on loopback. The scenarios are in helpers/ranks.py."""

import os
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
@pytest.mark.parametrize("size", [2, 3])
def test_ranks(size, tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)}
    logs = [tmp_path / f"rank{rank}.log" for rank in range(size)]
    processes = []
    try:
        for rank, log in enumerate(logs):
            command = [sys.executable, "-m", "tests.helpers.ranks", str(rank), str(size), tmp_path]
            with log.open("w") as file:
                processes.append(
                    subprocess.Popen(command, env=environment, stdout=file, stderr=file)
                )
        codes = [process.wait(timeout=400) for process in processes]
    finally:
        for process in processes:
            process.kill()
    printed = [log.read_text() for log in logs]
    assert codes == [0] * size, "\n".join(printed)
    assert all("death" in text for text in printed)


def test_bad_requests():
    model, batches = O2Model(nn.Linear(2, 1), nn.MSELoss()), [(torch.ones(3, 2), torch.ones(3, 1))]
    with pytest.raises(O2Error, match="init_process_group"):
        model.hessian_over(batches, group="world")
    with pytest.raises(O2Error, match="group="):
        model.hessian_over(batches).to_dense(sharded=True)
