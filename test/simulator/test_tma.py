"""TMA loads and stores, multicast, and the lifetime of a cluster's CTAs."""

import numpy as np
import pytest
from support.kernels.ptx import Tiled, aligned, run, without, zeros

from gemmc.simulator import SimulationError

LOAD = "cp.async.bulk.tensor.{}d.shared::cluster.global.mbarrier::complete_tx::bytes"
WAIT = "W: mbarrier.try_wait.parity.shared.b64 %p0, [%smem+4096], 0; @!%p0 bra W;"


def dump(size):
    """Copies shared memory to this CTA's row of the second argument."""
    return f"""
      mov.u32 %r0, 0; mad.wide.u32 %d0, %b, {size}, %arg1;
    DUMP:
      add.u32 %r1, %smem, %r0; ld.shared.v2.b64 {{%d1, %d2}}, [%r1];
      st.global.v2.b64 [%d0], {{%d1, %d2}};
      add.u64 %d0, %d0, 16; add.u32 %r0, %r0, 16; setp.lt.u32 %p0, %r0, {size}; @%p0 bra DUMP;"""


def load_kernel(corner, size):
    return f"""
      prefetch.tensormap [%arg0];
      mbarrier.init.shared.b64 [%smem+4096], 1;
      mbarrier.arrive.expect_tx.shared.b64 _, [%smem+4096], {size};
      {LOAD.format(corner.count(",") + 1)} [%smem], [%arg0, {{{corner}}}], [%smem+4096];
      {WAIT} {dump(size)}"""


def numbered(*shape):
    return aligned(np.arange(1, np.prod(shape) + 1).reshape(shape), np.uint16)


@pytest.mark.parametrize("swizzle", [32, 64, 128])
def test_swizzle(swizzle):
    cells = swizzle // 16
    tensor, image = numbered(16, 8 * cells), zeros((16, cells, 8), np.uint16)
    tiled = Tiled(tensor, tensor.shape, swizzle)
    run(load_kernel("0, 0", image.nbytes), tiled, image, threads=1, shared=4104)
    for row, cell in np.ndindex(16, cells):
        stored_at = cell ^ (row * swizzle // 128) % cells
        np.testing.assert_array_equal(image[row, stored_at], tensor[row, 8 * cell :][:8])


@pytest.mark.parametrize("corner", [(1, 3, 8), (0, -2, -8), (0, 0, 16)])
def test_a_load_fills_with_zeros_outside_the_tensor(corner):
    tensor, image = numbered(2, 5, 16), zeros((2, 4, 16), np.uint16)
    body = load_kernel(", ".join(map(str, corner[::-1])), image.nbytes)
    run(body, Tiled(tensor, image.shape), image, threads=1, shared=4104)
    z, y, x = (at + 16 for at in corner)
    np.testing.assert_array_equal(image, np.pad(tensor, 16)[z : z + 2, y : y + 4, x : x + 16])


def test_a_load_stops_at_a_row_s_end_inside_a_cell():
    padded, image = numbered(4, 8), zeros((4, 8), np.uint16)
    run(load_kernel("0, 0", 64), Tiled(padded, (4, 8), columns=5), image, threads=1, shared=4104)
    np.testing.assert_array_equal(image, padded * (np.arange(8) < 5))


def test_a_tf32_load_rounds_to_nearest_even():
    half = 2.0**-11
    values = [1 + half, 1 + 3 * half, 1 + 1.01 * half, -1 - 1.9 * half, 3.4027e38, np.nan, 0, 1]
    tiled, image = Tiled(aligned([values], np.float32), (1, 8), tf32=True), zeros(8, np.float32)
    run(load_kernel("0, 0", 32), tiled, image, threads=1, shared=4104)
    expected = [1, 1 + 4 * half, 1 + 2 * half, -1 - 2 * half, np.inf, np.nan, 0, 1]
    np.testing.assert_array_equal(image, expected)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (without(load_kernel("0, 0", 64), WAIT), "read before the wait"),
        (load_kernel("0, 0", 64).partition(WAIT)[0], "exits before the copy at line 15 lands"),
        (load_kernel("0, 0", 128), r"deadlock:\n.* 64 bytes outstanding"),
        (load_kernel("4, 0", 64), "starts 8 bytes into a row"),
        (load_kernel("0", 64), "1 coordinates for a tensor map of rank 2"),
        (load_kernel("0, 0", 64).replace("[%smem], ", "[%smem+64], "), "multiple of 128"),
        (load_kernel("0, 0", 64).replace("[%smem], ", "[%smem+4224], "), "out of bounds"),
    ],
    ids=["no wait", "exit", "byte count", "corner", "rank", "alignment", "bounds"],
)
def test_broken_load(body, message):
    with pytest.raises(SimulationError, match=message):
        run(body, Tiled(numbered(4, 8), (4, 8)), zeros(32), threads=1, shared=4104)


# Three of the box's four rows are written. The last lies outside a tensor of five rows.
STORE = """
  mad.lo.u32 %r0, %t, 2, %smem; setp.lt.u32 %p0, %t, 24; @%p0 st.shared.u16 [%r0], %t;
  fence.proxy.async.shared::cta;
  bar.warp.sync -1; elect.sync _|%p1, -1; @!%p1 ret;
  cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%arg0, {0, 2}], [%smem];
  cp.async.bulk.commit_group;
  cp.async.bulk.wait_group.read 0;
"""


def test_a_store_writes_whole_cells():
    """Rows of 5 elements end inside their first cell: 3 more are overwritten, and no others."""
    padded = aligned(np.full((5, 16), 99), np.uint16)
    expected = padded.copy()
    expected[2:, :8] = np.arange(24).reshape(3, 8)
    run(STORE, Tiled(padded, (4, 8), columns=5))
    np.testing.assert_array_equal(padded, expected)


def test_a_store_is_clipped():
    tensor = zeros((5, 8), np.uint16)
    run(STORE + "st.shared.u16 [%smem], 9;", Tiled(tensor, (4, 8)))
    assert tensor.ravel().tolist() == [0] * 16 + list(range(24))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (without(STORE, "fence.proxy.async.shared::cta;"), "no fence.proxy.async"),
        (without(STORE, "cp.async.bulk.wait_group.read 0;"), "exits while line 15 may still read"),
        (STORE.replace("read 0;", "read 1; st.shared.u16 [%smem], 9;"), "overwritten while"),
        (STORE.replace("{0, 2}", "{0, 1}"), "uninitialised shared memory"),
        (STORE.replace("{0, 2}", "{0, -1}"), "may not be negative"),
    ],
    ids=["no fence", "no wait", "overwritten", "uninitialised", "negative"],
)
def test_broken_store(body, message):
    with pytest.raises(SimulationError, match=message):
        run(body, Tiled(zeros((5, 8), np.uint16), (4, 8)))


FENCE, BARRIER = "fence.proxy.async.shared::cta;", "bar.sync 0;"
READ, WRITE = "ld.shared.u32 %r0, [%smem];", "st.shared.u32 [%smem], %t;"
REFILL = f"""
  mbarrier.init.shared.b64 [%smem+4096], 1;
  mbarrier.arrive.expect_tx.shared.b64 _, [%smem+4096], 64;
  {LOAD.format(2)} [%smem], [%arg0, {{0, 0}}], [%smem+4096]; {WAIT}"""


def hand_over(consumer, producer, seed):
    """One warp touches a buffer, and one thread of another then has TMA overwrite it."""
    body = f"""
      setp.lt.u32 %p1, %t, 32; @%p1 bra PRODUCER;
      {consumer} ret;
    PRODUCER:
      {producer} elect.sync _|%p1, -1; @!%p1 ret; {REFILL} {dump(64)}"""
    tensor, image = numbered(4, 8), zeros((4, 8), np.uint16)
    run(body, Tiled(tensor, (4, 8)), image, threads=64, shared=4104, seed=seed)
    np.testing.assert_array_equal(image, tensor)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("access", [READ, WRITE])
def test_a_load_needs_a_fence_on_the_way_from_a_threads_access(access, seed):
    hand_over(access + FENCE + BARRIER, BARRIER, seed)
    hand_over(access + BARRIER, BARRIER + FENCE, seed)
    for consumer, producer in [
        (access + BARRIER, BARRIER),
        (FENCE + access + BARRIER, BARRIER),
        (access + BARRIER + FENCE, BARRIER),
        (access + BARRIER, FENCE + BARRIER),
    ]:
        with pytest.raises(SimulationError, match=r"overwritten through the async proxy with no"):
            hand_over(consumer, producer, seed)


@pytest.mark.parametrize("seed", range(4))
def test_a_release_ahead_of_the_read_is_found_whichever_warp_is_faster(seed):
    with pytest.raises(SimulationError, match=r"no fence.proxy.async|before the wait"):
        hand_over(f"{FENCE} bar.arrive 0, 64; {READ} {FENCE}", "bar.sync 0, 64;", seed)


@pytest.mark.parametrize("seed", range(3))
def test_one_warps_fence_does_not_cover_anothers_store(seed):
    body = STORE.replace("%t, 24", "%t, 64").replace("bar.warp.sync -1;", BARRIER)
    body = body.replace("elect.sync _|%p1, -1;", "setp.eq.u32 %p1, %t, 0;")
    tensor = zeros((10, 8), np.uint16)
    run(body, Tiled(tensor, (8, 8)), threads=64, seed=seed)
    assert tensor[2:].ravel().tolist() == list(range(64))
    with pytest.raises(SimulationError, match=r"offset 64 is read through the async proxy with no"):
        body = body.replace(FENCE, f"setp.lt.u32 %p2, %t, 32; @%p2 {FENCE}")
        run(body, Tiled(tensor, (8, 8)), threads=64, seed=seed)


CLUSTER_SYNC = "barrier.cluster.arrive.relaxed; barrier.cluster.wait;"
START = (
    f"mbarrier.init.shared.b64 [%smem+4096], 1; fence.mbarrier_init.release.cluster; {CLUSTER_SYNC}"
)
MULTICAST = f"""
  mad.lo.u32 %r2, %b, 128, %smem; shl.b32 %r3, %b, 3; mov.u16 %h0, 3;
  {LOAD.format(2)}.multicast::cluster [%r2], [%arg0, {{0, %r3}}], [%smem+4096], %h0;"""
PAIR = {"threads": 1, "blocks": 2, "cluster": 2, "shared": 4104}


@pytest.mark.parametrize("seed", range(3))
def test_each_cta_multicasts_half_of_a_tile(seed):
    tensor, images = numbered(16, 8), zeros((2, 16, 8), np.uint16)
    expect = "mbarrier.arrive.expect_tx.shared.b64 _, [%smem+4096], 256;"
    body = START + expect + MULTICAST + WAIT + dump(256)
    run(body, Tiled(tensor, (8, 8)), images, seed=seed, **PAIR)
    np.testing.assert_array_equal(images, [tensor, tensor])


ARRIVE_AT_PEER = """
  xor.b32 %r0, %b, 1; mapa.shared::cluster.u32 %r1, %smem, %r0;
  st.shared::cluster.u32 [%r1], %b;
  mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%r1+4096];"""


@pytest.mark.parametrize("seed", range(3))
def test_a_cta_must_outlive_its_peer_s_accesses(seed):
    out = zeros(2)
    read = "ld.shared.u32 %r0, [%smem]; mad.wide.u32 %d0, %b, 4, %arg0; st.global.u32 [%d0], %r0;"
    run(START + ARRIVE_AT_PEER + WAIT + read, out, seed=seed, **PAIR)
    assert out.tolist() == [1, 0]
    arrival = without(ARRIVE_AT_PEER, "st.shared::cluster.u32 [%r1], %b;")
    with pytest.raises(SimulationError, match=r"mbarrier.arrive.* which has exited"):
        run(START + arrival, seed=seed, **PAIR)


@pytest.mark.parametrize("seed", range(3))
def test_a_multicast_needs_a_living_target(seed):
    body = START + "setp.eq.u32 %p0, %b, 1; @%p0 ret;" + MULTICAST + WAIT
    with pytest.raises(SimulationError, match=r"which has exited|exits before the copy"):
        run(body, Tiled(numbered(16, 8), (8, 8)), seed=seed, **PAIR)
