"""The strongest public kernels, each of which counts only where its package is installed."""
