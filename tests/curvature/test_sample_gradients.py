import random
from contextlib import suppress

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from o2grad import O2Error, O2Model
from o2grad.blocks import independence
from o2grad.blocks.sample_axes import trace_samples
from tests.helpers import zoo
from tests.helpers.oracle import assert_exact, flat
from tests.helpers.zoo import Net

INTERACTING = {"batchnorm_train": "in this net", "dice_loss": "not a sum or a mean"}
UNREADABLE = {"checkpointed_reentrant", "custom_function_stale", "custom_function_once"}
TIME_FIRST = {"lstm_sequence_first", "ctc_loss"}


def gradients_of(terms, net):
    parameters = [p for p in net.parameters() if p.requires_grad]
    options = {"retain_graph": True, "allow_unused": True}
    return torch.stack(
        [flat(torch.autograd.grad(t, parameters, **options), parameters) for t in terms]
    )


def assert_every_method_exact(s, expected):
    assert s.shape == expected.shape
    v, w = torch.randn(expected.shape[1], 2), torch.randn(3, len(expected))
    assert_exact(s.to_dense(), expected)
    assert_exact(s.norms(), expected.norm(dim=1))
    assert_exact(s.gram(), expected @ expected.T)
    assert_exact(s @ v, expected @ v)
    assert_exact(s @ v[:, 0], expected @ v[:, 0])
    assert_exact(w @ s, w @ expected)
    assert_exact(w[0] @ s, w[0] @ expected)


def shares_by_outputs(name):
    """Each sample's part of the gradient by the output, sent back by autograd on its own."""
    net, criterion, inputs, target = zoo.CASES[name]()
    torch.manual_seed(0)
    output = O2Model(net)(*inputs)
    logits = output["logits"] if isinstance(output, dict) else output
    loss = criterion(output, target)
    (delta,) = torch.autograd.grad(loss, logits, retain_graph=True)
    products = (logits * delta).movedim(int(name in TIME_FIRST), 0)
    rows = gradients_of([each.sum() for each in products], net)
    return rows + (gradients_of([loss], net) - rows.sum(0)) / len(rows)


@pytest.mark.parametrize("name", [n for n in zoo.CASES if n not in {*INTERACTING, *UNREADABLE}])
def test_the_zoo(name):
    h = zoo.after_backward(name)[0].hessian()
    s = h.sample_gradients()
    assert_exact(torch.ones(s.shape[0]) @ s, h.gradient)
    if name not in ("spectral_norm_train", "hardsigmoid"):  # Autograd differs on these.
        assert_every_method_exact(s, shares_by_outputs(name))


@pytest.mark.parametrize("name", INTERACTING)
def test_samples_that_interact_are_refused(name):
    with pytest.raises(O2Error, match=INTERACTING[name]):
        zoo.after_backward(name)[0].hessian().sample_gradients()


def attention(m, tokens):
    x = m.words(tokens) + m.places(torch.arange(tokens.shape[1]))
    x = x + m.attend(x, x, x, need_weights=False)[0]
    return m.head(m.norm(x))


def transformer():
    parts = {"words": nn.Embedding(6, 4), "places": nn.Embedding(5, 4), "norm": nn.LayerNorm(4)}
    net = Net(
        attention,
        **parts,
        attend=nn.MultiheadAttention(4, 2, batch_first=True),
        head=nn.Linear(4, 6),
    )
    net.head.weight = net.words.weight
    return zoo.shake(net)


def experts(m, x):
    chosen, out = x[:, 0] > 0, x.new_zeros(len(x), 2)
    return out.index_put((chosen,), m.a(x[chosen])).index_put((~chosen,), m.b(x[~chosen])).tanh()


def assert_finds(net, loss, terms):
    expected = gradients_of(terms, net)
    assert_every_method_exact(O2Model(net).hessian(loss).sample_gradients(), expected)


@pytest.mark.parametrize("shape", [(3, 3), (2, 5), (1, 4)])
@pytest.mark.parametrize("shift", [0, 1])
def test_a_sequence_is_one_sample(shape, shift):
    net, tokens = transformer(), torch.randint(6, shape)
    pair = net(tokens)[:, shift:].flatten(0, 1), tokens[:, shift:].flatten()
    each = F.cross_entropy(*pair, reduction="none").view(shape[0], -1)
    assert_finds(net, F.cross_entropy(*pair), each.sum(1) / each.numel())


@pytest.mark.parametrize(
    ("shape", "reduce"),
    [
        ((2, 4, 3), lambda out: out.flatten(0, 1).square().sum()),
        ((1, 4, 3), lambda out: out.flatten(0, 1).square().sum()),
        ((1, 3), lambda out: out[0].square().sum()),
        ((4, 3), lambda out: out.flatten().square().sum()),
        ((4, 3), lambda out: out.T.square().sum()),
        ((4, 3), lambda out: 4 * out.square().mean(0).sum()),
        ((4, 3), lambda out: (out.reshape(1, -1) @ out.reshape(-1, 1)).sum()),
    ],
)
def test_any_way_of_adding_up(shape, reduce):
    out = (net := zoo.mlp())(torch.randn(shape))
    assert_finds(net, reduce(out), out.square().flatten(1).sum(1))


def test_pairs_and_terms_in_activations():
    net, x = zoo.mlp(), torch.randn(2, 4, 3)
    each = torch.sub(*net(x)).square().sum(1)
    assert_finds(net, each.sum(), each)
    out = net[2](hidden := net[:2](x[0])).square()
    assert_finds(net, out.sum() + hidden.abs().sum(), out.sum(1) + hidden.abs().sum(1))


@pytest.mark.parametrize(
    "run", [experts, lambda m, x: m.a(x) / m.t[0, 0], lambda m, x: m.t[x.argmax(1)]]
)
def test_ragged_batches_and_bare_parameters(run, tune):
    tune(chunk_tensor_bytes=100)
    net = Net(run, a=zoo.mlp(), b=zoo.mlp(), t=nn.Parameter(torch.randn(9, 2)))
    out = net(torch.randn(7, 3)).square()
    assert_finds(net, out.sum(), out.sum(1))


@pytest.mark.parametrize(
    "loss",
    [
        lambda net, out: out.square().mean().sqrt(),
        lambda net, out: out.mean(0).square().sum(),
        lambda net, out: out.std(),
        lambda net, out: (out - out.mean(0)).square().sum(),
        lambda net, out: (out @ out.T).logsumexp(1).mean(),
        lambda net, out: out.square().mean() * net[2].bias[0].exp(),
        lambda net, out: out[:3].square().mean() + out[3:].exp().mean(),
    ],
)
def test_a_loss_that_does_not_split_is_refused(loss):
    net = zoo.mlp()
    with pytest.raises(O2Error, match="no gradient of its own"):
        O2Model(net).hessian(loss(net, net(torch.randn(5, 3)))).sample_gradients()


def test_time_first_does_not_depend_on_the_layers_asked_for():
    h = zoo.after_backward("lstm_sequence_first")[0].hessian()
    assert_exact(
        h.restrict("head").sample_gradients().to_dense(), h.sample_gradients().to_dense()[:, -8:]
    )


@pytest.mark.parametrize("budget", [None, "1MB"])
def test_over_a_loader(budget, tune):
    tune(tile_entries=200)
    net = nn.Sequential(
        nn.Conv1d(2, 12, 3), nn.Tanh(), nn.Conv1d(12, 12, 3), nn.Flatten(), nn.Linear(24, 3)
    )
    x, y, weight = torch.randn(43, 2, 6), torch.randint(3, (43,)), torch.tensor([0.2, 1.0, 3.0])
    terms = F.cross_entropy(net(x), y, weight, reduction="none")
    expected = gradients_of(terms, net) / weight[y].sum()
    model = O2Model(net, nn.CrossEntropyLoss(weight), memory_budget=budget)
    h = model.hessian_over(list(zip(x.split(21), y.split(21), strict=True)))
    assert_every_method_exact(s := h.sample_gradients(), expected)
    other = model.hessian_over([(x[:4], y[:4])]).sample_gradients()
    assert_exact(s.gram(other), expected @ other.to_dense().T)
    assert_exact((2 * h.gauss_newton()).sample_gradients().norms(), 2 * expected.norm(dim=1))


def test_a_penalty_is_shared_in_products_of_two_sets():
    first = zoo.after_backward("penalty_in_loss")[0].hessian()
    s, other = first.sample_gradients(), (3 * first).sample_gradients()
    assert_exact(s.gram(other), 3 * s.to_dense() @ s.to_dense().T)


def test_bad_input():
    model, x = O2Model(zoo.mlp(out=3), nn.CrossEntropyLoss()), torch.randn(4, 3)
    y = torch.tensor([0, 1, 2, 0])
    with pytest.raises(O2Error, match="Every target of one batch is ignored"):
        model.hessian_over([(x, y), (x, torch.full((4,), -100)), (x, y)]).sample_gradients()
    h = model.hessian_over([(x, y)])
    with pytest.raises(O2Error, match="same parameters"):
        h.sample_gradients().gram(h.restrict("0").sample_gradients())
    with pytest.raises(O2Error, match=r"shape \(4,\)"):
        torch.ones(5) @ h.sample_gradients()


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Conv1d(4, 6, 3, stride=2, padding=2, dilation=2, groups=2),
        lambda: nn.Conv2d(4, 4, (2, 3), stride=(3, 1), padding=(0, 1), groups=4),
        lambda: nn.Conv3d(4, 2, 2, padding=1, dilation=(1, 2, 1)),
        lambda: nn.ConvTranspose2d(4, 2, 2, stride=2, groups=2),
    ],
)
def test_convolutions(layer, tune):
    tune(tile_entries=300)
    out = (net := layer())(torch.randn(5, 4, *[6, 5, 3][: len(net.kernel_size)])).sin()
    assert_finds(net, out.sum(), out.flatten(1).sum(1))


def test_attention_needs_no_probe(monkeypatch):
    monkeypatch.setattr(independence, "_codes", None)
    out = (net := transformer())(torch.randint(6, (4, 4))).sin()
    assert_finds(net, out.sum(), out.flatten(1).sum(1))


def test_tracing_the_samples_agrees_with_the_probe(monkeypatch):
    moves = [
        lambda x, a, b: x.transpose(a, b),
        lambda x, a, b: torch.stack(x.unbind(a), b),
        lambda x, a, b: torch.cat(x.chunk(2, a)[::-1], a),
        lambda x, a, b: x.softmax(a),
        lambda x, a, b: x @ x.transpose(-1, -2),
        lambda x, a, b: x.reshape(4, 2, 2).transpose(1, 2).reshape(2, 2, 2, 2),
        lambda x, a, b: x * x.sum(a, keepdim=True),
        lambda x, a, b: x.select(a, 0).unsqueeze(b).expand(2, 2, 2, 2),
        lambda x, a, b: x + x.transpose(a, b),
    ]
    draw, proofs = random.Random(0), []

    def trace(*arguments):
        proofs.append(found := trace_samples(*arguments))
        return found

    monkeypatch.setattr(independence, "trace_samples", trace)
    for _ in range(150):
        x = (net := nn.Linear(3, 2))(torch.randn(2, 2, 2, 3))
        for move in draw.choices(moves, k=3):
            x = move(x, draw.randrange(4), draw.randrange(4)).tanh()
        expected = [gradients_of(x.square().movedim(a, 0).flatten(1).sum(1), net) for a in (0, 1)]
        with suppress(O2Error):
            found = O2Model(net).hessian(x.square().sum()).sample_gradients().to_dense()
            assert any(torch.allclose(found, each) for each in expected)
    assert 20 < sum(map(bool, proofs)) < len(proofs) - 20


def conditioned(m, x):
    return m.head((m.a(x) * m.b(x.mean(1))[:, None]).tanh())


def centred(m, x):
    return m.head(((hidden := m.a(x)) - hidden.mean(1, keepdim=True)).tanh())


def with_context(m, x):
    states, last = m.gru(x.transpose(0, 1))
    return m.head((states + last[0]).tanh()).transpose(0, 1)


def masked_table(m, x):
    table = m.table(torch.arange(x.shape[1]))[None]
    return m.head(torch.where(x[..., :1] > 0, table, 0.0) * m.a(x))


def small_net(run):
    layers = {"a": nn.Linear(3, 6), "b": nn.Linear(3, 6), "head": nn.Linear(6, 2)}
    table, p = nn.Embedding(5, 6), nn.Parameter(torch.randn(4, 3))
    return Net(run, **layers, gru=nn.GRU(3, 6), table=table, p=p)


@pytest.mark.parametrize("shape", [(3, 5), (4, 4), (1, 4)])
@pytest.mark.parametrize(
    "run",
    [
        conditioned,
        centred,
        with_context,
        masked_table,
        lambda m, x: (m.a(x[:, :1]) - m.b(m.p)).square().sum(2),
        lambda m, x: m.head((m.b(m.p) @ m.a(x).mT).softmax(2) @ m.a(x)),
    ],
)
def test_a_samples_own_value_may_be_broadcast(run, shape):
    out = O2Model(net := small_net(run))(torch.randn(*shape, 3)).square()
    assert_finds(net, out.sum(), out.flatten(1).sum(1))


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("form", ["time first", "flattened", "flattened by sample"])
def test_a_recurrent_nets_states_in_any_form(form, count):
    net = small_net(None)
    states = O2Model(net.gru)(torch.randn(4, count, 3))[0]
    given = {"time first": states, "flattened": states.flatten(0, 1)}.get(form)
    given = states.transpose(0, 1).flatten(0, 1) if given is None else given
    assert_finds(net, net.head(given).square().sum(), net.head(states).square().sum((0, 2)))


def test_stacked_heads_are_no_samples():
    net, x = small_net(None), torch.randn(5, 3)
    out = torch.stack([net.a(x), net.b(x)]).square()
    assert_finds(net, out.sum(), out.sum((0, 2)))


@pytest.mark.parametrize(
    ("mix", "loss"),
    [
        (lambda x: F.batch_norm(x, None, None, training=True), torch.sum),
        (torch.tanh, torch.linalg.vector_norm),
    ],
)
def test_an_axis_of_one_hides_no_interaction(mix, loss):
    net = small_net(None)
    out = net.head(mix(net.a(torch.randn(5, 3)))[:, None]).square()
    with pytest.raises(O2Error, match="no gradient of its own"):
        O2Model(net).hessian(loss(out)).sample_gradients()


@pytest.mark.parametrize("size", [1, 2, 6])
@pytest.mark.parametrize(
    ("criterion", "divisor"),
    [
        (nn.MSELoss(reduction="sum"), 1),
        (lambda out, y: (out - y).square().sum(), 1),
        (lambda out, y: (out - y).square().sum() / len(y), 6),
        (lambda out, y: (out - y).square().mean(0).sum(), 6),
    ],
)
def test_sum_or_mean_does_not_depend_on_the_batch_size(criterion, divisor, size):
    net, x, y = nn.Linear(3, 6), torch.randn(6, 3), torch.randn(6, 6)
    h = O2Model(net, criterion).hessian_over(list(zip(x.split(size), y.split(size), strict=True)))
    own = gradients_of((net(x) - y).square().sum(1), net)
    assert_exact(h.fisher("empirical").to_dense(), own.T @ own / divisor)


@pytest.mark.parametrize("deep", [False, True])
def test_by_the_inputs(deep):
    model = O2Model(zoo.mlp() if deep else nn.Linear(3, 2))
    each = model(x := torch.randn(5, 3, requires_grad=True)).square().sum(1)
    expected = [torch.autograd.grad(term, x, retain_graph=True)[0].flatten() for term in each]
    s = model.hessian(each.sum(), by={"x": x}).sample_gradients()
    assert_every_method_exact(s, torch.stack(expected))


def test_a_soft_prompt_shows_that_time_comes_first():
    net = Net(lambda m, x: (x + m.prompt).cumsum(0).tanh(), prompt=nn.Parameter(torch.randn(3)))
    out = net(torch.randn(5, 4, 3)).square()
    assert_finds(net, out.sum(), out.sum((0, 2)))


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(
    "run",
    [
        lambda m, x: (h := x + m.table(torch.arange(5))[:, :3]) - h.mean(1, keepdim=True) / 2,
        lambda m, x: torch.einsum("btd,ed->bte", x, m.p),
        lambda m, x: torch.einsum("bd,ed->be", x[:, 0], m.p),
        lambda m, x: torch.stack([m.a(sample) for sample in x]),
        lambda m, x: m.head(m.gru(x.transpose(0, 1))[1]).squeeze(0),
    ],
)
def test_the_last_layer_need_not_show_the_batch(run, count):
    out = O2Model(net := small_net(run))(torch.randn(count, 5, 3)).square()
    assert_finds(net, out.sum(), out.flatten(1).sum(1))


def test_two_equally_long_axes_are_not_mixed_up():
    net = small_net(lambda m, x: m.head(m.a(x) + m.b(torch.eye(3))))
    with pytest.raises(O2Error, match="Take another batch size"):
        O2Model(net).hessian(net(torch.randn(3, 3, 3)).square().sum()).sample_gradients()
    out = net(torch.randn(4, 3, 3)).square()
    assert_finds(net, out.sum(), out.sum((1, 2)))
