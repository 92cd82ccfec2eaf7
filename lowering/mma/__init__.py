"""The tensor cores' instructions, and the ops that prepare their operands."""
