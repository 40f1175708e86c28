"""Sums of Hessians over the batches of a loader, and over the ranks of a process group."""
