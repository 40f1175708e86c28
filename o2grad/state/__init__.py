"""Keeping and putting back tensors, modules, generators and modes; walking containers."""
