"""A linear layer's own block, written band by band."""

import pytest
import torch

from o2grad.linalg.twin import twin_squares_into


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
