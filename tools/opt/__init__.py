"""The parts of `gemm-opt`: pass pipelines and expected diagnostics."""
