"""Wrapping a net, and reading its Hessian, changes nothing about its training."""

import copy
import gc
import io
import pickle
import subprocess
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

from o2grad import O2Error, O2Model, recompute
from o2grad.graph.walk import forward_order
from o2grad.memory.meter import Meter
from tests.helpers.oracle import assert_exact, watched
from tests.helpers.zoo import Net


def convolutional():
    return nn.Sequential(
        *(nn.Conv1d(3, 4, 2), nn.BatchNorm1d(4), nn.ReLU(inplace=True), nn.Dropout(0.2)),
        *(nn.Flatten(), nn.Linear(12, 2)),
    )


def attentive():
    block = nn.TransformerEncoderLayer(4, 2, 4, 0.0, batch_first=True)
    return nn.Sequential(block, nn.Flatten(), nn.Linear(12, 2))


def checkpointed():
    return Net(lambda m, x: checkpoint(m.body, x, use_reentrant=False), body=convolutional())


def in_place_on_views():
    return nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(12, 2))


def train(build, wrap):
    torch.manual_seed(1)
    net = build().float()
    model = O2Model(net, F.cross_entropy) if wrap else net
    criterion = model.criterion if wrap else F.cross_entropy
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for step in range(100):
        optimizer.zero_grad()
        (0.3 * criterion(model(torch.randn(5, 3, 4).float()), torch.randint(2, (5,)))).backward()
        optimizer.step()
        if wrap and step % 25 == 0:
            model.get_hessian()
            model.get_hessian_from_input(torch.ones(5, 3, 4).float().cumsum(0), torch.arange(5) % 2)
    return net.state_dict(), [p.grad for p in net.parameters()], torch.get_rng_state()


@pytest.mark.parametrize("build", [convolutional, attentive, checkpointed, in_place_on_views])
def test_a_hundred_steps_are_identical(build):
    torch.testing.assert_close(train(build, wrap=True), train(build, wrap=False), rtol=0, atol=0)


@pytest.fixture
def model():
    return O2Model(nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)), nn.MSELoss())


def loss_of(model):
    return model.criterion(model(torch.ones(5, 3)), torch.zeros(5, 2))


def test_the_loss_looks_like_a_plain_tensor(model):
    loss, plain = loss_of(model), F.mse_loss(model.module(torch.ones(5, 3)), torch.zeros(5, 2))
    assert (repr(loss), str(loss), f"{loss:.3f}", f"{loss}") == (
        repr(plain),
        str(plain),
        f"{plain:.3f}",
        f"{plain}",
    )
    assert {type(t) for t in (loss.detach(), loss.data, loss > 0, loss.isfinite())} == {
        torch.Tensor
    }
    assert b"o2grad" not in pickle.dumps(loss)
    torch.save({"loss": loss}, file := io.BytesIO())
    file.seek(0)
    restored = torch.load(file, weights_only=True)["loss"]
    assert (type(restored), restored.item()) == (torch.Tensor, plain.item())
    with torch.no_grad():
        assert type(loss_of(model)) is type(loss + 1) is torch.Tensor


def test_autograds_own_errors_remain(model):
    loss = loss_of(model)
    loss.backward()
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()
    for first_backward in (False, True):
        loss = loss_of(model)
        if first_backward:
            loss.backward(retain_graph=True)
        with torch.no_grad():
            model.module[2].weight.add_(1)
        with pytest.raises(RuntimeError, match="inplace operation"):
            loss.backward()
        with pytest.raises(O2Error, match="no watched backward"):
            model.get_hessian()


def test_create_graph_gives_a_differentiable_gradient(model):
    loss = loss_of(model)
    with pytest.warns(UserWarning, match="reference cycle"):
        loss.backward(create_graph=True)
    expected = model.get_hessian()[0]
    parameters = list(model.parameters())
    row = torch.autograd.grad(parameters[0].grad[0, 0], parameters)
    assert_exact(torch.cat([r.flatten() for r in row]), expected)


@pytest.mark.parametrize("summed_first", [False, True])
def test_kept_losses_hold_no_graph(model, summed_first):
    total, losses = 0, []
    for _ in range(20):
        losses.append(loss_of(model))
        total += losses[-1] if summed_first else 0
        (losses[-1] / 2).backward()
        total += 0 if summed_first else losses[-1]
    assert total.item() == pytest.approx(20 * loss_of(model).item())
    # The model's record keeps the graph of the last one.
    assert all(len(forward_order([loss.grad_fn])) < 8 for loss in (total, *losses[:-1]))
    with torch.inference_mode():
        model.clear_cache()
    assert len(forward_order([losses[-1].grad_fn])) < 8


def after_the_loss(loss, weight):
    weighted = loss * (-weight).exp() + weight
    loss.backward()
    weighted.backward(inputs=[weight])


def made_afterwards(loss, weight):
    loss.backward()
    (2 * loss * weight.sin()).backward(inputs=[weight])


def in_place(loss, weight):
    weighted = 3 * loss
    weighted += weight.square()
    loss.backward()
    (weighted / 2).backward(inputs=[weight])


def stacked(loss, weight):
    weighted = torch.stack([loss + 1, weight * weight]).logsumexp(0)
    loss.backward()
    weight.grad = torch.autograd.grad(weighted, weight)[0]


def twice(loss, weight):
    (total := loss + weight).backward()
    total.backward(inputs=[weight])


@pytest.mark.parametrize("step", [after_the_loss, made_afterwards, in_place, stacked, twice])
def test_a_loss_with_another_graph_keeps_its_gradient(model, step):
    plain = F.mse_loss(model.module(torch.ones(5, 3)), torch.zeros(5, 2))
    weights = [nn.Parameter(torch.tensor(0.1)) for _ in range(2)]
    for loss, weight in zip((loss_of(model), plain), weights, strict=True):
        step(loss, weight)
    assert weights[0].grad == weights[1].grad != 0


def test_a_backward_that_passes_by_a_spent_loss_leaves_its_record(model):
    expected = model.hessian(loss := loss_of(model)).to_dense()
    after_the_loss(loss, nn.Parameter(torch.tensor(0.1)))
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()
    assert_exact(model.get_hessian(), expected)


def test_a_sum_of_two_losses_is_cut_after_the_second_backward(model):
    first, second = loss_of(model), loss_of(model)
    total = first + 2 * second
    first.backward()
    model.zero_grad()
    bias = model.module[2].bias
    expected = torch.autograd.grad(2 * loss_of(model), bias)[0]
    assert_exact(torch.autograd.grad(2 * second, bias, retain_graph=True)[0], expected)
    assert len(forward_order([total.grad_fn])) > 8
    second.backward()
    assert len(forward_order([total.grad_fn])) == 2


@pytest.mark.cpu
def test_another_thread_does_not_cut_this_ones_loss(model):
    (loss := loss_of(model)).backward()
    node = loss.grad_fn
    (thread := threading.Thread(target=lambda: loss_of(model).backward())).start()
    thread.join()
    assert loss.grad_fn is node
    model.clear_cache()
    assert loss.grad_fn is not node


def test_a_hook_on_an_in_place_result_fires_once_in_each_step(model):
    calls = []
    for _ in range(3):
        output = model(torch.ones(5, 3))
        output[:, :1] = output[:, :1].sigmoid()
        output.register_hook(calls.append)
        model.criterion(output, torch.zeros(5, 2)).backward()
    assert len(calls) == 3


def test_the_value_of_one_loss_may_weigh_another(model):
    first = loss_of(model)
    second = first.detach() * loss_of(model)
    first.backward()
    expected = first.item() * model.get_hessian()
    second.backward()
    assert_exact(model.get_hessian(), expected)


def test_a_clean_exit_with_a_record_still_held():
    script = """
import torch, o2grad
net = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU(inplace=True))
def cycle(): return model
model = o2grad.O2Model(net)
model.watch(model(torch.ones(2, 2, 2)).sum()).backward()
"""
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (finished.returncode, finished.stderr) == (0, "")


@pytest.mark.parametrize("build", [convolutional, checkpointed, in_place_on_views])
def test_a_kept_graph_holds_no_activations(build):
    net, storages = build(), []
    model = O2Model(net, F.cross_entropy)

    def note(module, inputs, output):
        storages.extend(StorageWeakRef(t.untyped_storage()) for t in (*inputs, output))

    for module in net.modules():
        module.register_forward_hook(note)
    total = 0
    gc.disable()
    try:
        for _ in range(3):
            earlier, storages[:] = list(storages), []
            output = model(torch.randn(5, 3, 4))
            total += output.sum()
            model.criterion(output, torch.randint(2, (5,))).backward()
            del output
            assert all(storage.expired() for storage in earlier)
        assert not all(storage.expired() for storage in storages)
        model.clear_cache()
        assert all(storage.expired() for storage in storages)
    finally:
        gc.enable()


def test_nothing_accumulates_over_two_thousand_steps(model):
    def objects_after(steps):
        for step in range(steps):
            loss_of(model).backward()
            if step % 100 == 0:
                model.get_hessian()
        gc.collect()
        return len(gc.get_objects())

    before = objects_after(101)
    assert objects_after(2001) - before < 20


def test_the_net_holds_nothing_of_o2grad(model):
    loss_of(model).backward()
    assert b"o2grad" not in pickle.dumps(model.module)
    assert list(model.state_dict()) == [f"module.{name}" for name in model.module.state_dict()]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_has_its_own_record(model, duplicate):
    x, y = torch.randn(5, 3), torch.randn(5, 2)
    model, expected = watched(model.module, nn.MSELoss(), x, y)
    twin = duplicate(model)
    with pytest.raises(O2Error, match="no watched backward"):
        twin.get_hessian()
    (2 * twin.criterion(twin(x), y)).backward()
    assert_exact(twin.get_hessian(), 2 * expected)
    assert_exact(model.get_hessian(), expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_compiled_net_trains_and_its_read_says_what_to_do(model):
    compiled = O2Model(torch.compile(model.module, backend="aot_eager"), nn.MSELoss())
    loss_of(compiled).backward()
    assert all(p.grad is not None for p in compiled.parameters())
    with pytest.raises(O2Error, match="force_eager"):
        compiled.get_hessian()
    with torch.compiler.set_stance("force_eager"):
        loss_of(compiled).backward()
    assert_exact(compiled.get_hessian(), model.hessian(loss_of(model)).to_dense())


def test_a_tensor_that_only_takes_its_type_from_the_loss_is_not_cut(model):
    weight = nn.Parameter(torch.tensor(0.5))
    shifted = weight + 1
    for _ in range(3):
        loss = loss_of(model)
        (loss + shifted.type_as(loss)).backward()
    assert weight.grad == 3


@pytest.mark.parametrize("recomputed", [False, True])
def test_a_kept_graph_holds_no_large_statistics(recomputed):
    blocks = (nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Tanh()) for _ in range(8))
    net, x = nn.Sequential(*blocks), torch.randn(20 if recomputed else 600, 4)
    model, outputs, live = O2Model(recompute(net, x) if recomputed else net), [], []
    with Meter() as meter:
        for _ in range(4):
            outputs.append(model(x).sum())
            model.watch(outputs[-1].square()).backward()
            live.append(meter.live)
    assert live[-1] - live[-2] < x.nbytes / 4
