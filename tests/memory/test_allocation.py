"""Large results: their pages, and their refusal where they cannot fit."""

import re
import weakref

import pytest
import torch
from torch import nn

from o2grad import O2Error, O2Model
from o2grad.memory import allocation, pages
from tests.helpers.oracle import assert_exact, watched


def test_a_result_that_cannot_fit_is_refused_and_the_alternatives_work():
    model, x = O2Model(nn.Linear(2000, 1000).float()), torch.randn(2, 2000).float()
    model.watch(model(x).square().sum()).backward()
    for read in (model.get_hessian, model.get_hessian_as_dict, model.hessian().to_dense):
        with pytest.raises(O2Error, match=r"2,001,000 × 2,001,000 result needs 16\.0 TB.*h\.block"):
            read()
    with pytest.raises(O2Error, match=r"16\.0 TB"):
        model.get_hessian("sparse", diagonal_blocks=True)
    h = model.hessian()
    assert_exact(h.block("bias"), 4 * torch.eye(1000), 1e-6)
    assert_exact(h.unflatten(h.diagonal())["weight"], 2 * x.square().sum(0).expand(1000, -1), 1e-6)


def test_a_containers_limit_counts(tmp_path, monkeypatch):
    for name, text in [("max", "1000\n"), ("now", "700\n"), ("memory.stat", "anon 1\ncache 50\n")]:
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(allocation, "_CGROUPS", [(str(tmp_path), "max", "now", "cache")])
    assert allocation.free_bytes(torch.device("cpu")) == 350
    (tmp_path / "max").write_text("max\n")
    assert allocation.free_bytes(torch.device("cpu")) > 1000


@pytest.mark.parametrize("version", ["", "memory"])
def test_the_limit_of_a_job_counts(version, tmp_path, monkeypatch):
    root = tmp_path / version
    for group, limit in [("jobs/7/step", "max"), ("jobs/7", "1000"), ("jobs", "5000"), ("x", "1")]:
        (root / group).mkdir(parents=True, exist_ok=True)
        for name, text in [("max", limit), ("now", "700"), ("memory.stat", "cache 50")]:
            (root / group / name).write_text(text)
    (tmp_path / "own").write_text(f"3:cpu,cpuacct:/x\n0:{version}:/jobs/7/step\n")
    monkeypatch.setattr(allocation, "_CGROUPS", [(str(root), "max", "now", "cache")])
    monkeypatch.setattr(allocation, "_OWN_CGROUPS", tmp_path / "own")
    assert allocation.free_bytes(torch.device("cpu")) == 350


def test_each_read_that_a_refusal_suggests_fits(tmp_path, monkeypatch):
    net = nn.Sequential(nn.Linear(12, 12), nn.Tanh(), nn.Linear(12, 12))
    model, expected = watched(net, nn.MSELoss(), torch.randn(40, 12), torch.randn(40, 12))
    monkeypatch.setattr(allocation, "_SMALL", 0)
    monkeypatch.setattr(allocation, "free_bytes", lambda device: expected.nbytes // 2)
    h, v = model.hessian(), torch.randn(len(expected))
    with pytest.raises(O2Error) as refusal:
        h.to_dense()
    assert re.findall(r"\bh\.(\w+)", str(refusal.value)) == ["diagonal", "trace", "block"]
    assert_exact(h @ v, expected @ v)
    assert_exact(h.diagonal(), expected.diagonal())
    assert_exact(h.trace(), expected.trace())
    assert_exact(h.block("0"), expected[:156, :156])
    assert_exact(model.get_hessian(as_file=tmp_path / "h.npy").to(v), expected)


def test_a_large_result_never_shares_memory_with_one_still_held():
    model = O2Model(nn.Linear(2100, 1, bias=False), nn.MSELoss(reduction="sum"))
    x, y = torch.randn(3, 2100), torch.zeros(3, 1)
    row = model.get_hessian_from_input(x, y)[5]
    second = model.get_hessian_from_input(2 * x, y)
    assert_exact(row, 2 * x[:, 5] @ x)
    address = second.data_ptr()
    del second
    flat = model.hessian(model(x).sum()).to_dense()
    assert flat.data_ptr() == address or not pages.SUPPORTED
    assert not flat.any()


@pytest.mark.cpu
@pytest.mark.skipif(not pages.SUPPORTED, reason="needs Linux's madvise")
def test_spare_pages_belong_to_the_model_and_its_hessians():
    def spare(hessian):
        hessian.to_dense()
        return weakref.ref(hessian._operator.pages._spare[0])

    model = O2Model(nn.Linear(2100, 1, bias=False))
    hessian = model.hessian(model(torch.ones(2100)).square().sum())
    region = spare(hessian)
    model.clear_cache()
    assert region() is None
    region = spare(hessian)
    del model
    assert region() is not None
    del hessian
    assert region() is None
