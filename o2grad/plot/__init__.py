"""Plots, with matplotlib as an optional extra. Each takes an `Axes` and returns it."""
