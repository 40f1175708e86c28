"""Matrix products and the memory behind them. Only `twin_matmul` is public."""

from o2grad.linalg.twin import twin_matmul

__all__ = ["twin_matmul"]
