"""The forms in which loaders yield their batches."""

from collections import namedtuple
from dataclasses import make_dataclass

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from o2grad import O2Error, O2Model
from tests.helpers import zoo
from tests.helpers.oracle import assert_exact, loop_hessian

MSE = nn.MSELoss()


class One(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


class Two(One):
    def forward(self, x, mask):
        return super().forward(x * mask)


class Masked(One):
    def forward(self, x, mask=None):
        return super().forward(x if mask is None else x * mask)


class Conditional(One):
    def forward(self, x, y=None):
        return super().forward(x if y is None else x + y)


class Open(One):
    def forward(self, x, **others):
        return super().forward(x + others.get("y", 0))


class Whole(One):
    def forward(self, batch):
        return super().forward(batch["x"] * batch["mask"])


def weighted(out, y, weight):
    return (weight * (out - y).square()).sum() / weight.sum()


def alone(out):
    return out.pow(4).mean()


def loader(form):
    """Seven samples in batches of three. All tensors have one shape, so a mix-up would run."""
    x, y, w = torch.rand(3, 7, 3)
    return DataLoader([form(x[n], y[n], w[n], n) for n in range(7)], 3), x, y, w


Reversed = namedtuple("Reversed", "label image")
Indexed = namedtuple("Indexed", "image target index")


@pytest.mark.parametrize(
    "form",
    [
        lambda x, y, w, n: {"image": x, "label": y},
        lambda x, y, w, n: {"labels": y, "pixels": x},
        lambda x, y, w, n: {"x": x, "y": y},
        lambda x, y, w, n: {"answer": y, "x": x},
        lambda x, y, w, n: {"idx": n, "target": y, "image": x, "path": f"{n}.png"},
        lambda x, y, w, n: Reversed(y, x),
        lambda x, y, w, n: Indexed(x, y, n),
    ],
)
def test_named_entries(form):
    net, (batches, x, y, _) = One(3, 3), loader(form)
    expected = loop_hessian(lambda: MSE(net(x), y), net)
    assert_exact(O2Model(net, MSE).hessian_over(batches).to_dense(), expected)


def test_the_name_of_variable_arguments_is_no_keyword():
    net = zoo.Net(lambda m, x: m.body(x), body=One(3, 3))
    net.forward = lambda *inputs: net.body(*inputs)
    batches, x, y, _ = loader(lambda x, y, w, n: {"inputs": x, "targets": y})
    found = O2Model(net, MSE).hessian_over(batches).to_dense()
    assert_exact(found, loop_hessian(lambda: MSE(net(x), y), net))


def test_a_dataclass():
    record, net, (x, y) = make_dataclass("Record", ["y", "x"]), One(3, 3), torch.rand(2, 5, 3)
    found = O2Model(net, MSE).hessian_over([record(y[:2], x[:2]), record(y[2:], x[2:])]).to_dense()
    assert_exact(found, loop_hessian(lambda: MSE(net(x), y), net))


@pytest.mark.parametrize(
    ("kind", "form"),
    [
        (Two, lambda x, y, w, n: (x, w, y)),
        (Two, lambda x, y, w, n: {"label": y, "mask": w, "x": x}),
        (Masked, lambda x, y, w, n: {"label": y, "mask": w, "x": x}),
    ],
)
def test_two_inputs_and_a_target(kind, form):
    net, (batches, x, y, w) = kind(3, 3), loader(form)
    expected = loop_hessian(lambda: MSE(net(x, w), y), net)
    assert_exact(O2Model(net, MSE).hessian_over(batches).to_dense(), expected)


@pytest.mark.parametrize(
    ("form", "criterion"),
    [
        (lambda x, y, w, n: (x, y, w), weighted),
        (lambda x, y, w, n: {"weight": w, "image": x, "label": y}, weighted),
        (lambda x, y, w, n: (x, (y, w)), lambda out, both: weighted(out, *both)),
    ],
)
def test_a_criterion_that_takes_weights(form, criterion):
    net, (batches, x, y, w) = Masked(3, 3), loader(form)
    expected = loop_hessian(lambda: weighted(net(x), y, w), net)
    assert_exact(O2Model(net, criterion).hessian_over(batches).to_dense(), expected)


@pytest.mark.parametrize("form", [lambda x, *_: x, lambda x, *_: (x,), lambda x, *_: {"x": x}])
def test_a_criterion_that_takes_no_target(form):
    net, (batches, x, *_) = One(3, 3), loader(form)
    expected = loop_hessian(lambda: alone(net(x)), net)
    assert_exact(O2Model(net, alone).hessian_over(batches).to_dense(), expected)


@pytest.mark.parametrize(
    ("kind", "form"),
    [
        (One, lambda x, y, w, n: x),
        (One, lambda x, y, w, n: (x, y, n)),
        (One, lambda x, y, w, n: (x, y, w)),
        (Conditional, lambda x, y, w, n: (x, y, w)),
        (Masked, lambda x, y, w, n: (x, y, w)),
        (Conditional, lambda x, y, w, n: {"x": x, "y": y}),
        (Open, lambda x, y, w, n: {"x": x, "y": y}),
        (Whole, lambda x, y, w, n: {"x": x, "mask": w, "answer": y}),
        (One, lambda x, y, w, n: {"image": x, "mask": y}),
        (One, lambda x, y, w, n: {"x": x, "label": y, "weight": w}),
        (One, lambda x, y, w, n: {"x": x, "label": y, "target": w}),
        (Masked, lambda x, y, w, n: {"x": x, "padding": w, "labels": y}),
        (Masked, lambda x, y, w, n: {"idx": x, "mask": w, "labels": y}),
    ],
)
def test_an_unclear_form_is_refused(kind, form):
    with pytest.raises(O2Error, match=r"pairs? \(inputs, target\)"):
        O2Model(kind(3, 3), MSE).hessian_over(loader(form)[0])


def test_an_entry_that_the_net_and_the_criterion_could_both_take_is_refused():
    model = O2Model(Masked(3, 3), lambda out, y, weight=1: (weight * (out - y).square()).mean())
    with pytest.raises(O2Error, match="not known what each is for"):
        model.hessian_over(loader(lambda x, y, w, n: (x, y, w))[0])


def test_a_failure_says_how_the_batch_was_read_and_the_remedy_works():
    net, (x, y) = Two(3, 3), torch.rand(2, 7, 3)
    batches, model = DataLoader(TensorDataset(x, torch.rand(7, 5), y), 3), O2Model(net, MSE)
    with pytest.raises(O2Error, match=r"first 2 entries as the net's inputs.*go in a tuple"):
        model.hessian_over(batches)
    found = model.hessian_over([((x, x), y) for x, _, y in batches]).to_dense()
    assert_exact(found, loop_hessian(lambda: MSE(net(x, x), y), net))


def test_a_net_with_variable_keywords_gets_every_key_but_the_labels():
    net, (batches, x, y, _) = Open(3, 3), loader(lambda x, y, w, n: {"x": x, "y": y})
    found = O2Model(net, lambda out, _: alone(out)).hessian_over(batches).to_dense()
    assert_exact(found, loop_hessian(lambda: alone(net(x, y=y)), net))


def test_a_key_for_an_option_of_the_criterion_is_refused_and_the_remedy_works():
    net = Open(3, 3)
    batches, x, y, w = loader(lambda x, y, w, n: {"x": x, "labels": y, "weight": w})
    with pytest.raises(O2Error, match="several targets go in a tuple"):
        O2Model(net, lambda out, y, weight=1: weighted(out, y, weight)).hessian_over(batches)
    pairs = [(b["x"], (b["labels"], b["weight"])) for b in batches]
    found = O2Model(net, lambda out, both: weighted(out, *both)).hessian_over(pairs).to_dense()
    assert_exact(found, loop_hessian(lambda: weighted(net(x), y, w), net))


def test_a_key_that_the_criterion_requires_and_the_net_names_goes_to_both():
    net, (batches, x, y, w) = Masked(3, 3), loader(lambda x, y, w, n: {"x": x, "y": y, "mask": w})
    found = O2Model(net, lambda out, y, mask: weighted(out, y, mask)).hessian_over(batches)
    assert_exact(found.to_dense(), loop_hessian(lambda: weighted(net(x, w), y, w), net))


def test_the_remedy_for_a_net_that_takes_the_whole_mapping():
    net, (batches, x, y, w) = Whole(3, 3), loader(lambda x, y, w, n: {"x": x, "mask": w, "z": y})
    with pytest.raises(O2Error, match=r"whole mapping gets it from \(b, b\['y'\]\)"):
        O2Model(net, MSE).hessian_over(batches)
    found = O2Model(net, MSE).hessian_over([(b, b["z"]) for b in batches]).to_dense()
    assert_exact(found, loop_hessian(lambda: MSE(net({"x": x, "mask": w}), y), net))


class WholeOfOne(One):
    def forward(self, batch):
        return super().forward(batch["x"])


class Told(One):
    def forward(self, x, y):
        return super().forward(x + y)


@pytest.mark.parametrize("budget", [None, "20MB"])
@pytest.mark.parametrize(
    ("kind", "form", "output"),
    [
        (Whole, lambda x, y, w, n: {"x": x, "mask": w, "y": y}, lambda x, y, w: x * w),
        (WholeOfOne, lambda x, y, w, n: {"x": x, "label": y}, lambda x, y, w: x),
        (Open, lambda x, y, w, n: {"x": x, "label": y}, lambda x, y, w: x),
        (Told, lambda x, y, w, n: {"x": x, "y": y}, lambda x, y, w: x + y),
    ],
)
def test_a_form_that_runs_in_one_way_only(kind, form, output, budget):
    net, (batches, x, y, w) = kind(3, 3), loader(form)
    found = O2Model(net, MSE, memory_budget=budget).hessian_over(batches).to_dense()
    assert_exact(found, loop_hessian(lambda: MSE(One.forward(net, output(x, y, w)), y), net))


def test_the_remedy_for_a_target_that_the_net_names():
    net, (batches, x, y, _) = Conditional(3, 3), loader(lambda x, y, w, n: {"x": x, "y": y})
    with pytest.raises(O2Error, match=r"read with no target.*the target 'labels'"):
        O2Model(net, MSE).hessian_over(batches)
    found = O2Model(net, MSE).hessian_over([{"x": b["x"], "labels": b["y"]} for b in batches])
    assert_exact(found.to_dense(), loop_hessian(lambda: MSE(net(x), y), net))


def test_the_remedy_for_an_optional_input_that_a_loader_puts_in_a_list():
    net, (batches, x, y, w) = Masked(3, 3), loader(lambda x, y, w, n: ((x, w), y))
    with pytest.raises(O2Error, match="a list, which is not a tuple"):
        O2Model(net, MSE).hessian_over(batches)
    found = O2Model(net, MSE).hessian_over([(tuple(both), y) for both, y in batches]).to_dense()
    assert_exact(found, loop_hessian(lambda: MSE(net(x, w), y), net))


def test_a_net_of_variable_inputs_takes_two_unless_it_is_a_wrapper():
    net, (batches, x, y, w) = Masked(3, 3), loader(lambda x, y, w, n: (x, w, y))
    net.forward = lambda *args, **kwargs: Masked.forward(net, *args, **kwargs)
    with pytest.raises(O2Error, match="not known what each is for"):
        O2Model(net, MSE).hessian_over(batches)
    net.forward = lambda *inputs: Masked.forward(net, *inputs)
    expected = loop_hessian(lambda: MSE(net(x, w), y), net)
    assert_exact(O2Model(net, MSE).hessian_over(batches).to_dense(), expected)
