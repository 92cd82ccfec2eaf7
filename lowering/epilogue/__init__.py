"""Ops on tiles in registers, and reductions among lanes, warps and CTAs."""
