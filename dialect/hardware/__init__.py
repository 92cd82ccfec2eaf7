"""What a GPU offers: targets, MMA atoms, layouts and kinds of copy. It imports no MLIR."""
