"""The wrapper stands for its net, and its criterion for the function in it."""

import copy
import inspect
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from accelerate.state import AcceleratorState
from torch import nn

from o2grad import O2Error, O2Model
from tests.helpers import zoo
from tests.helpers.oracle import assert_exact, loop_hessian


@pytest.mark.filterwarnings("ignore:.*is deprecated")
def test_it_shows_the_nets_signature():
    model = O2Model(nn.Bilinear(2, 2, 2))
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert inspect.signature(each.forward) == inspect.signature(model.module.forward)
    model.module = nn.GRU(2, 2)
    assert [*inspect.signature(model.forward).parameters] == ["input", "hx"]
    assert O2Model(torch.jit.trace(nn.Tanh(), torch.ones(1)))(torch.zeros(1)) == 0


def test_the_nets_public_attributes_are_read_and_set():
    net = zoo.Net(lambda self, x: self.head(x), head=nn.Linear(3, 2), criterion="the net's")
    model = O2Model(net, nn.MSELoss())
    assert model.head is net.head and model.criterion != net.criterion
    model.head, model.note = nn.Linear(3, 5), "the wrapper's"
    assert model(torch.ones(3)).shape == (5,) and not hasattr(net, "note")
    assert [*model.state_dict()] == ["module.head.weight", "module.head.bias"]
    with pytest.raises(AttributeError, match="missing"):
        _ = model.missing


def test_apply_meets_each_weight_once():
    model = O2Model(nn.Linear(1, 1), nn.CrossEntropyLoss(torch.ones(1)))
    before = model.module.weight.item()
    model.apply(lambda module: hasattr(module, "weight") and module.weight.data.mul_(2))
    assert (model.module.weight.item(), model.criterion.weight.item()) == (2 * before, 2)


def test_a_wrapper_with_a_forward_of_its_own_is_copied():
    model = O2Model(nn.Linear(2, 2))
    model.forward = model.forward  # As Accelerate leaves it.
    assert torch.equal(pickle.loads(pickle.dumps(model))(torch.ones(2)), model(torch.ones(2)))


def test_options_of_the_criterion():
    net, x, y = zoo.mlp(), torch.randn(4, 3), torch.tensor([0, 1, 1, 0])
    model, weight = O2Model(net, nn.CrossEntropyLoss()), torch.tensor([1.0, 3.0])
    model.criterion.reduction, model.criterion.weight = "sum", weight
    assert model.criterion.reduction == model.criterion.function.reduction == "sum"
    expected = loop_hessian(lambda: F.cross_entropy(net(x), y, weight, reduction="sum"), net)
    assert_exact(model.get_hessian_from_input(x, y), expected)

    for model.criterion in (F.cross_entropy, lambda out, y: F.cross_entropy(out, y)):
        with pytest.raises(O2Error, match=r"partial\(function, reduction="):
            model.criterion.reduction = "sum"
    model.criterion = partial(F.cross_entropy, weight=weight, reduction="sum")
    assert_exact(model.get_hessian_from_input(x, y), expected)


@pytest.mark.parametrize("classes", [5, 1])
def test_a_head_that_is_resized_through_data(classes):
    model, x = O2Model(net := zoo.mlp(), nn.MSELoss()), torch.randn(4, 3)
    for _ in range(2):
        model.zero_grad()
        y = torch.randn(4, len(net[2].bias))
        model.criterion(model(x), y).backward()
        assert_exact(model.get_hessian(), loop_hessian(lambda y=y: F.mse_loss(net(x), y), net))
        net[2].weight.data, net[2].bias.data = torch.randn(classes, 4), torch.randn(classes)


PASSES = {
    "bare net": lambda model, x, y: model.criterion(model.module(x), y),
    "not watched": lambda model, x, y: F.mse_loss(model.module(x), y),
    "compiled wrapper": lambda model, x, y: model.criterion(compiled(model)(x), y),
    "compiled loss": lambda model, x, y: compiled(lambda: model.criterion(model.module(x), y))(),
}


def compiled(function):
    return torch.compile(function, backend="aot_eager", fullgraph=True)


@pytest.mark.filterwarnings("ignore")  # The compiler's own.
@pytest.mark.parametrize("name", PASSES)
def test_a_resized_head_in_any_pass(name):
    torch.compiler.reset()
    model, x, y = O2Model(net := zoo.mlp(), nn.MSELoss()), torch.randn(4, 3), torch.randn(4, 5)
    model.criterion(model(x), y[:, :2]).backward()
    old = []
    for parameter in net[2].parameters():
        parameter.data = parameter.data.clone()
    hessian = model.hessian()
    for parameter in net[2].parameters():
        old += [parameter.data] if "compiled" in name else []
        parameter.data = torch.cat([parameter.data, torch.randn(3, *parameter.shape[1:])])
    model.zero_grad()
    PASSES[name](model, x, y).backward()
    plain = copy.deepcopy(net)
    assert_exact(
        net[2].weight.grad, torch.autograd.grad(F.mse_loss(plain(x), y), plain[2].weight)[0]
    )
    assert hessian.trace() > 0


def test_a_resize_that_goes_unnoticed_is_explained_and_the_remedy_works():
    model, x, y = (
        O2Model(net := nn.Linear(3, 4), nn.MSELoss()),
        torch.randn(4, 3),
        torch.randn(4, 4),
    )
    model.criterion(model(x), y).backward()
    model.zero_grad()
    net.weight.data, net.bias.data, y = net.weight.data[:2], net.bias.data[:2], y[:, :2]
    with pytest.raises(O2Error, match="clear_cache"):
        model.criterion(net(x), y).backward()
    model.clear_cache()
    model.criterion(net(x), y).backward()
    assert_exact(model.get_hessian(), loop_hessian(lambda: F.mse_loss(net(x), y), net))


class Doubling(O2Model):
    def forward(self, x):
        return 2 * super().forward(x)


class Idle(O2Model):
    pass


class Explicit(Idle):
    def forward(self, x):
        return O2Model.forward(self, x) + super().forward(x)


@pytest.mark.filterwarnings("ignore")  # The compiler's own.
@pytest.mark.parametrize("kind", [Doubling, Explicit])
def test_a_subclass_compiles_whole(kind):
    model, x = kind(net := zoo.mlp()), torch.randn(4, 3)
    assert_exact(torch.compile(model, backend="eager", fullgraph=True)(x), 2 * net(x))
    assert_exact(pickle.loads(pickle.dumps(model))(x), 2 * net(x))
    assert inspect.signature(Idle(net).forward) == inspect.signature(net.forward)


@pytest.mark.cpu
@pytest.mark.filterwarnings("ignore")  # The compiler's own.
@pytest.mark.parametrize("strict", [False, True])
def test_export_takes_dynamic_shapes_for_either_signature(strict):
    model, x, shapes = O2Model(zoo.mlp()), torch.randn(7, 3), ({0: torch.export.Dim("batch")},)
    for form in ((shapes,), {"args": shapes}, shapes, {"input": shapes[0]}):
        program = torch.export.export(model, (x[:4].clone(),), dynamic_shapes=form, strict=strict)
        assert_exact(program.module()(x), model.module(x))


@pytest.mark.parametrize(
    ("method", "value"),
    [
        ("register_buffer", lambda: torch.ones(1)),
        ("register_parameter", lambda: nn.Parameter(torch.ones(1))),
        ("add_module", nn.Tanh),
        ("register_module", nn.Tanh),
    ],
)
def test_the_wrapper_registers_a_name_that_the_net_has(method, value):
    model, value = O2Model(zoo.Net(None, head=(head := nn.Linear(3, 2)))), value()
    getattr(model, method)("head", value)
    assert model.head is value and model.module.head is head
    with pytest.raises(KeyError, match="already exists"):
        getattr(model, method)("watch", value)


def test_a_loop_over_the_modules_meets_each_layer_once():
    model = O2Model(net := nn.Linear(2, 2), criterion := nn.Bilinear(2, 2, 1))
    for name in ("weight", "bias", "reset_parameters"):
        assert [module for module in model.modules() if hasattr(module, name)] == [net, criterion]


def test_the_state_of_tied_weights_is_shared():
    sizes = {"vocab_size": 7, "n_positions": 4, "n_embd": 4, "n_head": 2, "n_layer": 1}
    net = hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    O2Model(net).state_dict()["module.lm_head.weight"].zero_()
    assert not net.transformer.wte.weight.any()


def test_memopt_is_no_budget():
    with pytest.warns(UserWarning, match="memory_budget='2GB'"):
        O2Model(zoo.mlp(), memopt="2GB")


@pytest.mark.cpu
@pytest.mark.parametrize("bf16", [False, True])
def test_trainer_trains_evaluates_saves_and_resumes_as_without_the_wrapper(bf16, tmp_path):
    torch.set_default_dtype(torch.float32)
    sizes = {"vocab_size": 7, "n_positions": 4, "n_embd": 4, "n_head": 2, "n_layer": 1}
    start = hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    samples = [{"input_ids": row, "labels": row, "id": 0} for row in torch.randint(7, (8, 4))]

    def run(wrap, folder, resume=None):
        quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True}
        batches = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
        options = hf.TrainingArguments(
            tmp_path / folder,
            max_steps=2,
            save_steps=1,
            bf16=bf16,
            label_smoothing_factor=0 if bf16 else 0.1,
            **batches,
            **quiet,
        )
        model = wrap(net := copy.deepcopy(start))
        trainer = hf.Trainer(model, options, train_dataset=samples, eval_dataset=samples)
        trainer.train(resume)
        return model, net.lm_head.weight, trainer.evaluate()["eval_loss"]

    try:
        _, weight, loss = run(lambda net: net, "plain")
        for resume in (None, str(tmp_path / "wrapped" / "checkpoint-1")):
            model, *found = run(O2Model, "resumed" if resume else "wrapped", resume)
            assert torch.equal(found[0], weight) and found[1] == loss
    finally:
        AcceleratorState._reset_state(True)
    model.save_pretrained(tmp_path / "net")
    assert torch.equal(hf.GPT2LMHeadModel.from_pretrained(tmp_path / "net").lm_head.weight, weight)
    words = torch.randint(7, (2, 4))
    batches, plain = [{"input_ids": words, "labels": words}], O2Model(model.module.eval())
    assert_exact(model.hessian_over(batches).gradient, plain.hessian_over(batches).gradient, 1e-6)


class Described(nn.Linear):
    label = "first"

    @property
    def device(self):
        return self.weight.device

    def loss(self):
        return 1


def test_an_assignment_spares_the_nets_methods_and_read_only_properties():
    model = O2Model(net := Described(2, 2))
    model.device, model.loss = "mine", 0.5
    assert (model.device, model.loss, net.loss()) == ("mine", 0.5, 1)
    model.label = "second"
    assert net.label == "second"
    del model.label, model.device
    assert (net.label, model.device) == ("first", net.device)


def test_apply_reaches_the_wrapper_but_sees_each_attribute_once():
    model, seen = O2Model(Described(2, 2)), []
    model.register_parameter("gain", nn.Parameter(torch.ones(())))
    model.apply(lambda m: [p.data.zero_() for p in m.parameters(recurse=False)])
    model.apply(lambda m: hasattr(m, "label") and seen.append(m))
    assert model.gain == 0 and seen == [model.module] and model.label == "first"
