"""What can be checked about devices without a GPU."""

import copy

import pytest
import torch
from torch import nn

from benchmarks.workloads import WORKLOADS, mlp
from o2grad import (
    CGD,
    Lyapunov,
    O2Error,
    O2Model,
    Spectrum,
    dynamics,
    game_jacobian,
    internals,
    recompute,
)
from o2grad.linalg import eigen
from o2grad.memory import budget
from o2grad.state import modes
from tests.helpers import zoo
from tests.helpers.oracle import assert_exact, watched
from tests.helpers.zoo import SOUND, after_backward

CUDA = torch.device("cuda")


@pytest.mark.cpu
@pytest.mark.parametrize("name", SOUND)
def test_no_tensor_of_a_read_is_made_without_its_device(name, every_strategy):
    expected, (model, _, _) = zoo.reference(name), after_backward(name)
    torch.set_default_device("meta")
    hessian = model.hessian()
    for _ in every_strategy(turn=SOUND.index(name)):
        assert_exact(hessian.to_dense(), expected)
        assert_exact(hessian.trace(), expected.trace())
    assert_exact(hessian @ expected, expected @ expected)


@pytest.mark.cpu
@pytest.mark.parametrize("options", [{}, {"memory_budget": "9MB"}], ids=["", "with a budget"])
def test_every_feature_follows_the_parameters(options, tmp_path):
    net, x, y = mlp(12, 9, 8, 3), torch.randn(5, 12), torch.randint(3, (5,))
    model = O2Model(net, lambda out, y: nn.functional.cross_entropy(out, y), **options)

    def results():
        model.criterion(model(x), y).backward()
        h, over = model.hessian(), model.hessian_over([(x[:2], y[:2]), (x[2:], y[2:])])
        h.eigh().save(tmp_path / "spectrum")
        spectrum, g = Spectrum.load(tmp_path / "spectrum"), h.gradient
        return [
            model.get_hessian("sparse", diagonal_blocks=True).to_dense(),
            model.get_hessian(as_file=tmp_path / "h.npy"),
            model.get_hessian_from_input(x, y, per_batch=True),
            *model.get_hessian_eigs_from_input(x, y),
            *model.get_hessian_eigs_from_input(x, y, diagonal_blocks=True),
            *(over.to_dense(), over.eigvalsh(), over.gauss_newton().trace()),
            *(*h.top(2), h.top(1, start=g)[0], *h.density(5).mean(torch.sin)),
            *(h.solve(g, 3), h.solve(g, 3, method="iterative"), *h.slogdet(3)),
            *(spectrum.vectors, spectrum.apply(torch.exp, g), spectrum.diagonal(torch.exp)),
            *(h.output_block("2"), h.flatten(h.unflatten(g)), h.explain().count("\n")),
            h.to_scipy() @ g.numpy(),
        ]

    expected = results()
    torch.set_default_device("meta")
    torch.testing.assert_close(results(), expected)


@pytest.mark.cpu
@pytest.mark.parametrize("k", ["all", 2])
@pytest.mark.parametrize("method", [torch.optim.SGD, CGD])
def test_dynamics_and_recomputation_follow_the_parameters(method, k):
    first, x, y = mlp(*[6] * 6, 3, activation=nn.Tanh), torch.randn(40, 6), torch.randint(3, (40,))

    def results(net):
        model = O2Model(recompute(net, x), nn.CrossEntropyLoss())
        options = {"noise": True, "k": 2, "prune_k": "rand"} if method is CGD else {}
        torch.manual_seed(0)
        optimizer = method(net.parameters(), lr=0.1, momentum=0.5, **options)
        with Lyapunov(model, optimizer, k=k) as run:
            for _ in range(2):
                optimizer.zero_grad()
                (loss := model.criterion(model(x), y)).backward()
                optimizer.step(**({"hessian": model.hessian()} if method is CGD else {}))
            run.load_state_dict(run.state_dict())
        directions, steps = run.directions("start"), x.new_tensor([1, 2, 3])
        return [
            run.history[-1].exponents,
            game_jacobian([(model, loss)]).to_dense(),
            dynamics.local_exponents(model.hessian(), 0.1),
            dynamics.subspace_similarity(directions[:, :2], run.directions()[:, :1]),
            dynamics.fit_distance(steps, steps, 0.1).b,
            dynamics.perturbation("randn_chaos", run) if k == "all" else 0,
        ]

    expected, second = results(copy.deepcopy(first)), copy.deepcopy(first)
    torch.set_default_device("meta")
    torch.testing.assert_close(results(second), expected)


class Waits(internals.OperatorMode):
    """Counts the operators at which the host would wait for a GPU."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += any(name in str(func) for name in ("local_scalar", "nonzero", "aten.equal"))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", ["batchnorm_train", "multihead_attention", "dense_prediction"])
def test_the_loops_over_seeds_and_tiles_never_wait(name, tune):
    hessian = after_backward(name)[0].hessian()
    counts = []
    for limit in (2**22, 1):
        tune(chunk_tensor_bytes=limit)
        with Waits() as waits:
            hessian.to_dense(), hessian @ torch.eye(hessian.shape[0])
        counts.append(waits.count)
    assert 0 < counts[0] == counts[1] < 6


@pytest.mark.parametrize(("free", "share"), [(80e9, 32), (3e9, 4), (1e8, 1 / 8), (0, 1 / 64)])
def test_chunks_grow_with_the_free_memory_of_a_gpu(free, share, monkeypatch):
    monkeypatch.setattr(budget, "free_bytes", lambda device: free)
    assert budget._device_share(CUDA) == share


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", ["usps-cnn-b8", "bn-resnet-b16"])
def test_float32_on_a_gpu_has_no_tf32_error(name):
    net, x, y = (part.cuda() for part in WORKLOADS[name]())
    model = O2Model(net, nn.CrossEntropyLoss())
    expected = model.get_hessian_from_input(x, y)
    assert_exact(model.float().get_hessian_from_input(x.float(), y).double(), expected, 2e-5)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("devices", [("cpu", "cuda"), ("cuda", "cpu")])
def test_layers_on_two_devices(devices, every_strategy):
    def run(m, x):
        return m.b(m.a(x.to(m.a.weight)).tanh().to(m.b.weight))

    net = zoo.Net(run, a=nn.Linear(3, 4), b=nn.Linear(4, 2))
    x, y = torch.randn(9, 3), torch.randn(9, 2)
    model, expected = watched(net, nn.MSELoss(), x, y)
    net.a.to(devices[0]), net.b.to(devices[1])
    model.criterion(model(x), y.to(devices[1])).backward()
    for _ in every_strategy():
        assert_exact(model.get_hessian(), expected.to(devices[0]))
        hessian = model.hessian()
        assert_exact(hessian.diagonal(), expected.diag().to(devices[0]))
        assert_exact(hessian.eigvalsh(), torch.linalg.eigvalsh(expected).to(devices[0]))
    assert_exact(hessian.top(1)[0], hessian.eigvalsh()[-1:])
    assert hessian.trace(8).isfinite()
    assert_exact(model.hessian_over([(x, y)] * 2).to_dense(), expected.to(devices[0]))


@pytest.mark.parametrize(
    "lack", [TypeError("Cannot convert to float64"), NotImplementedError("aten::_linalg_eigh")]
)
def test_what_a_device_without_float64_lacks_is_one_error(lack, monkeypatch):
    cpu = torch.device("cpu")
    with pytest.raises(type(lack)), modes.exact_arithmetic(cpu):
        raise lack
    monkeypatch.setattr(modes, "has_float64", lambda device: False)
    with pytest.raises(O2Error, match=rf"\.cpu\(\).*{lack}"), modes.exact_arithmetic(cpu):
        raise lack
    with pytest.raises(TypeError, match="a mistake"), modes.exact_arithmetic(cpu):
        raise TypeError("a mistake")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_large_eigenproblem_goes_to_the_cpu(monkeypatch):
    solve, devices = torch.linalg.eigh, []
    monkeypatch.setattr(
        torch.linalg, "eigh", lambda m, *a: devices.append(m.device.type) or solve(m, *a)
    )
    monkeypatch.setattr(eigen, "MOST_ROWS_ON_GPU", 2)
    for size in (2, 3):
        values = torch.arange(1.0, size + 1, device=CUDA)
        assert_exact(eigen.eigh(values.diag())[0], values)
    assert devices == ["cuda", "cpu"]


def test_a_singular_point_is_refused_only_where_a_seed_moves_it():
    """On a GPU, the sweep leaves this check to the end of the read."""
    model, x = O2Model(nn.Linear(2, 1, bias=False)), torch.tensor([[0.0, 0.0], [1.0, 1.0]])
    nn.init.ones_(model.module.weight)
    hessian = model.hessian(model(x).pow(1.5).sum())
    assert_exact(hessian.to_dense(), torch.full((2, 2), 0.75 / 2**0.5))
    with pytest.raises(O2Error, match="derivatives are not"):
        model.hessian((model(x) - 2 * x[:, :1]).pow(1.5).sum()).to_dense()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_lyapunov_takes_the_nodes_of_a_devices_thread_for_fresh():
    net = nn.Sequential(nn.Conv1d(1, 2, 3), nn.Tanh(), nn.Conv1d(2, 1, 3)).cuda()
    model, optimizer = O2Model(net), torch.optim.SGD(net.parameters(), 0.01, foreach=False)

    def penalty():
        x = torch.randn(4, 1, 5, device=CUDA, requires_grad=True)
        output = model(x)
        (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
        return model.watch(output.mean() + slope.square().sum())

    with Lyapunov(model, optimizer, k="all") as run:
        for _ in range(4):
            optimizer.zero_grad()
            penalty().backward()
            optimizer.step()
    assert run.exponents().isfinite().all()
