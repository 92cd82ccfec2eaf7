"""`gemmc.load_weight`: quantised checkpoints."""
