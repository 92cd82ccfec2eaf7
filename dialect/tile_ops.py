"""Tile-level ops."""
