"""The experiments of Herrmann, Granz and Landgraf (NeurIPS 2022): `python -m experiments`."""
