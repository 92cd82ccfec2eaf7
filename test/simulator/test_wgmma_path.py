"""wgmma under every canonical layout, and in a warp-specialised product."""

import time

import ml_dtypes
import numpy as np
import pytest
from support.kernels.ptx import Tiled, aligned, assembled, kernel, run, without, zeros

from gemmc.simulator import SimulationError

bf16 = ml_dtypes.bfloat16


def descriptor_bits(leading, stride, swizzle):
    return leading >> 4 << 16 | stride >> 4 << 32 | {0: 0, 128: 1, 64: 2, 32: 3}[swizzle] << 62


def accumulators(n):
    return "{" + ", ".join(f"c{i}" for i in range(n // 2)) + "}"


def store_accumulators(n, pitch):
    """Stores the 64 x n result at %arg2, whose rows have `pitch` elements."""
    stores = (
        f"st.global.v2.f32 [%d0+{(i % 4 * 4 * pitch + i // 4 * 8) * 4}], {{c{i}, c{i + 1}}};"
        for i in range(0, n // 2, 2)
    )
    return f"""
      bfe.u32 %r0, %t, 5, 2; bfe.u32 %r1, %t, 2, 3; mad.lo.u32 %r0, %r0, 16, %r1;
      and.b32 %r1, %t, 3; mad.wide.u32 %d0, %r0, {4 * pitch}, %arg2; mad.wide.u32 %d0, %r1, 8, %d0;
      {" ".join(stores)}"""


def canonical_layout(rows, mn_major, swizzle, leading, stride):
    """Byte offsets of a rows x 16 matrix, from the ISA's table of layouts in CuTe's notation."""
    t, w, lbo, sbo = 8, max(swizzle // 16, 1), leading // 2, stride // 2
    if mn_major and swizzle:
        shapes, strides = ((t, w, 99), (8, 2)), ((1, t, lbo), (w * t, sbo))
    elif mn_major:
        shapes, strides = ((t, 1, 99), (8, 2)), ((1, t, sbo), (t, lbo))
    else:
        shapes, strides = ((8, 99), (t, 2)), ((w * t, sbo), (1, t if swizzle else lbo))
    row, k = (
        np.dot(stride, np.unravel_index(np.arange(extent), shape, order="F"))
        for extent, shape, stride in zip((rows, 16), shapes, strides, strict=True)
    )
    offsets = 2 * (row[:, None] + k)
    return offsets ^ (offsets >> 7) % w << 4


FENCE = "fence.proxy.async;"


def single_wgmma(n, mn_major, swizzle, edit=lambda body: body):
    """One warpgroup fills shared memory with cp.async, and another multiplies."""
    leading, stride = (2048, 1024) if mn_major and swizzle else (128, 1024)
    a, b = (np.random.default_rng(rows).integers(-4, 5, (rows, 16)) for rows in (64, n))
    images = zeros((2, 12288), np.float16)
    for image, matrix in zip(images, (a, b), strict=True):
        image[canonical_layout(len(matrix), mn_major, swizzle, leading, stride) // 2] = matrix
    body = f"""
      .reg .b32 c<{n // 2}>;
      setp.eq.u32 %p0, %t, 0; @%p0 mbarrier.init.shared.b64 [%smem+49152], 128; bar.sync 0;
      setp.ge.u32 %p0, %t, 128; @%p0 bra WAIT;
      shl.b32 %r0, %t, 4;
    COPY:
      add.u32 %r1, %smem, %r0; mad.wide.u32 %d0, %r0, 1, %arg0;
      cp.async.cg.shared.global [%r1], [%d0], 16;
      add.u32 %r0, %r0, 2048; setp.lt.u32 %p0, %r0, 49152; @%p0 bra COPY;
      cp.async.mbarrier.arrive.noinc.shared.b64 [%smem+49152];
      ret;
    WAIT:
      mbarrier.try_wait.parity.shared.b64 %p0, [%smem+49152], 0; @!%p0 bra WAIT;
      {FENCE}
      shr.u32 %r0, %smem, 4; cvt.u64.u32 %d1, %r0;
      or.b64 %d1, %d1, {descriptor_bits(leading, stride, swizzle)}U; add.u64 %d2, %d1, 1536;
      wgmma.fence.sync.aligned;
      wgmma.mma_async.sync.aligned.m64n{n}k16.f32.f16.f16
        {accumulators(n)}, %d1, %d2, 0, 1, -1, {mn_major:d}, {mn_major:d};
      wgmma.commit_group.sync.aligned;
      wgmma.wait_group.sync.aligned 0;
      {store_accumulators(n, n)}"""
    d = zeros((64, n), np.float32)
    run(edit(body), images, images, d, threads=256, shared=49160)
    np.testing.assert_array_equal(d, -a @ b.T)


@pytest.mark.parametrize("swizzle", [0, 32, 64, 128])
@pytest.mark.parametrize("mn_major", [False, True])
def test_canonical_layouts(mn_major, swizzle):
    single_wgmma(136, mn_major, swizzle)


COMMIT = "wgmma.commit_group.sync.aligned;"
FIRST_WARP = "setp.lt.u32 %p0, %t, 160; @%p0 bra ALONE;"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (FENCE, "", "no fence.proxy.async"),
        ("@!%p0 bra WAIT;", "@!%p0 bra WAIT; add.u32 %smem, %smem, 49152;", "out of bounds"),
        ("wgmma.fence.sync.aligned;", "", "no wgmma.fence"),
        (COMMIT, "", "accumulator is used before the wait for the wgmma at line 28"),
        (COMMIT, f"{FIRST_WARP} {COMMIT} bra ON;\n ALONE: {COMMIT} ON:", "warpgroup has diverged"),
        ("aligned 0;", "aligned 1;", "accumulator is used before the wait"),
        (COMMIT, COMMIT + "mov.b32 c0, 0;", "accumulator is used before the wait"),
        (COMMIT, COMMIT + "mov.b32 %r0, c0; neg.f32 %r0, %r0;", "neg.f32.*accumulator is used"),
        (COMMIT, COMMIT + "st.shared.u32 [%smem+24576], 0;", "overwritten while .* line 28"),
        ("%r0, 49152;", "%r0, 24576;", "uninitialised shared memory, read at line 28"),
    ],
)
def test_broken_wgmma(old, new, message):
    with pytest.raises(SimulationError, match=message):
        single_wgmma(8, False, 128, lambda body: body.replace(old, new))


def wait_for(address, parity):
    test = f"mbarrier.try_wait.parity.shared.b64 p, {address}, {parity};"
    return f"{{ .reg .pred p; AGAIN: {test} @!p bra AGAIN; }}"


WAIT_FOR_FULL, WAIT_FOR_EMPTY = wait_for("[full]", "phase"), wait_for("[full+16]", "%r0")
WAIT_FOR_WGMMA = "wgmma.wait_group.sync.aligned 0;"
LOAD = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
STAGE = """
  and.b32 %r0, step, 1; bfe.u32 phase, step, 1, 1;
  mad.lo.u32 tile, %r0, 24576, %smem; mad.lo.u32 full, %r0, 8, bars;"""
NEXT = "add.u32 step, step, 1; setp.lt.u32 %p0, step, 4;"
WGMMA = f"""
  wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16
    {accumulators(128)}, %d1, %d2, %p1, 1, 1, 0, 1;
  add.u64 %d1, %d1, 2; add.u64 %d2, %d2, 128; mov.pred %p1, -1;"""
# D = A * B at 256x256x256, in 64x128x64 tiles with two stages. A is K-major and B is N-major.
PRODUCT = f"""
  .reg .b32 c<64>, m, n, step, phase, tile, full, bars;
  shr.u32 m, %b, 1; shl.b32 m, m, 6; and.b32 n, %b, 1; shl.b32 n, n, 7;
  add.u32 bars, %smem, 49152; mov.u32 step, 0;
  setp.lt.u32 %p0, %t, 4; mad.lo.u32 %r0, %t, 8, bars; @%p0 mbarrier.init.shared.b64 [%r0], 1;
  bar.sync 0; setp.eq.u32 %p2, %t, 0; mov.pred %p1, 0;
  setp.lt.u32 %p0, %t, 128; @%p0 bra CONSUME;
  elect.sync _|%p0, -1; @!%p0 ret;
PRODUCE:
  {STAGE}
  xor.b32 %r0, phase, 1; {WAIT_FOR_EMPTY}
  mbarrier.arrive.expect_tx.shared.b64 _, [full], 24576;
  shl.b32 %r1, step, 6; add.u32 %r2, n, 64;
  {LOAD} [tile], [%arg0, {{%r1, m}}], [full];
  {LOAD} [tile+8192], [%arg1, {{n, %r1}}], [full];
  {LOAD} [tile+16384], [%arg1, {{%r2, %r1}}], [full];
  {NEXT} @%p0 bra PRODUCE;
  ret;
CONSUME:
  {STAGE}
  {WAIT_FOR_FULL}
  shr.u32 %r0, tile, 4; cvt.u64.u32 %d0, %r0;
  add.u64 %d1, %d0, {descriptor_bits(0, 1024, 128)};
  add.u64 %d2, %d0, {descriptor_bits(8192, 1024, 128) + 512};
  wgmma.fence.sync.aligned; {4 * WGMMA} {COMMIT}
  {WAIT_FOR_WGMMA}
  @%p2 mbarrier.arrive.shared.b64 _, [full+16];
  {NEXT} @%p0 bra CONSUME;
  wgmma.wait_group.sync.aligned 0x0;
  mad.lo.u32 m, m, 256, n; mad.wide.u32 %arg2, m, 4, %arg2;
  {store_accumulators(128, 256)}"""


def multiply(body, seed=0):
    a, b = np.random.default_rng(0).integers(-4, 5, (2, 256, 256))
    d = zeros((256, 256), np.float32)
    maps = [Tiled(aligned(x, bf16), (64, 64), 128) for x in (a, b)]
    run(body, *maps, d, threads=160, blocks=8, shared=49184, seed=seed)
    np.testing.assert_array_equal(d, a @ b)


@pytest.mark.parametrize("seed", range(2))
def test_a_256_cubed_product_takes_under_three_seconds(seed):
    assembled(kernel(PRODUCT, [Tiled(None, ())] * 2 + [None]))
    start = time.process_time()
    multiply(PRODUCT, seed)
    assert time.process_time() - start < 3


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("part", "message"),
    [
        (WAIT_FOR_FULL, "before the wait|uninitialised|overwritten while"),
        (WAIT_FOR_EMPTY, "too many arrivals"),
        (WAIT_FOR_WGMMA, "overwritten while|deadlock"),
    ],
    ids=["full", "empty", "wgmma"],
)
def test_a_dropped_wait_is_caught(part, message, seed):
    with pytest.raises(SimulationError, match=message):
        multiply(without(PRODUCT, part), seed)


@pytest.mark.parametrize("seed", range(3))
def test_a_release_just_before_its_wait_is_caught(seed):
    release = "mbarrier.arrive.shared.b64 _, [full+16];"
    body = without(PRODUCT, f"@%p2 {release}").replace("[%r0], 1;", "[%r0], %r1;")
    # Each of the four warps releases a stage for itself.
    body = "setp.lt.u32 %p0, %t, 2; selp.u32 %r1, 1, 4, %p0;" + body
    release = f"elect.sync _|%p2, -1; @%p2 {release}"
    multiply(body.replace(WAIT_FOR_WGMMA, WAIT_FOR_WGMMA + release), seed)
    with pytest.raises(SimulationError, match="overwritten while"):
        multiply(body.replace(WAIT_FOR_WGMMA, release + WAIT_FOR_WGMMA), seed)
