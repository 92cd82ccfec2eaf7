"""How gemm-split-epilogue cuts an epilogue, orders its pieces and emits them."""
