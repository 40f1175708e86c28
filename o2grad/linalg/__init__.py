"""Mathematics and kernels: products, bases, eigensolvers, Krylov methods.

Only `twin_matmul` is public.
"""

from o2grad.linalg.twin import twin_matmul

__all__ = ["twin_matmul"]
