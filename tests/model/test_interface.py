"""The forms of a result, the lazy Hessian, and the switches."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import o2grad
from o2grad import O2Loss, O2Model, Reshape, Residual, twin_matmul
from tests.helpers.oracle import assert_exact, loop_hessian, watched
from tests.helpers.zoo import CASES

SPANS = {"0": slice(0, 16), "2.0": slice(16, 36), "2.2": slice(36, 56), "3": slice(56, 66)}


@pytest.fixture
def data():
    return torch.randn(5, 3), torch.randn(5, 2)


@pytest.fixture
def case(data):
    block = Residual(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4))
    return watched(
        nn.Sequential(nn.Linear(3, 4), nn.Tanh(), block, nn.Linear(4, 2)), nn.MSELoss(), *data
    )


def dense(tensor, as_type):
    assert tensor.layout == {"dense": torch.strided, "sparse": torch.sparse_coo}[as_type]
    assert not tensor.requires_grad
    return tensor.to_dense()


@pytest.mark.parametrize("diagonal_blocks", [False, True])
@pytest.mark.parametrize("as_type", ["dense", "sparse"])
def test_forms(case, data, as_type, diagonal_blocks):
    model, expected = case
    options = {"as_type": as_type, "diagonal_blocks": diagonal_blocks}
    if diagonal_blocks:
        expected = torch.block_diag(*(expected[span, span] for span in SPANS.values()))
    for matrix in (model.get_hessian(**options), model.get_hessian_from_input(*data, **options)):
        assert_exact(dense(matrix, as_type), expected)
    for blocks in (
        model.get_hessian_as_dict(**options, device="cpu"),
        model.get_hessian_from_input_as_dict(*data, **options),
    ):
        assert list(blocks) == list(SPANS)
        for a, row in blocks.items():
            assert list(row) == ([a] if diagonal_blocks else list(SPANS))
            for b, block in row.items():
                assert_exact(dense(block, as_type).cpu(), expected[SPANS[a], SPANS[b]].cpu())


def test_from_input_takes_several_arguments_and_leaves_the_record(case):
    model, expected = case
    model.get_hessian_from_input(torch.randn(2, 3), torch.randn(2, 2))
    assert_exact(model.get_hessian(), expected)
    net, criterion = nn.Bilinear(2, 3, 2), nn.MSELoss()
    inputs, target = (torch.randn(5, 2), torch.randn(5, 3)), torch.randn(5, 2)
    expected = loop_hessian(lambda: criterion(net(*inputs), target), net)
    assert_exact(O2Model(net, criterion).get_hessian_from_input(inputs, target), expected)
    assert all(p.grad is None for p in net.parameters())


def test_names_select_layers_containers_and_parameters(case):
    model, expected = case
    h = model.hessian()
    assert (h.shape, h.layers) == ((66, 66), list(SPANS))
    assert_exact(h.block("2"), expected[16:56, 16:56])
    assert_exact(h.block("3", "0.weight"), expected[56:, :12])
    assert_exact(h.block("2", "2.2"), expected[16:56, 36:56])
    assert_exact(h.block(""), expected)
    kept = [*range(12, 16), *range(56, 66)]
    part = h.restrict("3", "0.bias")
    assert (part.shape, part.layers) == ((14, 14), ["0", "3"])
    assert_exact(part.to_dense(), expected[kept][:, kept])
    assert_exact(part @ torch.eye(14), expected[kept][:, kept])
    assert_exact(part.trace(), expected.diagonal()[kept].sum())
    assert_exact(part.gradient, h.gradient[kept])
    assert_exact(part.restrict("3").to_dense(), expected[56:, 56:])


def test_a_tied_parameter_belongs_to_its_first_owner():
    net, criterion, inputs, target = CASES["tied_weights"]()
    h = watched(net, criterion, inputs, target)[0].hessian()
    assert [len(h.block(name)) for name in ("0", "3", "3.weight")] == [15, 5, 15]


def test_arithmetic(case, data):
    model, first = case
    second = loop_hessian(lambda: model(data[0]).sin().sum(), model)
    h, g = model.hessian(), model.hessian(model(data[0]).sin().sum())
    mixed = sum([np.float64(2) * h, -g / 4, h * torch.tensor(0.5)]) - g
    expected = 2.5 * first - 1.25 * second
    v = torch.randn(66)
    assert_exact(mixed.to_dense(), expected)
    assert_exact(mixed.diagonal(), expected.diagonal())
    assert_exact(mixed @ v, expected @ v)
    assert_exact(mixed.block("0", "3"), expected[:16, 56:])
    assert_exact(mixed.gradient, 2.5 * h.gradient - 1.25 * g.gradient)


def test_flatten_and_unflatten(case):
    model, _ = case
    h, named = model.hessian(), dict(model.module.named_parameters())
    vector = nn.utils.parameters_to_vector(named.values())
    assert torch.equal(h.flatten(named), vector)
    assert torch.equal(h.flatten(model.parameters()), vector)
    torch.testing.assert_close(h.unflatten(vector), named)
    assert h.unflatten(torch.zeros(66, 7))["0.weight"].shape == (4, 3, 7)
    assert torch.equal(h.restrict("3").flatten(named), vector[56:])
    assert list(h.restrict("3").unflatten(vector[56:])) == ["3.weight", "3.bias"]


def test_out_may_be_a_strided_view(case):
    model, expected = case
    room = torch.full((70, 140), 7.0)
    out = room[2:68, 3:135:2].T
    assert model.hessian().to_dense(out=out) is out
    assert_exact(out, expected)
    assert (room == 7).sum() == room.numel() - 66 * 66


def test_watch_takes_any_scalar(case, data):
    model, _ = case
    expected = loop_hessian(lambda: model.module(data[0])[0, 1].exp(), model)
    model.watch(model.module(data[0]).exp()[0, 1:]).backward()
    assert_exact(model.get_hessian(), expected)


def test_criteria_of_other_kinds(case, data):
    net, expected = case[0].module, case[1]
    for criterion, reduce in [
        (O2Loss(nn.MSELoss()), lambda loss: loss),
        (nn.MSELoss(reduction="none"), torch.mean),
        (
            lambda out, y: {"mse": F.mse_loss(out, y)[None], "steps": 3},
            lambda losses: losses["mse"],
        ),
    ]:
        model = O2Model(net)
        model.criterion = criterion
        reduce(model.criterion(model(data[0]), data[1])).backward()
        assert_exact(model.get_hessian(), expected)


def test_switching_off_and_on(case, data):
    model, expected = case
    model.disable_o2backprop()
    loss = model.criterion(model(data[0]), data[1])
    assert type(loss) is torch.Tensor
    loss.backward()
    with pytest.raises(o2grad.O2Error, match="enable_o2backprop"):
        model.get_hessian()
    model.enable_o2backprop()
    model.criterion(model(data[0]), data[1]).backward()
    assert_exact(model.get_hessian(), expected)


@pytest.mark.filterwarnings("ignore")  # The compiler's own.
def test_a_disabled_model_compiles_to_one_graph(case, data):
    model, _ = case
    model.disable_o2backprop()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert torch.equal(compiled(data[0]), model.module(data[0]))


@pytest.mark.parametrize(
    ("shape", "result"),
    [
        ((2, 3), (2, 3)),
        (([2, 3],), (2, 3)),
        ((-1, 2, 3), (2, 3)),
        ((-1,), (6,)),
        ((3, -1), (3, 2)),
        (((-1, 6),), (6,)),
    ],
)
def test_reshape(shape, result):
    x = torch.randn(4, 6, 1)
    assert torch.equal(Reshape(*shape)(x), x.view(4, *result))


def test_residual_is_not_fooled_by_an_in_place_branch():
    x = torch.tensor([-1.0, 2.0])
    assert Residual(nn.ReLU(inplace=True), nn.Identity())(x).tolist() == [-1, 4]


@pytest.mark.parametrize(("p", "q"), [(2, 9), (9, 2)])
def test_twin_matmul(p, q):
    A, B, C = torch.randn(3, 4, p), torch.randn(4, 5), torch.randn(3, 5, q)
    assert_exact(twin_matmul(A, B, C), torch.einsum("bnp,nm,bmq->bpq", A, B, C))
    assert_exact(
        o2grad.linalg.twin_matmul(A[0], B[:, :4]),
        torch.einsum("np,nm,mq->pq", A[0], B[:, :4], A[0]),
    )


def test_import_paths_of_the_papers_library():
    from o2grad.backprop.o2model import O2Model as OldModel
    from o2grad.modules.o2container.o2residual import Residual as OldResidual
    from o2grad.modules.o2layer.o2reshape import Reshape as OldReshape
    from o2grad.modules.o2loss import O2Loss as OldLoss

    assert (OldModel, OldReshape, OldResidual, OldLoss) == (O2Model, Reshape, Residual, O2Loss)
