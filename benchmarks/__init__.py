"""Speed and memory measurements. Run each as ``python -m benchmarks.<name>``."""
