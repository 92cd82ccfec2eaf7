"""Labels of axes on which one element stands for several of the product's.

Scales of 128 columns each run along `k/128`, bytes of two 4-bit values along `k/2`, and one scale
for a whole axis along `k/-1`.
"""

from __future__ import annotations

WHOLE = -1


def in_blocks(label: str, block: int) -> str:
    return label if block == 1 else f"{label}/{block}"


def base_and_block(label: str) -> tuple[str, int]:
    """The inverse of `in_blocks`."""
    base, _, block = label.partition("/")
    return base, int(block or 1)


def block_count(extent: int, block: int) -> int:
    return 1 if block == WHOLE else -(-extent // block)
