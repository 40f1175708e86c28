"""The awkward models of the zoo."""

from contextlib import nullcontext

import pytest
import torch

from o2grad import O2Error, O2Model, check
from o2grad.state.containers import replace
from tests.helpers import zoo
from tests.helpers.oracle import assert_every_read_exact, assert_exact, without_cudnn
from tests.helpers.zoo import SOUND, after_backward


@pytest.mark.parametrize("name", SOUND)
def test_matches_double_backward(name, every_strategy):
    expected = zoo.reference(name)
    model, _, _ = after_backward(name)
    for _ in every_strategy():
        assert_every_read_exact(model, expected)


@pytest.mark.parametrize("name", SOUND)
def test_blocks_and_gradient(name):
    expected = zoo.reference(name)
    model, _, _ = after_backward(name)
    hessian, blocks = model.hessian(), model.get_hessian_as_dict()
    assert_exact(torch.cat([torch.cat(list(row.values()), 1) for row in blocks.values()]), expected)
    alone = model.get_hessian_as_dict(diagonal_blocks=True)
    for layer in hessian.layers:
        torch.testing.assert_close(alone[layer][layer], blocks[layer][layer], rtol=0, atol=1e-12)
    indices = hessian.unflatten(torch.arange(len(expected)))
    for a, rows in indices.items():
        for b, columns in indices.items():
            part = expected[rows.flatten()][:, columns.flatten()]
            torch.testing.assert_close(hessian.block(a, b), part, rtol=0, atol=1e-12)
    gradients = {name: p.grad for name, p in model.module.named_parameters()}
    assert_exact(hessian.gradient, hessian.flatten(gradients))


@pytest.mark.parametrize("name", SOUND)
def test_survives_every_change_before_the_read(name):
    expected = zoo.reference(name)
    model, inputs, target = after_backward(name)
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    for tensor in (*model.parameters(), *model.buffers(), *inputs, target):
        if isinstance(tensor, torch.Tensor):
            tensor.data.copy_(tensor.data.flatten().flip(0).view_as(tensor))
    model.eval()(*inputs)
    assert_exact(model.get_hessian(), expected)


@pytest.mark.parametrize("name", SOUND)
def test_hessian_taken_before_a_plain_backward(name):
    expected = zoo.reference(name)
    net, criterion, inputs, target = zoo.CASES[name]()
    torch.manual_seed(0)
    with without_cudnn():
        loss = criterion(net(*inputs), target)
    hessian = O2Model(net).hessian(loss)
    loss.backward()
    for parameter in net.parameters():
        parameter.data.add_(1)
    assert_exact(hessian.to_dense(), expected)


REFUSED = {
    "checkpointed_reentrant": "CheckpointFunction.*'a'.*use_reentrant=False",
    "custom_function_once": "_CubeOnce in the layer '1'.*once_differentiable.*remove",
}
FOUND_BY_CHECK = "custom_function_stale"
REPAIRED = [name for name in zoo.TORCH_FAULTS if name not in (*REFUSED, FOUND_BY_CHECK)]


@pytest.mark.parametrize("name", REPAIRED)
def test_faults_of_torch_that_are_repaired(name, every_strategy):
    model, _, _ = after_backward(name)
    for parameter in model.parameters():
        parameter.data.add_(1)
    # The bound is that of the finite differences.
    assert_exact(dense := model.get_hessian(), zoo.finite_difference(name), 1e-7)
    for _ in every_strategy(turn=REPAIRED.index(name)):
        assert_every_read_exact(model, dense)


@pytest.mark.parametrize("name", REFUSED)
def test_faults_of_torch_that_are_refused(name):
    model, inputs, target = after_backward(name)
    with pytest.raises(O2Error, match=REFUSED[name]):
        model.get_hessian()
    with pytest.raises(O2Error, match=REFUSED[name]):
        check(model, inputs, target)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("name", [*SOUND, *REPAIRED, FOUND_BY_CHECK])
def test_check_finds_the_one_hidden_fault(name, dtype):
    net, criterion, *batch = zoo.CASES[name]()
    torch.set_default_dtype(dtype)
    model = O2Model(net, criterion).to(dtype)
    x, y = replace(torch.Tensor, lambda t: t.to(dtype) if t.dtype == torch.float64 else t, batch)
    alarm = pytest.raises(O2Error, match=r"layer '0'.*_CubeWithStaleFactor in the layer '1'")
    with alarm if name == FOUND_BY_CHECK else nullcontext():
        assert check(model, x, y) is None
