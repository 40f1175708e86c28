"""A read describes one backward, whatever has changed since, or it raises."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from o2grad import O2Error, O2Model
from tests.helpers.oracle import assert_exact, loop_hessian, watched
from tests.helpers.zoo import Net, shake


def body():
    return shake(
        nn.Sequential(
            nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Dropout(0.3), nn.Linear(4, 2)
        )
    )


class Product(torch.autograd.Function):
    """Keeps its operands as attributes, out of the reach of any hook."""

    @staticmethod
    def forward(ctx, a, b):
        ctx.a, ctx.b = a, b
        return a * b

    @staticmethod
    def backward(ctx, upstream):
        return upstream * ctx.b, (upstream * ctx.a).sum(0)


def in_place_on_a_view(m, x):
    h = m.body(x).clone()
    h[:, :].mul_(m.gain)
    h[:, :1].mul_(x[:, :1])
    return h


def offloaded(m, x):
    with torch.autograd.graph.save_on_cpu():
        return m.body(x) * m.gain


def with_gain(run):
    return lambda: Net(run, body=body(), gain=nn.Parameter(torch.randn(2)))


NETS = {
    "plain": body,
    "frozen statistics": lambda: body().eval(),
    "saved output": lambda: nn.Sequential(body(), nn.Sigmoid()),
    "checkpoint": with_gain(lambda m, x: checkpoint(m.body, x, use_reentrant=False) * m.gain),
    "custom function": with_gain(lambda m, x: Product.apply(m.body(x), m.gain)),
    "in place on a view": with_gain(in_place_on_a_view),
    "saved tensor hooks": with_gain(offloaded),
}


def optimizer_step(family, **options):
    return lambda model, *_: family(model.parameters(), lr=0.3, **options).step()


def each_parameter(change):
    return lambda model, *_: [change(p) for p in model.parameters()]


def load_other_weights(model, *_):
    model.load_state_dict({name: value + 1 for name, value in model.state_dict().items()})


CHANGES = {
    "SGD": optimizer_step(torch.optim.SGD),
    "foreach Adam": optimizer_step(torch.optim.Adam, foreach=True),
    "fused AdamW": optimizer_step(torch.optim.AdamW, fused=True),
    "data in place": each_parameter(lambda p: p.data.mul_(2)),
    "data replaced": each_parameter(lambda p: setattr(p, "data", p.data + 1)),
    "load_state_dict": load_other_weights,
    "input": lambda model, x, y, output: x.normal_(),
    "input through NumPy": lambda model, x, y, output: x.numpy().fill(3),
    "target": lambda model, x, y, output: y.data.zero_(),
    "output": lambda model, x, y, output: output.detach().zero_(),
    "eval": lambda model, *_: model.eval(),
    "another forward": lambda model, x, y, output: model.criterion(model.train()(2 * x), y),
    "zero_grad": lambda model, *_: model.zero_grad(),
    "another gradient": lambda model, x, *_: torch.autograd.grad(
        model(x).sum(), next(model.parameters())
    ),
}


def state(model):
    gradients = [p.grad.clone() for p in model.parameters() if p.grad is not None]
    modes = [module.training for module in model.modules()]
    return [t.clone() for t in model.state_dict().values()], gradients, modes, torch.get_rng_state()


@pytest.mark.parametrize(
    "change", [pytest.param(c, marks=[pytest.mark.cpu] if "NumPy" in c else []) for c in CHANGES]
)
@pytest.mark.parametrize("net", NETS)
def test_read_after_a_change(net, change):
    model, x, y = O2Model(NETS[net](), nn.MSELoss()), torch.randn(6, 3), torch.randn(6, 2)
    expected = loop_hessian(lambda: F.mse_loss(model.module(x), y), model)
    output = model(x)
    model.criterion(output, y).backward()
    CHANGES[change](model, x, y, output)
    before = state(model), x.clone()
    assert_exact(model.get_hessian(), expected)
    torch.testing.assert_close((state(model), x), before, rtol=0, atol=0)


@pytest.mark.parametrize("net", NETS)
def test_a_hessian_outlives_later_steps(net):
    x, y = torch.randn(6, 3), torch.randn(6, 2)
    model, expected = watched(NETS[net](), nn.MSELoss(), x, y)
    hessian = model.hessian()
    for _ in range(2):
        CHANGES["SGD"](model)
        model.criterion(model(x.normal_()), y).backward()
    model.clear_cache()
    assert_exact(hessian.to_dense(), expected)


@pytest.mark.parametrize("net", NETS)
def test_the_loss_names_its_graph_until_the_next_backward(net):
    model, x, y = O2Model(NETS[net](), nn.MSELoss()), torch.randn(6, 3), torch.randn(6, 2)
    expected = loop_hessian(lambda: F.mse_loss(model.module(x), y), model)
    loss = model.criterion(model(x), y)
    assert_exact(model.hessian(loss).to_dense(), expected)
    loss.backward()
    CHANGES["SGD"](model)
    assert_exact(model.hessian(3 * loss).to_dense(), 3 * expected)
    model.criterion(model(x), y).backward()
    with pytest.raises(O2Error, match="freed"):
        model.hessian(loss)


def test_a_plain_checkpointed_discriminator_may_change_too():
    G, D, z = O2Model(nn.Linear(2, 3)), body(), torch.randn(6, 2)
    D[0].requires_grad_(False)

    def loss():
        return checkpoint(D, G(z), use_reentrant=False).square().sum()

    expected = loop_hessian(loss, G)
    G.watch(loss()).backward()
    shake(D).eval().requires_grad_(True)
    assert_exact(G.get_hessian(), expected)


def test_a_checkpoint_that_computes_something_else_is_refused():
    knob = [1.0]
    net = Net(
        lambda m, x: checkpoint(lambda h: (knob[0] * h).tanh(), m.f(x), use_reentrant=False),
        f=nn.Linear(3, 2),
    )
    model, expected = watched(net, nn.MSELoss(), torch.randn(6, 3), torch.randn(6, 2))
    knob[0] = 2.0
    with pytest.raises(O2Error, match="no longer gives"):
        model.get_hessian()
    knob[0] = 1.0
    assert_exact(model.get_hessian(), expected)


def assigned(*losses):
    table = torch.zeros(len(losses))
    for index, loss in enumerate(losses):
        table[index] = loss
    return table


ARITHMETIC = {
    "penalty after": lambda loss, penalty: loss + penalty,
    "penalty before": lambda loss, penalty: penalty + 0.5 * loss,
    "in place": lambda loss, penalty: loss.add_(penalty),
    "in place on the penalty": lambda loss, penalty: penalty.add_(loss),
    "stacked": lambda loss, penalty: torch.stack([penalty, loss]).logsumexp(0),
    "assigned": lambda loss, penalty: assigned(loss, penalty).sum(),
    "summed": lambda loss, penalty: sum([loss, loss.sqrt(), penalty]),
}


@pytest.mark.parametrize("name", ARITHMETIC)
def test_arithmetic_on_the_loss(name):
    model, x, y = O2Model(body(), nn.MSELoss()), torch.randn(6, 3), torch.randn(6, 2)

    def loss(criterion):
        return ARITHMETIC[name](
            criterion(model(x), y), sum(p.pow(4).sum() for p in model.parameters())
        )

    expected = loop_hessian(lambda: loss(F.mse_loss), model)
    loss(model.criterion).backward()
    CHANGES["data in place"](model)
    assert_exact(model.get_hessian(), expected)


def test_the_gradient_argument_scales_the_hessian_as_it_does_the_gradient():
    model, x, y = O2Model(body(), nn.MSELoss()), torch.randn(6, 3), torch.randn(6, 2)
    expected = loop_hessian(lambda: -2 * F.mse_loss(model(x), y) + model(x).sin().sum(), model)
    torch.autograd.backward(
        [model.criterion(model(x), y), model(x).sin().sum()], [torch.tensor(-2.0), None]
    )
    assert_exact(model.get_hessian(), expected)


def test_the_users_hooks_neither_fire_nor_matter():
    model, x, y = O2Model(body(), nn.MSELoss()), torch.randn(6, 3), torch.randn(6, 2)
    expected = loop_hessian(lambda: F.mse_loss(model(x), y), model)
    calls = []

    def look(gradient):
        calls.append(gradient.norm().item())

    def clip(gradient):
        look(gradient)
        return gradient.clamp(-0.01, 0.01)

    def step_at_once(parameter):
        parameter.data -= parameter.grad

    for parameter in model.parameters():
        parameter.register_hook(clip)
        parameter.register_post_accumulate_grad_hook(step_at_once)
    model.module[2].register_full_backward_hook(lambda _, inputs, outputs: look(inputs[0]))
    output = model(x.requires_grad_())
    output.register_hook(look)
    output.retain_grad()
    model.criterion(output, y).backward()
    count, retained = len(calls), output.grad.clone()
    assert count == 8
    assert_exact(model.get_hessian(), expected)
    assert len(calls) == count
    assert torch.equal(output.grad, retained)


@pytest.mark.parametrize("through", ["wrapper", "net", "penalty"])
def test_an_unwatched_backward_clears_the_record(through):
    x, y = torch.randn(6, 3), torch.randn(6, 2)
    model, _ = watched(body(), nn.MSELoss(), x, y)
    value = {"wrapper": model(x), "net": model.module(x), "penalty": model.module[0].bias}[through]
    value.square().sum().backward()
    with pytest.raises(O2Error, match=r"model\.watch"):
        model.get_hessian()


def test_an_unwatched_backward_after_a_cast_clears_the_record():
    x, y = torch.randn(6, 3), torch.randn(6, 2)
    model, _ = watched(body(), nn.MSELoss(), x, y)
    model.float()(x.float()).sum().backward()
    with pytest.raises(O2Error, match="cast or moved"):
        model.get_hessian()


@pytest.mark.parametrize(
    "overwrite",
    [
        lambda h: h.detach().zero_(),
        lambda h: h.detach().numpy().fill(0),
        lambda h: h.data.zero_(),
        lambda h: setattr(h, "data", 0 * h.data),
    ],
)
@pytest.mark.parametrize("keep", [lambda h: h, lambda h: h.detach()[1:]])
@pytest.mark.cpu
def test_a_hidden_activation_may_be_overwritten(keep, overwrite):
    net, seen = body(), []
    net[2].register_forward_hook(lambda module, inputs, output: seen.append(keep(output)))
    model, expected = watched(net, nn.MSELoss(), torch.randn(6, 3), torch.randn(6, 2))
    overwrite(seen[-1])
    assert_exact(model.get_hessian(), expected)


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
def test_torchscript_after_it_has_optimised_its_graph():
    net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    model, x, y = O2Model(torch.jit.script(net), nn.MSELoss()), torch.randn(6, 3), torch.randn(6, 2)
    for change in ("SGD", "fused AdamW", "SGD", "data in place"):
        expected = loop_hessian(lambda: F.mse_loss(net(x), y), net)
        model.criterion(model(x), y).backward()
        CHANGES[change](model)
        assert_exact(model.get_hessian(), expected)


@pytest.mark.parametrize("seed", range(5))
def test_a_slight_change_in_a_large_checkpoint_is_refused(seed):
    torch.manual_seed(seed)
    masks = [torch.rand(2048, 4).float() > 0.1]

    def run(m, x):
        return checkpoint(lambda h: (h * masks[0]).tanh(), m.f(x), use_reentrant=False)

    model = O2Model(Net(run, f=nn.Linear(3, 4)).float())
    model.watch(model(torch.randn(2048, 3).float()).square().mean()).backward()
    model.get_hessian()
    masks[0] = masks[0].roll(1, 0)
    with pytest.raises(O2Error, match="no longer gives"):
        model.get_hessian()


def test_a_layer_unfrozen_since_the_forward_pass_gets_no_zero_rows():
    model, x, y = O2Model(body(), nn.MSELoss()), torch.randn(6, 3), torch.randn(6, 2)
    model.module[0].requires_grad_(False)
    expected = loop_hessian(lambda: F.mse_loss(model(x), y), model)
    (loss := model.criterion(model(x), y)).backward()
    model.requires_grad_(True)
    assert_exact(model.get_hessian(), expected)
    with pytest.raises(O2Error, match=r"'0\.\w+' was frozen"):
        model.hessian(loss)


@pytest.mark.parametrize("change", ["unfreeze", "replace"])
def test_an_unwatched_backward_through_other_parameters_clears_the_record(change):
    net, x = body(), torch.randn(6, 3)
    net[4].requires_grad_(False)
    model, _ = watched(net, nn.MSELoss(), x, torch.randn(6, 2))
    net.requires_grad_(False)
    net[4] = net[4].requires_grad_() if change == "unfreeze" else nn.Linear(4, 2)
    net(x).sum().backward()
    with pytest.raises(O2Error, match=r"did not watch|replaced"):
        model.get_hessian()


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_callers_mode_does_not_reach_the_read(mode):
    net, x, y = body().eval(), torch.randn(6, 3), torch.randn(6, 2)
    expected = loop_hessian(lambda: F.mse_loss(net(x), y), net)
    model = O2Model(net.float(), nn.MSELoss())
    model.criterion(model(x.float()), y.float()).backward()
    with mode():
        results = [model.get_hessian()]
        if not torch.is_autocast_enabled("cpu"):
            results.append(model.get_hessian_from_input(x.float(), y.float()))
    for result in results:
        assert_exact(result, expected, 1e-5)
