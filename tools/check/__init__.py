"""Random arguments for a kernel, and the comparison of its results with the evaluator's."""
