"""Autograd's graph: walking it, running its nodes, and the notes that o2grad leaves on it."""
