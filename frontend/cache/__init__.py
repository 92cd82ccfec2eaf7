"""What lasts from one process to the next: kernels and tuned configs."""
