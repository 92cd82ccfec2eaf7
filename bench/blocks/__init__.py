"""Work of several kernels, beside its bare products and Inductor."""
