"""Moving data between global memory, shared memory and registers."""
