"""What each GPU architecture has. Passes ask for a capability, never for a name."""

from __future__ import annotations

from dataclasses import dataclass

from gemmc.dialect.hardware.rates import HOPPER, Rates, ampere
from gemmc.runtime.errors import Error

KB = 1024
WARP_SIZE = 32
WARPGROUP_WARPS = 4
REGISTERS_PER_SM = 65536
MAX_THREAD_REGISTERS = 255
# The driver keeps this much of an SM's shared memory for each resident CTA.
RESERVED_SHARED_BYTES = KB
# A driver refuses PTX of a later version than its own, so a kernel states more only if it must.
BASE_PTX_VERSION = 81


@dataclass(frozen=True)
class Target:
    """An architecture's limits and capabilities, and the size and speed of a typical card."""

    name: str
    shared_bytes: int
    # Its instructions in the atom table, fastest first, with their multiply-adds per cycle.
    mma_rates: tuple[tuple[str, int], ...]
    sms: int
    rates: Rates
    max_cluster: int = 1
    has_tma: bool = False
    has_stmatrix: bool = False
    has_fp8_convert: bool = False
    # A kernel can set itself up while the one before it in the stream finishes.
    has_dependent_launch: bool = False
    # Warpgroups can trade registers, which is what makes a producer warpgroup affordable.
    has_register_trading: bool = False


def _ampere_mmas(half: int, double: int, fp8: bool = False) -> tuple[tuple[str, int], ...]:
    return (
        ("mma.m16n8k256.xor", 16384),
        ("mma.m16n8k256.and", 16384),
        ("mma.m16n8k64.int4", 4096),
        ("mma.m16n8k32.int8", 2048),
        *([("mma.m16n8k32.fp8", 2 * half)] if fp8 else []),
        ("mma.m16n8k16", half),
        ("mma.m16n8k8.tf32", half // 2),
        ("mma.m8n8k4.f64", double),
    )


# Hopper only emulates `mma.sync` on fp8 and int4 and with xor, so converting is faster.
_HOPPER_MMAS = (
    ("wgmma.m64k256.and", 32768),
    ("wgmma.m64k32.int8", 4096),
    ("wgmma.m64k32.fp8", 4096),
    ("mma.m16n8k256.and", 16384),
    ("mma.m16n8k32.int8", 2048),
    ("wgmma.m64k16", 2048),
    ("mma.m16n8k16", 1024),
    ("wgmma.m64k8.tf32", 1024),
    ("mma.m16n8k8.tf32", 512),
    ("mma.m16n8k8.f64", 128),
)

TARGETS = {
    target.name: target
    for target in (
        Target("sm_80", 163 * KB, _ampere_mmas(1024, 64), 108, ampere(32, 11)),
        Target("sm_86", 99 * KB, _ampere_mmas(512, 2), 84, ampere(20, 5)),
        Target(
            *("sm_89", 99 * KB, _ampere_mmas(512, 2, fp8=True), 128, ampere(18, 3)),
            has_fp8_convert=True,
        ),
        Target(
            *("sm_90a", 227 * KB, _HOPPER_MMAS, 132, HOPPER),
            max_cluster=8,
            has_tma=True,
            has_stmatrix=True,
            has_fp8_convert=True,
            has_dependent_launch=True,
            has_register_trading=True,
        ),
    )
}
DEFAULT_TARGET = "sm_90a"


def find_target(name: object) -> Target:
    if not isinstance(name, str) or name not in TARGETS:
        raise Error(f"unknown target '{name}'; the targets are {', '.join(TARGETS)}")
    return TARGETS[name]
