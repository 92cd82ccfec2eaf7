"""Loads a compiled kernel and launches it. Imports neither MLIR nor the compiler."""
