"""Top eigenpairs, the density and iterative solves, which use products alone."""

import pytest
import torch
from torch import nn

from benchmarks.workloads import mlp
from o2grad import O2Error, O2Model, internals
from o2grad.curvature import factors, iterative
from o2grad.curvature.operator import Operator
from o2grad.linalg import krylov, lanczos
from o2grad.linalg.minres import Minres
from o2grad.tuning import tuning
from tests.helpers import zoo
from tests.helpers.oracle import assert_exact, watched
from tests.helpers.zoo import SOUND, after_backward


def quadratic(values, vectors=None):
    """A Hessian with these eigenvalues, and its eigenvectors, which are random by default."""
    if vectors is None:
        vectors = torch.linalg.qr(torch.randn(len(values), len(values), dtype=values.dtype)).Q
    net = nn.Linear(len(values), 1, bias=False, dtype=values.dtype)
    return O2Model(net).hessian(0.5 * (net(vectors.T)[:, 0].square() * values).sum()), vectors


def assert_top(hessian, expected, k, which="largest", **options):
    key = iterative.KEYS[which]
    values, vectors = hessian.top(k, which, **options)
    exact = torch.linalg.eigvalsh(expected)
    scale = exact.abs().max().item()
    wanted = key(exact).sort(descending=True).values[:k]
    torch.testing.assert_close(key(values), wanted, rtol=0, atol=1e-9 * scale)
    assert (expected @ vectors - vectors * values).norm(dim=0).max() <= 2e-10 * scale
    assert_exact(vectors.T @ vectors, torch.eye(k))


@pytest.fixture(params=["roomy", "restarting"])
def any_basis(request, tune):
    if request.param == "restarting":
        tune(lanczos_roomy_vectors=0)
        tune(lanczos_step_cost=0)


@pytest.mark.parametrize("name", SOUND)
def test_zoo(name):
    expected, hessian = zoo.reference(name), after_backward(name)[0].hessian()
    assert_top(hessian, expected, 3)
    # The solvers see only products, and those with the same matrix are cheaper from one layer.
    hessian, _ = quadratic(*torch.linalg.eigh(expected))
    assert_top(hessian, expected, 1, "smallest")
    assert_top(hessian, expected, len(expected), "magnitude")
    b, damping = torch.randn(len(expected), 2), 0.01 * expected.norm().item()
    exact = torch.linalg.solve(expected + damping * torch.eye(len(b)), b)
    assert_exact(hessian.solve(b, damping, method="iterative"), exact, 1e-8)


@pytest.mark.parametrize("which", iterative.KEYS)
@pytest.mark.parametrize(
    "values",
    [
        torch.linspace(-1.02, 1, 200),
        torch.tensor([5.0] * 4 + [-5.0] * 3 + [4, -4.5] + [0.01 * n for n in range(150)]),
        torch.tensor([3.0, 2, -1] + [0] * 100),
        torch.ones(50),
        torch.linspace(-1, 1, 60) * 1e-30,
    ],
    ids=["no gap", "repeated", "rank below k", "identity", "tiny"],
)
def test_awkward_spectra(values, which, any_basis):
    values = values.to(torch.get_default_device(), torch.float64)
    hessian, vectors = quadratic(values)
    assert_top(hessian, vectors * values @ vectors.T, 6, which)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_no_square_overflows_or_vanishes(scale):
    values = torch.linspace(-1, 2, 60)
    assert_exact((scale * quadratic(values)[0]).top(3)[0] / scale, values.topk(3).values)


def test_zero_hessian():
    values, vectors = quadratic(torch.zeros(20))[0].top(3)
    assert not values.any()
    assert_exact(vectors.T @ vectors, torch.eye(3))


def test_float32_reaches_its_default_tolerance(any_basis):
    net, x = mlp(15, 12, 5, activation=nn.Tanh), torch.randn(40, 15)
    model, expected = watched(net, nn.CrossEntropyLoss(), x, y := torch.randint(5, (40,)))
    model.float().criterion(model(x.float()), y).backward()
    values, vectors = model.hessian().top(5)
    assert values.dtype == vectors.dtype == torch.float32
    assert_exact(values.double(), torch.linalg.eigvalsh(expected).flip(0)[:5], 1e-6)


def count_products(hessian, **options):
    calls, times = [], Operator.times
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Operator, "times", lambda a, v: calls.append(v.shape[1]) or times(a, v))
        hessian.top(3, **options)
    return sum(calls)


def test_a_warm_start_saves_products_and_cannot_mislead(any_basis):
    values = torch.cat([torch.tensor([9.0, 8, 7, 6]), torch.linspace(4, -4, 300)])
    hessian, vectors = quadratic(values)
    assert count_products(hessian, start=vectors[:, :3]) < 0.6 * count_products(hessian)
    expected = vectors * values @ vectors.T
    for start in (vectors[:, 1:4], vectors[:, -5:], vectors[:, 2], 0 * vectors[:, :3], vectors):
        assert_top(hessian, expected, 3, start=start)


def test_without_exhaustive_the_start_is_trusted(any_basis):
    values = torch.cat([torch.tensor([9.0, 8, 7, 6]), torch.linspace(4, -4, 300)])
    hessian, vectors = quadratic(values)
    found, rows = hessian.top(3, start=vectors[:, 1:4], exhaustive=False)
    assert_exact(found, values[1:4])
    assert_exact(hessian @ rows, rows * found)
    near = vectors[:, :3] + 1e-3 * torch.randn(len(values), 3)
    for start in (None, near, near[:, 0], 0 * near):
        assert_top(hessian, vectors * values @ vectors.T, 3, start=start, exhaustive=False)


@pytest.mark.parametrize("exhaustive", [True, False])
def test_every_copy_in_the_start_is_found(exhaustive, any_basis):
    """One sum of the start vectors holds only one copy."""
    values = torch.cat([torch.tensor([5.0, 5, 5, 4.5, 4, 3.5]), torch.linspace(3, -4, 200)])
    hessian, vectors = quadratic(values)
    for error in (0, 1e-2):
        start = vectors[:, :4] + error * torch.randn(len(values), 4)
        assert_top(hessian, vectors * values @ vectors.T, 4, start=start, exhaustive=exhaustive)
    # With more start vectors than results, the two copies would share a sum.
    start = vectors[:, [0, 3, 1]]
    assert_top(hessian, vectors * values @ vectors.T, 2, start=start, exhaustive=exhaustive)


@pytest.mark.parametrize(("dtype", "tol"), [(torch.float32, 1e-5), (torch.float64, 1e-10)])
@pytest.mark.parametrize("width", [1, 2, 3])
def test_an_exact_start_hides_no_eigenvalue(width, dtype, tol):
    """Not even one that lies barely above the start's, or repeats one of them."""
    rest, start = torch.linspace(-1, 0.8, 2000), torch.eye(2004, dtype=dtype)[1 : 1 + width]
    goal = lanczos.Goal(width, torch.positive, tol, 1000, True)
    for seed in range(6):
        held = torch.tensor([1.0, 0.95, 0.9])
        lacking = 1 if seed % 2 else held[width - 1] + 1e-3
        values = torch.cat([torch.tensor([lacking]), held, rest]).to(dtype)
        generator = torch.Generator(values.device).manual_seed(seed)
        found, _ = lanczos.extreme_pairs(lambda _, v=values: v.mul, goal, start, width, generator)
        assert_exact(found, values.topk(width).values, 2 * tol)


@pytest.mark.parametrize("which", iterative.KEYS)
def test_a_start_hides_no_close_eigenvalue_in_a_large_matrix(which):
    values = torch.cat([torch.tensor([1.0005, 1]), torch.linspace(-0.1, 0.1, 100_000)]).float()
    values *= 1 if which == "largest" else -1
    start = torch.zeros_like(values)[None].index_fill_(1, torch.tensor(1), 1)
    goal = lanczos.Goal(1, iterative.KEYS[which], 1e-5, 1000, False)
    generator = torch.Generator(values.device).manual_seed(0)
    found, _ = lanczos.extreme_pairs(lambda _: values.mul, goal, start, 1, generator)
    assert_exact(found, values[:1], 2e-5)


def test_start_vectors_share_their_products(tune):
    tune(lanczos_step_cost=0)
    values = torch.cat([torch.tensor([9.0, 8, 7, 6]), torch.linspace(4, -4, 300)])
    hessian, vectors = quadratic(values)
    start = vectors[:, :3] + 1e-3 * torch.randn(len(values), 3)
    cold = count_products(hessian)
    assert count_products(hessian, start=start) < cold
    assert count_products(hessian, start=start, exhaustive=False) < 0.6 * cold


def test_the_solvers_report_their_residuals():
    values, heard = torch.linspace(1, 2, 100).square(), []
    b = torch.randn(2, 100) * torch.tensor([[1e3], [1e-3]])
    x = Minres(values.mul, b, 1e-4, 100, heard.append).solve()
    assert heard[0] == pytest.approx(1) and heard == sorted(heard, reverse=True)
    assert ((x * values - b).norm(dim=1) / b.norm(dim=1)).max().item() == pytest.approx(heard[-1])

    goal, generator = lanczos.Goal(2, torch.positive, 1e-4, 1000, False), torch.Generator(b.device)
    heard.clear()
    top, rows = lanczos.extreme_pairs(lambda _: values.mul, goal, b[:0], 2, generator, heard.append)
    assert heard[0] > 1e-2
    assert (rows * (values - top[:, None])).norm(dim=1).max().item() / 4 == pytest.approx(heard[-1])


@pytest.mark.parametrize("options", [{"max_steps": 3}, {"tol": 1e-30}, {"tol": 0}])
def test_top_raises_with_its_residuals(options):
    with pytest.raises(O2Error, match=r"did not converge.*residuals are \d") as caught:
        quadratic(torch.linspace(0, 1, 100))[0].top(2, **options)
    assert caught.value.residuals.shape == (2,)


def test_seeded_and_repeatable():
    hessian, _ = quadratic(torch.linspace(-1, 2, 80))
    assert torch.equal(hessian.top(2)[1], hessian.top(2)[1])
    assert torch.equal(hessian.density(10).nodes, hessian.density(10).nodes)
    assert not torch.equal(hessian.density(10).nodes, hessian.density(10, seed=1).nodes)


@pytest.mark.parametrize(
    "room", [tuning.lanczos_most_entries, 40_000], ids=["together", "in groups"]
)
def test_density_estimates_traces_within_its_stated_error(room, tune):
    tune(lanczos_most_entries=room)
    values = torch.cat([torch.zeros(200), torch.linspace(-1, 2, 99), torch.tensor([6.0])])
    density = quadratic(values)[0].density(30, probes=200)
    assert "estimate" in repr(density)
    assert_exact(density.weights.sum(), torch.tensor(1.0))
    assert_exact(density.nodes.max(), values.max(), 1e-8)
    for f in (torch.sin, torch.square):
        mean, error = density.mean(f)
        assert (mean - f(values).mean()).abs() < 3 * error < 0.1 * f(values).mean()


def test_density_is_exact_for_a_diagonal_hessian_of_few_values():
    """Signs weigh all coordinates alike, and the recurrence ends after three steps."""
    net, values = nn.Linear(40, 1, bias=False), torch.tensor([1.0] * 30 + [2.0] * 9 + [-4.0])
    density = O2Model(net).hessian(0.5 * (net.weight.square() * values).sum()).density()
    assert_exact(density.mean(lambda x: 1 / x)[0], (1 / values).mean())


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-4), (torch.float64, 1e-12)])
def test_iterative_solve_is_as_exact_as_the_dtype(dtype, error):
    values = torch.cat([torch.linspace(-2, -0.5, 50), torch.zeros(50), torch.linspace(1, 9, 50)])
    hessian, vectors = quadratic(values.to(dtype))
    b = torch.randn(150, 3, dtype=dtype) * torch.tensor([1, 0, 1e-9], dtype=dtype)
    found = hessian.solve(b, 0.1, method="iterative")
    exact = vectors / (values.to(dtype) + 0.1) @ (vectors.T @ b)
    assert_exact(found[:, 0], exact[:, 0], error)
    assert_exact(found[:, 2], exact[:, 2], error)
    assert not found[:, 1].any()
    rough = hessian.solve(b[:, 0], 0.1, method="iterative", tol=1e-2)
    assert 1e-4 < (hessian @ rough + 0.1 * rough - b[:, 0]).norm() / b[:, 0].norm() <= 1e-2


def test_iterative_solve_refuses_a_singular_matrix_even_for_a_b_in_its_range():
    hessian, vectors = quadratic(torch.arange(30.0))
    with pytest.raises(O2Error, match="singular"):
        hessian.solve(vectors[:, 3], method="iterative")
    with pytest.raises(O2Error, match="singular"):
        hessian.solve(torch.randn(30), -4, method="iterative")


def test_solve_chooses_its_method(monkeypatch, tune):
    values, b = torch.linspace(1, 50, 60), torch.randn(60)
    hessian, vectors = quadratic(values)
    exact = vectors / values @ (vectors.T @ b)
    tune(direct_solve_rank=0)
    with monkeypatch.context() as patch:
        patch.setattr(factors, "LARGEST_CORE", 10)
        assert_exact(hessian.solve(b), exact)
        with pytest.raises(O2Error, match=r"did not converge.*residuals"):
            hessian.solve(b, max_steps=2)
        with pytest.raises(O2Error, match="at most 10 rows"):
            hessian.solve(b, method="exact")
    assert_exact(hessian.solve(b, max_steps=2), exact)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda h: h.top(0), "k cannot be 0"),
        (lambda h: h.top(11), "from 1 to 10"),
        (lambda h: h.top(1.5), "must be an integer"),
        (lambda h: h.top(1, "LM"), "'magnitude'"),
        (lambda h: h.top(1, tol=-1), "tol cannot be"),
        (lambda h: h.top(1, start=torch.ones(3)), r"shape \(10,\)"),
        (lambda h: h.density(probes=1), "probes cannot be"),
        (lambda h: h.solve(torch.ones(10), method="cg"), "'iterative'"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(O2Error, match=message):
        call(quadratic(torch.ones(10))[0])


def test_float32_stays_accurate_over_millions_of_entries():
    """A float32 sum of that many terms alone can be wrong in its fourth digit."""
    size, dtype = 6_000_000, torch.float32
    spread = torch.nn.functional.normalize(1 + torch.rand(1, size)).to(dtype)

    def times(rows):
        return 0.01 * rows + (rows.double() @ spread.double().T).to(dtype) * spread

    goal = lanczos.Goal(1, torch.positive, 2e-6, 20, roomy=False)
    generator = torch.Generator(spread.device).manual_seed(0)
    values, rows = lanczos.extreme_pairs(lambda _: times, goal, spread[:0], 2, generator)
    assert abs(values.item() - 1.01) < 2e-6
    assert (times(rows) - values * rows).double().norm() < 2e-6


@pytest.mark.parametrize("repeated", [1, 3])
def test_long_rows_in_a_small_basis(repeated, tune):
    """As for a model of many million parameters."""
    tune(krylov_sum_terms=16)
    tune(lanczos_most_entries=0, lanczos_roomy_entries=0, lanczos_step_cost=0)
    values = torch.cat([torch.full((repeated,), 3.0), torch.linspace(-1, 2, 30), torch.zeros(70)])
    hessian, vectors = quadratic(values)
    for start in (None, vectors[:, 1:40], vectors[:, [0, 0]]):
        assert_top(hessian, vectors * values @ vectors.T, 4, start=start)


class RoundedProducts(internals.OperatorMode):
    """Rounds the float32 factors of matrix products to TF32, whenever `is_on` says so."""

    def __init__(self, is_on):
        super().__init__()
        self.is_on = is_on

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if str(func).split(".")[1].rstrip("_").endswith("mm") and self.is_on():
            *others, left, right = args
            if left.dtype == torch.float32:
                args = (*others, *(self.rounded(factor) for factor in (left, right)))
        return func(*args, **(kwargs or {}))

    @staticmethod
    def rounded(factor):
        return (factor.contiguous().view(torch.int32) & -(2**13)).view(torch.float32)


def test_solvers_stay_right_after_tf32_was_asked_for():
    values = torch.linspace(1, 2, 60, dtype=torch.float32) ** 4
    hessian, vectors = quadratic(values)
    b, expected = vectors[:, -1], values.flip(0)[:10]
    torch.set_float32_matmul_precision("high")
    try:
        with RoundedProducts(lambda: torch.backends.cuda.matmul.fp32_precision == "tf32"):
            assert (vectors.T @ vectors).diag().min() < 1 - 1e-4
            found = hessian.top(10)[0], hessian.eigvalsh().flip(0)[:10]
            solution = hessian.solve(b, 1, method="iterative")
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.backends.cuda.matmul.fp32_precision = "none"
        torch.backends.mkldnn.matmul.fp32_precision = "none"
    for each in found:
        assert_exact(each, expected, 1e-5)
    assert_exact(solution, b / 17, 1e-4)


def test_a_search_ends_if_its_vectors_cannot_be_made_orthogonal(monkeypatch):
    hessian, inner = quadratic(torch.linspace(1, 2, 30))[0], lanczos.inner
    monkeypatch.setattr(lanczos, "inner", lambda left, right: inner(left, right) + 1e-3)
    with pytest.raises(O2Error, match="stay oblique"):
        hessian.top(3)


def test_long_rows_take_a_gpu_no_more_launches_than_short_ones(tune):
    class Count(internals.OperatorMode):
        calls = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.calls += 1
            return func(*args, **(kwargs or {}))

    tune(krylov_sum_terms=8)
    counts = []
    for size in (20, 2000):
        rows = torch.empty(3, size, device="meta")
        with Count() as count:
            assert krylov.inner(rows, rows[:2]).shape == (3, 2)
            assert krylov.norms(rows).shape == (3, 1)
        counts.append(count.calls)
    assert counts[0] == counts[1]
