"""Methods built on a model's curvature: Gauss-Newton steps, Laplace posteriors and influence."""
