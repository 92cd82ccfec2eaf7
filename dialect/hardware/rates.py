"""How fast a family of GPUs is, for the cost model. Times are in cycles, and rates for one SM."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Rates:
    """The constants of the cost model. The defaults are Hopper's, the only family measured."""

    l2_bytes_per_cycle: float = 48
    dram_bytes_per_cycle: float = 19.3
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
    # What a promotion waits for its MMA, and what gathering one scale takes.
    promotion_cycles: float = 26
    gather_cycles: float = 0.9
    # The loads that a copying warpgroup has in flight.
    loads_in_flight: int = 16 * 128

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
    # The share of an epilogue that shows even beside another tile's mainloop.
    unhidden_epilogue: float = 0.6


HOPPER = Rates()


def ampere(l2_bytes_per_cycle: float, dram_bytes_per_cycle: float) -> Rates:
    """The rates of Ampere and Ada, whose cards differ in their bandwidths."""
    return Rates(l2_bytes_per_cycle, dram_bytes_per_cycle, merged_readers=1)
