"""How ops, types and attributes are declared, read and built."""
