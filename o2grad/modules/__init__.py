"""The modules that users build with: `Residual`, `Reshape` and `O2Module`."""
