"""A Hessian as SciPy's solvers take it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from o2grad.curvature.layout import Layout


def to_scipy(times: Callable[[Tensor], Tensor], layout: Layout) -> Any:
    # Imported late, because it adds a third of a second to `import o2grad`.
    from scipy.sparse.linalg import LinearOperator

    dtype = torch.empty(0, dtype=layout.dtype, device="cpu").numpy().dtype

    def multiply(array: Any) -> Any:
        if np.iscomplexobj(array):
            return multiply(array.real) + 1j * multiply(array.imag)
        return times(torch.from_numpy(np.array(array, dtype)).to(layout.device)).cpu().numpy()

    shape = (layout.size, layout.size)
    return LinearOperator(shape, multiply, multiply, multiply, dtype=dtype, rmatmat=multiply)
