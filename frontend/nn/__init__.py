"""`gemmc.nn`: quantised layers as PyTorch's modules, and whole checkpoints of them."""
