"""gemm-profile: compiles, checks and times products, with the command line of cutlass_profiler."""
