"""Twice-differentiable forms of the operators whose own second derivative is missing or wrong."""
