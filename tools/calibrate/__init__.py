"""Times many kernels on a GPU, and fits the cost model's correction to them."""
