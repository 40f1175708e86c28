"""Operators that are read, or else refused for their real cause and with a remedy that works."""

import sys
import types

import pytest
import torch
from torch import distributions, linalg, nn

from o2grad import O2Error, O2Model
from tests.helpers.oracle import assert_exact, assert_matches_differences, flat


def assert_read(function, width=9):
    net, x = nn.Linear(2, width), torch.randn(2, 2)

    def loss():
        torch.manual_seed(0)
        return function(net(x)).sin().sum()

    assert_matches_differences(O2Model(net).hessian(loss()).to_dense(), loss, net)


def refusal(function, width=9):
    net = nn.Linear(2, width)
    with pytest.raises(O2Error) as caught:
        O2Model(net).hessian(function(net(torch.randn(2, 2))).sin().sum()).to_dense()
    return str(caught.value)


def hermitian(h):
    matrix = torch.complex(*h.view(2, 3, 3))
    return matrix + matrix.mH


def projectors(values, vectors):
    return (vectors * values.cos() @ vectors.mH).imag + (vectors.abs() * values.real).sum()


EIGENPROBLEMS = {
    "eig": lambda h: projectors(*linalg.eig(h.view(2, 3, 3).prod(0))),
    "complex eig": lambda h: projectors(*linalg.eig(torch.complex(*h.view(2, 3, 3)))),
    "eigvals": lambda h: linalg.eigvals(h.view(2, 3, 3)).abs(),
    "eigh": lambda h: projectors(*linalg.eigh(hermitian(h))),
    "eigvalsh": lambda h: linalg.eigvalsh(hermitian(h)),
}


@pytest.mark.parametrize("name", EIGENPROBLEMS)
def test_complex_eigenvectors(name):
    assert_read(EIGENPROBLEMS[name])


def edges(h):
    places = torch.tensor([[0, 2, 1, 0], [1, 2, 0, 2]])
    return torch.sparse_coo_tensor(places, h[0, :4], (3, 3), check_invariants=True)


SPARSE = {
    "there and back": lambda h: h.to_sparse().to_dense(),
    "compressed": lambda h: h.to_sparse_csr().to_dense(),
    "values": lambda h: h.to_sparse().values(),
    "learned edges": lambda h: edges(h).to_dense(),
    "coalesced": lambda h: edges(h).coalesce().values(),
    "sparse.mm": lambda h: torch.sparse.mm(edges(h), h[1].view(3, 3)),
    "sparse.addmm": lambda h: torch.sparse.addmm(
        h[0].view(3, 3), edges(h), h[1].view(3, 3), beta=2, alpha=0.5
    ),
    "matmul": lambda h: edges(h) @ h[1].view(3, 3),
    "scaled": lambda h: (2 * edges(h)).t().to_dense(),
}


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("name", SPARSE)
def test_sparse_tensors_that_vary(name):
    assert_read(SPARSE[name])


def test_other_sparse_operations_are_refused():
    message = refusal(lambda h: torch.sparse.softmax(h.to_sparse(), 1).to_dense())
    assert "to_dense()" in message and "PyTorch cannot" not in message
    assert_read(lambda h: h.to_sparse().to_dense().softmax(1))


@pytest.mark.parametrize("family", [distributions.Beta, distributions.Gamma])
def test_a_draw_with_no_second_derivative(family):
    message = refusal(lambda h: family(*h.exp()).rsample())
    assert "rsample()" in message and " sample()" in message and "decorator" not in message
    net, x = nn.Linear(2, 3), torch.randn(2, 2)
    draw = family(*net(x).exp()).sample()

    def loss():
        return family(*net(x).exp()).log_prob(draw).sum()

    assert_matches_differences(O2Model(net).hessian(loss()).to_dense(), loss, net)


def test_the_remedies_that_keep_a_draw_differentiable():
    assert_read(lambda h: distributions.Kumaraswamy(*h.exp()).rsample())
    assert_read(lambda h: distributions.Gamma(2, h.exp()).rsample())


def test_a_function_of_an_installed_package_is_not_the_users_to_edit(monkeypatch):
    class Adjoint(torch.autograd.Function):
        forward = staticmethod(lambda _, h: 2 * h)
        backward = staticmethod(torch.autograd.function.once_differentiable(lambda _, g: 2 * g))

    assert "remove that decorator" in refusal(Adjoint.apply)
    package = types.ModuleType("solvers")
    package.__file__ = "/lib/site-packages/solvers/__init__.py"
    monkeypatch.setitem(sys.modules, "solvers", package)
    Adjoint.__module__ = "solvers"
    message = refusal(Adjoint.apply)
    assert "belongs to solvers" in message and "decorator" not in message


def test_a_missing_derivative_blames_no_decorator():
    def penalty(h):
        zeros = h[0] * (torch.arange(9) > 1)
        product = h[1].scatter_reduce(0, torch.zeros(9).long(), zeros, "prod")
        return torch.autograd.grad(product.sum(), h, create_graph=True)[0]

    message = refusal(penalty)
    assert "scatter_reduce" in message and "decorator" not in message


@pytest.mark.parametrize("family", [nn.Embedding, nn.EmbeddingBag])
def test_an_embedding_that_scales_its_gradient_by_frequency(family):
    model = O2Model(layer := family(4, 2, padding_idx=3, scale_grad_by_freq=True))

    def assert_describes_training(tokens):
        model.zero_grad()
        model.watch(model(torch.tensor([tokens])).sin().sum()).backward()
        assert_exact(model.hessian().gradient, flat([layer.weight.grad], [layer.weight]))

    assert_describes_training([0, 1, 2, 3, 3])
    with pytest.raises(O2Error, match="scale_grad_by_freq to False"):
        assert_describes_training([0, 0, 1])
    layer.scale_grad_by_freq = False
    assert_describes_training([0, 0, 1])


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("CUDA"), RuntimeError("Allocator: can't allocate memory")]
)
def test_running_out_of_memory_is_not_taken_for_a_missing_rule(error, monkeypatch):
    net, vectors, calls = nn.Linear(2, 3), torch.eye(9), []
    hessian = O2Model(net).hessian(net(torch.randn(2, 2)).cumprod(1).sum())
    expected, vmap = hessian @ vectors, torch.vmap

    def failing_once(function):
        calls.append(function)
        if len(calls) == 1:
            raise error
        return vmap(function)

    monkeypatch.setattr(torch, "vmap", failing_once)
    with pytest.raises(RuntimeError, match=str(error)):
        hessian @ vectors
    assert_exact(hessian @ vectors, expected)
    assert len(calls) > 1
