"""What people do in a training loop: mixed precision, accumulation, clipping, compiling."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from o2grad import O2Error, O2Model, check
from tests.helpers.oracle import assert_every_read_exact, assert_exact, loop_hessian, watched
from tests.helpers.training import new_scaler, setting
from tests.helpers.zoo import Net, mlp


def own_passes(model, x, y):
    """The dense Hessian from each read that makes its own forward pass."""
    yield model.get_hessian_from_input(x, y)
    yield model.get_hessian_from_input(x, y, per_batch=True)
    yield model.hessian_over([(x[:4], y[:4]), (x[4:], y[4:])]).to_dense()
    check(model, x, y)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(dtype):
    model, x, y, expected = setting(torch.float32)
    plain, scaler = copy.deepcopy(model.module), new_scaler(init_scale=64.0)
    with torch.autocast(x.device.type, dtype):
        losses = model.criterion(model(x), y), F.mse_loss(plain(x), y)
        for dense in own_passes(model, x, y):
            assert_exact(dense, expected, 1e-5)
        assert torch.is_autocast_enabled(x.device.type)
    for loss in losses:
        scaler.scale(loss).backward()
    assert torch.equal(model.module[0].weight.grad, plain[0].weight.grad)
    with pytest.raises(O2Error, match=rf"layer '\d'.*{dtype}.*get_hessian_from_input"):
        model.get_hessian()


def test_a_read_under_autocast_keeps_its_precision():
    model, x, y, expected = setting(torch.float32)
    model.criterion(model(x), y).backward()
    with torch.autocast(x.device.type):
        assert_exact(model.get_hessian(), expected, 1e-5)
        assert_exact(model.hessian().eigvalsh(), torch.linalg.eigvalsh(expected), 1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_model_in_half_precision_is_refused(dtype):
    model, x, y, _ = setting(dtype)
    model.criterion(model(x), y).backward()
    for read in (
        model.get_hessian,
        lambda: next(own_passes(model, x, y)),
        lambda: check(model, x, y),
    ):
        with pytest.raises(O2Error, match="Keep the model in float32"):
            read()


def test_accumulation_clipping_and_evaluation():
    model, x, y, expected = setting()
    optimizer, parts = torch.optim.AdamW(model.parameters()), []
    for inputs, target in zip(x.chunk(3), y.chunk(3), strict=True):
        (model.criterion(model(inputs), target) / 3).backward()
        parts.append(model.hessian())
    assert nn.utils.clip_grad_norm_(model.parameters(), 1e-3) > 1e-3
    nn.utils.clip_grad_value_(model.parameters(), 1e-5)
    optimizer.step()
    optimizer.zero_grad()
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            model.criterion(model.eval()(x.flip(0)), y).item()
            assert_exact(model.get_hessian(), parts[-1].to_dense())
    assert_exact(sum(parts).to_dense(), expected)


def compiled(function):
    return torch.compile(function, backend="aot_eager")


def in_place(model):
    model.module = Net(lambda m, x: m.body(x), body=model.module)
    model.module.compile(backend="aot_eager")
    return model


def around_tanh(model):
    model.module[2] = Net(lambda _, h, tanh=compiled(lambda h: h.tanh()): tanh(h))  # noqa: B008
    return model


COMPILINGS = {
    "net": lambda model: O2Model(compiled(model.module), nn.MSELoss()),
    "wrapper": compiled,
    "in place": in_place,
    "function": around_tanh,
    "criterion": lambda model: O2Model(model.module, compiled(lambda a, b: F.mse_loss(a, b))),
}


@pytest.mark.filterwarnings("ignore")  # The compiler's own.
@pytest.mark.parametrize("name", COMPILINGS)
def test_compile(name):
    model, x, y, expected = setting()
    plain = copy.deepcopy(model.module)
    F.mse_loss(plain(x), y).backward()
    torch.compiler.reset()
    model = COMPILINGS[name](model)
    for stance in ("default", "fail_on_recompile"):
        model.zero_grad()
        with torch.compiler.set_stance(stance):
            model.criterion(model(x), y).backward()
        assert_exact(next(model.parameters()).grad, plain[0].weight.grad)
    with pytest.raises(O2Error, match=r"torch\.compile.*force_eager"):
        model.get_hessian()
    for dense in own_passes(model, x, y):
        assert_exact(dense, expected)
    with torch.compiler.set_stance("force_eager"):
        model.criterion(model(x), y).backward()
    assert_exact(model.get_hessian(), expected)


@pytest.mark.filterwarnings("ignore")  # The compiler's own.
@pytest.mark.parametrize("with_backward", [False, True])
def test_a_compiled_step_is_the_plain_one(with_backward):
    def step(x, y):
        loss = model.watch(2 * model.criterion(model(x), y))
        return loss.backward() if with_backward else loss

    model, x, y, expected = setting()
    plain = copy.deepcopy(model.module)
    (2 * F.mse_loss(plain(x), y)).backward()
    model.criterion(model(x), y).backward()
    torch.compiler.reset()
    whole = torch.compile(step, backend="aot_eager", fullgraph=not with_backward)
    for stance in ("default", "default", "fail_on_recompile"):
        model.zero_grad()
        with torch.compiler.set_stance(stance):
            whole(x, y) if with_backward else whole(x, y).backward()
        assert_exact(next(model.parameters()).grad, plain[0].weight.grad)
    with pytest.raises(O2Error, match=r"torch\.compile.*force_eager"):
        model.get_hessian()
    with torch.compiler.set_stance("force_eager"):
        whole(x, y) if with_backward else whole(x, y).backward()
    assert_exact(model.get_hessian(), 2 * expected)


@pytest.mark.filterwarnings("ignore")  # The compiler's own.
@pytest.mark.parametrize("with_backward", [False, True])
@pytest.mark.parametrize("own", [False, True], ids=["criterion", "watch"])
def test_a_step_with_the_eager_backend_is_read(own, with_backward):
    def step(x, y):
        loss = model.watch(F.mse_loss(model(x), y)) if own else model.criterion(model(x), y)
        loss = 2 * loss
        if with_backward:
            loss.backward()
            optimizer.step()
        return loss

    model, x, y, expected = setting()
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    torch.compiler.reset()
    whole = torch.compile(step, backend="eager")
    for stance in ("default", "default", "fail_on_recompile"):
        with torch.compiler.set_stance(stance):
            whole(x, y) if with_backward else whole(x, y).backward()
        assert_exact(model.get_hessian(), 2 * expected)
    if not with_backward:
        torch.compiler.reset()
        torch.compile(step, backend="eager", fullgraph=True)(x, y).backward()
        with pytest.raises(O2Error, match="force_eager"):
            model.get_hessian()


def lazy_net():
    return nn.Sequential(nn.LazyConv1d(2, 2), nn.LazyBatchNorm1d(), nn.Flatten(), nn.LazyLinear(2))


def test_lazy_modules():
    x, y = torch.randn(6, 2, 3), torch.randn(6, 2)
    trained, read = O2Model(lazy_net(), nn.MSELoss()), O2Model(lazy_net(), nn.MSELoss())
    trained.criterion(trained(x), y).backward()
    dense = read.get_hessian_from_input(x, y)
    norm = read.module[1]
    assert not norm.running_mean.any() and not norm.num_batches_tracked
    for model, found in [(trained, trained.get_hessian()), (read, dense)]:
        assert_exact(found, loop_hessian(lambda: F.mse_loss(model(x), y), model))  # noqa: B023


@pytest.mark.parametrize(
    ("axes", "layout"), [(2, torch.channels_last), (3, torch.channels_last_3d)]
)
def test_channels_last(axes, layout, every_strategy):
    conv, norm, pool = (getattr(nn, f"{name}{axes}d") for name in ("Conv", "BatchNorm", "MaxPool"))
    body = [conv(2, 2, 2), norm(2), nn.SiLU(), conv(2, 2, 2, groups=2), nn.GroupNorm(1, 2), pool(2)]
    net = nn.Sequential(*body, nn.Flatten(), nn.Linear(2, 2)).to(memory_format=layout)
    x, y = torch.randn(3, 2, *[4] * axes).to(memory_format=layout), torch.randn(3, 2)
    assert not net[0].weight.is_contiguous()
    model, expected = watched(net, nn.MSELoss(), x, y)
    for _ in every_strategy():
        assert_every_read_exact(model, expected)
    check(model, x, y)


REFUSALS = {
    "no second derivative": (
        lambda h: torch.segment_reduce(h, "max", lengths=torch.tensor([2, 2, 2]))[[0, 1, 2] * 2],
        "segment_reduce .*",
        "simpler ones",
    ),
    "infinite slope": (lambda h: (h - h.detach()).abs().sqrt(), "sqrt .*", "epsilon"),
    "NaN": (lambda h: h.log().sin(), "sin .*", "NaN"),
    "wrong gradient": (
        lambda h: h.as_strided_scatter(h[:2, :2], (2, 2), (2, 1)),
        "as_strided_scatter .*",
        "slice_scatter",
    ),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_a_refusal_names_the_operation_the_layer_and_a_remedy(name):
    function, operation, remedy = REFUSALS[name]
    net = Net(lambda m, x: m.body(x), body=mlp(Net(lambda _, h: function(h))))
    model = O2Model(net, nn.MSELoss())
    model.criterion(model(torch.randn(6, 3)), torch.randn(6, 2)).backward()
    for read in (model.get_hessian, lambda: model.hessian().top(1)):
        with pytest.raises(O2Error, match=f"{operation}in the layer 'body.1'.*{remedy}"):
            read()
