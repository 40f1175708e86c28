"""Blocks and spectra from seeds at the curvature, ``H = V S Vᵀ``."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from benchmarks.real_size import resnet
from benchmarks.workloads import Transformer, mlp
from o2grad import O2Error, O2Model, Spectrum
from o2grad.backprop.sweep import Sweep
from o2grad.linalg.frame import Frame
from tests.helpers import zoo
from tests.helpers.jacobians import batched_hessian, hessian_by, jacobian
from tests.helpers.oracle import assert_exact, assert_spectrum_exact, loop_hessian

CE, MSE = nn.CrossEntropyLoss(), nn.MSELoss()


@pytest.fixture(autouse=True)
def forced(tune):
    tune(curvature_seeds=True)


def hessian_of(net, criterion, x, y, **options):
    model = O2Model(net, criterion, **options)
    return model.hessian(model.criterion(model(x), y))


def gauss_newton_reference(net, criterion, x, y):
    leaf = (output := net(x)).detach().requires_grad_()
    outer = jacobian(output, list(net.parameters()))
    return outer.T @ hessian_by(criterion(leaf, y), [leaf]) @ outer


def own_blocks(hessian, expected):
    """Each layer's lazy Hessian, with its block of the dense one."""
    start = 0
    for name, own in hessian.by_layer().items():
        span = slice(start, start := start + own.shape[0])
        yield name, own, expected[span, span]


def has_frame(hessian):
    return isinstance(hessian.eigh()._basis, Frame)


@pytest.fixture
def backward_passes(monkeypatch):
    """The number of seeds of each sweep so far that went only back."""
    counts, run = [], Sweep.run

    def counting(self, seeds, roots=None, **options):
        counts.extend(len(each) for each in [*(roots or {}).values()][:1])
        return run(self, seeds, roots, **options)

    monkeypatch.setattr(Sweep, "run", counting)
    return counts


@pytest.mark.parametrize("name", zoo.SOUND)
def test_each_layer_of_the_zoo(name):
    expected, hessian = zoo.reference(name), zoo.after_backward(name)[0].hessian()
    scale = expected.abs().max().item()
    for layer, own, block in own_blocks(hessian, expected):
        for found in (own.to_dense(), hessian.block(layer) if layer else block):
            torch.testing.assert_close(
                found[: len(block), : len(block)], block, rtol=0, atol=1e-10 * scale
            )
        torch.testing.assert_close(own.diagonal(), block.diagonal(), rtol=0, atol=1e-10 * scale)
        assert_spectrum_exact(own, block, scale)
    assert_spectrum_exact(hessian, expected)


@pytest.mark.parametrize("tile_entries", [2**20, 200])
def test_the_layers_of_a_resnet_share_one_pass_for_each_class(tile_entries, tune, backward_passes):
    tune(tile_entries=tile_entries)
    net, x, y = resnet([3, 5], 1, channels=2), torch.randn(2, 2, 4, 4), torch.tensor([1, 7])
    expected = batched_hessian(lambda: CE(net(x), y), net)
    for _, own, block in own_blocks(hessian_of(net, CE, x, y), expected):
        assert_spectrum_exact(own, block)
        assert_exact(own.to_dense(), block)
        assert_exact(own.diagonal(), block.diagonal())
        assert has_frame(own) == (len(block) > 18)
    assert sum(backward_passes) == 10  # One class needs none, and one pass measures the rounding.


class Shared(nn.Module):
    """Has a table of positions, a token that is broadcast, and a weight in two orientations."""

    def __init__(self, time_first=False):
        super().__init__()
        self.words, self.places = nn.Embedding(7, 6), nn.Embedding(4, 6)
        self.token = nn.Parameter(torch.randn(1, 1, 6))
        self.layer = nn.TransformerEncoderLayer(6, 2, 5, 0.0, batch_first=not time_first)
        self.time_first = time_first

    def forward(self, tokens):
        x = self.words(tokens) + self.places(torch.arange(4))
        x = torch.cat([self.token.expand(len(x), -1, -1), x], 1)
        x = self.layer(x.transpose(0, 1))[0] if self.time_first else self.layer(x)[:, 0]
        return x @ self.words.weight[:3].T


class Siamese(nn.Module):
    def __init__(self):
        super().__init__()
        self.tower, self.head = mlp(12, 9), nn.Linear(9, 3)

    def forward(self, x):
        return self.head(self.tower(x).tanh() * self.tower(x.flip(1)))


def pruned(net):
    prune.random_unstructured(net[0], "weight", 0.5)
    return net


def images():
    return torch.randn(4, 2, 3, 3)


def convolving(layer, width):
    return nn.Sequential(layer, nn.SiLU(), nn.Flatten(), nn.Linear(width, 3))


NETS = {
    "tanh": lambda: (mlp(20, 15, 12, 3, activation=nn.Tanh), torch.randn(4, 20)),
    "called twice": lambda: (Siamese(), torch.randn(4, 12)),
    "transformer": lambda: (Transformer(4), torch.randint(32, (4, 3))),
    "shared values": lambda: (Shared(), torch.randint(7, (4, 4))),
    "time first": lambda: (Shared(time_first=True), torch.randint(7, (4, 4))),
    "pruned": lambda: (pruned(mlp(9, 8, 3)), torch.randn(4, 9)),
    "weight norm": lambda: (
        convolving(parametrizations.weight_norm(nn.Conv2d(2, 4, 2)), 16),
        images(),
    ),
    "groups": lambda: (convolving(nn.Conv2d(2, 4, 2, groups=2), 16), images()),
    "transposed": lambda: (convolving(nn.ConvTranspose2d(2, 2, 2), 32), images()),
    "few positions": lambda: (convolving(nn.Conv2d(8, 12, 2), 24), torch.randn(4, 8, 2, 3)),
    "batch norm": lambda: (
        convolving(nn.BatchNorm2d(2), 18).insert(0, nn.Conv2d(2, 2, 1)),
        images(),
    ),
}


@pytest.mark.parametrize("name", NETS)
def test_the_gauss_newton_spectrum_of_any_net(name, tune, backward_passes):
    (net, x), y = NETS[name](), torch.tensor([0, 2, 1, 2])
    expected = gauss_newton_reference(net, CE, x, y)
    for tile_entries in (2**20, 300):
        tune(tile_entries=tile_entries, chunk_tensor_bytes=4 * tile_entries)
        part = hessian_of(net, CE, x, y).gauss_newton()
        assert_spectrum_exact(part, expected)
        assert has_frame(part)
    # Only where samples interact is the batch one sample, with a pass for each of its outputs.
    samples = {len(rows.left) for rows, _, _ in part.eigh()._basis.placed()}
    assert samples == {1 if name == "batch norm" else 4}


LOSSES = {
    "not convex": lambda out, y: (out.sigmoid() - y).square().sum(),
    "concave": lambda out, y: -MSE(out, y),
    "couples samples": lambda out, y: CE(out @ out.T, torch.arange(len(out))),
    "through complex values": lambda out, y: (torch.fft.rfft(out) - 1j).abs().pow(3).sum(),
    "no diagonal": lambda out, y: (out[:, 0] * out[:, 1]).sum(),
    "ignores some": lambda out, y: F.cross_entropy(out, torch.tensor([0, -100, 2, -100])),
}


@pytest.mark.parametrize("name", LOSSES)
def test_any_loss(name):
    net, x, y = mlp(20, 15, 3), torch.randn(4, 20), torch.rand(4, 3)
    expected = batched_hessian(lambda: LOSSES[name](net(x), y), net)
    hessian = hessian_of(net, LOSSES[name], x, y)
    assert_exact(hessian.to_dense(), expected)
    assert_spectrum_exact(first := hessian.restrict("0"), expected[:315, :315])
    assert has_frame(first) == ("complex" not in name)
    assert_exact(hessian.diagonal(), expected.diagonal())


def test_a_smooth_activation_a_tied_weight_and_a_penalty_keep_their_terms():
    net = nn.Sequential(*mlp(6, 6, 6, activation=nn.Softplus), *mlp(6, 6, 6, 6, 3))
    net[5].weight = net[3].weight
    x, y = torch.randn(2, 6), torch.tensor([0, 2])

    def loss():
        return CE(net(x), y) + net[7].weight.pow(4).sum()

    expected, hessian = loop_hessian(loss, net), O2Model(net).hessian(loss())
    assert_exact(hessian.to_dense(), expected)
    for _, own, block in own_blocks(hessian, expected):
        assert_spectrum_exact(own, block)


@pytest.mark.parametrize("options", [{}, {"memopt": True}, {"memory_budget": "2MB"}])
def test_over_uneven_batches(options):
    net = nn.Sequential(nn.Conv1d(6, 9, 2), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten())
    net.append(nn.Linear(9, 3))
    # The batches differ in length, so that some keep factors and others whole rows.
    batches = [(torch.randn(n, 6, t), torch.randint(3, (n,))) for n, t in [(3, 3), (2, 30), (1, 2)]]
    expected = batched_hessian(lambda: sum(CE(net(x), y) * len(y) / 6 for x, y in batches), net)
    hessian = O2Model(net, CE, **options).hessian_over(batches)
    for _, own, block in own_blocks(hessian, expected):
        assert_spectrum_exact(own, block)
        assert_exact(own.to_dense(), block)
        assert has_frame(own)
    assert_exact(hessian.to_dense(), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_terms_that_cancel_are_zero_and_a_small_rest_is_right(dtype):
    torch.set_default_dtype(dtype)
    net, x, y = mlp(20, 15, 3), torch.randn(4, 20), torch.tensor([0, 2, 1, 2])
    first, second = (hessian_of(net, CE, x, y).restrict("0") for _ in range(2))
    assert not (first - second).eigvalsh().any()
    small, values = torch.finfo(dtype).eps ** 0.5, first.eigvalsh()
    rest = first - (1 - small) * second
    assert (rest.eigvalsh() - small * values).abs().max() < 20 * small**2 * values[-1]
    assert len(rest.eigh().values) == 8


def test_a_bias_before_batch_norm_has_only_zeros():
    torch.set_default_dtype(torch.float32)
    net = nn.Sequential(nn.Linear(5, 40), nn.BatchNorm1d(40), nn.Linear(40, 3))
    part = hessian_of(net, CE, torch.randn(6, 5), torch.randint(3, (6,))).gauss_newton()
    assert not part.restrict("0.bias").eigvalsh().any()


def test_outputs_on_very_different_scales():
    torch.set_default_dtype(torch.float32)
    net, x, scales = nn.Linear(30, 3, bias=False), torch.randn(2, 30), torch.tensor([1e-8, 1, 1e8])
    mixing = torch.randn(3, 3) / scales

    class Quadratic(torch.autograd.Function):
        """One operation, so that the cut lies between the two scalings."""

        @staticmethod
        def forward(ctx, z):
            ctx.save_for_backward(z)
            return (z @ mixing.T).square().sum() / 2

        @staticmethod
        def backward(ctx, delta):
            return delta * ctx.saved_tensors[0] @ mixing.T @ mixing

    hessian = O2Model(net).hessian(Quadratic.apply(net(x) * scales))
    plain = (mixing * scales).double()
    expected = torch.kron(plain.T @ plain, x.double().T @ x.double())
    assert_exact(hessian.to_dense().double(), expected, 1e-5)
    assert_exact(hessian.eigvalsh().double(), torch.linalg.eigvalsh(expected), 1e-5)


@pytest.mark.parametrize(("dtype", "gain"), [(torch.float32, 20), (torch.float64, 60)])
def test_a_confident_net_whose_eigenvalues_span_all_digits(dtype, gain):
    net, x = mlp(30, 20, 6), torch.randn(12, 30)
    net[2].weight.data *= gain
    y = net(x).argmax(1)
    expected = batched_hessian(lambda: CE(net(x), y), net)[:620, :620]
    hessian = hessian_of(net.to(dtype), CE, x.to(dtype), y).restrict("0")
    spectrum, values, epsilon = (
        hessian.eigh(),
        torch.linalg.eigvalsh(expected),
        torch.finfo(dtype).eps,
    )
    assert spectrum.values[0] < 1e3 * epsilon * values[-1] and spectrum.values.min() > 0
    assert (
        (hessian.eigvalsh() - values).abs().max()
        <= 2 * spectrum.tolerance
        < 1e3 * epsilon * values[-1]
    )
    vectors = spectrum.vectors.double()
    assert_exact(vectors.T @ vectors, torch.eye(len(spectrum.values)), 20 * epsilon)
    assert (expected @ vectors - vectors * spectrum.values).norm(
        dim=0
    ).max() <= 2 * spectrum.tolerance
    # The residual is that of a backward stable solver, also for a right side of large curvature.
    damping, b = 1e4 * epsilon * values[-1].item(), vectors[:, -1]
    solution = hessian.solve(b.to(dtype), damping, method="exact").double()
    residual = expected @ solution + damping * solution - b
    assert residual.norm() < 100 * epsilon * values[-1] * solution.norm()


def test_a_derivative_that_is_not_finite_is_refused():
    net, x = mlp(20, 15, 3), torch.randn(4, 20)
    output = net(x)
    hessian = O2Model(net).hessian((output - output.detach()).pow(1.5).sum())
    for read in (hessian.restrict("0").eigvalsh, hessian.to_dense):
        with pytest.raises(O2Error, match="derivatives are not"):
            read()


def test_costs_choose_it_for_a_wide_layer_whose_core_would_not_fit(tune, backward_passes):
    tune(curvature_seeds=None)
    net = nn.Sequential(nn.Conv2d(64, 64, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    x, y = torch.randn(4, 64, 15, 15), torch.randn(4, 3)
    net.append(nn.Linear(64, 3))
    outer = jacobian(net(x), list(net[0].parameters()))
    values = hessian_of(net, MSE, x, y).restrict("0").eigvalsh()
    assert_exact(values[-12:], torch.linalg.eigvalsh(outer @ outer.T / 6))
    assert not values[:-12].any() and sum(backward_passes) == 4


def test_a_budget_that_the_frame_of_interacting_samples_exceeds_takes_the_core(tune):
    tune(curvature_seeds=None)
    net = nn.Sequential(nn.Conv1d(3, 4, 3), nn.BatchNorm1d(4), nn.ReLU(), nn.Conv1d(4, 22, 3))
    net.extend([nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(22, 10)]).float()
    x, y = torch.randn(48, 3, 8).float(), torch.randint(10, (48,))
    expected = torch.linalg.eigvalsh(hessian_of(net, CE, x, y).gauss_newton().to_dense())
    part = hessian_of(net, CE, x, y, memory_budget="9MB").gauss_newton()
    assert_exact(part.eigvalsh(), expected, 1e-4)


def test_layers_share_no_passes_where_their_own_seeds_are_cheaper(tune, backward_passes):
    tune(curvature_seeds=None)
    net, x = mlp(200, 6, 4, 200), torch.randn(8, 200)
    own = hessian_of(net, MSE, x, x).by_layer()["2"]
    assert_exact(own.trace(), own.eigvalsh().sum())
    assert not backward_passes and "curvature" not in own.explain("trace")


def test_a_frame_that_does_not_fit_names_the_budget():
    net, x, y = nn.Conv1d(200, 200, 1), torch.randn(2, 200, 150), torch.randn(2, 200)
    hessian = hessian_of(net, lambda out, y: MSE(out.mean(2), y), x, y, memory_budget="20MB")
    with pytest.raises(O2Error, match="memory_budget of at least"):
        hessian.eigvalsh()


@pytest.mark.parametrize("positions", [1, 2])
def test_masks_and_preconditioners_keep_the_factors(positions):
    net = nn.Sequential(nn.Conv1d(12, 9, 1), nn.ReLU(), nn.Flatten(), nn.Linear(9 * positions, 3))
    net, x, y = pruned(net), torch.randn(2, 12, positions), torch.tensor([0, 2])
    expected = batched_hessian(lambda: CE(net(x), y), net)
    by = torch.rand(len(expected)) + 0.5
    hessian = hessian_of(net, CE, x, y).preconditioned(by)
    for name, own, block in own_blocks(hessian, expected / by.outer(by).sqrt()):
        assert_spectrum_exact(own, block)
        assert_exact(own.diagonal(), block.diagonal())
        if name == "0":
            assert max(rows.right.shape[2] for rows, _, _ in own.eigh()._basis.placed()) == 12


def test_a_curved_parametrization_keeps_its_diagonal():
    net, x, y = mlp(12, 9, 3), torch.randn(2, 12), torch.tensor([0, 2])
    parametrize.register_parametrization(net[0], "weight", nn.Softplus())
    expected = batched_hessian(lambda: CE(net(x), y), net)
    for _, own, block in own_blocks(hessian_of(net, CE, x, y), expected):
        assert_spectrum_exact(own, block)


@pytest.mark.cpu
def test_files(tmp_path):
    net, x = NETS["transformer"]()
    part = hessian_of(net, CE, x, torch.tensor([0, 2, 1, 2])).gauss_newton()
    part = part.preconditioned(torch.rand(part.shape[0]) + 0.5)
    (part + 2 * part).eigh().save(path := tmp_path / "spectrum.npz")
    loaded = Spectrum.load(path)
    assert_exact(loaded.vectors * loaded.values @ loaded.vectors.T, 3 * part.to_dense())

    arrays = dict(np.load(path))
    assert json.loads(str(arrays["header"]))["version"] == 2
    for name in ("left0_0", "right0_0", "left1_0", "scale0_0"):
        for axis in range(arrays[name].ndim):
            np.savez(path, **arrays | {name: arrays[name].repeat(2, axis)})
            with pytest.raises(O2Error, match="not a whole file"):
                Spectrum.load(path)
