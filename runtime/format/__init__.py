"""The description of a compiled kernel, and the file that holds it."""
