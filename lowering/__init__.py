"""Tile ops to NVVM, then PTX and cubin."""
