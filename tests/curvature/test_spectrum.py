"""The exact spectrum, from the factorisation."""

import copy
import functools
import itertools

import numpy as np
import pytest
import scipy.sparse.linalg
import torch
from torch import nn

from benchmarks.workloads import mlp
from o2grad import O2Error, O2Model, Reshape
from o2grad.curvature import factors
from tests.helpers import zoo
from tests.helpers.oracle import assert_exact, assert_spectrum_exact, loop_hessian, watched
from tests.helpers.zoo import SOUND, after_backward

CE, MSE = nn.CrossEntropyLoss(), nn.MSELoss()


def hessian_of(net, criterion, x, y):
    model = O2Model(net, criterion)
    return model.hessian(model.criterion(model(x), y))


def rows_of(hessian, *names):
    indices = hessian.unflatten(torch.arange(hessian.shape[0]))
    chosen = hessian.restrict(*names)
    return chosen.flatten(indices).long()


@pytest.mark.parametrize("name", SOUND)
def test_zoo(name):
    expected, hessian = zoo.reference(name), after_backward(name)[0].hessian()
    assert_spectrum_exact(hessian, expected)
    assert_spectrum_exact(hessian - 0.25 * hessian, 0.75 * expected)
    scale = torch.linalg.matrix_norm(expected, 2).item()
    for layer in hessian.layers:
        rows = rows_of(hessian, layer)
        assert_spectrum_exact(hessian.restrict(layer), expected[rows][:, rows], scale)


class Transposed(nn.Module):
    """Stores its weight as inputs × outputs."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(inputs, outputs) / inputs**0.5)

    def forward(self, x):
        return x @ self.weight


def twice(m, x):
    return m.head(m.f(m.f(x).tanh()).tanh())


def tied(m, x):
    return nn.functional.linear(m.f(x).tanh(), m.f.weight.T)[:, :3]


# Small batches, so that the span is far from the whole of each layer.
LOW_RANK = {
    "relu": lambda: (mlp(12, 9, 8, 3), torch.randn(2, 12)),
    "tanh": lambda: (mlp(12, 9, 8, 3, activation=nn.Tanh), torch.randn(2, 12)),
    "batch norm": lambda: (
        nn.Sequential(nn.Linear(9, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3)),
        torch.randn(4, 9),
    ),
    "transposed": lambda: (
        nn.Sequential(Transposed(9, 7), nn.Tanh(), Transposed(7, 6), nn.Tanh(), Transposed(6, 3)),
        torch.randn(2, 9),
    ),
    "called twice": lambda: (
        zoo.Net(twice, f=nn.Linear(9, 9), head=nn.Linear(9, 3)),
        torch.randn(2, 9),
    ),
    "tied, with a head": lambda: (
        nn.Sequential(zoo.Net(tied, f=nn.Linear(6, 5)), mlp(3, 7, 3, activation=nn.Tanh)),
        torch.randn(2, 6),
    ),
    "embedding": lambda: (
        nn.Sequential(
            nn.Embedding(20, 4, padding_idx=1), nn.Flatten(), nn.Tanh(), nn.Linear(12, 3)
        ),
        torch.tensor([[1, 7, 7], [19, 7, 0]]),
    ),
    "convolutions": lambda: (
        nn.Sequential(
            *(nn.Conv2d(2, 6, 3), nn.Tanh(), nn.Conv2d(6, 3, 2), nn.Flatten()),
        ),
        torch.randn(2, 2, 4, 4),
    ),
    "transposed convolutions": lambda: (
        nn.Sequential(
            *(nn.ConvTranspose1d(5, 5, 2), nn.Tanh(), nn.ConvTranspose1d(5, 4, 2)),
            *(nn.Flatten(), nn.Tanh(), nn.Linear(12, 3)),
        ),
        torch.randn(1, 5, 1),
    ),
    "sequence": lambda: (
        nn.Sequential(mlp(9, 8, 7, activation=nn.Tanh), Reshape(14), nn.Linear(14, 3)),
        torch.randn(2, 2, 9),
    ),
}


@functools.cache
def low_rank(name):
    """A net, its batch, and the references for that batch and for its inputs flipped."""
    torch.manual_seed(0)
    net, x = LOW_RANK[name]()
    y = torch.randint(3, x.shape[:1])
    references = [loop_hessian(lambda v=v: CE(net(v), y), net) for v in (x, x.flip(-1))]
    return net, x, y, *references


@pytest.mark.parametrize("dense", [False, True], ids=["from products", "from the matrix"])
@pytest.mark.parametrize("name", LOW_RANK)
def test_low_rank_layers(name, dense, monkeypatch):
    monkeypatch.setattr(factors, "_suits_dense", lambda operator, basis: dense)
    net, x, y, expected, second = low_rank(name)
    hessian = hessian_of(net, CE, x, y)
    assert hessian._exact.factors.basis.rank < 0.92 * len(expected)
    assert_spectrum_exact(hessian, expected)
    for names in itertools.combinations(hessian.unflatten(expected), 2):
        rows = rows_of(hessian, *names)
        assert_spectrum_exact(hessian.restrict(*names), expected[rows][:, rows], scale=1)

    other = hessian_of(net, CE, x.flip(-1), y)
    assert_spectrum_exact(hessian - 2 * other, expected - 2 * second)
    assert_spectrum_exact(hessian.gauss_newton(), hessian.gauss_newton().to_dense())


@pytest.mark.parametrize("diagonal_blocks", [False, True])
@pytest.mark.parametrize("name", [*LOW_RANK, "unused_parameters"])
def test_eigs_from_input(name, diagonal_blocks):
    if name in LOW_RANK:
        criterion, (net, x, y, *_) = CE, low_rank(name)
    else:
        net, criterion, (x,), y = zoo.CASES[name]()
    model = O2Model(net, criterion)
    model.criterion(model(x), y).backward()
    expected = model.get_hessian(diagonal_blocks=diagonal_blocks)
    values, vectors = model.get_hessian_eigs_from_input(x, y, diagonal_blocks)
    assert_exact(values, torch.linalg.eigvalsh(expected))
    assert_exact(vectors.T @ vectors, torch.eye(len(expected)))
    assert_exact(vectors * values @ vectors.T, expected)


def test_many_columns_go_through_the_factors():
    model, expected = watched(nn.Linear(180, 3), CE, torch.randn(2, 180), torch.tensor([0, 2]))
    hessian, vectors = model.hessian(), torch.randn(len(expected), 200)
    assert_exact(hessian @ vectors, expected @ vectors)
    assert "factors" in hessian._exact._kept


def linear_net(*widths):
    return nn.Sequential(*(nn.Linear(*pair, bias=False) for pair in itertools.pairwise(widths)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("widths", "rank"), [((8, 6, 5, 3), 72), ((6, 10, 4), 88)])
def test_closed_form_ranks(widths, rank, seed, dtype):
    torch.manual_seed(seed)
    x, y = torch.randn(50, widths[0], dtype=dtype), torch.randn(50, widths[-1], dtype=dtype)
    hessian = hessian_of(linear_net(*widths).to(dtype), MSE, x, y)
    assert len(hessian.eigh().values) == hessian.eigvalsh().count_nonzero() == rank


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_duplicate_samples_and_dead_units_add_no_rank(dtype):
    net, x, y = mlp(20, 8, 3), torch.randn(3, 20), torch.arange(3)
    net[0].bias.data[:2] = -100
    values = torch.linalg.eigvalsh(loop_hessian(lambda: CE(net(x), y), net))
    assert not ((values.abs() > 1e-14) & (values.abs() < 1e-4)).any()
    found = hessian_of(net.to(dtype), CE, x.repeat(3, 1).to(dtype), y.repeat(3)).eigh().values
    assert_exact(found.double(), values[values.abs() > 1e-14], 1e-5)


@pytest.mark.parametrize("axis", [0, 1], ids=["samples", "features"])
def test_inputs_that_differ_in_scale_by_a_million(axis):
    x = torch.linalg.qr(torch.randn(12, 12)).Q[:6] if axis == 0 else torch.randn(40, 6)
    x = x * torch.tensor([1e6, 1, 1, 1, 1, 1]).unsqueeze(1 - axis)
    exact = (2 / (9 * len(x)) * torch.linalg.svdvals(x) ** 2).flip(0).repeat_interleave(9)
    net, y = linear_net(x.shape[1], 9), torch.randn(len(x), 9)
    torch.testing.assert_close(hessian_of(net, MSE, x, y).eigh().values, exact, rtol=1e-2, atol=0)
    # In float32 the small ones are below the rounding of the large ones.
    coarse = hessian_of(net.float(), MSE, x.float(), y.float()).eigh()
    assert_exact(coarse.values.double(), exact[-9:], 1e-5)


def test_a_confident_classifier_has_no_negative_curvature_in_float32():
    net = nn.Linear(6, 4, bias=False)
    net.weight.data = 14 * torch.eye(4, 6)
    x = torch.eye(4, 6) + 0.02 * torch.randn(4, 6)
    exact = torch.linalg.eigvalsh(loop_hessian(lambda: CE(net(x), torch.arange(4)), net))
    found = hessian_of(net.float(), CE, x.float(), torch.arange(4)).eigh().values
    assert_exact(found.double(), exact[-12:], 1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_what_cancels_is_not_curvature(dtype):
    net = zoo.mlp(nn.BatchNorm1d(4), nn.Tanh()).to(dtype)
    x, y = torch.randn(7, 3, dtype=dtype), torch.randn(7, 2, dtype=dtype)
    hessian = hessian_of(net, MSE, x, y)
    assert hessian.restrict("0.bias").eigh().nullity == 4
    assert not (hessian - hessian_of(net, MSE, x.flip(0), y.flip(0))).eigvalsh().any()
    assert not (hessian - hessian.gauss_newton()).restrict("3").eigvalsh().any()


@pytest.fixture
def singular():
    model, expected = watched(mlp(9, 8, 3), CE, torch.randn(2, 9), torch.tensor([0, 1]))
    return model.hessian(), expected


def test_functions_of_the_matrix(singular):
    hessian, expected = singular
    spectrum, v = hessian.eigh(), torch.randn(len(expected))
    assert_exact(spectrum.apply(torch.exp, v), torch.linalg.matrix_exp(expected) @ v)
    inverse = spectrum.apply(lambda x: torch.where(x == 0, 0, 1 / x), v)
    assert_exact(inverse, torch.linalg.pinv(expected, rtol=1e-12, hermitian=True) @ v, 1e-8)
    null = spectrum.apply(lambda x: x == 0, v)
    assert_exact(null, v - expected @ inverse, 1e-8)
    with pytest.raises(O2Error, match="not finite at the eigenvalue 0"):
        spectrum.apply(torch.reciprocal, v)
    with pytest.raises(O2Error, match="one real number for each"):
        spectrum.diagonal(lambda x: x[:2])


def test_singular_systems(singular):
    hessian, expected = singular
    b = torch.randn(len(expected))
    for damping in (0, -hessian.eigh().values[-1]):
        with pytest.raises(O2Error, match=r"singular.*damping"):
            hessian.solve(b, damping)
        assert hessian.slogdet(damping) == (0, -torch.inf)
    with pytest.raises(O2Error, match="below the eigenvalues' rounding"):
        hessian.slogdet(1e-20)


def test_an_invertible_hessian_needs_no_damping():
    model, expected = watched(nn.Linear(3, 2), MSE, torch.randn(9, 3), torch.randn(9, 2))
    hessian, b = model.hessian(), torch.randn(8)
    assert_exact(hessian.solve(b), torch.linalg.solve(expected, b))
    assert_exact(hessian.eigh().apply(torch.reciprocal, b), torch.linalg.solve(expected, b))
    assert_exact(hessian.slogdet().logabsdet, expected.logdet())


def test_results_share_no_memory_with_later_ones(singular):
    hessian, expected = singular
    first = hessian.eigh()
    for tensor in (first.values, first.vectors, hessian.eigvalsh()):
        tensor.zero_()
    assert_spectrum_exact(copy.copy(hessian), expected)


@pytest.mark.cpu
def test_scipy(singular):
    hessian, expected = singular
    operator, v = hessian.to_scipy(), np.arange(len(expected))
    largest = scipy.sparse.linalg.eigsh(operator, 2, which="LA", v0=v, return_eigenvectors=False)
    np.testing.assert_allclose(sorted(largest), torch.linalg.eigvalsh(expected)[-2:])
    for given in (v[::-1], v + 1j, np.stack([v, -v], 1)):
        np.testing.assert_allclose(operator.T @ given, expected.numpy() @ given, atol=1e-10)


def test_nan_raises(singular):
    hessian, expected = singular
    bad = torch.full((len(expected),), torch.nan)
    for call in (
        lambda: hessian.solve(bad, 1),
        lambda: hessian.solve(hessian.gradient, torch.nan),
        lambda: hessian.slogdet(torch.nan),
        lambda: hessian.top(1, start=bad),
        lambda: hessian.density(9).mean(torch.log),
        lambda: hessian.eigh().apply(torch.exp, bad),
        lambda: hessian.eigh().diagonal(torch.sqrt),
    ):
        with pytest.raises(O2Error, match="finite"):
            call()
    broken = O2Model(nn.Linear(2, 2))
    output = broken(torch.ones(2))
    broken.watch((output - output.detach()).sqrt().sum()).backward()
    for read in ("eigh", "eigvalsh", "slogdet", "density"):
        with pytest.raises(O2Error, match="derivatives are not"):
            getattr(broken.hessian(), read)()


@pytest.mark.parametrize("failure", ["raises", "gives NaN"])
@pytest.mark.parametrize("solver", ["eigh", "eigvalsh"])
def test_a_failed_eigensolver_is_retried_in_float64(solver, failure, monkeypatch):
    net, x, y = mlp(9, 8, 3).float(), torch.randn(2, 9).float(), torch.tensor([0, 1])
    expected, real = hessian_of(net, CE, x, y).eigh().values, getattr(torch.linalg, solver)
    failing = {torch.float32}

    def fragile(matrix, *options):
        if matrix.dtype not in failing:
            return real(matrix, *options)
        if failure == "raises":
            raise torch.linalg.LinAlgError("failed to converge")
        found = real(matrix, *options)
        (found[0] if solver == "eigh" else found).fill_(torch.nan)
        return found

    monkeypatch.setattr(torch.linalg, solver, fragile)
    result = getattr(hessian_of(net, CE, x, y), solver)()
    values = result.values if solver == "eigh" else result[result != 0]
    assert values.dtype == torch.float32
    assert_exact(values, expected, 1e-5)
    failing.add(torch.float64)
    with pytest.raises(O2Error, match="also in float64"):
        getattr(hessian_of(net, CE, x, y), solver)()


def test_a_core_that_cannot_fit_is_refused_before_any_work(monkeypatch):
    hessian = hessian_of(mlp(900, 900, 2), MSE, torch.randn(500, 900), torch.randn(500, 2))
    monkeypatch.setattr(torch.linalg, "qr", None)
    for read in (hessian.eigh, hessian.eigvalsh, hessian.slogdet):
        with pytest.raises(O2Error, match=r"452,702 rows.*h\.top"):
            read()


def test_reads_work_in_any_mode_and_leave_the_random_state(singular):
    hessian, expected = singular
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        values, top, _ = hessian.eigh().values, hessian.top(2)[0], hessian.density(5)
    assert_exact(values[-2:], torch.linalg.eigvalsh(expected)[-2:])
    assert_exact(top.flip(0), values[-2:])
    assert torch.equal(torch.get_rng_state(), state)
