"""Tracing of Python functions, and the kernel cache."""
