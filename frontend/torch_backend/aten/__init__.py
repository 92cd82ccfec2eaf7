"""ATen's ops, as operations on traced values."""
