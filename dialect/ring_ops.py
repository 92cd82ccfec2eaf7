"""Pipelined-level ops."""
