"""`recompute`: storing fewer activations, and computing the rest again in the backward pass.

A forward pass is cut into segments, each a run of operator calls that is recomputed at once.

- `module` is the entry point, and `seam` is all that other packages use.
- `measure` profiles an example, from which `planner` chooses the segments of a `plan`.
- `recorder` turns saved tensors into recipes, which `replay` runs from the `held` tensors.
- `chain` hides each segment's graph behind one node of `hidden`, to save at second order too.
- `recurrent` splits recurrent kernels along time, so that segments can end inside them.
"""
