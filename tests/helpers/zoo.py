"""Tiny float64 models and losses that are awkward for Hessian code.

``CASES[name]()`` builds a fresh, seeded ``(model, criterion, inputs, target)``
with ``loss = criterion(model(*inputs), target)``.

``reference(case)`` is plain autograd double backward. ``TORCH_FAULTS`` names the
cases where that is unavailable or untrue in torch 2.13; ``truth(case)`` falls
back on finite differences there. ``python -m tests.helpers.zoo`` checks all of it.
"""

import functools

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

from o2grad import O2Model
from tests.helpers.oracle import without_cudnn

CASES = {}
TORCH_FAULTS = {}  # name -> "raises", "wrong" or "nan"


def case(build=None, *, fault=None):
    """Register a builder; it runs seeded, with float64 as the default dtype."""
    if build is None:
        return functools.partial(case, fault=fault)

    @functools.wraps(build)
    def seeded():
        previous = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        try:
            with torch.random.fork_rng(devices=range(min(torch.cuda.device_count(), 1))):
                torch.manual_seed(0)
                return build()
        finally:
            torch.set_default_dtype(previous)

    CASES[build.__name__] = seeded
    if fault:
        TORCH_FAULTS[build.__name__] = fault
    return seeded


class Net(nn.Module):
    """Named parts plus a function ``run(self, *inputs)`` that wires them up."""

    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.run(self, *inputs)


def mlp(*middle, out=2):
    return nn.Sequential(nn.Linear(3, 4), *(middle or [nn.Tanh()]), nn.Linear(4, out))


def sandwich(op):
    """A parameter-free function between two linear layers."""
    return mlp(Net(lambda _, h: op(h)))


def regression(model, shape=(5, 3), out=(5, 2)):
    return model, nn.MSELoss(), (torch.randn(shape),), torch.randn(out)


def bumpy(output, _):
    """A criterion for any output, whose curvature differs from entry to entry."""
    return (output + torch.linspace(0, 3, output.numel()).view(output.shape)).sin().sum()


def frozen(module, *names):
    for name in names:
        module.get_parameter(name).requires_grad_(False)
    return module


def last_state(rnn):
    return Net(lambda m, x: m.head(m.rnn(x)[0][-1]), rnn=rnn, head=nn.Linear(rnn.hidden_size, 2))


def shake(module):
    """Move parameters off special initial values such as all ones or zeros."""
    with torch.no_grad():
        for p in module.parameters():
            p.add_(0.3 * torch.randn_like(p))
    return module


# --- Graph structure and hooks ---


@case
def inplace_relu():
    """An activation overwrites the output of the layer before it."""
    return regression(mlp(nn.ReLU(inplace=True)))


@case
def module_called_twice():
    """One layer is applied to its own output."""
    net = Net(
        lambda m, x: m.head(m.f(m.f(x).tanh()).tanh()), f=nn.Linear(3, 3), head=nn.Linear(3, 2)
    )
    return regression(net)


@case
def tied_weights():
    """An embedding and the output layer share one Parameter."""
    net = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 5))
    net[3].weight = net[0].weight
    return net, nn.CrossEntropyLoss(), (torch.randint(5, (6,)),), torch.randint(5, (6,))


@case
def unused_parameters():
    """A trainable layer in the middle of the parameter list never runs."""
    net = Net(
        lambda m, x: m.b(m.a(x).tanh()), a=nn.Linear(3, 4), idle=nn.Linear(2, 2), b=nn.Linear(4, 2)
    )
    return regression(net)


@case
def partly_frozen():
    """One layer has only its weight frozen, another only its bias."""
    net = mlp()
    net[0].weight.requires_grad_(False)
    net[2].bias.requires_grad_(False)
    return regression(net)


@case
def constant_gradient():
    """The loss is linear in the last bias, whose gradient therefore has no graph."""
    return mlp(), lambda out, y: (out * y).sum(), (torch.randn(5, 3),), torch.randn(5, 2)


@case
def functional_glue():
    """Slices, reshapes and a product of two branches sit between the modules."""

    def run(m, x):
        gate = m.gate(x[:, :2]).softmax(-1)
        return (m.experts(x).reshape(-1, 3, 2).sin() * gate[..., None]).sum(1)

    return regression(Net(run, gate=nn.Linear(2, 3), experts=nn.Linear(3, 6)))


@case
def bare_parameters():
    """A container holds Parameters of its own, one a scalar, besides its children."""
    net = Net(
        lambda m, x: m.body(x + m.shift) * m.log_gain.exp(),
        body=mlp(),
        shift=nn.Parameter(torch.randn(3)),
        log_gain=nn.Parameter(torch.tensor(0.3)),
    )
    return regression(net)


@case
def keyword_call():
    """A layer receives its input by keyword, so a default hook sees no arguments."""
    return regression(
        Net(lambda m, x: m.b(input=m.a(input=x).tanh()), a=nn.Linear(3, 4), b=nn.Linear(4, 2))
    )


@case
def checkpointed():
    """A block is recomputed during backward, so its forward hooks fire again."""
    net = Net(
        lambda m, x: m.b(checkpoint(m.a, x, use_reentrant=False)), a=mlp(out=4), b=nn.Linear(4, 2)
    )
    return regression(net)


@case(fault="raises")
def checkpointed_reentrant():
    """A block uses the older checkpoint mode, which refuses autograd.grad."""
    net = Net(lambda m, x: checkpoint(m.b, m.a(x), use_reentrant=True), a=nn.Linear(3, 3), b=mlp())
    return regression(net)


# --- Layers with state, randomness or coupling between samples ---


@case
def batchnorm_train():
    """Batch statistics couple the samples and each forward updates buffers."""
    return regression(mlp(shake(nn.BatchNorm1d(4)), nn.Tanh()))


@case
def batchnorm_eval():
    """Batch norm uses stored statistics while the rest of the model is in train mode."""
    norm = shake(nn.BatchNorm1d(4)).eval()
    norm.running_mean.normal_()
    norm.running_var.uniform_(0.5, 2.0)
    return regression(mlp(norm, nn.Tanh()))


@case
def dropout_train():
    """Each forward draws a new mask; reference() draws it right after manual_seed(0)."""
    return regression(mlp(nn.Tanh(), nn.Dropout(0.4)))


@case
def layernorm():
    """Layer norm, whose fused derivatives are only good for some orders and modes."""
    return regression(mlp(shake(nn.LayerNorm(4)), nn.Tanh()))


@case
def spectral_norm_eval():
    """The weight is computed from a Parameter and two stored singular vectors."""
    net = mlp()
    parametrizations.spectral_norm(net[0])
    return regression(net.eval())


@case(fault="wrong")
def spectral_norm_train():
    """Each forward moves the singular vectors with the weight, unseen by autograd."""
    net = mlp()
    parametrizations.spectral_norm(net[0], n_power_iterations=100)
    return regression(net)


@case(fault="wrong")
def weight_norm_parametrized():
    """The weight is a length times a unit direction, through a parametrization."""
    net = mlp()
    parametrizations.weight_norm(net[0])
    return regression(net)


# --- Attention, sequences, embeddings, convolutions ---


@case
def fused_attention():
    """The default attention kernel for four-dimensional input has no double backward."""

    def run(m, x):
        q, k, v = m.qkv(x).unflatten(-1, (3, 2, 2)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)

    return regression(Net(run, qkv=nn.Linear(3, 12)), (2, 3, 3), (2, 3, 4))


@case
def multihead_attention():
    """The output projection is a Linear whose weights are used but which is never called."""
    net = Net(
        lambda m, x: m.att(x, x, x, need_weights=False)[0],
        att=shake(nn.MultiheadAttention(4, 2, batch_first=True)),
    )
    return regression(net, (2, 3, 4), (2, 3, 4))


@case
def lstm_sequence_first():
    """Time is axis 0 and is as long as the batch, so shapes cannot tell them apart."""
    net = Net(lambda m, x: m.head(m.lstm(x)[0]), lstm=nn.LSTM(2, 3), head=nn.Linear(3, 2))
    return regression(net, (3, 3, 2), (3, 3, 2))


def _tokens(table):
    net = nn.Sequential(table, nn.Flatten(), nn.Tanh(), nn.Linear(6, 2))
    return net, nn.MSELoss(), (torch.tensor([[1, 0], [2, 2], [4, 0], [3, 1]]),), torch.randn(4, 2)


@case
def embedding_padding():
    """The padding row affects the loss but gets no gradient: zero rows and columns."""
    return _tokens(nn.Embedding(5, 3, padding_idx=0))


@case
def embedding_sparse():
    """The embedding's gradient is a sparse tensor."""
    return _tokens(nn.Embedding(5, 3, sparse=True))


@case(fault="raises")
def embedding_bag():
    """Bags are delimited by a second argument, and no input axis is the batch."""
    net = Net(
        lambda m, i, o: m.head(m.bag(i, o).tanh()), bag=nn.EmbeddingBag(5, 3), head=nn.Linear(3, 2)
    )
    return (
        net,
        nn.MSELoss(),
        (torch.tensor([0, 1, 1, 4, 2, 3]), torch.tensor([0, 3, 4])),
        torch.randn(3, 2),
    )


@case
def conv_uneven_padding():
    """Even kernels with "same" padding pad unevenly; one is also grouped and circular."""
    net = nn.Sequential(
        nn.Conv2d(1, 2, 2, padding="same"),
        nn.Tanh(),
        nn.Conv2d(2, 2, 2, padding="same", groups=2, dilation=(1, 2), padding_mode="circular"),
    )
    return regression(net, (2, 1, 4, 4), (2, 2, 4, 4))


# --- Losses, inputs and outputs ---


@case
def weighted_cross_entropy():
    """Class weights make the mean divide by a sum that depends on the targets."""
    criterion = nn.CrossEntropyLoss(weight=torch.tensor([0.2, 1.0, 3.0]))
    return mlp(out=3), criterion, (torch.randn(7, 3),), torch.tensor([0, 0, 0, 1, 2, 2, 1])


@case
def dense_prediction():
    """Logits have four axes with the classes on axis 1."""
    net = nn.Sequential(nn.Conv2d(1, 2, 2), nn.Tanh(), nn.Conv2d(2, 3, 1))
    return net, nn.CrossEntropyLoss(), (torch.randn(2, 1, 4, 4),), torch.randint(3, (2, 3, 3))


@case
def dice_loss():
    """The loss is a ratio of sums over the batch, so it does not split by sample."""

    def dice(out, y):
        p = out.sigmoid()
        return 1 - 2 * (p * y).sum() / (p + y).sum()

    return mlp(), dice, (torch.randn(5, 3),), torch.rand(5, 2).round()


@case
def bce_sum():
    """Binary cross entropy acts on probabilities and is summed, not averaged."""
    return (
        nn.Sequential(mlp(), nn.Sigmoid()),
        nn.BCELoss(reduction="sum"),
        (torch.randn(5, 3),),
        torch.rand(5, 2),
    )


@case
def penalty_in_loss():
    """The criterion reads the parameters directly to add a penalty."""
    net, mse, inputs, y = regression(mlp())
    return (
        net,
        lambda o, t: 2 * mse(o, t) + 0.1 * sum(p.pow(4).sum() for p in net.parameters()),
        inputs,
        y,
    )


@case
def dict_in_dict_out():
    """Input and output are dicts that also hold values other than tensors."""

    def run(m, batch):
        hidden = m.a(batch["x"] * batch["mask"]).tanh()
        return {"logits": m.b(hidden), "hidden": hidden, "cache": None}

    batch = {"x": torch.randn(5, 3), "mask": torch.rand(5, 3) > 0.3, "split": "train"}
    net = Net(run, a=nn.Linear(3, 4), b=nn.Linear(4, 3))
    return net, lambda o, y: F.cross_entropy(o["logits"], y), (batch,), torch.randint(3, (5,))


@case
def uneven_batches():
    """Seven samples: any split into equal batches leaves a short last one."""
    return regression(mlp(), (7, 3), (7, 2))


def _slope(m, x):
    x = x.detach().requires_grad_()
    u = m.body(x)
    return u + torch.autograd.grad(u.sum(), x, create_graph=True)[0].sum(1, keepdim=True)


@case
def input_derivative():
    """The forward pass differentiates the network by its input; there is no target."""
    return Net(_slope, body=mlp(out=1)), lambda r, _: r.square().mean(), (torch.randn(5, 3),), None


@case(fault="wrong")
def input_derivative_layernorm():
    """An input derivative through layer norm makes the Hessian a third derivative of it."""
    return regression(Net(_slope, body=mlp(shake(nn.LayerNorm(4)), nn.Tanh(), out=1)), out=(5, 1))


# --- Operations with doubtful second derivatives ---


@case(fault="raises")
def hardsigmoid():
    """A piecewise linear gate whose backward has no derivative."""
    return regression(mlp(nn.Hardsigmoid()))


@case
def grid_sample():
    """The network predicts where an image is sampled."""

    def run(m, image, x):
        grid = m.body(x).tanh().reshape(-1, 1, 1, 2)
        return F.grid_sample(image, grid, align_corners=False).flatten(1)

    return (
        Net(run, body=mlp()),
        nn.MSELoss(),
        (torch.randn(5, 2, 4, 4), torch.randn(5, 3)),
        torch.randn(5, 2),
    )


@case(fault="raises")
def ctc_loss():
    """The loss is connectionist temporal classification."""

    def ctc(out, y):
        return F.ctc_loss(out.log_softmax(-1), y, (4, 4), (2, 2))

    return mlp(out=3), ctc, (torch.randn(4, 2, 3),), torch.tensor([[1, 2], [2, 2]])


@case(fault="nan")
def squared_norm_at_zero():
    """A smooth squared distance is written with norm() and one distance is exactly zero."""
    x = torch.randn(5, 3)
    net = Net(
        lambda m, x: (-(x - m.centre).norm(dim=1).square()).exp(), centre=nn.Parameter(x[0].clone())
    )
    return net, nn.MSELoss(), (x,), torch.randn(5)


@case(fault="nan")
def logaddexp_far_apart():
    """The two finite arguments of logaddexp differ by more than exp can hold."""
    return regression(sandwich(lambda h: torch.logaddexp(h.tanh(), h - 900)))


class _CubeWithStaleFactor(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        ctx.slope = 3 * h * h
        return h**3

    @staticmethod
    def backward(ctx, upstream):
        return upstream * ctx.slope


class _CubeOnce(_CubeWithStaleFactor):
    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, upstream):
        return upstream * ctx.slope


@case(fault="wrong")
def custom_function_stale():
    """A custom backward multiplies by a stored value that has no graph."""
    return regression(sandwich(_CubeWithStaleFactor.apply))


@case(fault="wrong")
def custom_function_once():
    """A custom backward is marked as differentiable only once."""
    return regression(sandwich(_CubeOnce.apply))


# --- Oracles ---


def _build(case):
    if isinstance(case, str):
        case = CASES[case]
    return case() if callable(case) else case


def _loss(model, criterion, inputs, target):
    with (
        torch.random.fork_rng(devices=range(min(torch.cuda.device_count(), 1))),
        sdpa_kernel(SDPBackend.MATH),
        without_cudnn(),
    ):
        torch.manual_seed(0)
        return criterion(model(*inputs), target)


def _flat(grads, params):
    parts = [
        torch.zeros_like(p) if g is None else g.to_dense()
        for g, p in zip(grads, params, strict=True)
    ]
    return torch.cat([part.reshape(-1) for part in parts])


def _once_per_name(oracle):
    """Many tests ask for the same case's matrix. Each gets its own copy of one computation."""
    cached = functools.cache(lambda name, *defaults: oracle(name))

    @functools.wraps(oracle)
    def shared(case):
        if not isinstance(case, str):
            return oracle(case)
        return cached(case, torch.get_default_device(), torch.get_default_dtype()).clone()

    return shared


def for_reference(criterion):
    """The criterion, with `BCELoss` written out: its double backward adds 1e-12 to a divisor."""
    if not isinstance(criterion, nn.BCELoss):
        return criterion
    reduce = getattr(torch, criterion.reduction)
    return lambda p, y: -reduce(y * p.log() + (1 - y) * (-p).log1p())


@_once_per_name
def reference(case):
    """Dense Hessian by double backward, one row at a time, from one forward pass.

    ``case`` is a name, a builder or a built tuple. Rows follow the trainable
    entries of ``model.parameters()``. The result is not symmetrised.
    """
    model, criterion, *rest = _build(case)
    params = [p for p in model.parameters() if p.requires_grad]
    loss = _loss(model, for_reference(criterion), *rest)
    gradient = _flat(
        torch.autograd.grad(loss, params, create_graph=True, allow_unused=True), params
    )
    hessian = gradient.new_zeros(len(gradient), len(gradient))
    if gradient.requires_grad:
        for i, entry in enumerate(gradient):
            hessian[i] = _flat(
                torch.autograd.grad(entry, params, retain_graph=True, allow_unused=True), params
            )
    return hessian


def finite_difference(case, step=1e-6):
    """Central differences of the gradient, with buffers and random draws held fixed.

    Padding rows of an embedding count as constants, as they do in training.
    """
    model, *rest = _build(case)
    params = [p for p in model.parameters() if p.requires_grad]
    buffers = {name: b.clone() for name, b in model.named_buffers()}

    def gradient():
        _loss(model, *rest).backward()  # not autograd.grad: reentrant checkpoints refuse it
        flat = _flat([p.grad for p in params], params)
        model.zero_grad()
        for name, b in model.named_buffers():
            b.copy_(buffers[name])
        return flat

    columns = []
    for p in params:
        entries = p.data.view(-1)
        for i, value in enumerate(entries.tolist()):
            entries[i] = value + step
            above = gradient()
            entries[i] = value - step
            below = gradient()
            entries[i] = value
            columns.append((above - below) / (2 * step))

    moves = {p: torch.ones_like(p) for p in params}
    for module in model.modules():
        if getattr(module, "padding_idx", None) is not None:
            moves[module.weight][module.padding_idx] = 0
    return torch.stack(columns, 1) * _flat(moves.values(), params)


def truth(name):
    """The best Hessian available: reference(), or finite differences where it fails."""
    return finite_difference(name) if name in TORCH_FAULTS else reference(name)


# The cases on which double backward is right.
SOUND = [name for name in CASES if name not in TORCH_FAULTS]
if torch.__version__ < "2.13":
    SOUND.remove("grid_sample")  # It has no second derivative there.


def after_backward(name):
    """The wrapped model of a case just after its backward, with its inputs and target."""
    net, criterion, inputs, target = CASES[name]()
    model = O2Model(net, criterion)
    torch.manual_seed(0)
    model.criterion(model(*inputs), target).backward()
    return model, inputs, target


def _check(name):
    params = list(CASES[name]()[0].parameters())
    assert sum(p.numel() for p in params) < 400 and all(p.dtype == torch.float64 for p in params)
    numeric = finite_difference(name)
    scale = numeric.abs().max()
    if not (numeric - numeric.T).abs().max() < 1e-6 * scale:
        return (
            "bad-fd",
            f"finite differences asymmetric by {(numeric - numeric.T).abs().max() / scale:.1e}",
        )
    try:
        exact = reference(name)
    except RuntimeError as error:
        return "raises", str(error).splitlines()[0][:90]
    if not exact.isfinite().all():
        return "nan", ""
    gap, skew = (exact - numeric).abs().max() / scale, (exact - exact.T).abs().max() / scale
    return (
        "ok" if gap < 1e-6 else "wrong",
        f"P={len(exact):<3} error={gap:.1e} asymmetry={skew:.1e}",
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    unexpected = []
    for name in CASES:
        status, detail = _check(name)
        print(f"{name:28} {status:7} {detail}")
        if status != TORCH_FAULTS.get(name, "ok"):
            unexpected.append(name)
    print(f"{len(CASES)} cases, {len(TORCH_FAULTS)} torch faults, unexpected: {unexpected}")
    raise SystemExit(bool(unexpected))
