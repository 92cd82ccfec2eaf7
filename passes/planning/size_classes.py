"""The classes of M and of K, within which a problem keeps its config."""

from __future__ import annotations

import bisect
from dataclasses import replace

from gemmc.dialect.plan.workload import K, Sizes, Workload
from gemmc.runtime.dtypes import DTYPES

# The last M of each class. Any larger M is in the last. While there are few tiles, one step of
# their width costs several percent, so classes are as fine as widths. A narrow layer has few at
# tens of thousands of rows. Over groups, each of the first rows brings a weight of its own.
CLASSES: tuple[int, ...] = (2, 4, 6, *range(8, 1024, 8), *range(1024, 2048, 16))
CLASSES += tuple(range(2048, 4096, 32))
CLASSES += (*range(4096, 16384, 128), *range(16384, 32768, 256), *range(32768, 65536, 1024))
CLASSES += tuple(2**power for power in range(16, 21))
_DEPTH_BITS, _LEAST_DEPTH_STEP = 4, 64


def class_number(m: int) -> int:
    return bisect.bisect_left(CLASSES, m, 0, len(CLASSES) - 1)


def row_class(m: int) -> int:
    """The largest M that is sure to share a config. A config depends on M only through it."""
    if m > CLASSES[-1]:
        return 1 << (m - 1).bit_length()
    return CLASSES[class_number(m)]


def row_octave(m: int) -> int:
    """The power of two that its class rounds up to."""
    return 1 << (row_class(m) - 1).bit_length()


def sums_over_rows(workload: Workload) -> bool:
    """As a weight's gradient does. Its K counts tokens, and so changes as an M does."""
    return all(operand.contiguous_axis != K for operand in workload.operands)


def with_depth_class(workload: Workload, sizes: Sizes) -> Sizes:
    """Rounds such a K up, in eight steps to an octave. For integers, K decides the instruction."""
    are_floats = all(DTYPES[operand.dtype].kind == "float" for operand in workload.operands)
    if not (are_floats and sums_over_rows(workload)):
        return sizes
    step = max(1 << sizes.k.bit_length() >> _DEPTH_BITS, _LEAST_DEPTH_STEP)
    return replace(sizes, k=-(-sizes.k // step) * step)
