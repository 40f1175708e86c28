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
    "cholesky_inverse": lambda a: a.tril().cholesky_inverse(),
    "upper cholesky_inverse": lambda a: torch.cholesky_inverse(a[0].triu(), upper=True),
}
NORMALISATIONS = {
    "layer_norm": lambda a: F.layer_norm(a, (2, 2)),
    "native_layer_norm": lambda a: torch.native_layer_norm(a, (2, 2), None, None, 0.1)[0],
    "batch_norm": lambda a: F.batch_norm(a, None, None, a[0, 0].detach() * 0 + 2, training=True),
    "torch.batch_norm": lambda a: torch.batch_norm(a, *[None] * 4, True, 0.1, 0.1, False),
    "instance_norm": lambda a: F.instance_norm(a.transpose(0, 1).mT),
    "torch.instance_norm": lambda a: torch.instance_norm(a, *[None] * 4, True, 0.1, 0.1, False),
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


@pytest.mark.parametrize("how", FORWARD)
@pytest.mark.parametrize("name", NORMALISATIONS)
def test_a_normalisation_at_the_very_end(name, how):
    operator, x = NORMALISATIONS[name], torch.randn(3, 3)
    net = Net(lambda m, x: operator(m.body(x)), body=matrices())
    model = O2Model(net)

    def loss(module):
        return FORWARD[how](module, x).exp().sum()

    assert_exact(loss(model), loss(net))
    found = model.hessian(loss(model)).to_dense()
    assert_matches_differences(found, lambda: loss(model), net, count=1)
    with pytest.raises(O2Error, match=r"Forward mode.*normalisation.*inside the O2Model"):
        model.hessian(loss(net))


AS_IN_PYTORCH = {
    "pow into a tensor": lambda a: torch.pow(a.detach(), 2, out=torch.empty(2, 2)) * a,
    "sinc into a tensor": lambda a: torch.sinc(a.detach(), out=torch.empty(2, 2)) * a,
    "pow by keywords": lambda a: torch.pow(self=2, exponent=a),
    "orgqr by keyword": lambda a: a.orgqr(input2=a[0]),
    "infinity to the zero": lambda a: (a + torch.inf) ** torch.tensor(0.0),
    "singular det": torch.det,
    "nearly singular solve": lambda a: (b := a + 1e-11 * torch.eye(2)) @ linalg.solve(b, a[0]),
}


@pytest.mark.parametrize("name", AS_IN_PYTORCH)
def test_wrapping_leaves_the_result_as_it_is(name):
    net = Net(lambda m, x: AS_IN_PYTORCH[name](x * m.gain), gain=nn.Parameter(torch.ones(())))
    x = torch.tensor([[1.0, 2], [2, 4]])
    found, expected = (torch.func.jvp(f, (x,), (x,)) for f in (O2Model(net), net))
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9, equal_nan=True)


def test_a_singular_det_is_refused_and_its_remedy_works():
    net = Net(lambda m, x: (x * m.gain).det(), gain=nn.Parameter(torch.ones(2, 2)))
    model, x = O2Model(net), torch.tensor([[1.0, 2], [2, 4]])
    with pytest.raises(O2Error, match="singular det"):
        model.hessian(FORWARD["jvp"](model, x).sin())
    by_hand = model.hessian(in_reverse(lambda x: by_formula(x * net.gain), x).sin()).to_dense()
    assert_exact(model.hessian(in_reverse(model, x).sin()).to_dense(), by_hand)


def by_formula(a):
    return a[0, 0] * a[1, 1] - a[0, 1] * a[1, 0]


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
