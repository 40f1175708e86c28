"""A PyTorch that lacks one of the private names still trains, and reads say what is missing."""

import copy
import re
from pathlib import Path

import pytest
import torch
from torch import nn

from o2grad import O2Error, O2Model, check, internals, recompute
from o2grad.internals import names
from tests.helpers import zoo

pytestmark = pytest.mark.cpu
ALL = names.FOR_READS + names.FOR_RECOMPUTE


def test_the_lists_are_whole_and_right():
    files = (path for path in Path(internals.__file__).parent.glob("*.py") if path.stem != "names")
    source = "\n".join(path.read_text() for path in files)
    used = set(re.findall(r"torch(?:\.\w+)*\._[A-Za-z]\w*(?:\.\w+)*", source))
    used = {path for path in used if not any(name.startswith(f"{path}.") for name in ALL)}
    # These two are looked for before they are used.
    assert used - {*ALL} == {"torch._dynamo", "torch.ops.mkldnn._linear_pointwise.default"}
    assert names.Absent not in map(names.lookup, ALL)


def remove(path, monkeypatch):
    owner, _, name = path.rpartition(".")
    monkeypatch.delattr(names.lookup(owner), name)


# The others cannot be removed, or PyTorch itself needs them.
@pytest.mark.parametrize(
    "path",
    [
        path
        for path in names.FOR_READS
        if not re.search("_functions|hooks|Function|functorch|queue", path)
    ],
)
def test_training_goes_on_and_reads_are_refused(path, monkeypatch):
    net, x, y = zoo.mlp(), torch.randn(4, 3), torch.randn(4, 2)
    early, late, plain = O2Model(net, nn.MSELoss()), copy.deepcopy(net), copy.deepcopy(net)
    nn.MSELoss()(plain(x), y).backward()
    with monkeypatch.context() as patch:
        remove(path, patch)
        for model in (early, O2Model(late, nn.MSELoss())):
            model.watch(model.criterion(model(x), y)).backward()
            assert torch.equal(model.module[0].weight.grad, plain[0].weight.grad)
            for read in (
                model.get_hessian,
                lambda model=model: model.hessian_over([(x, y)]),
                lambda model=model: check(model, x, y),
            ):
                with pytest.raises(O2Error, match=re.escape(path)):
                    read()


def test_recompute_is_refused(monkeypatch):
    remove("torch._C._vmapmode_increment_nesting", monkeypatch)
    with pytest.raises(O2Error, match="lacks"):
        recompute(zoo.mlp(), torch.randn(4, 3))
