"""What a model keeps through a cast, a copy or a pickle."""

import copy
import gc
import io
import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn

from o2grad import O2Error, O2Model
from tests.helpers import zoo
from tests.helpers.zoo import after_backward

pytestmark = pytest.mark.cpu


MSE = nn.MSELoss()


def test_a_cast_frees_the_last_backward():
    model = after_backward("inplace_relu")[0]
    seal = weakref.ref(model._watcher.record().seal)
    model.to("cpu").double().get_hessian()
    model.float()
    gc.collect()
    assert seal() is None
    with pytest.raises(O2Error, match="cast or moved"):
        model.get_hessian()


def test_a_saved_model_has_not_grown_and_its_module_needs_no_o2grad(tmp_path):
    def saved(value):
        torch.save(value, buffer := io.BytesIO())
        return buffer.getvalue()

    model = O2Model(zoo.mlp(), MSE, memory_budget="1GB")
    before, x, y = len(saved(model)), torch.randn(500, 3), torch.randn(500, 2)
    model.criterion(model(x), y).backward()
    kept = model.hessian(), model.hessian_over([(x, y)])
    assert all(h.block("0").any() and h.eigvalsh().any() for h in kept)
    assert len(saved(model)) == len(saved(copy.deepcopy(model))) == before
    (path := tmp_path / "net.pt").write_bytes(saved(model.module))
    load = f"torch.load({str(path)!r}, weights_only=False)"
    script = f"import sys, torch; sys.modules['o2grad'] = None; {load}"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_model_pickled_without_a_budget_still_reads():
    model = O2Model(zoo.mlp(), MSE)
    del model._memopt
    assert copy.deepcopy(model).get_hessian_from_input(torch.ones(2, 3), torch.ones(2, 2)).any()


def test_a_copy_has_pages_of_its_own():
    model = O2Model(zoo.mlp(), MSE)
    model.get_hessian_from_input(torch.ones(2, 3), torch.ones(2, 2))
    assert copy.deepcopy(model)._pages is not model._pages
