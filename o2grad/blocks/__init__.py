"""Everything that makes entries of the Hessian.

A dense read finds the `sites` at which parameters enter the loss, makes a `plan` of seeds for each,
sweeps the seeds for their `responses`, and has `assemble` write the tiles to one of the `sinks`.
"""
