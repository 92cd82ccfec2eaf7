"""What the names in a kernel stand for, and the types and literals of PTX."""

import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from .errors import Fault
from .lanes import LANE_IDS, WARP_SIZE, Array
from .machine import Warp
from .poison import Register

DType = np.dtype[Any]

# Types that NumPy lacks are carried as bits; floats.py gives them their values.
TYPES: dict[str, DType] = {
    "pred": np.dtype(bool),
    **{
        f"{letter}{8 * size}": np.dtype(f"{kind}{size}")
        for letter, kind in ("bu", "uu", "si")
        for size in (1, 2, 4, 8)
    },
    "f32": np.dtype("f4"),
    "f64": np.dtype("f8"),
    **dict.fromkeys(("f16", "bf16", "e4m3x2", "e5m2x2"), np.dtype("u2")),
    **dict.fromkeys(("f16x2", "bf16x2", "tf32"), np.dtype("u4")),
    "e2m1x2": np.dtype("u1"),
    "f32x2": np.dtype("u8"),
}
INTEGER_TYPES = tuple(name for name in TYPES if name[0] in "bus" and name[1].isdigit())


def unsigned(size: int) -> DType:
    return TYPES[f"u{8 * size}"]


class Variable(NamedTuple):
    space: str
    address: int


@dataclass
class Target:
    """A label. Its index is known once the whole kernel is laid out."""

    index: int = -1
    table: list[str] = field(default_factory=list)  # Of a `.branchtargets` list.


class Names(dict[str, Register | Variable | Target]):
    """A scope. It is several times faster than a `ChainMap`, and every operand asks it."""

    def __init__(self, outer: "Names | None" = None, own: dict[str, Target] | None = None) -> None:
        super().__init__(own or {})
        self._outer = outer

    def find(self, name: str) -> Register | Variable | Target | None:
        found = self.get(name)
        return self._outer.find(name) if found is None and self._outer is not None else found


CARRY = "%carry"  # The implicit flag of add.cc and its kin, kept as a register.


def literal(text: str, dtype: DType) -> Array:
    """The value of an immediate operand, as an array of one element."""
    try:
        if text[:2] in ("0f", "0F", "0d", "0D"):
            raw = bytes.fromhex(text[2:])
            if dtype.kind != "f":
                return literal(f"0x{raw.hex()}", dtype)
            if len(raw) == dtype.itemsize:
                return np.frombuffer(raw[::-1], dtype)
            return np.array(struct.unpack(">f" if len(raw) == 4 else ">d", raw), dtype)
        if dtype.kind == "f":
            return np.array([float(text)], dtype)
        return np.array([int(text.removesuffix("U"), 0) % 2**64], np.uint64).astype(dtype)
    except (ValueError, struct.error):
        raise Fault(f"unknown name or malformed number `{text}`") from None


def _along_x(name: str, value: Callable[[Warp], Any], others: int) -> dict[str, Any]:
    return {f"%{name}.x": value, f"%{name}.y": lambda _: others, f"%{name}.z": lambda _: others}


def _cluster_size(warp: Warp) -> int:
    return len(warp.cta.cluster.ctas)


SPECIAL_REGISTERS: dict[str, Callable[[Warp], Array | int]] = {
    **_along_x("tid", lambda warp: warp.index * WARP_SIZE + LANE_IDS, 0),
    **_along_x("ntid", lambda warp: warp.cta.cluster.launch.threads, 1),
    **_along_x("ctaid", lambda warp: warp.cta.index, 0),
    **_along_x("nctaid", lambda warp: warp.cta.cluster.launch.ctas, 1),
    **_along_x("clusterid", lambda warp: warp.cta.cluster.index, 0),
    **_along_x("nclusterid", lambda warp: warp.cta.cluster.launch.ctas // _cluster_size(warp), 1),
    **_along_x("cluster_ctaid", lambda warp: warp.cta.rank, 0),
    **_along_x("cluster_nctaid", _cluster_size, 1),
    "%cluster_ctarank": lambda warp: warp.cta.rank,
    "%cluster_nctarank": _cluster_size,
    "%laneid": lambda warp: LANE_IDS,
    "%warpid": lambda warp: warp.index,
    "%lanemask_eq": lambda warp: 1 << LANE_IDS,
    "%lanemask_lt": lambda warp: (1 << LANE_IDS) - 1,
    "%lanemask_le": lambda warp: (2 << LANE_IDS) - 1,
    "%lanemask_ge": lambda warp: -1 << LANE_IDS,
    "%lanemask_gt": lambda warp: -2 << LANE_IDS,
    "%dynamic_smem_size": lambda warp: warp.cta.cluster.launch.dynamic_shared_bytes,
    "WARP_SZ": lambda warp: WARP_SIZE,
}
