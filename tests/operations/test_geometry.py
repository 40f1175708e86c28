"""The seed-minor convolution, against PyTorch's own."""

import pytest
import torch
import torch.nn.functional as F

from o2grad.linalg import kernels, seed_minor
from o2grad.operations.geometry import Geometry, convolve_seed_minor

# The input and output channels, the image, the kernel, the stride, the padding and the dilation.
CASES = {
    "same size": (2, 3, (5, 8), (3, 3), (1, 1), (1, 1), (1, 1)),
    "shrinking, with an even kernel": (6, 1, (4, 7), (2, 4), (1, 1), (0, 0), (1, 1)),
    "padding beyond the kernel": (1, 2, (3, 4), (1, 1), (1, 1), (1, 2), (1, 1)),
    "strided rows": (3, 5, (7, 4), (3, 3), (2, 1), (1, 1), (2, 1)),
    "strided columns": (2, 2, (4, 8), (3, 3), (1, 2), (1, 1), (1, 1)),
    "dilated columns": (2, 2, (4, 8), (3, 3), (1, 1), (1, 2), (1, 2)),
    "a signal": (2, 4, (12,), (5,), (1,), (0,), (1,)),
}


@pytest.mark.parametrize("vector_bytes", [16, 128])
@pytest.mark.parametrize("name", CASES)
def test_both_directions_with_vectors_of_any_size(name, vector_bytes, tune, monkeypatch):
    tune(widened_entries=0)
    monkeypatch.setattr(kernels, "vector_bytes", lambda: vector_bytes)
    inputs, outputs, image, kernel, *options = CASES[name]
    weight, wide = torch.randn(outputs, inputs, *kernel), torch.randn(32, inputs, *image)
    plain = F.conv2d if len(image) == 2 else F.conv1d
    result, transpose = torch.func.vjp(lambda x: plain(x, weight, None, *options), wide)
    geometry = Geometry(image, tuple(result.shape[2:]), kernel, *options)
    narrow = torch.randn_like(result)
    for widen, given, expected in [(False, wide, result), (True, narrow, transpose(narrow)[0])]:
        seeded = seed_minor.enter(given.unflatten(0, (16, 2)))
        found = convolve_seed_minor(seeded, weight, geometry, 1, widen)
        torch.testing.assert_close(found.flatten(0, 1), expected)
