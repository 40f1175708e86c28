"""Gradients that reach a parameter other than as the graph says."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.init import zeros_
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from o2grad import O2Error, O2Model, internals, recompute
from o2grad.capture.produced import ProducedGradients
from tests.helpers.oracle import assert_every_read_exact, assert_exact, flat, loop_hessian
from tests.helpers.recomputed import stack
from tests.helpers.zoo import Net, mlp

MSE = nn.MSELoss()


def by_nested_backward(block, x, upstream):
    block(x).backward(upstream)
    return x.grad


def by_writing_grad(block, x, upstream):
    first, *others = torch.autograd.grad(block(x), [x, *block.parameters()], upstream)
    for parameter, gradient in zip(block.parameters(), others, strict=True):
        parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)
    return first


class Hiding(torch.autograd.Function):
    """Runs a block whose parameters are none of its inputs."""

    @staticmethod
    def forward(ctx, x, block, differentiate):
        ctx.x, ctx.block, ctx.differentiate = x.detach(), block, differentiate
        return block(x)

    @staticmethod
    def backward(ctx, upstream):
        with torch.enable_grad():
            x = ctx.x.clone().requires_grad_()
            return ctx.differentiate(ctx.block, x, upstream.detach()), None, None


READS = {
    "watched": lambda model, x, y: model.get_hessian(),
    "of a loss": lambda model, x, y: model.hessian(MSE(model(x), y)),
    "own pass": lambda model, x, y: model.get_hessian_from_input(x.requires_grad_(), y),
}


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("frozen", [False, True], ids=["", "first"])
@pytest.mark.parametrize("differentiate", [by_nested_backward, by_writing_grad])
def test_a_function_that_trains_its_own_block(differentiate, frozen, read):
    def run(self, x):
        h = self.stem(x)
        return self.head(self.apply_block(h))

    net = Net(run, stem=nn.Linear(3, 3), block=mlp(out=3), head=nn.Linear(3, 2))
    net.apply_block = lambda h: Hiding.apply(h, net.block, differentiate)
    net.stem.requires_grad_(not frozen)
    model, x, y = O2Model(net, MSE), torch.randn(5, 3, requires_grad=True), torch.randn(5, 2)
    model.criterion(model(x), y).backward()
    parameters, fired = list(net.parameters()), []
    net.block[0].weight.register_post_accumulate_grad_hook(fired.append)
    before = flat([p.grad for p in parameters], parameters)
    for _ in range(2):
        with pytest.raises(O2Error, match="outside the loss's graph"):
            READS[read](model, x, y)
    assert torch.equal(flat([p.grad for p in parameters], parameters), before) and not fired

    net.apply_block = lambda h: checkpoint(net.block, h, use_reentrant=False)
    model.criterion(model(x), y).backward()
    assert_exact(model.get_hessian(), loop_hessian(lambda: MSE(net(x), y), net))


def test_a_hook_that_goes_on_with_another_backward():
    net = mlp()
    model, x, y = O2Model(net, MSE), torch.randn(5, 3), torch.randn(5, 2)
    hidden = net[:2](x)
    rest = hidden.detach().requires_grad_()
    rest.register_hook(hidden.backward)
    model.criterion(net[2](rest), y).backward()
    with pytest.raises(O2Error, match=r"'0\.weight' gets a gradient outside"):
        model.hessian()


HOOKS = {
    "tensor": lambda h, change: h.register_hook(change),
    "node before": lambda h, change: h.grad_fn.register_prehook(lambda g: (change(g[0]),)),
    "node after": lambda h, change: h.grad_fn.register_hook(lambda g, _: (change(g[0]),)),
}
CHANGES = {
    "reversed": torch.neg,
    "scaled a little": lambda g: 1.001 * g,
    "clipped": lambda g: g.clamp(max=0.9 * g.max()),
    "one sample dropped": lambda g: g * (torch.arange(len(g), device=g.device) > 0)[:, None],
}


def hooked(kind, change):
    def run(self, x):
        HOOKS[kind](h := self.first(x).tanh(), change)
        return self.last(h)

    return Net(run, first=nn.Linear(3, 4), last=nn.Linear(4, 2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("kind", HOOKS)
def test_a_hook_that_changes_a_gradient(kind, change, dtype):
    model = O2Model(hooked(kind, CHANGES[change]).to(dtype), MSE)
    x, y = torch.randn(5, 3, dtype=dtype), torch.randn(5, 2, dtype=dtype)
    for _ in range(2):
        (loss := model.criterion(model(x), y)).backward()
        for read in (model.hessian, lambda loss=loss: model.hessian(loss)):
            with pytest.raises(O2Error, match=r"hook changed what backward\(\) gave 'first\."):
                read()


def test_a_hook_is_noticed_in_a_graph_from_before_the_last_backward():
    net, x, y = mlp(), torch.randn(5, 3), torch.randn(5, 2)
    model = O2Model(net, MSE)
    (output := model(x)).register_hook(torch.neg)
    model.criterion(model(x), y).backward()
    model.criterion(output, y).backward()
    with pytest.raises(O2Error, match="hook changed"):
        model.hessian()


@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_a_module_hook_and_its_removal():
    net, x, y = mlp(), torch.randn(5, 3), torch.randn(5, 2)
    handle = net[1].register_full_backward_hook(lambda _, given, __: (given[0].relu(),))
    model = O2Model(net, MSE)
    model.criterion(model(x), y).backward()
    with pytest.raises(O2Error, match="hook changed"):
        model.hessian()
    handle.remove()
    model.criterion(model(x), y).backward()
    assert_exact(model.get_hessian(), loop_hessian(lambda: MSE(net(x), y), net))


def test_a_hook_before_the_parameters_does_not_matter():
    generator, critic = mlp(out=3), mlp()
    model, y = O2Model(critic, MSE), torch.randn(5, 2)
    (fake := generator(torch.randn(5, 3))).register_hook(torch.neg)
    model.criterion(model(fake), y).backward()
    assert_exact(model.get_hessian(), loop_hessian(lambda: MSE(critic(fake.detach()), y), critic))


def noted(model):
    return ProducedGradients.among(root.edge[0] for root in model._watcher.record().roots)


def test_a_hook_is_noticed_from_any_multiple_of_the_loss_and_beside_another_thread():
    def other_step():
        other = O2Model(nn.Linear(1, 1))
        other.watch(other(torch.ones(1)).sum()).backward()

    model = O2Model(hooked("tensor", torch.neg), MSE)
    loss = model.criterion(model(torch.randn(5, 3)), torch.randn(5, 2))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(other_step).result()
    (loss / 2).backward(retain_graph=True)
    for each in (None, loss, 3 * loss):
        with pytest.raises(O2Error, match="hook changed"):
            model.hessian(each)


def test_a_hook_that_writes_grad():
    def write(upstream):
        (net[0].weight.grad,) = torch.autograd.grad(hidden, net[0].weight, upstream)

    model = O2Model(net := mlp(), MSE)
    rest = (hidden := net[:2](torch.randn(5, 3))).detach().requires_grad_()
    rest.register_hook(write)
    model.criterion(net[2](rest), torch.randn(5, 2)).backward()
    with pytest.raises(O2Error, match=r"'0\.weight' gets a gradient outside"):
        model.hessian()


def test_a_function_that_also_trains_a_parameter_of_the_graph():
    net = Net(lambda self, x: self.a(Hiding.apply(x, self.a, by_writing_grad)), a=mlp(out=3))
    model, x = O2Model(net), torch.randn(5, 3, requires_grad=True)
    model.watch(model(x).square().sum()).backward()
    with pytest.raises(O2Error, match="outside the loss's graph"):
        model.hessian()


def test_a_function_may_look_at_grad():
    class Looking(torch.autograd.Function):
        @staticmethod
        def forward(ctx, h):
            return h.clone()

        @staticmethod
        def backward(ctx, upstream):
            seen.append(net[0].weight.grad)
            return upstream

    seen, x, y = [], torch.randn(5, 3), torch.randn(5, 2)
    net = mlp(Net(lambda _, h: Looking.apply(h)), nn.Tanh())
    expected, model = loop_hessian(lambda: MSE(net[2:](net[0](x)), y), net), O2Model(net, MSE)
    model.criterion(model(x), y).backward()
    assert_exact(model.get_hessian(), expected)
    assert torch.equal(seen[-1], net[0].weight.grad)


@pytest.mark.cpu
def test_a_sparse_part_of_a_gradient_is_no_hook():
    table, words = nn.Embedding(4, 2, sparse=True), torch.tensor([0, 1, 1])
    model = O2Model(table)
    (rows := model(words)).register_hook(lambda gradient: None)
    model.watch((rows.tanh() @ table.weight.T).square().sum()).backward()
    weight = table.weight
    expected = loop_hessian(lambda: (weight[words].tanh() @ weight.T).square().sum(), table)
    assert_exact(model.get_hessian(), expected)


def looking(run):
    def with_a_hook(self, x):
        (output := run(self.body, x)).register_hook(lambda gradient: None)
        return output

    return with_a_hook


@pytest.mark.parametrize("how", ["plain", "checkpoint", "recompute", "scaled", "weighted"])
def test_a_hook_that_only_looks(how):
    body, x, y = stack(6, 3, lambda: nn.BatchNorm1d(3), nn.Tanh), *torch.randn(2, 200, 3)
    body[3].weight = body[0].weight
    expected = loop_hessian(lambda: MSE(body(x), y), body)
    run = {"checkpoint": lambda f, x: checkpoint(f, x, use_reentrant=False)}.get(
        how, nn.Module.__call__
    )
    model = O2Model(Net(looking(run), body=recompute(body, x) if how == "recompute" else body), MSE)
    loss, scaler = model.criterion(model(x), y), torch.amp.GradScaler(x.device.type)
    (scaler.scale(loss) if how == "scaled" else loss).backward(
        torch.tensor(1 + (how == "weighted"), dtype=loss.dtype)
    )
    assert noted(model)[0].sketches
    assert_exact(model.get_hessian(), expected * (1 + (how == "weighted")))


def test_the_rounding_of_a_confident_net_is_no_hook():
    net, x = nn.Linear(3, 3).float(), torch.eye(3).float()
    net.weight.data = 17 * x
    model = O2Model(net, F.cross_entropy)
    (output := model(x)).register_hook(lambda gradient: None)
    model.criterion(output, torch.arange(3)).backward()
    assert model.hessian().trace() > 0


def test_steps_without_hooks_note_nothing():
    model = O2Model(Net(lambda self, x: self.body(x), body=mlp(Net(lambda _, h: h.sin()))), MSE)
    for _ in range(3):
        model.criterion(model(torch.randn(5, 3)), torch.randn(5, 2)).backward()
        assert not noted(model)
        model.get_hessian()


def test_a_selective_checkpoint_keeps_its_cache_for_training():
    def contexts():
        return create_selective_checkpoint_contexts([torch.ops.aten.addmm.default])

    def run(self, x):
        return checkpoint(self.body, x, use_reentrant=False, context_fn=contexts)

    net, x, y = Net(run, body=mlp(nn.Tanh(), nn.Dropout())), torch.randn(5, 3), torch.randn(5, 2)
    model, expected = O2Model(net, MSE), loop_hessian(lambda: MSE(net.body(x), y), net)
    loss = model.criterion(model(x), y)
    before = model.hessian(loss)
    loss.backward()
    assert_exact(before.to_dense(), expected)
    assert_exact(flat([p.grad for p in net.parameters()], net.parameters()), before.gradient)
    assert_every_read_exact(model, expected)


UNWATCHED_READS = {
    "of a loss": lambda model, x, y: model.hessian(MSE(model(x), y)).to_dense(),
    "of the bare net": lambda model, x, y: model.hessian(MSE(model.module(x), y)).to_dense(),
    "own pass": lambda model, x, y: model.get_hessian_from_input(x, y),
    "loader": lambda model, x, y: model.hessian_over([(x[:2], y[:2]), (x[2:], y[2:])]).to_dense(),
}


def in_place(gradient):
    gradient *= 2


def through_a_helper(gradient):
    in_place(gradient)


def through_a_library(gradient):
    zeros_(gradient)


def by_a_mask(gradient):
    gradient[0] = 0


def rebinding(gradient):
    gradient = 2 * gradient
    return gradient


@pytest.mark.parametrize("read", UNWATCHED_READS)
@pytest.mark.parametrize("kind", HOOKS)
def test_a_read_with_no_backward_notices_a_hook(kind, read):
    x, y = torch.randn(5, 3), torch.randn(5, 2)
    changes = [*CHANGES.values()]
    if kind == "tensor":
        changes += [in_place, through_a_helper, through_a_library, by_a_mask, rebinding]
        changes += [lambda g: g.neg_()]
    for change in changes:
        with pytest.raises(O2Error, match=r"'first.*gradient hook .* changes a gradient"):
            UNWATCHED_READS[read](O2Model(hooked(kind, change), MSE), x, y)


MODULE_HOOKS = {
    "full": lambda m: m.register_full_backward_hook(lambda _, given, __: (-given[0],)),
    "before": lambda m: m.register_full_backward_pre_hook(lambda _, given: (-given[0],)),
    "legacy": lambda m: m.register_backward_hook(lambda _, given, __: (-given[0],)),
    "forward": lambda m: m.register_forward_hook(lambda _, __, h: h.register_hook(torch.neg) and h),
}


@pytest.mark.parametrize("read", UNWATCHED_READS)
@pytest.mark.parametrize("kind", MODULE_HOOKS)
def test_a_read_with_no_backward_notices_a_module_hook_and_the_remedy_works(kind, read):
    model, x, y = O2Model(net := mlp(), MSE), torch.randn(5, 3), torch.randn(5, 2)
    with MODULE_HOOKS[kind](net[1]), pytest.raises(O2Error, match="leave the hook out"):
        UNWATCHED_READS[read](model, x, y)
    assert_exact(UNWATCHED_READS[read](model, x, y), loop_hessian(lambda: MSE(net(x), y), net))


class Camera:
    """Keeps a gradient as Grad-CAM does."""

    def __init__(self, seen):
        self.seen = seen

    def keep(self, gradient):
        self.grad = gradient.detach()
        self.seen.append(self.grad)
        return gradient

    def __call__(self, module, _, outputs):
        self.seen.append(outputs[0].mean(0))

    def log(self, value):
        self.seen += [value]


@pytest.mark.parametrize("read", UNWATCHED_READS)
def test_hooks_that_visibly_only_look_do_not_fire(read):
    def run(self, x):
        h = self.body[0](x)
        h.register_hook(seen.append)
        h.register_hook(lambda g: seen.append(g.norm()))
        h.register_hook(lambda g: camera.log(g.norm()))
        h.register_hook(camera.keep)
        h.retain_grad()
        return self.body[1:](h)

    body, x, y, seen = mlp(), torch.randn(5, 3), torch.randn(5, 2), []
    expected, camera = loop_hessian(lambda: MSE(body(x), y), body), Camera(seen)
    body[1].register_full_backward_hook(camera)
    body[0].weight.register_hook(lambda g: seen.append(g) or -g)
    assert_exact(UNWATCHED_READS[read](O2Model(Net(run, body=body), MSE), x, y), expected)
    assert not seen


@pytest.mark.parametrize("read", UNWATCHED_READS)
@pytest.mark.parametrize("kind", HOOKS)
def test_hooks_that_change_nothing_here_pass_their_trial(kind, read):
    x, y = torch.randn(5, 3), torch.randn(5, 2)
    for change in (torch.nan_to_num, lambda g: g.clamp(-100, 100)):
        net = hooked(kind, change)
        expected = loop_hessian(lambda net=net: MSE(net.last(net.first(x).tanh()), y), net)
        assert_exact(UNWATCHED_READS[read](O2Model(net, MSE), x, y), expected)


def test_a_hook_before_the_parameters_needs_no_trial():
    generator, critic, y = mlp(out=3), mlp(), torch.randn(5, 2)
    (fake := generator(torch.randn(5, 3))).register_hook(torch.neg)
    critic[0].register_full_backward_hook(lambda _, given, __: (-given[0],))
    found = O2Model(critic).hessian(MSE(critic(fake), y)).to_dense()
    assert_exact(found, loop_hessian(lambda: MSE(critic[1:](critic[0].forward(fake)), y), critic))


class Equilibrium(nn.Linear):
    def step(self, z, x):
        return (0.5 * super().forward(z) + x).tanh()

    def forward(self, x):
        with torch.no_grad():
            z = x
            for _ in range(40):
                z = self.step(z, x)
        new = self.step(z.requires_grad_(), x)

        def implicit(gradient):
            self.handle.remove()
            total = gradient + 0 * torch.rand(())
            for _ in range(40):
                total = gradient + torch.autograd.grad(new, z, total, retain_graph=True)[0]
            return total

        self.handle = new.register_hook(implicit)
        return new


def test_the_trial_of_an_equilibrium_layer_leaves_its_backward_as_it_was():
    model, (x, y) = O2Model(net := Equilibrium(3, 3), MSE), torch.randn(2, 5, 3)
    (expected,) = torch.autograd.grad(MSE(net(x), y), net.weight)
    loss, state = MSE(model(x), y), torch.get_rng_state()
    for read in (lambda: model.hessian(loss), lambda: model.get_hessian_from_input(x, y)):
        with pytest.raises(O2Error, match=r"implicit' changes a gradient.*equilibrium"):
            read()
    assert net.weight.grad is None and torch.equal(torch.get_rng_state(), state)
    loss.backward()
    assert torch.equal(net.weight.grad, expected)


def test_a_hook_that_would_go_on_with_another_backward():
    net, x, y = mlp(), torch.randn(5, 3), torch.randn(5, 2)
    rest = (hidden := net[:2](x)).detach().requires_grad_()
    rest.register_hook(hidden.backward)
    with pytest.raises(O2Error, match="outside the loss's graph"):
        O2Model(net).hessian(MSE(net[2](rest), y))
    assert net[0].weight.grad is None


@pytest.mark.parametrize("kind", HOOKS)
def test_a_hook_that_met_a_gradient_of_zero(kind):
    model, x = O2Model(hooked(kind, torch.neg), MSE), torch.randn(5, 3)
    model.criterion(output := model(x), output.detach()).backward()
    with pytest.raises(O2Error, match="changes a gradient"):
        model.hessian()


def test_a_hook_that_fails_its_trial_and_the_remedy():
    def fussy(gradient):
        assert internals.in_backward()
        return gradient.clone()

    model, x, y = O2Model(net := hooked("tensor", fussy), MSE), torch.randn(5, 3), torch.randn(5, 2)
    with pytest.raises(O2Error, match="read after a watched backward"):
        model.get_hessian_from_input(x, y)
    model.criterion(model(x), y).backward()
    assert_exact(model.get_hessian(), loop_hessian(lambda: MSE(net(x), y), net))


@pytest.mark.filterwarnings("ignore")  # The compiler's own.
def test_a_tensor_hook_still_compiles():
    def step(x):
        (h := x.sin()).register_hook(lambda g: 2 * g)
        return h.sum()

    x = torch.randn(3, requires_grad=True)
    torch.compile(step, backend="aot_eager", fullgraph=True)(x).backward()
    assert_exact(x.grad, 2 * x.cos())


@pytest.mark.filterwarnings("ignore")  # The compiler's own.
def test_registering_a_hook_is_still_pytorchs_own_call():
    class Log(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args)

    seen, h = [], torch.ones(2, requires_grad=True).sin()
    with Log():
        h.register_hook(print)
    assert seen == [torch.Tensor.register_hook] and not hasattr(seen[0], "__wrapped__")

    def step(layer, x):
        handle = layer.register_forward_hook(lambda _, __, output: -output)
        return layer(x), handle

    output, _ = torch.compile(step, backend="eager")(nn.Identity(), h.detach())
    assert output.equal(-h)


class Importance:
    """Keeps statistics in ways that its source cannot tell from a change of the gradient."""

    def __init__(self):
        self.total, self.calls, self.log = torch.zeros(()), 0, {"norms": []}
        self.generator = torch.Generator()

    def __call__(self, module, _, outputs):
        self.total.add_(outputs[0].abs().sum())
        self.calls += 1
        self.log["norms"].append(outputs[0].norm() + torch.rand((), generator=self.generator))
        module.last = outputs[0]

    def state(self):
        return self.total.item(), self.calls, [*self.log["norms"]], self.generator.get_state().sum()


@pytest.mark.parametrize("read", UNWATCHED_READS)
def test_a_trial_leaves_the_state_of_a_hook_alone(read):
    def clip(gradient):
        nonlocal calls
        calls += 1
        kept["last"] = gradient
        return gradient.clamp(-100, 100)

    net, x, y = mlp(), torch.randn(5, 3), torch.randn(5, 2)
    expected, calls, kept = loop_hessian(lambda: MSE(net(x), y), net), 0, {}
    net[1].register_full_backward_hook(importance := Importance())
    net[2].register_forward_hook(lambda _, __, h: h.register_hook(clip) and None)
    MSE(net(x), y).backward()
    before = importance.state(), net[1].last, kept["last"]
    assert_exact(UNWATCHED_READS[read](O2Model(net, MSE), x, y), expected)
    assert calls == 1 and importance.state() == before[0]
    assert net[1].last is before[1] and kept["last"] is before[2]
