"""The plain data that planning reads and writes. It imports no MLIR."""
