"""`recompute`: measuring a module, planning its segments, and recomputing them."""
