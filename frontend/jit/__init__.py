"""`gemmc.jit` and `gemmc.gemm`: from a call to its kernel."""
