"""f32 functions."""
