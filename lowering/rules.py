"""The modules that hold lowering rules. Importing one registers them."""

from __future__ import annotations

from gemmc.lowering import bit_counts, control, epilogue, products, register_loads, rings, transfers

RULE_MODULES = (bit_counts, control, epilogue, products, register_loads, rings, transfers)
