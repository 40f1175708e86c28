"""`O2Model.hessian(by=...)`: the Hessian by inputs, activations and chosen parameters."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from o2grad import O2Error, O2Model, O2Module, recompute
from tests.helpers.oracle import assert_exact, assert_spectrum_exact, flat, loop_hessian


def offsets_hessian(compute_loss, *shapes):
    """The reference: the Hessian by an offset of each shape, which `compute_loss` adds itself."""
    offsets = nn.ParameterList(torch.zeros(shape) for shape in shapes)
    return loop_hessian(lambda: compute_loss(*offsets), offsets)


def assert_reads(hessian, expected):
    assert_exact(hessian.to_dense(out=torch.full_like(expected, torch.nan)), expected)
    assert_exact(hessian.diagonal(), expected.diagonal())
    assert_exact(hessian @ torch.eye(len(expected)), expected)


def mlp(middle=nn.Tanh):
    return nn.Sequential(nn.Linear(3, 4), middle(), nn.Softplus(), nn.Linear(4, 2))


@pytest.fixture
def x():
    return torch.randn(5, 3, requires_grad=True)


@pytest.fixture
def y():
    return torch.randint(2, (5,))


class TimeFirst(nn.GRU):
    def forward(self, x):
        return super().forward(x)[0][-1]


def attention():
    encoder = nn.TransformerEncoderLayer(4, 2, 6, 0.0, "gelu", batch_first=True)
    return nn.Sequential(encoder, nn.Flatten())


@pytest.mark.parametrize(
    ("build", "shape", "seeds"),
    [
        (mlp, (5, 3), 3),
        (lambda: mlp(lambda: nn.BatchNorm1d(4)), (5, 3), None),
        (lambda: mlp(lambda: nn.Softmax(0)), (5, 3), None),
        (lambda: nn.Sequential(nn.Conv2d(2, 2, 2), nn.Mish(), nn.Flatten()), (5, 2, 3, 3), 18),
        (attention, (5, 2, 4), 8),
        (lambda: TimeFirst(2, 3), (3, 5, 2), 6),
    ],
)
def test_by_the_input_of_a_frozen_net(build, shape, seeds, y, tune):
    net, x = build().requires_grad_(False), torch.randn(shape, requires_grad=True)
    expected = offsets_hessian(lambda e: F.cross_entropy(net(x + e), y), shape)
    model = O2Model(net, F.cross_entropy)
    model.criterion(model(x), y).backward()
    with torch.no_grad():
        x += 1
    hessian = model.hessian(by={"x": x})
    assert_reads(hessian, expected)
    if seeds:
        assert hessian.explain().splitlines()[1].split()[2:6] == [
            *["fast,", "per", "sample"],
            str(seeds),
        ]
    tune(chunk_tensor_bytes=1500, seed_minor_least_seeds=2, seed_minor_exit_factor=0)
    assert_reads(hessian, expected)


def test_every_read(x, y):
    model = O2Model(net := mlp(), F.cross_entropy, memory_budget="64MB")
    hessian = model.hessian(model.criterion(model(x), y), by={"x.0": x})
    expected = offsets_hessian(lambda e: F.cross_entropy(net(x + e), y), x.shape)
    assert hessian.layers == ["x.0"]
    assert_spectrum_exact(hessian, expected)
    assert_exact(hessian.top(2)[0], torch.linalg.eigvalsh(expected)[-2:].flip(0))
    gradient = torch.autograd.grad(F.cross_entropy(net(x), y), x)[0]
    assert_exact(hessian.unflatten(hessian.gradient)["x.0"], gradient)
    d = torch.rand(15) + 0.5
    assert_reads(hessian + hessian.preconditioned(d**-2), expected * (1 + d * d[:, None]))

    jacobian = torch.autograd.functional.jacobian(net, x).view(10, 15)
    outer = offsets_hessian(lambda e: F.cross_entropy(net(x) + e, y), (5, 2))
    assert_reads(hessian.gauss_newton(), jacobian.T @ outer @ jacobian)
    loss = model.criterion(output := model(x), y)
    assert_reads(model.hessian(loss, by={"output": output}).gauss_newton(), outer)


@pytest.mark.parametrize("names", ["h", "h x", "a h", "h w b", "x a h w", "a.b a"])
def test_a_tensor_that_feeds_another_adds_to_it(names, x, y):
    model, w, b = O2Model(net := mlp()), net[3].weight, net[0].bias

    def run(**offsets):
        offset = lambda name: offsets.get(name, 0)  # noqa: E731
        a = F.linear(x + offset("x"), net[0].weight, b + offset("b")) + offset("a")
        h = a.tanh() + offset("h") + offset("a.b") if offsets else a.tanh()
        loss = F.cross_entropy(F.linear(h.sin() + a, w + offset("w")), y)
        return loss, {"x": x, "a": a, "h": h, "a.b": h, "w": w, "b": b}

    loss, tensors = run()
    by = {name: tensors[name] for name in names.split()}
    shapes = [tensor.shape for tensor in by.values()]
    expected = offsets_hessian(lambda *e: run(**dict(zip(by, e, strict=True)))[0], *shapes)
    hessian = model.hessian(loss, by=by)
    assert_reads(hessian, expected)
    assert hessian.layers == list(by)
    first, last = shapes[0].numel(), shapes[-1].numel()
    assert_exact(hessian.block(hessian.layers[0], hessian.layers[-1]), expected[:first, -last:])


def test_a_computed_weight_has_layer_calls(x, y):
    net = mlp()
    weight = F.normalize(net[0].weight)

    def loss(w, e=0):
        return F.cross_entropy(net[1:](F.linear(x, w, net[0].bias + e)), y)

    hessian = O2Model(net).hessian(loss(weight), by={"w": weight, "b": net[0].bias})
    assert_reads(hessian, offsets_hessian(lambda d, e: loss(weight.detach() + d, e), (4, 3), (4,)))
    assert "generic" not in hessian.explain()


def in_place(x, mark):
    return mark(F.relu(x * 2, inplace=True)).mul(x).sum().sin()


def view(x, mark):
    return (mark(x.exp().T[1:]).sum(0) * x[:, 0]).cos().sum()


def written_through_a_view(x, mark):
    h = x.exp().clone()
    h[:, 1].mul_(x[:, 0])
    return mark(h).logsumexp(1).prod()


def second_output(x, mark):
    deviation, mean = torch.std_mean(x.sin(), 1)
    return (deviation * mark(mean).exp()).sum()


def repaired(x, mark):
    return F.mish(mark(F.mish(x))).norm(dim=1).sum()


def within_a_repair(x, mark):
    norm = mark(x.norm(dim=1))
    return (norm**2).sum().log() + norm.sin().sum()


def checkpointed(x, mark):
    return checkpoint(lambda t: mark(t.sin()).exp().sum(1).log(), x, use_reentrant=False).sum()


@pytest.mark.parametrize("with_input", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        in_place,
        view,
        written_through_a_view,
        second_output,
        repaired,
        within_a_repair,
        checkpointed,
    ],
)
def test_kinds_of_activation(function, with_input, x):
    model, kept = O2Model(nn.Identity()), []
    model.watch(function(x, lambda t: kept.append(t) or t)).backward()
    by = {"h": kept[0], "x": x}
    expected = offsets_hessian(
        lambda d, e: function(x + e, lambda t: t + d), kept[0].shape, x.shape
    )
    if not with_input:
        del by["x"]
        expected = expected[:-15, :-15]
    assert_reads(model.hessian(by=by), expected)


@pytest.mark.parametrize("inner", [False, True])
def test_a_recomputed_net(inner, x, y):
    net, kept = nn.Sequential(*mlp()[:3], nn.Linear(4, 3), nn.Tanh(), *mlp()), []
    model = O2Model(recompute(net, x), F.cross_entropy)

    def loss(d, e):
        return F.cross_entropy(net[2:](net[:2](x + d) + e), y)

    expected = offsets_hessian(loss, (5, 3), (5, 4))
    if inner:
        net[1].register_forward_hook(lambda module, args, output: kept.append(output))
    model.criterion(model(x), y).backward()
    assert_reads(model.hessian(by={"x": x}), expected[:15, :15])
    if inner:
        assert_reads(model.hessian(by={"x": x, "h": kept[0]}), expected)
        assert_reads(model.hessian(by={"h": kept[0]}), expected[15:, 15:])


def test_an_activation_inside_a_custom_layer(x):
    class Squares(nn.Linear):
        def forward(self, x):
            self.squares = x.square()
            return super().forward(self.squares)

    class Declared(O2Module):
        def unfold(self, input):
            return input.square()

        def weight(self):
            return self.layer.weight

    model = O2Model(layer := Squares(3, 2, bias=False), custom_layers={Squares: Declared})
    hessian = model.hessian(model(x).sin().sum(), by={"x": x, "squares": layer.squares})
    expected = offsets_hessian(
        lambda d, e: F.linear((x + d).square() + e, layer.weight).sin().sum(), x.shape, x.shape
    )
    assert_reads(hessian, expected)


def test_a_loss_with_a_derivative_by_the_input(x):
    model = O2Model(mlp())

    def loss(x):
        return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().sum()

    hessian = model.hessian(loss(x), by={"x": x})
    assert_reads(hessian, offsets_hessian(lambda e: loss(x + e), x.shape))
    assert_exact(hessian.gradient, flat(torch.autograd.grad(loss(x), x), [x]))


def test_an_unwatched_backward_through_a_frozen_net_is_noticed(x, y):
    model = O2Model(mlp().requires_grad_(False), F.cross_entropy)
    model.criterion(model(x), y).backward()
    model(x).sum().backward()
    with pytest.raises(O2Error, match="did not watch"):
        model.hessian(by={"x": x})


def test_the_result_does_not_keep_the_graph(x):
    hidden = x.sin()
    hessian = O2Model(nn.Identity()).hessian(hidden.exp().sum(), by={"h": hidden, "x": x})
    hidden = weakref.ref(hidden)
    gc.collect()
    assert hidden() is None
    assert hessian.shape == (30, 30)


def test_what_is_refused(x, y):
    model = O2Model(mlp(), F.cross_entropy)
    late = x * 2
    loss = model.criterion(model(late), y)
    late += 1
    for by, message in [
        (x, "mapping"),
        ({}, "empty"),
        ({0: x}, "keys"),
        ({"x": [x]}, "dense tensor"),
        ({"y": y}, "int64"),
        ({"x": x.detach()}, "does not require grad"),
        ({"x": x, "again": x}, "same tensor"),
        ({"x": x, "row": x[0]}, r"does not depend on by\['row'\]"),
        ({"late": late}, "in place"),
    ]:
        with pytest.raises(O2Error, match=message):
            model.hessian(loss, by=by)
