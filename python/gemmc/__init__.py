"""gemmc compiles a matrix product and whatever follows it into one GPU kernel."""
