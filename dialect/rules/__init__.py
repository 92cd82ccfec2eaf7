"""The rules of a problem, free of MLIR. The verifier, the analyses and every front end ask here."""
