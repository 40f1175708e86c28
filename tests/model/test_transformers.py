"""Hugging Face models, built offline from small configurations, and the distilgpt2 example."""

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.utils.data import DataLoader

from examples import distilgpt2
from o2grad import O2Error, O2Model, check
from o2grad.operations import normalise
from tests.helpers.jacobians import batched_hessian
from tests.helpers.oracle import assert_every_read_exact, assert_exact, paths

pytestmark = pytest.mark.cpu

WORDS = 5
ENCODER = {
    "hidden_size": 4,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 3,
    "initializer_range": 0.5,
}
# No padding, padding on the right and on the left, and nothing but padding.
MASK = [[1, 1, 1], [1, 1, 0], [0, 1, 1], [0, 0, 0]]


def gpt2(**options):
    sizes = {"vocab_size": WORDS, "n_positions": 3, "n_embd": 4, "n_head": 2, "n_inner": 3}
    tokens = {"bos_token_id": 0, "eos_token_id": 0}
    config = hf.GPT2Config(**sizes, **tokens, n_layer=1, initializer_range=0.5, **options)
    return hf.GPT2LMHeadModel(config), text()


def bert(**options):
    config = hf.BertConfig(vocab_size=WORDS, max_position_embeddings=3, **ENCODER, **options)
    return hf.BertForMaskedLM(config), text()


def vit(**options):
    sizes = {"image_size": 4, "patch_size": 2, "num_channels": 1}
    dropout = {"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1}
    config = hf.ViTConfig(**sizes, **dropout, **ENCODER, **options)
    return hf.ViTForImageClassification(config), images(4)


def resnet(**options):
    sizes = {"num_channels": 1, "embedding_size": 1, "hidden_sizes": [2, 2], "depths": [1, 1]}
    config = hf.ResNetConfig(**sizes, layer_type="basic", **options)
    return hf.ResNetForImageClassification(config), images(12)


def text():
    mask = torch.tensor(MASK)
    words = torch.randint(1, WORDS, mask.shape) * mask
    return {"input_ids": words, "attention_mask": mask, "labels": words.where(mask > 0, -100)}


def images(size):
    return {"pixel_values": torch.randn(4, 1, size, size), "labels": torch.tensor([0, 1, 1, 0])}


@pytest.fixture
def no_downcasts(monkeypatch):
    """These models cast logits and attention scores to float32, which would hide small errors."""
    monkeypatch.setattr(torch.Tensor, "float", torch.Tensor.double)
    monkeypatch.setattr(F, "softmax", lambda x, dim, dtype=None: x.softmax(dim))


def after_backward(net, batch):
    expected = batched_hessian(lambda: net(**batch).loss, net)
    model = O2Model(net)
    model.watch(model(**batch).loss).backward()
    return model, expected


@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
@pytest.mark.parametrize(
    ("build", "attention"),
    [*((b, a) for b in (gpt2, bert, vit) for a in ("sdpa", "eager")), (resnet, None)],
)
def test_the_models_own_loss(build, attention, training, no_downcasts, tune):
    if training or attention == "eager":  # The forecast of memory is slow, so once for each model.
        tune(forecast_dry_run_cost=0)
    net, batch = build(attn_implementation=attention)
    model, expected = after_backward(net.train(training), batch)
    assert_every_read_exact(model, expected)
    slow = {layer for layer, path in paths(model).items() if not path.startswith("fast")}
    # ViT's class token and position table are bare parameters.
    assert slow == ({"vit.embeddings"} if build is vit else set())


def test_a_float32_loss_in_a_float64_model():
    net, batch = gpt2()
    model, expected = after_backward(net.eval(), batch)
    h, values = model.hessian(), torch.linalg.eigvalsh(expected)
    assert_exact(h.to_dense(), expected, 1e-5)
    assert_exact(h.eigvalsh(), values, 1e-5)
    assert_exact(h.top(2)[0], values.flip(0)[:2], 1e-5)


def test_reads_by_name_with_tied_weights(no_downcasts):
    net, batch = gpt2()
    model, expected = after_backward(net.eval(), batch)
    h = model.hessian()
    rows = h.unflatten(torch.arange(len(expected)))
    table = rows["transformer.wte.weight"].flatten()
    mlp = torch.cat([indices.flatten() for name, indices in rows.items() if ".mlp." in name])
    assert "lm_head" not in h.layers
    assert_exact(h.block("lm_head", "transformer.h.0.mlp"), expected[table][:, mlp])
    values = torch.linalg.eigvalsh(expected[mlp][:, mlp])
    assert_exact(h.restrict("transformer.h.0.mlp").eigvalsh(), values)
    assert_exact(h.eigvalsh(), values := torch.linalg.eigvalsh(expected))
    assert_exact(h.top(2, "smallest")[0], values[:2])


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize(("build", "dropout"), [(gpt2, {"attn_pdrop": 0.0}), (bert, {})])
def test_gradient_checkpointing(build, dropout, no_downcasts):
    net, batch = build(**dropout)
    expected = batched_hessian(lambda: net(**batch).loss, net)
    net.gradient_checkpointing_enable()
    model = O2Model(net)
    model.watch(model(**batch).loss).backward()
    torch.optim.SGD(net.parameters(), lr=1).step()
    assert_every_read_exact(model, expected)


def loader(batch, size):
    samples = [{key: value[n] for key, value in batch.items()} for n in range(4)]
    return DataLoader(samples, size, collate_fn=hf.default_data_collator)


def next_word(output, labels):
    return F.cross_entropy(output.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


@pytest.mark.parametrize("build", [gpt2, bert, resnet])
def test_a_loader_of_mappings_needs_no_criterion(build, no_downcasts):
    net, batch = build()
    model, expected = after_backward(net.eval(), batch)
    assert_exact(model.hessian_over(loader(batch, 3)).to_dense(), expected)


def test_mappings_in_every_form(no_downcasts):
    net, batch = gpt2()
    own, expected = after_backward(net.eval(), batch)
    model, v = O2Model(net, next_word), torch.randn(len(expected))
    inputs = hf.BatchEncoding(batch)
    labels = inputs.pop("labels")
    # As a collator leaves them: each batch padded to its own length.
    ragged = [
        hf.BatchEncoding({key: value[rows, :length] for key, value in batch.items()})
        for rows, length in (([0, 2], 3), ([1, 3], 2))
    ]
    for each in (own, model, O2Model(net, memory_budget="1GB")):
        for batches in (ragged, loader(batch, 1), [(inputs, labels)]):
            assert_exact(each.hessian_over(batches) @ v, expected @ v)
    assert_exact(own.get_hessian_from_input(batch, None), expected)
    assert_exact(own.get_hessian_from_input(inputs, labels, per_batch=True), expected)
    assert_exact(model.get_hessian_from_input(inputs, labels), expected)
    model.criterion(model(**inputs), labels).backward()
    gauss_newton = model.hessian().gauss_newton() @ v
    assert_exact(own.hessian_over(ragged).gauss_newton() @ v, gauss_newton)


def test_check_takes_a_mapping(monkeypatch):
    net, batch = gpt2()
    check(model := O2Model(net.float()), batch)
    monkeypatch.setattr(normalise.LogSoftmax, "hvp", lambda self, tangent: 0 * tangent)
    with pytest.raises(O2Error, match="finite differences"):
        check(model, batch)


class Penalised(nn.Linear):
    def forward(self, x, labels):
        loss = F.mse_loss(super().forward(x), labels)
        loss += self.weight.square().sum()
        return {"loss": loss}


def test_an_own_loss_that_cannot_be_weighted_is_refused():
    batch = {"x": torch.randn(3, 2), "labels": torch.randn(3, 1)}
    with pytest.raises(O2Error, match="cannot be weighted"):
        O2Model(Penalised(2, 1)).hessian_over([batch, batch])
    net, batch = gpt2()
    with pytest.raises(O2Error, match="needs batches"):
        O2Model(net).hessian_over(batch)
    del batch["labels"]
    with pytest.raises(O2Error, match=r"no criterion.*'labels'"):
        O2Model(net).hessian_over([batch])


def test_explain_does_not_rehearse_a_read_that_nobody_could_store():
    net = nn.Embedding(400_000, 4)
    h = O2Model(net).hessian(net(torch.arange(3)).square().sum())
    assert "would not fit" in h.explain()


def test_one_product_over_fewer_tokens_than_a_layer_is_wide(no_downcasts):
    net, words = gpt2()[0].eval(), torch.tensor([[1, 2]])
    model, expected = after_backward(net, {"input_ids": words, "labels": words})
    v = torch.randn(len(expected))
    assert_exact(model.hessian() @ v, expected @ v)


def test_a_lora_adapter(no_downcasts):
    net, batch = gpt2()
    config = peft.LoraConfig(r=2, fan_in_fan_out=True, lora_dropout=0.2, init_lora_weights=False)
    model, expected = after_backward(peft.get_peft_model(net, config), batch)
    assert_every_read_exact(model, expected)
    assert [path[:4] for path in paths(model).values()] == ["fast"] * 2
    model, expected = after_backward(model.module.eval(), batch)
    assert_exact(model.hessian_over(loader(batch, 3)).to_dense(), expected)


@pytest.mark.parametrize("study", distilgpt2.STUDIES.values())
def test_the_example(study, no_downcasts):
    net, batch = gpt2()
    values, error = study(net.eval(), batch)
    expected = batched_hessian(lambda: net(**batch).loss, net)
    assert_exact(values, torch.linalg.eigvalsh(expected).flip(0)[: len(values)], 1e-8)
    assert 0 < error < 1e-8
