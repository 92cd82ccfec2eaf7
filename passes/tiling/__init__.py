"""The parts of gemm-tile: an operand's chain, the mainloop, and the epilogue."""
