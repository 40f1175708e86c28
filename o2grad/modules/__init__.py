"""The layer families on the fast path, and the modules that users build with."""
