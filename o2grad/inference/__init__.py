"""Jobs that are built on a model's curvature, such as fitting it by Gauss-Newton steps."""
