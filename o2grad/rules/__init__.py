"""How each node of an autograd graph becomes an `Operation`."""
