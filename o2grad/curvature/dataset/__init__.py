"""The Hessian over a loader, whose batches are run again for each read."""
