"""Reads within a memory budget, in pieces, and to a file."""

import copy
import gc
import io
import os
import re
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from benchmarks.workloads import mlp, small_cnn
from o2grad import O2Error, O2Model
from o2grad.blocks import file_sink
from o2grad.curvature.operator import Operator
from o2grad.memory.meter import Meter, bytes_held
from o2grad.memory.sizes import parse_bytes
from tests.helpers import zoo
from tests.helpers.oracle import assert_every_read_exact, assert_exact, loop_hessian, watched
from tests.helpers.zoo import SOUND, after_backward

pytestmark = pytest.mark.cpu

CE, MSE = nn.CrossEntropyLoss(), nn.MSELoss()


def least_budget(read):
    """What the refusal of `read(budget)` names, which must be the same in both its forms."""
    with pytest.raises(O2Error, match="memory_budget of at least") as caught:
        read(1)
    text, count = re.search(r"at least (.*) \((\d+) bytes\)", str(caught.value)).groups()
    assert parse_bytes(text, "budget") == int(count)
    return int(count)


def peak_besides_result(read):
    with Meter() as meter:
        result = read()
    return meter.peak - bytes_held([result])


def test_the_meter_counts_each_allocation_once():
    given = torch.ones(100)
    with Meter() as meter:
        first = given.view(10, 10).add_(1) + 1
        second = first.T * 2
        del first
    assert (meter.peak, meter.live) == (1600, 800)
    assert bytes_held([{"a": second, "b": [second[0], given]}]) == 1600


@pytest.mark.parametrize("name", SOUND)
def test_results_do_not_depend_on_the_budget(name):
    expected = zoo.reference(name)
    net, criterion, inputs, target = zoo.CASES[name]()

    def from_input(budget, memopt=False):
        torch.manual_seed(0)
        model = O2Model(net, criterion, None, memopt, memory_budget=budget)
        return model.get_hessian_from_input(inputs, target)

    assert_exact(from_input(least_budget(from_input)), expected)
    assert_exact(from_input(None, memopt=True), expected)
    model = O2Model(net, criterion, memory_budget="1MB")
    torch.manual_seed(0)
    model.criterion(model(*inputs), target).backward()
    assert_every_read_exact(model, expected)


READS = {
    "dense": lambda model: model.get_hessian(),
    "sparse": lambda model: model.get_hessian("sparse").values(),
    "blocks": lambda model: model.get_hessian_as_dict(diagonal_blocks=True),
    "diagonal": lambda model: model.hessian().diagonal(),
    "product": lambda model: (h := model.hessian()) @ torch.ones(1).expand(h.shape[0], 40),
    "eigvalsh": lambda model: model.hessian().eigvalsh(),
    "top": lambda model: model.hessian().top(2)[0],
    "density": lambda model: model.hessian().density(3).nodes,
    "solve": lambda model: (h := model.hessian()).solve(
        torch.ones(h.shape[0]), 50, method="iterative"
    ),
    "output": lambda model: model.hessian().output_block(""),
}


@pytest.mark.parametrize("read", READS)
def test_the_least_budget_and_larger_ones_hold(read):
    net, x, y = small_cnn(2), torch.randn(12, 1, 16, 16), torch.randint(10, (12,))

    def prepared(budget):
        model = O2Model(net, CE, memory_budget=budget)
        model.criterion(model(x), y).backward()
        return model

    expected = READS[read](prepared(None))
    least = least_budget(lambda budget: READS[read](prepared(budget)))
    for budget in (least, 3 * least):
        model, found = prepared(budget), []
        peak = peak_besides_result(lambda m=model, f=found: f.append(READS[read](m)) or f)
        assert least / 4 < peak <= budget
        torch.testing.assert_close(found[0], expected)


@pytest.mark.parametrize("options", [{}, {"memopt": True}, {"memory_budget": "6MB"}])
def test_explain_predicts_the_peak(options):
    model = O2Model(small_cnn(2), CE, **options)
    model.criterion(model(torch.randn(24, 1, 16, 16)), torch.randint(10, (24,))).backward()
    predicted = parse_bytes(model.hessian().explain().rpartition(": ")[2], "peak")
    assert 0.8 < predicted / peak_besides_result(model.get_hessian) < 1.25


def batch_sizes(net):
    sizes = []
    net.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    return sizes


def test_a_budget_splits_a_batch_whose_graph_would_not_fit():
    net, x, y = mlp(4, 6, 3, activation=nn.Tanh), torch.randn(3001, 4), torch.randint(3, (3001,))
    criterion = nn.CrossEntropyLoss(torch.tensor([0.2, 1.0, 3.0]))
    y[:700] = -100
    expected = loop_hessian(lambda: criterion(net(x), y), net)
    model, sizes = O2Model(net, criterion, memory_budget="500kB"), batch_sizes(net)
    for read in (
        lambda: model.get_hessian_from_input(x, y),
        lambda: model.hessian_over([(x[:2000], y[:2000]), (x[2000:], y[2000:])]).to_dense(),
    ):
        assert peak_besides_result(read) <= 500_000
        assert_exact(read(), expected)
    assert 50 < max(sizes) < 1000


@pytest.mark.parametrize("middle", [nn.BatchNorm1d(4), nn.Dropout(0.01)], ids=["mixing", "random"])
def test_a_budget_never_splits_what_it_would_change(middle):
    net, x, y = zoo.mlp(middle.double(), nn.Tanh()), torch.randn(300, 3), torch.randn(300, 2)
    expected = loop_hessian(lambda: MSE(net(x), y), net)

    def read(budget):
        return O2Model(net, MSE, memory_budget=budget).get_hessian_from_input(x, y)

    least = least_budget(read)
    assert least > 300 * 4 * 8 * 5
    assert_exact(read(least), expected)


@pytest.mark.parametrize(
    "name",
    [name for name in SOUND if not re.search("train|dice|lstm", name)],
)
def test_per_batch(name):
    net, criterion, inputs, target = zoo.CASES[name]()
    found = O2Model(net, criterion).get_hessian_from_input(inputs, target, per_batch=True)
    assert_exact(found, zoo.reference(name))


def test_per_batch_never_sees_the_whole_batch():
    net, x, y = zoo.mlp(), torch.randn(100, 3), torch.randn(100, 2)
    expected, sizes = loop_hessian(lambda: MSE(net(x), y), net), batch_sizes(net)
    blocks = O2Model(net, MSE).get_hessian_from_input_as_dict(x, y, per_batch=True)
    assert_exact(blocks["0"]["2"], expected[:16, 16:])
    assert max(sizes) <= 32


def silent_batch_norm():
    """Its outputs do not show that samples interact, but its Hessian does."""
    norm = nn.BatchNorm1d(4)
    norm.weight.data.zero_()
    return zoo.regression(zoo.mlp(zoo.Net(lambda m, h: h + m.norm(h), norm=norm)))


@pytest.mark.parametrize(
    "case",
    ["batchnorm_train", "dropout_train", "dice_loss", "lstm_sequence_first", silent_batch_norm],
)
def test_per_batch_raises_if_samples_interact(case):
    net, criterion, inputs, target = zoo.CASES.get(case, case)()
    with pytest.raises(O2Error, match="per_batch=True cannot split"):
        O2Model(net, criterion).get_hessian_from_input(inputs, target, per_batch=True)


def with_capacity(_, h):
    """Only the first four rows, or the first half if that is more, get through."""
    return h * (torch.arange(len(h)) < max(4, len(h) // 2)).unsqueeze(1)


LARGER_ONLY = {
    "capacity": (with_capacity, MSE),
    "numpy": (lambda _, h: h * (1 + (np.random.rand() < 0.1)), MSE),
    "hardest": (
        lambda _, h: h,
        lambda o, y: (o - y).square().sum(1).topk(min(len(y), 9))[0].mean(),
    ),
}


@pytest.mark.parametrize("name", LARGER_ONLY)
def test_what_four_samples_may_not_show(name):
    (middle, criterion), x, y = LARGER_ONLY[name], torch.randn(60, 3), torch.randn(60, 2)
    net = zoo.mlp(zoo.Net(middle), nn.Tanh())
    np.random.seed(9)
    found = O2Model(net, criterion, memory_budget="9MB").get_hessian_from_input(x, y)
    assert_exact(found, loop_hessian(lambda: criterion(net(x), y), net))
    with pytest.raises(O2Error, match=r"split|sum or a mean"):
        O2Model(net, criterion).get_hessian_from_input(x, y, per_batch=True)


def test_many_small_batches_add_up(every_strategy):
    net, x, y = mlp(7, 4, 3), torch.randn(45, 7), torch.randint(3, (45,))
    expected = loop_hessian(lambda: CE(net(x), y), net)
    hessian = O2Model(net, CE).hessian_over(list(zip(x.split(10), y.split(10), strict=True)))
    for _ in every_strategy():
        assert_exact(hessian.to_dense(), expected)


@pytest.mark.parametrize(
    ("options", "computed"),
    [
        ({"memory_budget": "1GB"}, 2),
        ({"memory_budget": "1.2MB"}, 4),
        ({"memory_budget": "1GB", "memopt": True}, 4),
    ],
)
def test_blocks_stay_cached_while_they_fit(options, computed, monkeypatch):
    net, x, y = mlp(16, 14, 14), torch.randn(3, 16), torch.arange(3)
    model, expected = watched(net, CE, x, y, **options)
    hessian, calls, block = model.hessian(), [], Operator.block
    monkeypatch.setattr(Operator, "block", lambda *given: calls.append(0) or block(*given))
    for name, span in [("0", slice(238)), ("2", slice(238, None))] * 2:
        found = hessian.block(name)
        assert_exact(found, expected[span, span])
        found.zero_()
    assert len(calls) == computed


@pytest.mark.parametrize("name", SOUND)
def test_file(name, tmp_path, tune):
    tune(file_tile_entries=50)
    model, path = after_backward(name)[0], tmp_path / "hessian.npy"
    assert_exact(model.get_hessian(as_file=path), zoo.reference(name))
    assert_exact(torch.tensor(np.load(path, mmap_mode="r")), zoo.reference(name))
    alone = model.get_hessian("dense", str(path), True)
    assert_exact(alone, model.get_hessian(diagonal_blocks=True))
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
    assert_exact(earlier, model.get_hessian())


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
