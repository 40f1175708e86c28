"""A linear layer's own block, written band by band."""

import pytest
import torch
from torch import nn

from o2grad.linalg.twin import twin_squares_into, twin_triangles_into
from tests.helpers.oracle import assert_exact, watched


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("limit", [1, 70, 400, 10**6])
def test_bands_fill_the_block_and_nothing_else(transposed, limit):
    curvature, patches = torch.randn(5, 5, 3), torch.randn(3, 6)
    matrix = torch.full((33, 33), torch.nan)
    if transposed:
        block = matrix[1:31, 1:31].view(6, 5, 6, 5).permute(1, 0, 3, 2)
    else:
        block = matrix[1:31, 1:31].view(5, 6, 5, 6)
    twin_squares_into(block, curvature, patches, limit)
    torch.testing.assert_close(block, torch.einsum("ikn,nj,nl->ijkl", curvature, patches, patches))
    assert matrix.isfinite().sum() == block.numel()


@pytest.mark.parametrize("rows", [1, 3, 7])
def test_triangles_of_two_chunks_fill_the_block(rows):
    half, patches = torch.randn(5, 5, 3), torch.randn(3, 7)
    curvature, block = half + half.transpose(0, 1), torch.full((5, 7, 5, 7), torch.nan)
    for first, stop in [(0, 2), (2, 5)]:
        twin_triangles_into(block, first, curvature[first:stop], patches, rows)
    torch.testing.assert_close(block, torch.einsum("ikn,nj,nl->ijkl", curvature, patches, patches))


def test_a_read_takes_the_triangles(tune):
    tune(mirror_terms=1, triangle_terms=1, triangle_rows=1, output_seeds=True, joined_entries=0)
    tune(curvature_seeds=False)
    net = nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 3))
    model, expected = watched(net, nn.MSELoss(), torch.randn(6, 5), torch.randn(6, 3))
    assert_exact(model.get_hessian(), expected)
