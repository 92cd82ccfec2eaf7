"""What one thread does for one element, or for a packed few."""
