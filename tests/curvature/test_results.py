"""A Hessian that is streamed to a file."""

import os
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from benchmarks.workloads import mlp
from o2grad import O2Error, O2Model
from o2grad.blocks import file_sink
from tests.helpers import zoo
from tests.helpers.oracle import assert_exact, watched
from tests.helpers.zoo import SOUND, after_backward

pytestmark = pytest.mark.cpu


CE, MSE = nn.CrossEntropyLoss(), nn.MSELoss()


@pytest.mark.parametrize("name", SOUND)
def test_file(name, tmp_path, tune):
    tune(file_tile_entries=50)
    model, path = after_backward(name)[0], tmp_path / "hessian.npy"
    assert_exact(model.get_hessian(as_file=path), zoo.reference(name).cpu())
    assert_exact(torch.tensor(np.load(path, mmap_mode="r")), zoo.reference(name))
    alone = model.get_hessian("dense", str(path), True)
    assert_exact(alone, model.get_hessian(diagonal_blocks=True).cpu())
    assert os.listdir(tmp_path) == [path.name]


def test_file_from_pieces_by_every_strategy(tmp_path, every_strategy):
    net = nn.Sequential(nn.Conv1d(2, 2, 2), nn.ReLU(), nn.Flatten(), mlp(6, 5, 3))
    x, y = torch.randn(9, 2, 4), torch.randint(3, (9,))
    model, expected = watched(net, CE, x, y)
    for _ in every_strategy():
        for per_batch in (False, True):
            found = model.get_hessian_from_input(
                x, y, "dense", tmp_path / "h.npy", False, per_batch
            )
            assert_exact(found, expected)


def test_a_mapped_file_that_cannot_be_replaced_as_on_windows(tmp_path, monkeypatch):
    def load(*arguments, load=np.load, **options):
        mapped.append(weakref.ref(array := load(*arguments, **options)))
        return array

    def replace(source, target, replace=os.replace):
        if any(array() is not None for array in mapped):
            raise PermissionError(13, "Access is denied")
        replace(source, target)

    model, path, mapped = after_backward("inplace_relu")[0], tmp_path / "hessian.npy", []
    monkeypatch.setattr(np, "load", load)
    monkeypatch.setattr(os, "replace", replace)
    earlier = model.get_hessian(as_file=path)
    with monkeypatch.context() as patch, pytest.raises(O2Error, match="Delete that tensor"):
        patch.delattr(file_sink.FileMatrix, "finish")  # The refusal comes before the read.
        model.get_hessian(as_file=path)
    assert os.listdir(tmp_path) == [path.name]
    del earlier
    assert_exact(model.get_hessian(as_file=path), zoo.reference("inplace_relu").cpu())


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failure_leaves_the_earlier_file_whole(error, tmp_path, monkeypatch):
    model, path = after_backward("inplace_relu")[0], tmp_path / "hessian.npy"
    earlier = model.get_hessian(as_file=path)
    contents = path.read_bytes()

    def fail(*_):
        raise error

    monkeypatch.setattr(file_sink.FileMatrix, "finish", fail)
    with pytest.raises(O2Error if isinstance(error, OSError) else KeyboardInterrupt):
        model.get_hessian(as_file=path)
    assert os.listdir(tmp_path) == [path.name] and path.read_bytes() == contents
    assert_exact(earlier, model.get_hessian().cpu())


def test_bad_requests(tmp_path):
    model = O2Model(nn.Linear(3000, 3000), MSE)
    model.criterion(model(torch.ones(1, 3000)), torch.ones(1, 3000)).backward()
    with pytest.raises(O2Error, match=r"needs 648\.4 TB"):
        model.get_hessian(as_file=tmp_path / "hessian.npy")
    for arguments in (("dense", True), ("sparse", tmp_path / "hessian.npy")):
        with pytest.raises(O2Error, match="as_file takes the path"):
            model.get_hessian(*arguments)
    with pytest.raises(O2Error, match="memory_budget must be"):
        O2Model(model, memory_budget="plenty")
    assert not os.listdir(tmp_path)
