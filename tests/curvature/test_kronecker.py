import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from o2grad import Kronecker, O2Error, O2Model
from o2grad.blocks import factor_sums
from o2grad.curvature.operator import Operator
from tests.curvature.test_fisher import CRITERIA, dense
from tests.curvature.test_sample_gradients import transformer
from tests.helpers import zoo
from tests.helpers.oracle import assert_exact

STORED = Path(__file__).parents[1] / "stored"


def hessian(net, criterion, x, y, **options):
    model = O2Model(net, criterion, **options)
    return model.hessian(model.criterion(model(x), y))


def convnet():
    layers = nn.Conv2d(2, 4, 2, groups=2), nn.Tanh(), nn.Conv2d(4, 3, 2, padding=1), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(27, 3)), torch.randn(6, 2, 3, 3), torch.rand(6, 3)


def reference_factors(net, criterion, x, y, index):
    """`B` from the Gauss-Newton matrix by a layer's output, and `A` from its unfolded input."""
    layer, before = net[index], net[:index](x)
    z, groups = layer(before).detach(), getattr(layer, "groups", 1)
    out = net[index + 1 :](z)
    jacobian = torch.autograd.functional.jacobian(net[index + 1 :], z).reshape(out.numel(), -1)
    curvature = torch.autograd.functional.hessian(lambda o: criterion(o, y), out)
    by_z = jacobian.T @ curvature.reshape(out.numel(), -1) @ jacobian
    shape = len(x), groups, z.shape[1] // groups, z[0, 0].numel()
    outputs = torch.einsum("ngipngjp->gij", by_z.view(*shape, *shape))
    is_linear = isinstance(layer, nn.Linear)
    patches = before[..., None] if is_linear else F.unfold(before, 2, padding=layer.padding)
    patches = patches.unflatten(1, (groups, -1))
    return outputs, torch.einsum("ngip,ngjp->gij", patches, patches) / (len(x) * shape[3])


@pytest.mark.parametrize("name", CRITERIA)
def test_factors_against_their_definition(name, tune):
    tune(triangle_rows=2)
    net, x, y = convnet()
    model = O2Model(net, criterion := lambda o, y: CRITERIA[name](o, y, "mean"))
    blocks = []
    for index in (0, 2, 4):
        outputs, inputs = reference_factors(net, criterion, x, y, index)
        blocks += [*map(torch.kron, outputs.contiguous(), inputs.contiguous()), *outputs]
    k = model.hessian_over(list(zip(x.split(4), y.split(4), strict=True))).kronecker()
    assert_exact(dense(k), torch.block_diag(*blocks))
    assert_exact(k.factors["4.weight"][1], inputs[0])
    assert_exact(torch.kron(*k.factors["4.bias"]), outputs[0])


def assert_methods_agree_with_the_matrix(k):
    matrix, v = dense(k), torch.randn(k.shape[0], 2)
    damping = 0.01 * matrix.norm().item()
    inverse = torch.linalg.inv(matrix + damping * torch.eye(len(v)))
    assert_exact(v.T @ k, v.T @ matrix)
    assert_exact(k.trace(), matrix.trace())
    assert_exact(k.eigvalsh(), torch.linalg.eigvalsh(matrix))
    assert_exact(k.solve(v[:, 0], damping), inverse @ v[:, 0])
    assert_exact(k.slogdet(damping).logabsdet, -inverse.logdet())
    assert_exact(k.apply(torch.square, v), matrix @ matrix @ v)
    assert_exact(k.diagonal(lambda x: 1 / (x + damping)), inverse.diagonal())


def assert_is_ekfac(k, exact):
    """EKFAC is an orthogonal projection of the exact matrix, which keeps each block's trace."""
    matrix = dense(k)
    assert_exact(matrix.trace(), exact.trace())
    assert_exact((matrix * matrix).sum(), (matrix * exact).sum())


@pytest.mark.parametrize(
    "name", [n for n in zoo.SOUND if n not in ("constant_gradient", "dice_loss")]
)
def test_every_parameter_of_the_zoo_gets_a_block(name):
    h = zoo.after_backward(name)[0].hessian()
    exact, k, corrected = h.gauss_newton().to_dense(), h.kronecker(), h.kronecker(corrected=True)
    assert_methods_agree_with_the_matrix(k)
    assert_methods_agree_with_the_matrix(corrected)
    assert_is_ekfac(corrected, exact)
    assert (dense(corrected) - exact).norm() <= (dense(k) - exact).norm() + 1e-12
    assert (k.diagonal()[exact.diagonal() > 1e-20] > 0).all()


@pytest.mark.parametrize("largest", [4, 100])
@pytest.mark.parametrize("kind", ["exact", "empirical", "sampled"])
def test_a_transformer_with_a_tied_vocabulary(kind, largest, monkeypatch, tune):
    monkeypatch.setattr(factor_sums, "LARGEST_FACTOR", largest)
    monkeypatch.setattr(factor_sums, "LARGEST_EXACT_BLOCK", largest - 1)
    tune(chunk_tensor_bytes=3000)
    net, tokens = transformer(), torch.randint(6, (3, 4))
    h = hessian(net, lambda o, y: F.cross_entropy(o.flatten(0, 1), y.flatten()), tokens, tokens)
    options = {"samples": 3, "seed": 5}
    exact = h.gauss_newton() if kind == "exact" else h.fisher(kind, **options)
    k = h.kronecker(kind, **options)
    assert k.factors.keys() == dict(net.named_parameters()).keys()
    assert [f.shape for f in k.factors["words.weight"]] == [(6, 6) if largest > 6 else (6,), (4, 4)]
    gains = exact.block("norm.weight")
    assert_exact(k.factors["norm.weight"][0], gains if largest > 4 else gains.diagonal())
    assert_methods_agree_with_the_matrix(k)
    assert_is_ekfac(h.kronecker(kind, corrected=True, **options), exact.to_dense())


def test_it_is_exact_for_one_sample_and_for_a_lookup():
    h = hessian(zoo.mlp(out=3), nn.CrossEntropyLoss(), torch.randn(1, 3), torch.tensor([1]))
    for name, pair in h.kronecker().factors.items():
        assert_exact(torch.kron(*pair), h.gauss_newton().block(name))
    h = hessian(
        nn.Embedding(5, 2, padding_idx=0),
        nn.MSELoss(),
        torch.tensor([0, 1, 1, 4]),
        torch.randn(4, 2),
    )
    assert_exact(dense(h.kronecker()), h.to_dense())


def test_slices_and_uses_that_differ_between_batches():
    net = zoo.Net(lambda m, x: x @ m.w[: x.shape[1]], w=nn.Parameter(torch.randn(4, 2)))
    batches = [(torch.randn(3, width), torch.randn(3, 2)) for width in (2, 3)]
    model = O2Model(net, nn.MSELoss())
    for some in (batches[:1], batches):
        h = model.hessian_over(some)
        assert_exact(dense(h.kronecker()), h.to_dense())
    att = zoo.Net(
        lambda m, x: m.a(x, 2 * x, x.sin())[0], a=nn.MultiheadAttention(4, 2, batch_first=True)
    )
    h = hessian(att, nn.MSELoss(), *torch.randn(2, 3, 5, 4))
    assert {f"a.in_proj_weight[{index}]" for index in range(3)} <= h.kronecker().factors.keys()
    assert_is_ekfac(h.kronecker(corrected=True), h.gauss_newton().to_dense())


@pytest.mark.parametrize("kind", ["exact", "empirical"])
def test_batches_budgets_and_factors_change_nothing(kind):
    net, x, y = zoo.mlp(nn.LayerNorm(4), out=3), torch.randn(300, 3), torch.randint(3, (300,))
    criterion = nn.CrossEntropyLoss(torch.tensor([0.2, 1.0, 3.0]))
    h = O2Model(net, criterion, memory_budget="200kB").hessian_over(
        list(zip(x.split(299), y.split(299), strict=True))
    )
    whole = hessian(net, criterion, x, y)
    for corrected in (False, True):
        expected = dense(whole.kronecker(kind, corrected=corrected))
        assert_exact(dense((2 * h).kronecker(kind, corrected=corrected)), 2 * expected, 1e-7)
    assert_exact(
        dense(whole.restrict("2").kronecker(kind)), dense(whole.kronecker(kind))[-15:, -15:]
    )
    with pytest.raises(O2Error, match="negative factor"):
        (-whole).kronecker(kind)


@pytest.mark.parametrize("tol", [None, 1e-6])
@pytest.mark.parametrize("indefinite", [False, True])
def test_it_preconditions_a_solve(tol, indefinite, monkeypatch):
    net = nn.Sequential(nn.Linear(12, 8), nn.Tanh(), nn.Linear(8, 2))
    x = torch.randn(400, 12) * torch.logspace(-2, 1, 12)
    h = hessian(net, nn.MSELoss(), x, net(x).detach() + 0.01 * torch.randn(400, 2))
    k, h = h.kronecker(), h if indefinite else h.gauss_newton()
    matrix, b = h.to_dense() + 1e-5 * torch.eye(122), torch.randn(122, 2)
    products, times = [], Operator.times
    monkeypatch.setattr(Operator, "times", lambda *args: products.append(1) or times(*args))
    found = h.solve(b, 1e-5, tol=tol, preconditioner=k)
    assert ((matrix @ found - b).norm(dim=0) <= (tol or 1e-8) * b.norm(dim=0)).all()
    with pytest.raises(O2Error, match="did not converge"):
        h.solve(b, 1e-5, tol=tol, method="iterative", max_steps=2 * len(products))


def test_bad_input():
    h = hessian(zoo.mlp(), nn.MSELoss(), torch.randn(2, 3), torch.randn(2, 2))
    k, b = h.kronecker(), torch.ones(26)
    assert k.slogdet().sign == 0
    for call, message in [
        (lambda: k.solve(b), "singular"),
        (lambda: k.solve(b, -1), "at least 0"),
        (lambda: k @ b[1:], r"shape \(26,\)"),
        (lambda: k.apply(lambda x: (x - 1e9).log(), b), "not finite"),
        (lambda: h.kronecker("true"), "Unknown kind"),
        (lambda: h.restrict("0").solve(b[:16], 1, preconditioner=k), "of 16 rows"),
        (lambda: h.solve(b, 1, method="exact", preconditioner=k), "takes no preconditioner"),
        (lambda: h.gauss_newton().solve(b, preconditioner=k), "singular|not converge"),
    ]:
        with pytest.raises(O2Error, match=message):
            call()


@pytest.mark.cpu
@pytest.mark.parametrize("corrected", [False, True])
def test_files(corrected, tmp_path):
    k = zoo.after_backward("tied_weights")[0].hessian().kronecker(corrected=corrected)
    k.save(path := tmp_path / "k")
    loaded = Kronecker.load(path)
    assert torch.equal(dense(loaded), dense(k)) and repr(loaded) == repr(k)
    assert_exact(loaded.factors["0.weight"][0], k.factors["0.weight"][0])
    arrays = dict(np.load(path, allow_pickle=False))
    header = json.loads(str(arrays["header"]))
    for change, message in [
        ({"version": 2}, "Upgrade o2grad"),
        ({"format": "o2grad.Spectrum"}, "another format"),
        ({"size": 5}, "outside the matrix"),
        ({"blocks": {"w": header["blocks"]["1.bias"]}}, "not a whole file"),
    ]:
        np.savez(tmp_path / "other.npz", **arrays | {"header": json.dumps(header | change)})
        with pytest.raises(O2Error, match=message):
            Kronecker.load(tmp_path / "other.npz")
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(O2Error, match=r"not a whole file from Kronecker\.save"):
        Kronecker.load(path)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_layer_gets_the_sum_of_its_cotangents_where_its_mean_is_broadcast(axis):
    def run(m, x):
        return (hidden := m.layer(x)) - hidden.mean(axis, keepdim=True)

    model = O2Model(zoo.Net(run, layer=nn.Linear(3, 2)), nn.MSELoss(reduction="sum"))
    out = model(x := torch.randn(4, 5, 3))
    k = model.hessian(model.criterion(out, torch.zeros_like(out))).kronecker()
    # The Jacobian by the layer's output is a projection, with this rank for each channel.
    assert_exact(k.factors["layer.weight"][0], 2 * (20 - 20 // x.shape[axis]) * torch.eye(2))


def test_a_file_of_version_1_opens():
    """It holds the matrix in the text file: EKFAC of an embedding, a LayerNorm and a Linear."""
    loaded = Kronecker.load(STORED / "kronecker-v1.npz")
    assert_exact(dense(loaded), torch.from_numpy(np.loadtxt(STORED / "kronecker-v1.txt")))
    assert [factor.shape for factor in loaded.factors["0.weight"]] == [(3,), (2, 2)]


def test_autocast_changes_no_result():
    x = torch.randn(5, 3, dtype=torch.float32)
    k = hessian(zoo.mlp(out=3).float(), nn.MSELoss(), x, x).kronecker()
    v = torch.ones(k.shape[0], dtype=torch.float32)
    reads = k.trace, k.diagonal, lambda: k @ v, lambda: k.solve(v, 1), lambda: k.slogdet(1)[1]
    with torch.autocast(x.device.type):
        found = [read() for read in reads]
    assert all(torch.equal(each, read()) for each, read in zip(found, reads, strict=True))
