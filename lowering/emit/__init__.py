"""From NVVM to PTX, a cubin and the runtime's description of them."""
