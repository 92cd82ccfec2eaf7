"""How large an input may be: far above real use. Input past a limit is refused at once."""

from gemmc.runtime.format.description import APPENDED_EXTENTS

MAX_FILE_BYTES = 16 * 1024 * 1024
# Of brackets of any kind. MLIR's parser recurses, and overflows a small stack at about 300.
MAX_NESTING_DEPTH = 100
# Of a problem-level function, not counting its product and its return.
MAX_EPILOGUE_OPS = 1000
MAX_ARGUMENTS = 64
MAX_RESULTS = 16
# That one function is cut into.
MAX_KERNELS = 32

# What a register layout can serve: the steps of a slice, and the windows of a reduction.
STEPS = (1, 2, 4, 8)
BLOCK_SIZES = (1, 2, 4, 8, 16, 32, 64, 128)
# What divides the start of a crop: the widest subtile.
CROP_UNIT = 64
# Accumulators of one tile: products that share an operand, or parts of one product.
MAX_GATES = 4
# Products that one accumulator sums. Each has tensor maps of its own among the kernel's parameters.
MAX_TERMS = 1 + len(APPENDED_EXTENTS)
