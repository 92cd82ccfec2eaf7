"""Turns the options into problems, kernels and jobs."""
