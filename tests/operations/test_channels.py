"""Large images go through a sweep with their channels innermost, which changes no result."""

import pytest
import torch
from torch import nn

from o2grad import O2Model
from o2grad.operations import channels
from tests.helpers import zoo
from tests.helpers.oracle import assert_exact, loop_hessian

pytestmark = pytest.mark.cpu

MSE = nn.MSELoss()


def skip(body):
    return zoo.Net(lambda m, x: m.body(x) + x, body=body)


BODIES = {
    "evaluation": lambda: [
        nn.BatchNorm2d(3).eval(),
        nn.ReLU(),
        skip(nn.Conv2d(3, 3, 3, padding=1)),
    ],
    "training": lambda: [nn.BatchNorm2d(3), nn.SiLU(), nn.Conv2d(3, 2, 3, 2, 1), nn.PReLU()],
    "within samples": lambda: [nn.GroupNorm(1, 3), nn.Tanh(), nn.InstanceNorm2d(3, affine=True)],
    "one channel": lambda: [nn.Conv2d(3, 1, 1), nn.Tanh(), nn.Conv2d(1, 2, 2), nn.MaxPool2d(2)],
    "groups": lambda: [
        nn.Tanh(),
        nn.Conv2d(3, 6, 2, groups=3, dilation=2, padding=1),
        nn.AvgPool2d(2),
    ],
    "transposed": lambda: [nn.Tanh(), nn.ConvTranspose2d(3, 2, 2, 2, 1, output_padding=1)],
}


@pytest.mark.parametrize("heavy", [False, True], ids=["light weights", "heavy weights"])
@pytest.mark.parametrize("name", BODIES)
def test_reads_are_exact(name, heavy, tune):
    tune(channels_last_entries=0, channels_last_channels=2, shuffle_entries=0)
    tune(heavy_weight_factor=0 if heavy else 100, convolution_matrix_entries=0)
    net = nn.Sequential(nn.Conv2d(2, 3, 2, bias=False), *BODIES[name]())
    x = torch.randn(2, 2, 5, 4)
    y = torch.randn_like(net(x))
    expected, model = loop_hessian(lambda: MSE(net(x), y), net), O2Model(net, MSE)
    v = torch.randn(len(expected), 3)
    for images in (x, x.contiguous(memory_format=torch.channels_last)):
        hessian = model.hessian(MSE(net(images), y))
        first = hessian._operator.terms[0].source.calls[0].layer
        assert channels.is_channels_last(first.input) != heavy
        assert_exact(hessian @ v[:, 0], expected @ v[:, 0])
    for entries in (0, 10**9):
        tune(unfold_entries=entries)
        assert_exact(hessian @ v, expected @ v)
    assert_exact(hessian.to_dense(), expected)


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_copy_shares_no_memory(channels_last):
    images = torch.randn(2, 3, 4, 5)
    flat = torch.randn(2, 3, 1, 1), torch.randn(2, 1, 4, 5), images[:, :, :1].expand_as(images)
    for given in (images, images.contiguous(memory_format=torch.channels_last), images.mT, *flat):
        copy = channels.own_copy(given, channels_last)
        assert torch.equal(copy, given)
        assert copy.untyped_storage().data_ptr() != given.untyped_storage().data_ptr()
