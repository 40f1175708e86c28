"""The memory of a read: its budget, the meter that counts it, and the allocation of results."""
