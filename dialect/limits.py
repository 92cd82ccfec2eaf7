"""How large an input may be: far above real use. Input past a limit is refused at once."""

MAX_FILE_BYTES = 16 * 1024 * 1024
# Of brackets of any kind. MLIR's parser recurses, and overflows a small stack at about 300.
MAX_NESTING_DEPTH = 100
# Of a problem-level function, not counting its product and its return.
MAX_EPILOGUE_OPS = 1000
MAX_ARGUMENTS = 64
MAX_RESULTS = 16
