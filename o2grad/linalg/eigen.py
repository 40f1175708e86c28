"""Dense symmetric eigensolvers that refuse a NaN, and try again on the CPU in float64."""

import torch
from torch import Tensor

from o2grad.errors import NotFiniteError, O2Error
from o2grad.tuning import tuning

# Enough rounds of scaling for the range of float64.
EQUILIBRATIONS = 12
# cuSOLVER is reported to fail from about 25,000 rows. Larger matrices than this go to the CPU.
MOST_ROWS_ON_GPU = 23_000


def eigh(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """`torch.linalg.eigh`. Raises an `O2Error` if the matrix or the results are not finite."""
    values, vectors = _carefully(matrix, vectors=True)
    return values, vectors


def eigvalsh(matrix: Tensor) -> Tensor:
    """`torch.linalg.eigvalsh`, with the checks of `eigh`."""
    return _carefully(matrix, vectors=False)[0]


def cost(size: int, vectors: bool) -> int:
    """The cost of `eigh` or, without `vectors`, of `eigvalsh`, in operations of the same dtype."""
    return tuning.eigh_cost * size**3 // (3 if vectors else 8)


def signed_root(matrices: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """Rows `B` and signs `S` with ``Bᵀ S B`` equal to each of a batch of symmetric matrices.

    The matrices' entries have the relative error `epsilon`. A direction that is only such rounding
    gets a row of zeros and the sign one, and a row that is zero in all matrices is left out.
    """
    if matrices.shape[-1] == 1 and all_finite(matrices) and matrices.any():
        return matrices.abs().sqrt_(), torch.ones_like(matrices).masked_fill_(matrices < 0, -1)[
            :, 0
        ]
    # With rows and columns scaled to a largest entry of one (Ruiz's method), a tiny entry is not
    # lost in the rounding of a large one. Each round halves the range of the exponents.
    scales = torch.ones_like(matrices[..., :1])
    for _ in range(EQUILIBRATIONS):
        largest = matrices.abs().amax(-1, keepdim=True)
        if ((largest > 0.5) & (largest < 2) | (largest == 0)).all():
            break
        step = largest.where(largest > 0, 1).sqrt_()
        matrices, scales = matrices / step / step.mT, scales * step
    values, vectors = eigh(matrices)
    sizes = values.abs()
    sizes[sizes <= (2 + sizes.shape[-1] ** 0.5) * epsilon * sizes.amax(-1, keepdim=True)] = 0
    signs = torch.ones_like(values).masked_fill_((values < 0) & (sizes > 0), -1)
    rows = (vectors * scales).mT * sizes.sqrt().unsqueeze(-1)
    order = sizes.argsort(descending=True, stable=True)[:, : int(sizes.count_nonzero(-1).max())]
    return rows.take_along_dim(order.unsqueeze(-1), 1), signs.gather(1, order)


def narrowed(result: Tensor, dtype: torch.dtype) -> Tensor:
    """A result from float64 in `dtype`. Raises an `O2Error` if it overflows there."""
    if not all_finite(result := result.to(dtype)):
        raise O2Error(f"The eigenvalues overflow {dtype}. Scale the loss or the inputs towards 1.")
    return result


def all_finite(tensor: Tensor) -> bool:
    """Whether no entry is NaN or infinite. A finite sum proves that in a single fast pass."""
    return bool(tensor.sum().isfinite() or tensor.isfinite().all())


def _carefully(matrix: Tensor, vectors: bool) -> list[Tensor]:
    # LAPACK can return finite eigenvalues for a matrix that holds a NaN.
    if not all_finite(matrix):
        raise NotFiniteError
    # The second try reads the other triangle, so that it differs even for a float64 matrix.
    cpu = torch.device("cpu")
    first = matrix.device if matrix.shape[-1] <= MOST_ROWS_ON_GPU else cpu
    for device, dtype, triangle in ((first, matrix.dtype, "L"), (cpu, torch.float64, "U")):
        try:
            if vectors:
                results = list(torch.linalg.eigh(matrix.to(device).to(dtype), triangle))
            else:
                results = [torch.linalg.eigvalsh(matrix.to(device).to(dtype), triangle)]
        except RuntimeError as error:
            # A GPU's solver may also be missing, or refuse the size.
            if device == cpu and not isinstance(error, torch.linalg.LinAlgError):  # type: ignore[attr-defined]
                raise
            continue
        results = [result.to(matrix.dtype).to(matrix.device) for result in results]
        if all(map(all_finite, results)):
            return results
    raise O2Error(
        f"The eigensolver failed on a {matrix.shape[-1]:,} × {matrix.shape[-1]:,} matrix, also in "
        f"float64, or its results overflow {matrix.dtype}. Scale the loss or the inputs towards 1."
    )
