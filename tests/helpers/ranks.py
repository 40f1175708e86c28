"""The scenarios of test_ranks.py. `python -m tests.helpers.ranks FOLDER` runs them.

It forks two ranks and then three, so that all five share one import of PyTorch.
"""

import datetime
import importlib
import multiprocessing
import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from o2grad import Lyapunov, O2Error, O2Model, internals
from o2grad.backprop.products import Products
from tests.helpers.oracle import assert_exact, loop_hessian

CE = nn.CrossEntropyLoss()


def problem():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))
    return net, torch.randn(23, 4), torch.randint(3, (23,))


def shard(x, y, cuts):
    rows = slice(*cuts[dist.get_rank() : dist.get_rank() + 2])
    return [pair for pair in zip(x[rows].split(4), y[rows].split(4), strict=True) if len(pair[0])]


def assert_all_agree(tensor):
    found = [None] * dist.get_world_size()
    dist.all_gather_object(found, tensor)
    assert all(torch.equal(other, tensor) for other in found)


def whole_set():
    net, x, y = problem()
    y[5:9] = -100
    weight, world = torch.tensor([0.2, 1.0, 3.0]), dist.group.WORLD
    layouts = {2: [(0, 5, 23), (0, 0, 23)], 3: [(0, 0, 17, 23), (0, 1, 9, 23)]}[world.size()]
    criteria = [
        nn.CrossEntropyLoss(weight),
        nn.CrossEntropyLoss(reduction="sum"),
        lambda out, y: 2 * F.cross_entropy(out, y, weight),
    ]
    for criterion in criteria:
        expected = loop_hessian(lambda c=criterion: c(net(x), y), net)
        for cuts, budget in zip(layouts, (None, "1MB"), strict=True):
            model = O2Model(net, criterion, memory_budget=budget)
            h = model.hessian_over(shard(x, y, cuts), group=world)
            assert_exact(dense := h.to_dense(), expected)
            assert_all_agree(dense)
    values, v = torch.linalg.eigvalsh(expected), torch.randn(43, 2)
    assert_exact(h @ v, expected @ v)
    assert_exact(h.to_dense(out=torch.ones(86, 43)[::2]), expected)
    assert_exact(h.diagonal(), expected.diagonal())
    assert_exact(h.block("0", "2"), expected[:25, 25:])
    assert_exact(h.eigvalsh(), values)
    assert_exact(top := h.top(3)[0], values.flip(0)[:3])
    alone = model.hessian(model.criterion(net(x), y))
    assert_exact(h.gradient, alone.gradient)
    assert_exact(h.gauss_newton().trace(), alone.gauss_newton().trace())
    assert_exact(nodes := h.density(6).nodes, alone.density(6).nodes, 1e-8)
    assert_all_agree(torch.cat([top, nodes.flatten()]))
    by = torch.linspace(1, 2, 43)
    assert_exact(h.preconditioned(by).to_dense(), expected / by.outer(by).sqrt())
    assert_exact(h.by_layer()["0"].eigvalsh(), torch.linalg.eigvalsh(expected[:25, :25]))
    assert "seconds" in h.explain("eigh")
    own = world.rank()
    assert_exact((own * alone + 2 * h).to_dense(), (2 + own) * expected)
    for part, rows in ((h, slice(43)), (h.restrict("2.bias"), slice(40, 43))):
        sharded = part.to_dense(sharded=True)
        chunks = (*expected[rows, rows].chunk(world.size()), torch.empty(0, 3))
        torch.testing.assert_close(sharded.to_local(), chunks[own])
        assert_exact(sharded.full_tensor(), expected[rows, rows])


def factors():
    net, x, y = problem()
    model = O2Model(net, nn.CrossEntropyLoss(torch.tensor([0.2, 1.0, 3.0])))
    cuts, v = {2: (0, 5, 23), 3: (0, 0, 17, 23)}[dist.get_world_size()], torch.randn(43, 2)
    h = model.hessian_over(shard(x, y, cuts), group=dist.group.WORLD)
    alone = model.hessian_over([(x, y)])
    for kind, corrected in [("exact", False), ("exact", True), ("empirical", True)]:
        ours, theirs = (each.kronecker(kind, corrected=corrected) for each in (h, alone))
        assert_exact(ours @ v, theirs @ v, 1e-7)
    assert_exact(h.fisher("empirical") @ v, alone.fisher("empirical") @ v)
    assert_all_agree(h.fisher("sampled") @ v)


def data_parallel():
    rank, size = dist.get_rank(), dist.get_world_size()
    for inside in (True, False):
        (net, x, y), plain = problem(), DistributedDataParallel(problem()[0])
        model = O2Model(net if inside else DistributedDataParallel(net), CE)
        trained = DistributedDataParallel(model) if inside else model
        optimizer = torch.optim.SGD([*net.parameters(), *plain.parameters()], 0.5)
        assert (internals.running_data_parallel(), model._ranks().size) == (
            None,
            1 if inside else size,
        )
        own = x[rank::size], y[rank::size]
        for _ in range(3):
            expected = loop_hessian(lambda n=net, b=own: CE(n(b[0]), b[1]), net)
            optimizer.zero_grad()
            model.criterion(trained(own[0]), own[1]).backward()
            CE(plain(own[0]), own[1]).backward()
            if rank == 0:
                assert_exact(model.get_hessian_from_input(*own), expected)
            assert model._ranks().size == size
            optimizer.step()
            assert_exact(model.get_hessian(), expected)
            assert all(map(torch.equal, net.parameters(), plain.parameters()))
        over = model.hessian_over(shard(x, y, (0, 3, *[23] * size)), group=dist.group.WORLD)
        assert_exact(over.to_dense(), loop_hessian(lambda n=net, x=x, y=y: CE(n(x), y), net))


def lyapunov():
    """Equal shards average to the whole batch, which one process can follow alone."""
    rank, size = dist.get_rank(), dist.get_world_size()
    for k, inside in (("all", True), (2, False)):
        runs = []
        for rows in (slice(18), slice(rank, 18, size)):
            net, x, y = problem()
            shared = rows.step is not None
            model = trained = O2Model(
                DistributedDataParallel(net) if shared and not inside else net, CE
            )
            if shared and inside:
                trained = DistributedDataParallel(model)
            optimizer = torch.optim.SGD(net.parameters(), 0.3, momentum=0.5)
            runs.append(Lyapunov(trained, optimizer, k=k))
            for _ in range(4):
                optimizer.zero_grad()
                model.criterion(trained(x[rows]), y[rows]).backward()
                optimizer.step()
        assert_exact(runs[1].history[-1].exponents, runs[0].history[-1].exponents, 1e-8)


def failures():
    """After each of these, the group still works."""
    net, x, y = problem()
    odd, world, batches = dist.get_rank() == 1, dist.group.WORLD, [(x, y)]
    model, other = O2Model(net, CE), problem()[0]
    other[2].bias.data += 1e-9
    for message, call in [
        (
            "differ in '2'",
            lambda: O2Model(other if odd else net, CE).hessian_over(batches, group=world),
        ),
        (
            "different models",
            lambda: O2Model(net[:1] if odd else net, CE).hessian_over(batches, group=world),
        ),
        (
            "differ in 'the criterion'",
            lambda: O2Model(net, None if odd else CE).hessian_over(batches, group=world),
        ),
        ("must be a pair", lambda: model.hessian_over([*batches, *[None] * odd], group=world)),
        ("no batches", lambda: model.hessian_over([], group=world)),
    ]:
        with pytest.raises(O2Error, match=message):
            call()
    h = model.hessian_over(batches, group=world)
    with pytest.raises(O2Error, match="different vectors"):
        h @ torch.eye(43)[int(odd)]
    for read in (h.diagonal, h.gauss_newton().to_dense):
        with pytest.raises(O2Error, match="same reads"):
            read() if odd else h.to_dense()
    with pytest.raises(O2Error, match="the criterion's state"):
        O2Model(net, nn.CrossEntropyLoss(label_smoothing=0.1 * odd)).hessian_over(
            batches, group=world
        )
    data = torch.utils.data.TensorDataset(x, y)
    loader = torch.utils.data.DataLoader(data, 9, sampler=torch.utils.data.DistributedSampler(data))
    with pytest.warns(UserWarning, match="1 repeated samples") as warned:
        model.hessian_over(loader, group=world)
    assert warned[0].filename == __file__
    assert_exact(h.to_dense(), loop_hessian(lambda: CE(net(x), y), net))
    with pytest.MonkeyPatch.context() as patch:
        if odd:  # An error in the body of a read's loop, and not in its source of tapes.
            patch.setattr(Products, "add_product", None)
        with pytest.raises(TypeError if odd else O2Error, match="not callable"):
            h @ torch.ones(43)
    h = model.hessian_over(batches, group=world)  # It has no kept tapes yet.
    x[0, 0] = torch.nan if odd else x[0, 0]
    with pytest.raises(O2Error, match="not finite" if odd else "Rank 1 failed.*not finite"):
        h.top(1)


def silence():
    net, x, y = problem()
    dist.barrier()
    group = dist.new_group(timeout=datetime.timedelta(seconds=2))
    if dist.get_rank() != 1:
        with pytest.raises(O2Error, match="timeout"):
            O2Model(net, CE).hessian_over([(x, y)], group=group)
    dist.barrier()


def death():
    net, x, y = problem()
    h = O2Model(net, CE).hessian_over([(x, y)], group=dist.group.WORLD)
    if dist.get_rank() != 1:
        with pytest.raises(O2Error, match="has died"):
            h.to_dense()


def run_rank(rank, size, folder):
    limit = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", (folder / f"store{size}").as_uri(), limit, size, rank)
    for scenario in (whole_set, factors, data_parallel, lyapunov, failures, silence, death):
        scenario()
        print(f"rank {rank} of {size} passed {scenario.__name__}", flush=True)
    # The group is broken by now, and would not shut down cleanly.
    os._exit(0)


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    torch.set_num_threads(1)
    # Optimizers and sharded results import these at their first use, which takes seconds.
    for name in ("torch._dynamo", "torch.distributed.tensor"):
        importlib.import_module(name)
    forking = multiprocessing.get_context("fork")
    for size in (2, 3):
        ranks = [
            forking.Process(target=run_rank, args=(rank, size, Path(sys.argv[1])))
            for rank in range(size)
        ]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
        assert [process.exitcode for process in ranks] == [0] * size
