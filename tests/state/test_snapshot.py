"""`preserved` undoes what a block does to a net and to generators, and can start from the past."""

import random
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from o2grad.state.rng import RandomState
from o2grad.state.snapshot import NetContents, Snapshot, preserved


class Restless(nn.Module):
    """Each call changes every kind of state, and its result depends on all of them."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))
        self.register_buffer("mean", torch.zeros(()))
        self.register_buffer("replaced", torch.zeros(()))
        self.calls = 0
        self.generators = [
            torch.Generator().manual_seed(1),
            random.Random(2),
            np.random.RandomState(3),
            np.random.default_rng(4),
        ]

    def forward(self):
        self.weight.data *= 2
        self.mean += 1
        self.replaced = self.replaced + 1
        self.calls += 1
        first, *others = self.generators
        draws = [torch.rand((), generator=first, device="cpu"), torch.rand(())]
        draws += [source.random() for source in (*others, random, np.random)]
        state = [self.weight.detach(), self.mean, self.replaced, self.calls]
        return [float(value) for value in (*state, *draws)]


def test_a_block_leaves_no_trace_even_if_it_raises():
    net = Restless()
    with pytest.raises(ZeroDivisionError), preserved(net):
        first = net()
        assert all(a != b for a, b in zip(first, net(), strict=True))
        raise ZeroDivisionError
    assert net() == first


def test_a_snapshot_gives_the_past_and_then_the_present_again():
    net = Restless()
    snapshot, first = Snapshot.of(net), net()
    with preserved(net):
        second = net()
    for _ in range(2):
        with preserved(snapshot):
            assert net() == first
    assert net() == second


def test_other_modules_are_put_back_unless_another_thread_calls_them():
    called, elsewhere, x = nn.BatchNorm1d(2), nn.BatchNorm1d(2), torch.randn(3, 2)
    with preserved(nn.Identity()):
        called(x)
        (thread := threading.Thread(target=elsewhere, args=(x,))).start()
        thread.join()
    assert (called.num_batches_tracked, elsewhere.num_batches_tracked) == (0, 1)
    assert not called.running_mean.any()


@pytest.mark.parametrize("number", range(4))
def test_a_draw_is_noticed(number):
    net = Restless()
    state, generator = RandomState.of([], [net]), net.generators[number]
    assert not state.has_advanced()
    generator.random() if number else torch.rand((), generator=generator, device="cpu")
    assert state.has_advanced()


def test_a_resized_or_repointed_tensor_is_put_back():
    norm, foreign = nn.BatchNorm1d(2), torch.full((2,), 7.0)
    with preserved(norm):
        norm.running_var.resize_(500).fill_(3)
        norm.weight.data = foreign
    assert (norm.running_var.tolist(), norm.weight.tolist()) == ([1, 1], [1, 1])
    assert foreign.tolist() == [7, 7]


def test_what_a_caller_lends_to_another_module_for_one_call_is_not_put_back():
    teacher, calls = nn.Linear(2, 2), []
    weight, value = teacher.weight, teacher.bias.detach().clone()
    with preserved(nn.Identity()):
        teacher.bias.data += 1
        with teacher.register_forward_hook(lambda *_: calls.append(0)):
            torch.func.functional_call(teacher, {"weight": 2 * weight}, torch.ones(2))
        teacher.bias.data.copy_(value)
    teacher(torch.ones(2))
    assert calls == [0] and teacher.weight is weight and torch.equal(teacher.bias, value)


def test_the_contents_of_a_net_are_put_back():
    net = nn.Linear(2, 2)
    net.seen, net.cache, net.log, weight = {1}, {1: 2}, [3], net.weight
    contents = NetContents(net)
    net.seen.add(4), net.cache.clear(), net.log.append(5)
    net.new, net.weight = 6, nn.Parameter(2 * weight)
    contents.restore()
    assert (net.seen, net.cache, net.log) == ({1}, {1: 2}, [3])
    assert net.weight is weight and not hasattr(net, "new")


def test_the_search_for_generators_opens_no_store_of_data(tmp_path):
    np.savez(tmp_path / "data.npz", objects=np.array([{}]))
    with np.load(tmp_path / "data.npz") as archive:
        dataset = SimpleNamespace(archive=archive, library=torch, generator=random.Random(0))
        state = RandomState.of([], [dataset])
    dataset.generator.random()
    assert state.has_advanced()
