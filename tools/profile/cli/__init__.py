"""Reads `cutlass_profiler`'s command line, and its list files."""
