"""The passes that choose a config, and the swap of operands that it may ask for."""
