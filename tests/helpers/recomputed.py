"""Models for the tests of `recompute`, and the means to cut them anywhere and to weigh them."""

import random
import warnings
import weakref
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from o2grad import recompute
from o2grad.checkpointing.plan import Plan
from o2grad.checkpointing.planner import Segment
from tests.helpers import zoo


class Net(zoo.Net):
    def forward(self, *args, **kwargs):
        return self.run(self, *args, **kwargs)


def linears(count, width):
    return nn.ModuleList(nn.Linear(width, width) for _ in range(count))


def stack(depth, width, *makers):
    makers = makers or [nn.Tanh]
    blocks = ([nn.Linear(width, width), *(make() for make in makers)] for _ in range(depth))
    return nn.Sequential(*(layer for block in blocks for layer in block))


def repeated(step, depth=4, width=4):
    """Linear layers, with `step` after each."""

    def run(m, x):
        for layer in m.layers:
            x = step(layer(x))
        return x

    return Net(run, layers=linears(depth, width))


def cut_at_random(net, *inputs, seed):
    """`net` under an arbitrary plan, which must be as correct as a good one."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Recomputation can save nothing")
        lean = recompute(net, *inputs)
    rng = random.Random(seed)
    stops = np.cumsum([rng.randint(1, 2 + 4 * seed) for _ in range(rng.randint(4, 30))]).tolist()
    pairs = zip([0, *stops], stops, strict=False)
    segments = tuple(Segment(start, stop, rng.random() < 0.8, 0, 0) for start, stop in pairs)
    splits = frozenset(rng.sample(range(stops[-1]), 2))
    lean._plans = dict.fromkeys(lean._plans, Plan(segments, splits=splits))
    return lean


class AllocationCounter(TorchDispatchMode):
    """Counts the bytes that operators allocate in a `with` block, and the calls of each."""

    def __init__(self):
        super().__init__()
        self.now = self.peak = 0
        self.calls = []
        self._known = weakref.WeakSet()

    def _add(self, count):
        self.now += count
        self.peak = max(self.peak, self.now)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls.append(func.__name__)
        self._known.update(_storages(args))
        result = func(*args, **(kwargs or {}))
        for storage in _storages(result):
            if storage not in self._known:
                self._known.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result


def _storages(value):
    if isinstance(value, tuple | list):
        return [storage for item in value for storage in _storages(item)]
    if isinstance(value, torch.Tensor):
        return [value.untyped_storage()]
    return [value] if isinstance(value, torch.UntypedStorage) else []


def peak_of(step):
    with AllocationCounter() as counter:
        step()
    return counter.peak


@dataclass
class Result:
    logits: torch.Tensor
    features: list
    note: str = "plain"


def floats(value):
    if isinstance(value, Result):
        value = vars(value)
    return [t for t in tree_leaves(value) if torch.is_tensor(t) and t.is_floating_point()]


def loss_of(output):
    return sum(((number + 1) * t).sin().mean() for number, t in enumerate(floats(output)))


def _dense(m, x):
    features = [x]
    for layer in m.layers:
        features.append(layer(torch.cat(features, 1)))
    return torch.cat(features, 1).mean((2, 3))


def densenet(depth=3, growth=2):
    def layer(channels):
        convolution = nn.Conv2d(channels, growth, 3, padding=1)
        return nn.Sequential(nn.BatchNorm2d(channels), nn.ReLU(True), convolution)

    return Net(_dense, layers=nn.ModuleList(layer(growth * (i + 1)) for i in range(depth)))


def _unet(m, x):
    skips = []
    for layer in m.down:
        skips.append(F.gelu(layer(x)))
        x = F.max_pool2d(skips[-1], 2)
    for layer in m.up:
        x = layer(torch.cat([F.interpolate(x, scale_factor=2.0), skips.pop()], 1)).tanh()
    return x


def unet(width=2):
    def convolutions(fan_in):
        return nn.ModuleList(nn.Conv2d(fan_in, width, 3, padding=1) for _ in range(2))

    return Net(_unet, down=convolutions(width), up=convolutions(2 * width))


def transformer(depth=2, width=4):
    layer = nn.TransformerEncoderLayer(width, 2, 2 * width, dropout=0.2, batch_first=True)
    return nn.TransformerEncoder(layer, depth, enable_nested_tensor=False)


def _unroll(m, x):
    state, outputs = None, []
    for step in x:
        state = m.cell(step, state)
        outputs.append(state[0])
    return m.head(torch.stack(outputs)) if m.every_step else m.head(state[0])


def cell_loop(width=3, every_step=True):
    parts = {"cell": nn.LSTMCell(2, width), "head": nn.Linear(width, 2)}
    return Net(_unroll, every_step=every_step, **parts)


def _taps(m, x, scale=1.0):
    features = []
    for layer in m.layers:
        features.append(x := layer(x).tanh() * scale)
    return Result(x.square(), features[::2])


def tapped(depth=4, width=4):
    return Net(_taps, layers=linears(depth, width))


def _residual_in_place(m, x):
    x = m.layers[0](x)
    for layer in m.layers[1:]:
        x += layer(x.tanh())
    return x


def _filled(m, x):
    rows = x.new_zeros(len(m.layers), *x.shape)
    for index, layer in enumerate(m.layers):
        rows[index] = layer(x + rows[index - 1]).tanh()
    return rows.square()


def _halves(h):
    h[:, 2:] *= 3
    h[:, :2].sigmoid_()
    return h.sin()


def _reshaped_in_place(h):
    h = h + 1
    return (h + 1).sin() * h.unsqueeze_(0).cos()[0]


def _through_numpy(h):
    mask = torch.zeros_like(h, device="cpu")
    mask.numpy()[:, 1:] = 2
    return (h * mask.to(h.device)).sin()


def _through_data(h):
    h.data.clamp_(-0.3, 0.3)
    return h.sin()


def _running_average(m, x):
    for layer in m.layers:
        x = layer(x) - m.mean
        m.mean.lerp_(x.detach().mean(0), 0.5)
        x = (x + m.mean).tanh()
    return x


def averaging():
    net = Net(_running_average, layers=linears(3, 4))
    net.register_buffer("mean", torch.randn(4))
    return net


def _own_generator(m, x):
    generator = torch.Generator(torch.get_default_device()).manual_seed(3)
    for layer in m.layers:
        x = (layer(x) * torch.rand(x.shape, generator=generator)).sin()
    return x


class Flip(torch.autograd.Function):
    """Its backward is not the derivative of its forward."""

    @staticmethod
    def forward(ctx, h):
        return h.view_as(h)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Kernel(torch.autograd.Function):
    """Doubles its input in place, as an extension would: no operator shows it."""

    @staticmethod
    def forward(ctx, h):
        ctx.mark_dirty(h)
        pointer = np.ctypeslib.ctypes.cast(
            h.data_ptr(), np.ctypeslib.ndpointer(np.float64, 1, (h.numel(),))
        )
        pointer.contents[:] *= 2
        return h

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def _hooked(h):
    h.register_hook(lambda gradient: None if gradient is None else -2 * gradient)
    return h.tanh()


def _rows(build):
    return lambda: (build(), (torch.randn(5, 4),))


def _each(step):
    return _rows(lambda: repeated(step))


MODELS = {
    "dropout and batch norm": _rows(
        lambda: stack(3, 4, lambda: nn.BatchNorm1d(4), nn.SiLU, lambda: nn.Dropout(0.3, True))
    ),
    "randomised relu": _rows(lambda: stack(3, 4, nn.RReLU, nn.Tanh)),
    "own generator": _rows(lambda: Net(_own_generator, layers=linears(3, 4))),
    "densenet": lambda: (densenet(), (torch.randn(3, 2, 4, 4),)),
    "unet": lambda: (unet(), (torch.randn(2, 2, 4, 4),)),
    "transformer": lambda: (transformer(), (torch.randn(2, 3, 4),)),
    "cell loop": lambda: (cell_loop(), (torch.randn(5, 2, 2),)),
    "instance norm": lambda: (
        stack(2, 4, lambda: nn.InstanceNorm1d(3, track_running_stats=True), nn.Tanh),
        (torch.randn(2, 3, 4),),
    ),
    "outputs from the middle": _rows(tapped),
    "residual in place": _rows(lambda: Net(_residual_in_place, layers=linears(4, 4))),
    "rows filled in a loop": _rows(lambda: Net(_filled, layers=linears(4, 4))),
    "halves in place": _each(_halves),
    "reshaped in place": _each(_reshaped_in_place),
    "written through numpy": _each(_through_numpy),
    "written through data": _each(_through_data),
    "written by a kernel": _each(lambda h: Kernel.apply(h).sin()),
    "buffer read and updated": _rows(averaging),
    "custom backward": _each(lambda h: Flip.apply(h).tanh()),
    "gradient hook": _each(_hooked),
    "detached factor": _each(lambda h: h.tanh() * h.detach().cos()),
    "complex": _each(lambda h: (torch.fft.fft(h).conj() * (1 + 2j)).sin().imag.tanh()),
    "sparse": _each(lambda h: torch.sparse.mm(torch.eye(5).flip(0).to_sparse(), h).tanh()),
    "data decides the shapes": _each(lambda h: h.tanh() + h[h > 0].sin().sum()),
}
