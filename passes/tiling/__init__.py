"""The parts of gemm-tile: an operand's chain, the K loop, and the epilogue."""
