"""Runs a problem-level function with NumPy."""

from gemmc.dialect.evaluator.interpreter import evaluate

__all__ = ["evaluate"]
