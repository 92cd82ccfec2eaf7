"""Labels name the axes of traced values after their part in the product.

The product's axes are `b1, b0, m, n`, the summed one is `k`, and `g` counts groups of rows. Where
one element stands for several of the product's, the label tells how many: scales of 128 columns
each run along `k/128`, every second column along `n/2`, and one value for a whole axis along
`k/-1`. A half of the columns runs along `n:2`.
"""

from __future__ import annotations

from gemmc.dialect.plan.granularity import Grain
from gemmc.dialect.plan.workload import WHOLE

GROUP = "g"

Shape = tuple[int, ...]
Labels = tuple[str, ...]


def label_of(base: str, grain: Grain) -> str:
    part = base if grain.parts == 1 else f"{base}:{grain.parts}"
    return part if grain.block == 1 else f"{part}/{grain.block}"


def base_and_grain(label: str) -> tuple[str, Grain]:
    """The inverse of `label_of`."""
    part, _, block = label.partition("/")
    base, _, parts = part.partition(":")
    return base, Grain(int(block or 1), int(parts or 1))


def base_of(label: str) -> str:
    return base_and_grain(label)[0]


def is_whole(label: str) -> bool:
    return base_and_grain(label)[1].block == WHOLE


def is_leading(label: str) -> bool:
    return label.startswith("b")


def in_blocks(label: str, block: int) -> str:
    base, grain = base_and_grain(label)
    return label_of(base, grain.coarser(block))


def in_parts(label: str, parts: int) -> str:
    base, grain = base_and_grain(label)
    return label_of(base, grain._replace(parts=grain.parts * parts))


def block_count(extent: int, block: int) -> int:
    return Grain(block).count(extent)
