"""Turns a traced graph and its arguments' shapes and strides into a problem in MLIR."""
