"""Forward mode through the operators whose tangent has a wrong graph, against reverse mode."""

import pytest
import torch
import torch.nn.functional as F
from torch import linalg, nn
from torch.autograd import forward_ad

from o2grad import O2Error, O2Model
from tests.helpers.oracle import assert_exact, assert_matches_differences, flat
from tests.helpers.zoo import Net

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")

FAULTY = {
    "det": torch.det,
    "det with a swap": lambda a: a.flip(1).det(),
    "logdet": torch.logdet,
    "slogdet": lambda a: (found := linalg.slogdet(a.flip(1))).sign * found.logabsdet,
    "solve": lambda a: linalg.solve(a, a[:, 0].sin()),
    "solve from the right": lambda a: linalg.solve_ex(a, a[:, :1].sin(), left=False).result,
    "tensorsolve": lambda a: linalg.tensorsolve(a[0], a[1, 0], dims=[0]),
    "householder_product": lambda a: linalg.householder_product(a, a[:, 0].sin()),
}
OTHERS = {
    "group_norm": lambda a: F.group_norm(a.flatten(1), 1, a[0].flatten(), eps=0.1),
    "sinc": lambda a: (a - 2 * torch.eye(2)).sinc(),
}


def by_dual_numbers(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent


FORWARD = {
    "jvp": lambda function, x: torch.func.jvp(function, (x,), (x.cos(),))[1],
    "jacfwd": lambda function, x: (torch.func.jacfwd(function)(x) * x.cos()).sum((-2, -1)),
    "dual": by_dual_numbers,
}


def in_reverse(function, x):
    return torch.autograd.functional.jvp(function, x, x.cos(), create_graph=True)[1]


def matrices():
    layer = nn.Linear(3, 4)
    return Net(lambda m, x: m.layer(x).tanh().view(-1, 2, 2) / 2 + 2 * torch.eye(2), layer=layer)


@pytest.mark.parametrize("how", FORWARD)
@pytest.mark.parametrize("name", FAULTY | OTHERS)
def test_inside_the_model_it_is_repaired(name, how):
    operator, x = (FAULTY | OTHERS)[name], torch.randn(3, 3)
    net = Net(lambda m, x: operator(m.body(x)), body=matrices())
    model = O2Model(net)
    assert_exact(tangent := FORWARD[how](model, x), in_reverse(net, x))
    model.watch(tangent.sin().sum()).backward()
    parameters = list(net.parameters())
    gradient = torch.autograd.grad(in_reverse(net, x).sin().sum(), parameters)
    assert_exact(flat([p.grad for p in parameters], parameters), flat(gradient, parameters))
    assert_matches_differences(model.get_hessian(), lambda: in_reverse(net, x).sin().sum(), net)


@pytest.mark.parametrize("how", FORWARD)
@pytest.mark.parametrize("name", FAULTY)
def test_outside_the_model_it_is_refused(name, how):
    model, x = O2Model(net := matrices()), torch.randn(3, 3)

    def loss(derivative):
        return derivative(lambda x: FAULTY[name](model(x)), x).sin().sum()

    with pytest.raises(O2Error, match=r"Forward mode.*inside the O2Model.*autograd.grad"):
        model.hessian(loss(FORWARD[how]))
    found = model.hessian(loss(in_reverse)).to_dense()
    assert_matches_differences(found, lambda: loss(in_reverse), net, count=1)


def test_only_a_matrix_that_varies_is_refused():
    model, x = O2Model(net := matrices()), torch.randn(3, 3)
    fixed = torch.randn(2, 2) + 3 * torch.eye(2)

    def loss():
        return FORWARD["jvp"](lambda x: linalg.solve(fixed, model(x)), x).sin().sum()

    assert_matches_differences(model.hessian(loss()).to_dense(), loss, net)
    learned = model(x)[0]
    with pytest.raises(O2Error, match="Forward mode"):
        model.hessian(FORWARD["jvp"](lambda b: linalg.solve(learned, b), x[:2]).sin().sum())


@pytest.mark.parametrize(
    "operator",
    [
        lambda a: linalg.eigh(a + a.mT).eigenvectors ** 2,
        lambda a: (a - a.detach().tril()).cumprod(1),
    ],
    ids=["eigh", "cumprod at zero"],
)
def test_a_tangent_whose_gradient_is_nan_is_refused(operator):
    model = O2Model(Net(lambda m, x: operator(m.body(x)), body=matrices()))
    x = torch.randn(3, 3)
    with pytest.raises(O2Error, match="derivatives are not"):
        model.hessian(FORWARD["jvp"](model, x).sin().sum()).to_dense()
    assert model.hessian(in_reverse(model, x).sin().sum()).to_dense().isfinite().all()
