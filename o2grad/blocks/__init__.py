"""Everything that makes entries of the matrix: sites, the plan of seeds, assembly and sinks."""
