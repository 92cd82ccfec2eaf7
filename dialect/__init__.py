"""The `gemm` dialect: ops, verifiers, layouts, targets, MMA atoms and a NumPy evaluator."""
