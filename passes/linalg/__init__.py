"""The parts of `convert-linalg-to-gemm`."""
