"""A pass over a loader repeats, and leaves an epoch in progress as it was."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from o2grad import O2Error, O2Model
from tests.helpers import zoo
from tests.helpers.oracle import assert_exact, loop_hessian

pytestmark = pytest.mark.cpu

MSE = nn.MSELoss()


class ByEpoch:
    """A sampler that counts its epochs, and shuffles one list or array in place."""

    def __init__(self, order):
        self.order, self.epoch = order, 0

    def __iter__(self):
        self.epoch += 1
        random.Random(self.epoch).shuffle(self.order)
        yield from self.order


class Cursor(IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        self.position, self.order = -2, torch.randperm(len(self.data))
        return self

    def __next__(self):
        self.position += 2
        if self.position == len(self.data):
            raise StopIteration
        return self.data[self.order[self.position : self.position + 2]]


class Wrapper:
    def __init__(self, loader):
        self.loaders = [loader]

    def __iter__(self):
        self.running = iter(self.loaders[0])
        while (batch := next(self.running, None)) is not None:
            yield batch


class Permuting:
    def __init__(self, data):
        self.data, self.order = data, torch.arange(8)

    def __iter__(self):
        torch.randperm(8, out=self.order)
        return (self.data[self.order[n : n + 2]] for n in range(0, 8, 2))


class SelfShuffling(Dataset):
    def __init__(self, data, order):
        self.data, self.order = data, order

    def __len__(self):
        return 8

    def __getitem__(self, index):
        if index == 0:
            self.order[:] = [self.order[n] for n in torch.randperm(8)]
        return self.data[self.order[index]]


def persistent(data):
    return DataLoader(data, 2, shuffle=True, num_workers=1, persistent_workers=True)


LOADERS = {
    "own generator": lambda d: DataLoader(d, 2, True, generator=torch.Generator().manual_seed(1)),
    "list in place": lambda d: DataLoader(d, 2, sampler=ByEpoch(list(range(8)))),
    "array in place": lambda d: DataLoader(d, 2, sampler=ByEpoch(np.arange(8))),
    "tensor in place": Permuting,
    "dataset with a list": lambda d: DataLoader(SelfShuffling(d, list(range(8))), 2),
    "subset with an array": lambda d: DataLoader(
        Subset(SelfShuffling(d, np.arange(8)), range(8)), 2
    ),
    "its own iterator": Cursor,
    "iterable dataset": lambda d: DataLoader(Cursor(d), None),
    "persistent workers": persistent,
    "wrapped workers": lambda d: Wrapper(persistent(d)),
}


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("name", LOADERS)
def test_a_read_within_an_epoch(name):
    def epochs(read):
        torch.manual_seed(1)
        loader, seen = LOADERS[name](TensorDataset(x, y)), []
        for _ in range(2):
            for inputs, _ in loader:
                seen.append(inputs)
                if len(seen) == 2:
                    result = read(loader)
        return torch.cat(seen), result

    net, x, y = zoo.mlp(), torch.randn(8, 3), torch.randn(8, 2)
    seen, dense = epochs(lambda loader: O2Model(net, MSE).hessian_over(loader).to_dense())
    assert torch.equal(seen, epochs(lambda _: None)[0])
    assert_exact(dense, loop_hessian(lambda: MSE(net(x), y), net))


def test_accelerate_still_sees_the_end_of_its_epoch():
    accelerate = pytest.importorskip("accelerate")
    data, ends = TensorDataset(torch.randn(6, 3), torch.randn(6, 2)), []
    loader = accelerate.data_loader.DataLoaderShard(data, batch_size=2)
    for _ in loader:
        O2Model(zoo.mlp(), MSE).hessian_over(loader).trace()
        ends.append(loader.gradient_state.end_of_dataloader)
    assert ends == [False, False, True]


def test_later_epochs_do_not_change_the_batches_of_a_read():
    net, data = zoo.mlp(nn.BatchNorm1d(4)), TensorDataset(torch.randn(8, 3), torch.randn(8, 2))
    loader = DataLoader(data, 4, sampler=ByEpoch(list(range(8))))
    hessian, first = O2Model(net, MSE).hessian_over(loader), list(loader)
    expected = loop_hessian(lambda: sum(MSE(net(x), y) for x, y in first) / 2, net)
    assert_exact(hessian.to_dense(), expected)


def test_an_iterator_that_the_loader_keeps_loses_no_item():
    class Endless:
        def __iter__(self):
            return itertools.islice(self.stream, 2)

    loader, batches = Endless(), [(torch.randn(2, 3), torch.randn(2, 2)) for _ in range(3)]
    loader.stream = itertools.cycle(batches)
    with pytest.raises(O2Error, match="iterator that it keeps"):
        O2Model(zoo.mlp(), MSE).hessian_over(loader)
    assert next(loader.stream) is batches[0]


def test_a_loader_that_resumes_an_epoch_is_pointed_out():
    class Resuming:
        position = 4

        def __len__(self):
            return 8

        def __iter__(self):
            return iter(range(self.position, 8))

    loader = DataLoader(TensorDataset(torch.randn(8, 3), torch.randn(8, 2)), 2, sampler=Resuming())
    with pytest.warns(UserWarning, match="length of 4, but gave 2 batches"):
        O2Model(zoo.mlp(), MSE).hessian_over(loader)
