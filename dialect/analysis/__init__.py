"""What can be known of a problem-level function: its axes, extents, operands and signature."""
