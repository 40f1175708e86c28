"""The lazy `Hessian` and the naming of its rows."""
