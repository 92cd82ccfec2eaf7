"""What each GPU architecture has, and how fast it is. Passes ask for a capability, not a name."""

from __future__ import annotations

from dataclasses import dataclass, replace

from gemmc.runtime.card import Card
from gemmc.runtime.errors import Error

KB = 1024
MB = KB * KB
WARP_SIZE = 32
WARPGROUP_WARPS = 4
REGISTERS_PER_SM = 65536
MAX_THREAD_REGISTERS = 255
# The driver keeps this much of an SM's shared memory for each resident CTA.
RESERVED_SHARED_BYTES = KB
# A driver refuses PTX of a later version than its own, so a kernel states more only if it must.
BASE_PTX_VERSION = 81
# What ends the name of an instruction's form that two CTAs run together.
PAIR = ".pair"


@dataclass(frozen=True)
class Rates:
    """A family's constants for the cost model. Times are in cycles, and rates for one SM.

    The defaults are Hopper's, the only family measured.
    """

    l2_bytes_per_cycle: float = 48
    # The share of DRAM's peak that a kernel gets, in cycles of a clock that load has lowered.
    dram_efficiency: float = 1.05
    shared_bytes_per_cycle: float = 128
    # What a pair of SMs can draw from DRAM. CTAs share a pair once half the SMs are busy.
    pair_dram_bytes_per_cycle: float = 60
    memory_latency: float = 1870
    # The power that a byte takes, in cycles of the tensor cores.
    l2_power: float = 0.0015
    shared_power: float = 0.001
    # An SM takes in a row a cycle. One that straddles L2's lines or sectors takes longer.
    split_line_cycles: float = 1.7
    split_sector_cycles: float = 3.3
    # L2 merges one line's reads by so many neighbouring SMs: of n, about n to these powers.
    merged_readers: int = 16
    merging: float = 0.5
    merging_in_clusters: float = 0.25
    # The share of a weight that L2 loses, if its group has many tiles.
    rereads: float = 0.5

    # From the end of the kernel before to the first MMA, and what each feature adds to that.
    start: float = 3450
    cluster_start: float = 550
    pingpong_start: float = 130
    stream_start: float = 1000
    # Under stream-K, CTAs that share an operand are at different K, so L2 keeps less of it.
    stream_slowdown: float = 1.15
    # Writing a partial sum, counting the arrival and reading the others' are a round trip each.
    splitk_latency: float = 1950
    partial_bytes_per_cycle: float = 34

    cycles_per_instruction: float = 1.4
    # Of `mma.sync` and of arithmetic, when no other warp issues while this one waits.
    lone_warp_efficiency: float = 0.8
    # The share of a warp's arithmetic that another warp's MMAs hide.
    hidden_arithmetic: float = 0.7
    # The least that an asynchronous MMA takes, and what a narrow one loses if warpgroups alternate.
    mma_cycles: float = 29
    mma_turn_cycles: float = 6
    # What a k-tile's start takes, where warps meet at a barrier or load an operand into registers.
    barrier_cycles: float = 100
    first_load_cycles: float = 100
    # From the end of a sparse MMA to the start of the next that takes its metadata's register.
    # It is estimated from the instructions there, and not measured.
    metadata_cycles: float = 250
    # What a promotion waits for its MMA, and what gathering one scale takes.
    promotion_cycles: float = 26
    gather_cycles: float = 0.9
    # What a batch of gathered rows takes, if it reads its indices again for each k-tile.
    look_up_cycles: float = 400
    # The loads that a copying warpgroup has in flight.
    loads_in_flight: int = 16 * 128
    # What a mainloop must leave spare, for ptxas not to spill where K is split.
    split_registers: int = 8

    # Writing a byte of a result, in instructions. A warp holds few neighbouring rows, so it writes
    # a column-major result in short runs. That takes more, and far more if they straddle sectors.
    store_cost: float = 3.7
    short_run_cost: float = 0.5
    split_run_cost: float = 3
    load_cost: float = 8
    # What a warp waits for each subtile's store, to move a word between lanes, and for other warps.
    subtile_cycles: float = 120
    shuffle_cycles: float = 1.0
    cta_reduce_cycles: float = 150
    # What each load of a thread takes, in the launch that totals the tiles' partial results.
    total_load_cycles: float = 45
    # The share of an epilogue that shows even beside another tile's mainloop.
    unhidden_epilogue: float = 0.6


HOPPER = Rates()


def ampere(l2_bytes_per_cycle: float) -> Rates:
    """The rates of Ampere, Ada and the smaller Blackwells, which differ in L2's bandwidth."""
    return Rates(l2_bytes_per_cycle, merged_readers=1)


def typical(
    name: str, sms: int, l2_mb: int, mhz: int, gb_per_second: int, clusters: tuple[int, ...] = ()
) -> Card:
    """A card by its published figures, to plan for where the real one is not known."""
    return Card(f"a typical {name}", sms, l2_mb * MB, mhz * 10**6, gb_per_second * 10**9, clusters)


@dataclass(frozen=True)
class Target:
    """An architecture's limits and capabilities, and the card to plan for."""

    name: str
    shared_bytes: int
    # Its instructions in the atom table, fastest first, with their multiply-adds per cycle.
    mma_rates: tuple[tuple[str, int], ...]
    card: Card
    rates: Rates
    max_cluster: int = 1
    has_tma: bool = False
    has_stmatrix: bool = False
    has_fp8_convert: bool = False
    # A kernel can set itself up while the one before it in the stream finishes.
    has_dependent_launch: bool = False
    # Warpgroups can trade registers, which is what makes a producer warpgroup affordable.
    has_register_trading: bool = False
    # The first version of PTX that has all its instructions.
    ptx_version: int = BASE_PTX_VERSION

    def on(self, card: Card | None) -> Target:
        """The target on a real card. A rate that the driver does not state stays typical."""
        if card is None:
            return self
        hertz = card.hertz or self.card.hertz
        bandwidth = card.dram_bytes_per_second or self.card.dram_bytes_per_second
        return replace(self, card=replace(card, hertz=hertz, dram_bytes_per_second=bandwidth))

    def limited_to(self, sms: int | None) -> Target:
        return self.on(self.card.limited_to(sms))


def _sparse_mmas(half: int, int8: int, fp8: int = 0) -> tuple[tuple[str, int], ...]:
    """The forms of `mma.sp`, from the dense rates. Counting the zeros, they are twice as fast."""
    dense = {"m16n8k64.int8": int8, "m16n8k64.fp8": fp8, "m16n8k32": half}
    return tuple((f"mma.sp.{shape}", 2 * rate) for shape, rate in dense.items() if rate)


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
        *_sparse_mmas(half, 2048, 2 * half * fp8),
    )


def _alone_and_paired(name: str, rate: int) -> tuple[tuple[str, int], ...]:
    return (name, rate), (name + PAIR, rate)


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
    ("wgmma.sp.m64k64.int8", 8192),
    ("wgmma.sp.m64k64.fp8", 8192),
    ("wgmma.sp.m64k32", 4096),
    *_sparse_mmas(1024, 2048),
)

# Blackwell's rates follow from NVIDIA's peak figures for the B200, the B300 and the RTX PRO 6000.
# All three emulate `mma.sync` on int4 and on bits, and the first two on fp8 as well.
_TCGEN05_FLOATS = (
    *_alone_and_paired("tcgen05.m128k64.nvfp4", 16384),
    *_alone_and_paired("tcgen05.m128k64.mxfp4", 16384),
    *_alone_and_paired("tcgen05.m128k32.mxfp8", 8192),
    *_alone_and_paired("tcgen05.m128k32.fp8", 8192),
    *_alone_and_paired("tcgen05.m128k16", 4096),
    *_alone_and_paired("tcgen05.m128k8.tf32", 2048),
)
_B200_MMAS = (
    *_alone_and_paired("tcgen05.m128k32.int8", 8192),
    *_TCGEN05_FLOATS,
    ("mma.m16n8k256.and.int8", 2048),
    ("mma.m16n8k32.int8", 2048),
    ("mma.m16n8k16", 1024),
    ("mma.m16n8k8.tf32", 512),
    ("mma.m8n8k4.f64", 64),
    *_sparse_mmas(1024, 2048),
)
_B300_MMAS = (
    *_TCGEN05_FLOATS,
    ("mma.m16n8k16", 1024),
    ("mma.m16n8k8.tf32", 512),
    ("mma.m16n8k256.and.int8", 256),
    ("mma.m16n8k32.int8", 256),
    ("mma.m8n8k4.f64", 2),
    *_sparse_mmas(1024, 256),
)
_RTX_MMAS = (
    ("mma.m16n8k64.nvfp4", 2048),
    ("mma.m16n8k64.mxfp4", 2048),
    ("mma.m16n8k32.mxfp8", 1024),
    ("mma.m16n8k256.and.int8", 1024),
    ("mma.m16n8k32.int8", 1024),
    ("mma.m16n8k32.fp8", 1024),
    ("mma.m16n8k16", 512),
    ("mma.m16n8k8.tf32", 256),
    ("mma.m8n8k4.f64", 2),
    *_sparse_mmas(512, 1024, 1024),
)

_A100 = typical("A100", 108, 40, 1410, 1555)
_A40 = typical("A40", 84, 6, 1740, 696)
_RTX_4090 = typical("RTX 4090", 128, 72, 2520, 1008)
_H100 = typical("H100", 132, 50, 1980, 3352, clusters=(66, 39, 30, 22, 17, 15, 15))
_B200 = typical("B200", 148, 126, 1965, 7700)
_RTX_5090 = typical("RTX 5090", 170, 96, 2407, 1792)
_SPARK = typical("DGX Spark", 48, 24, 2418, 273)

_HOPPER = Target(
    *("sm_90a", 227 * KB, _HOPPER_MMAS, _H100, HOPPER),
    max_cluster=8,
    has_tma=True,
    has_stmatrix=True,
    has_fp8_convert=True,
    has_dependent_launch=True,
    has_register_trading=True,
)
# Published measurements give L2 about 17 TB/s. None shows that it merges reads.
_DATACENTRE = replace(_HOPPER, card=_B200, rates=Rates(58, merged_readers=1, split_registers=40))
_RTX_RATES = replace(ampere(18), split_registers=40)
# These cards have clusters, but no multicast in the hardware.
_RTX = replace(_HOPPER, shared_bytes=99 * KB, mma_rates=_RTX_MMAS, rates=_RTX_RATES, max_cluster=1)

TARGETS = {
    target.name: target
    for target in (
        Target("sm_80", 163 * KB, _ampere_mmas(1024, 64), _A100, ampere(32)),
        Target("sm_86", 99 * KB, _ampere_mmas(512, 2), _A40, ampere(20)),
        Target(
            *("sm_89", 99 * KB, _ampere_mmas(512, 2, fp8=True), _RTX_4090, ampere(18)),
            has_fp8_convert=True,
        ),
        _HOPPER,
        replace(_DATACENTRE, name="sm_100a", mma_rates=_B200_MMAS, ptx_version=87),
        replace(_DATACENTRE, name="sm_103a", mma_rates=_B300_MMAS, ptx_version=88),
        replace(_RTX, name="sm_120a", card=_RTX_5090, ptx_version=87),
        replace(_RTX, name="sm_121a", card=_SPARK, ptx_version=88),
    )
}
DEFAULT_TARGET = "sm_90a"


def find_target(name: object) -> Target:
    if not isinstance(name, str) or name not in TARGETS:
        raise Error(f"unknown target '{name}'; the targets are {', '.join(TARGETS)}")
    return TARGETS[name]
