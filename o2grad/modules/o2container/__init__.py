"""An import path of the paper's O2Grad."""
