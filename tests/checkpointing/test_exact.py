"""A recomputed module gives what the plain one gives, wherever it is cut."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pack_sequence

from o2grad import O2Error, O2Model, recompute
from o2grad.checkpointing import seam
from tests.helpers.oracle import (
    assert_every_read_exact,
    assert_exact,
    loop_hessian,
    paths,
    without_cudnn,
)
from tests.helpers.recomputed import (
    MODELS,
    AllocationCounter,
    Net,
    cut_at_random,
    floats,
    linears,
    loss_of,
    peak_of,
    repeated,
    stack,
)
from tests.helpers.zoo import CASES, SOUND


def derivatives(net, inputs, order, loss=loss_of):
    """Outputs, derivatives up to `order` along fixed directions, buffers and the random state."""
    torch.manual_seed(1)
    leaves = [t for t in (*net.parameters(), *floats(inputs)) if t.requires_grad]
    with sdpa_kernel(SDPBackend.MATH):
        output = net(*inputs)
    results, scalar = floats(output), loss(output)
    for remaining in reversed(range(order)):
        gradients = torch.autograd.grad(
            scalar, leaves, create_graph=remaining > 0, allow_unused=True
        )
        results += (gradients := [g.to_dense() for g in gradients if g is not None])
        scalar = sum((g * torch.randn(g.shape)).sum() for g in gradients)
    return results, list(net.buffers()), torch.get_rng_state()


def assert_same(lean, plain, inputs, order, loss=loss_of, tolerance=1e-10):
    actual = derivatives(lean, inputs, order, loss)
    # On a device's thread, PyTorch's own double backward fails on views that are written in place.
    with torch.autograd.set_multithreading_enabled(False):
        expected = derivatives(plain, inputs, order, loss)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", MODELS)
def test_awkward_models(name):
    plain, inputs = MODELS[name]()
    for seed in range(4):
        inputs[0].requires_grad_(seed % 2 == 1)
        lean = cut_at_random(copy.deepcopy(plain), *inputs, seed=seed)
        for order in (1, 2):
            assert_same(lean, plain, inputs, order)


@pytest.mark.parametrize(
    "name", ["unet", "cell loop", "halves in place", "outputs from the middle"]
)
def test_third_derivatives(name):
    plain, inputs = MODELS[name]()
    assert_same(cut_at_random(plain, *inputs, seed=1), plain, inputs, 3)


@pytest.mark.parametrize("name", SOUND)
def test_hessians_of_the_zoo(name):
    net, criterion, inputs, target = CASES[name]()
    expected = loop_hessian(lambda: criterion(net(*inputs), target), net)
    model = O2Model(cut_at_random(net, *inputs, seed=1), criterion)
    model.criterion(model(*inputs), target).backward()
    torch.optim.SGD(net.parameters(), lr=0.5).step()
    assert_exact(model.get_hessian(), expected)


@pytest.mark.parametrize("name", ["dropout and batch norm", "densenet", "rows filled in a loop"])
def test_reads_outlast_every_change(name):
    net, (x,) = MODELS[name]()
    expected = loop_hessian(lambda: loss_of(net(x)), net)
    model = O2Model(cut_at_random(net, x, seed=2))
    model.watch(loss_of(output := model(x))).backward()
    for tensor in (x, *net.parameters(), *floats(list(net.buffers()))):
        tensor.data.normal_()
    output.detach().zero_()
    net.eval()
    assert_every_read_exact(model, expected)


def test_o2model_keeps_names_and_paths():
    net, x, y = stack(6, 4), torch.randn(50, 4), torch.randn(50, 4)
    plain, lean = (O2Model(module, nn.MSELoss()) for module in (net, recompute(net, x)))
    found = []
    for model in (plain, lean):
        model.criterion(model(x), y).backward()
        found.append(paths(model))
    assert found[0] == found[1]
    assert set(found[1].values()) == {"fast, per sample"}
    assert_exact(lean.get_hessian_from_input(x, y), plain.get_hessian_from_input(x, y))


def test_hessian_of_a_gradient_penalty_through_another_module():
    first, second, x = stack(2, 3), stack(4, 3), torch.randn(6, 3)
    both = nn.Sequential(first, second)

    def penalised(critic):
        (slope,) = torch.autograd.grad(critic(h := first(x)).sum(), h, create_graph=True)
        return slope.square().sum() + critic(x).square().sum()

    expected = loop_hessian(lambda: penalised(second), both)
    model = O2Model(both)
    model.watch(penalised(cut_at_random(second, x, seed=1))).backward()
    torch.optim.SGD(both.parameters(), lr=0.5).step()
    assert_exact(model.get_hessian(), expected)


def test_reads_that_own_their_forward_pass():
    def run(m, x):
        return m.body(x) * (2 if m.training else 1)

    net, x, y = Net(run, body=stack(6, 3)), torch.randn(20, 3), torch.randn(20, 3)
    plain, lean = (O2Model(module, nn.MSELoss()) for module in (net, recompute(net, x)))
    batches = list(zip(x.split(8), y.split(8), strict=True))
    expected = loop_hessian(lambda: (net(x) - y).square().mean(), net)
    assert_exact(lean.get_hessian_from_input(x, y, per_batch=True), expected)
    parts = [model.hessian_over(batches).gauss_newton().to_dense() for model in (lean, plain)]
    assert_exact(*parts)
    hessian = lean.hessian_over(batches)
    lean.eval()
    assert_exact(hessian.to_dense(), expected)


def test_a_freed_graph_is_not_read():
    model = O2Model(recompute(stack(6, 4), x := torch.randn(9, 4)))
    torch.autograd.grad(loss := loss_of(model(x)), list(model.parameters()))
    with pytest.raises(O2Error, match="has been freed"):
        model.hessian(loss)


RECURRENT = [
    (nn.LSTM, {}),
    (nn.LSTM, {"num_layers": 2, "proj_size": 2, "batch_first": True}),
    (nn.LSTM, {"num_layers": 2, "bidirectional": True, "dropout": 0.3}),
    (nn.GRU, {"num_layers": 3, "dropout": 0.3, "batch_first": True, "bias": False}),
    (nn.RNN, {"num_layers": 2, "bidirectional": True}),
    (nn.RNN, {"nonlinearity": "relu"}),
]


@pytest.mark.parametrize(("family", "options"), RECURRENT)
@pytest.mark.parametrize("form", ["batch", "packed", "single with a state"])
@without_cudnn()
def test_recurrent_layers(family, options, form):
    net = family(2, 3, **options)
    if form == "packed":
        sequences = [torch.randn(steps, 2) for steps in (3, 11, 1, 9)]
        with torch.device("cpu"):  # For the lengths.
            inputs = (pack_sequence(sequences, enforce_sorted=False),)
    elif form == "batch":
        inputs = (torch.randn(9, 10, 2, requires_grad=True),)
    else:
        state = net(x := torch.randn(9, 2))[1]
        state = tuple(t.detach().requires_grad_() for t in floats(state))
        inputs = (x, state if family is nn.LSTM else state[0])
    assert_same(cut_at_random(net, *inputs, seed=3), net, inputs, 2)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.cpu
def test_the_fused_lstm_of_float32(order):
    net, x = nn.LSTM(2, 3, 2, dropout=0.3, bidirectional=True).float(), torch.randn(9, 2, 2).float()
    assert_same(recompute(net, x), net, (x,), order, tolerance=1e-5)


@pytest.mark.parametrize("order", [1, 2])
def test_autocast_is_replayed_outside_its_block(order):
    def run(m, x):
        with torch.autocast("cpu", torch.bfloat16):
            return m.body(x).float()

    net, x = Net(run, body=stack(6, 4).float()), torch.randn(9, 4).float()
    # A sum in another order may round to the next bfloat16.
    assert_same(recompute(net, x), net, (x,), order, tolerance=0 if order == 1 else 2**-6)


def test_autocast_during_backward_does_not_reach_the_recomputation():
    lean = recompute(net := stack(6, 4).float(), x := torch.randn(9, 4).float())
    gradients = []
    for module in (net, lean):
        loss = loss_of(module(x))
        with torch.autocast("cpu", torch.bfloat16):
            gradients.append(torch.autograd.grad(loss, list(net.parameters())))
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


def test_other_sizes_and_control_flow():
    def run(m, x, rounds, *, skip=False):
        for layer in itertools.islice(itertools.cycle(m.layers), rounds):
            x = x + layer(x).sin() if skip else layer(x).tanh()
        return x

    net = Net(run, layers=linears(3, 4))
    lean = recompute(net, torch.randn(8, 4), 9, skip=False)
    for batch, rounds, skip in [(1, 9, False), (20, 2, True), (3, 40, True), (0, 9, False)]:
        x = torch.randn(batch, 4)
        wrapped = (Net(lambda m, x, n, s=skip: m.net(x, n, skip=s), net=m) for m in (lean, net))
        assert_same(*wrapped, (x, rounds), 2, loss=lambda output: output.sin().sum())
    x = torch.randn(500, 4)
    assert 3 * peak_of(lambda: lean(x, 200).sum().backward()) < 200 * x.nbytes


def test_two_forward_passes_before_one_backward():
    plain, (x,) = MODELS["buffer read and updated"]()
    twice = [
        Net(lambda m, x: (m.net(x), m.net(m.net(x.cos()))), net=net)
        for net in (cut_at_random(copy.deepcopy(plain), x, seed=2), plain)
    ]
    assert_same(*twice, (x,), 2)


def test_a_module_that_overwrites_its_input():
    body = nn.Sequential(nn.ReLU(inplace=True), stack(5, 4))
    lean = recompute(body, example := -torch.ones(5, 4))
    assert example.sum() == -20
    first = nn.Linear(4, 4)
    nets = [Net(lambda m, x: m.b(h := m.a(x)) * h, a=first, b=b) for b in (lean, body)]
    assert_same(*nets, (torch.randn(5, 4),), 2)


@pytest.mark.parametrize("index", [3, 11])
def test_gradients_by_an_activation_that_a_hook_caught(index):
    net, x, caught = stack(6, 4), torch.randn(9, 4), []
    lean = recompute(net, x)
    net[index].register_forward_hook(lambda *call: caught.append(call[-1]))
    found = [torch.autograd.grad(loss_of(module(x)), caught[-1]) for module in (net, lean)]
    assert len(caught) == 2
    torch.testing.assert_close(*found)


def test_gradient_of_one_output_by_another():
    net, (x,) = MODELS["outputs from the middle"]()
    results = [module(x) for module in (net, cut_at_random(net, x, seed=2))]
    torch.testing.assert_close(*(torch.autograd.grad(r.logits.sum(), r.features) for r in results))


def test_separate_outputs_have_separate_backwards():
    net = Net(lambda m, x: (m.a(x), m.b(x)), a=stack(5, 4), b=stack(5, 4))
    x, found = torch.randn(9, 4), []
    for module in (net, cut_at_random(net, x, seed=3)):
        net.zero_grad()
        for output in module(x):
            output.sum().backward()
        found.append([parameter.grad for parameter in net.parameters()])
    torch.testing.assert_close(*found)


def test_a_hugging_face_output_is_chained():
    """Such an output holds each tensor twice, as an item and as an attribute."""
    from transformers.modeling_outputs import CausalLMOutput

    def run(m, x):
        logits = m.body(x)
        return CausalLMOutput(loss=logits.square().mean(), logits=logits)

    lean = recompute(net := Net(run, body=stack(6, 4)), x := torch.randn(9, 4))
    output = lean(x)
    assert output.logits is output["logits"] and seam.is_segment(output.loss.grad_fn)
    assert_same(lean, net, (x,), 2)


def test_vectorised_products():
    net, x = stack(6, 3, nn.Tanh, lambda: nn.Dropout(0.2)), torch.randn(20, 3)
    weight, directions, found = net[0].weight, torch.randn(4, 3, 3), []
    for module in (net, recompute(net, x)):
        torch.manual_seed(1)
        (gradient,) = torch.autograd.grad(loss_of(module(x)), weight, create_graph=True)

        def product(v, gradient=gradient, **options):
            return torch.autograd.grad(gradient, weight, v, retain_graph=True, **options)

        found.append([torch.vmap(product)(directions), product(directions, is_grads_batched=True)])
    torch.testing.assert_close(*found)


def test_function_transforms_and_nesting():
    net, x = stack(6, 4), torch.randn(9, 4)
    lean = recompute(net, x)
    slopes = (torch.func.grad(lambda x, m=m: loss_of(m(x)))(x) for m in (lean, net))
    torch.testing.assert_close(*slopes)
    assert_same(recompute(nn.Sequential(lean, lean), x), nn.Sequential(net, net), (x,), 2)


def test_compiled_parts_run_eagerly():
    graphs = []
    net = stack(6, 4)
    compiled = torch.compile(net, backend=lambda graph, _: graphs.append(graph) or graph)
    assert_same(recompute(nn.Sequential(compiled), x := torch.randn(9, 4)), net, (x,), 2)
    assert not graphs


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return a * b

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[1], gradient * ctx.saved_tensors[0]


@pytest.mark.parametrize(
    "step", [torch.tanh, lambda h: h.mul_(h.sigmoid()), lambda h: Twice.apply(h, h.cos())]
)
def test_each_operator_runs_at_most_twice(step):
    lean = recompute(repeated(step, 30), x := torch.randn(50, 4))
    with AllocationCounter() as counter:
        lean(x).sum().backward()
    assert 30 < counter.calls.count("addmm.default") <= 60
