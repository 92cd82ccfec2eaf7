"""What the simulator demands of tcgen05. Its layouts are tested under foreign/."""

import ml_dtypes
import numpy as np
import pytest
from support.kernels.ptx import Tiled, aligned, run, zeros

from gemmc.simulator import SimulationError

N = 32
BEFORE, AFTER = "tcgen05.fence::before_thread_sync;", "tcgen05.fence::after_thread_sync;"
WAIT_LOAD = "tcgen05.wait::ld.sync.aligned;"
MEET = "barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;"
# Where things lie in shared memory, after A.
B, SCALES, FULL, DONE, DRAINED, SLOT = 4096, 5120, 5632, 5640, 5648, 5664
# Bits of the descriptors.
VERSION, SWIZZLE_32 = 1 << 46, 6 << 61
F32_SUMS, BF16_FACTORS, UE8M0 = 1 << 4, 1 << 7 | 1 << 10, 1 << 23


def wait(mbarrier, parity):
    return f"""{{ again:
      mbarrier.try_wait.parity.shared.b64 %p0, [%smem+{mbarrier}], {parity}; @!%p0 bra again; }}"""


def matrix(register, offset, bits):
    return f"""add.u32 %r0, %smem, {offset}; bfe.u32 %r0, %r0, 4, 14;
      cvt.u64.u32 {register}, %r0; or.b64 {register}, {register}, {bits:#x};"""


def product(ctas, scaled, shape, layout):
    """Warp 4 computes a product twice in one accumulator, and warps 0 to 3 store it each time."""
    group, pair = f"cta_group::{ctas}", ctas == 2
    load = f"cp.async.bulk.tensor.2d{f'.{group}' * pair}.shared::cluster.global"
    load += ".mbarrier::complete_tx::bytes"
    commit = f"tcgen05.commit.{group}.mbarrier::arrive::one.shared::cluster"
    commit += f"{'.multicast::cluster' * pair}.b64 [%smem+{DONE}]{', 3' * pair};"
    kind, copy, scales = "f16", "", ""
    if scaled:
        kind, scales = "mxf8f6f4.block_scale", "[tmem+32], [tmem+32],"
        copy = f"tcgen05.cp.{group}.32x128b.warpx4 [tmem+32], %d3;"
    return f"""
      .reg .b32 tmem, rank, leader, round, c<{N}>; .reg .pred issuer;
      mov.u32 rank, %cluster_ctarank; mapa.shared::cluster.u32 leader, %smem, 0;
      setp.lt.u32 %p1, %t, 128; setp.eq.u32 issuer, %t, 128;
      @issuer mbarrier.init.shared.b64 [%smem+{FULL}], 1;
      @issuer mbarrier.init.shared.b64 [%smem+{DONE}], 1;
      @issuer mbarrier.init.shared.b64 [%smem+{DRAINED}], {128 * ctas};
      @!%p1 tcgen05.alloc.{group}.sync.aligned.shared::cta.b32 [%smem+{SLOT}], 64;
      {MEET} ld.shared.b32 tmem, [%smem+{SLOT}]; mov.u32 round, 0;
      @%p1 bra store; @!issuer bra end;

      mul.lo.u32 %r1, rank, 128; mul.lo.u32 %r2, rank, {N // ctas};
      {load} [%smem], [%arg0, {{0, %r1}}], [leader+{FULL}];
      {load} [%smem+{B}], [%arg1, {{0, %r2}}], [leader+{FULL}];
      {load} [%smem+{SCALES}], [%arg2, {{0, 0}}], [leader+{FULL}];
      setp.ne.u32 %p2, rank, 0; @%p2 bra end;
      mbarrier.arrive.expect_tx.shared.b64 _, [%smem+{FULL}], {(4096 + 512) * ctas + 32 * N};
      {matrix("%d1", 0, layout)} {matrix("%d2", B, layout)}
      {matrix("%d3", SCALES, VERSION | 8 << 32)}
      {wait(FULL, 0)}
    multiply:
      xor.b32 %r3, round, 1; {wait(DRAINED, "%r3")} {AFTER} // before the product
      {copy}
      tcgen05.mma.{group}.kind::{kind} [tmem], %d1, %d2, {shape:#x}, {scales} 0;
      {commit}
      add.u32 round, round, 1; setp.lt.u32 %p2, round, 2; @%p2 bra multiply;
      bra end;

    store:
      {wait(DONE, "round")} // for the product
      {AFTER} // before the load
      and.b32 %r4, %t, 96; mad.lo.u32 %r4, %r4, 0x10000, tmem;
      tcgen05.ld.sync.aligned.32x32b.x{N}.b32 {{{", ".join(f"c{i}" for i in range(N))}}}, [%r4];
      {WAIT_LOAD} {BEFORE} mbarrier.arrive.shared::cluster.b64 _, [leader+{DRAINED}];
      mad.lo.u32 %r5, rank, 128, %t; mad.wide.u32 %d4, %r5, {4 * N}, %arg3;
      {" ".join(f"st.global.b32 [%d4+{4 * i}], c{i};" for i in range(N))}
      add.u32 round, round, 1; setp.lt.u32 %p2, round, 2; @%p2 bra store;
    end:
      {MEET} // before freeing
      @!%p1 tcgen05.dealloc.{group}.sync.aligned.b32 tmem, 64;"""


def multiply(ctas=1, scaled=False, edit=("", ""), shape_flips=0, layout_flips=0):
    m, k, dtype = 128 * ctas, *((32, ml_dtypes.float8_e4m3fn) if scaled else (16, "bfloat16"))
    a, b = (np.random.default_rng(rows).integers(-4, 5, (rows, k)) for rows in (m, N))
    c = zeros((m, N), np.float32)
    shape = (UE8M0 if scaled else F32_SUMS | BF16_FACTORS) | N >> 3 << 17 | m >> 4 << 24
    layout = VERSION | SWIZZLE_32 | 16 << 32
    body = product(ctas, scaled, shape ^ shape_flips, layout ^ layout_flips)
    assert edit[0] in body
    run(
        body.replace(*edit),
        Tiled(aligned(a, dtype), (128, k), 32),
        Tiled(aligned(b, dtype), (N // ctas, k), 32),
        Tiled(aligned(np.full((2, 256), 128), np.uint8), (2, 256)),
        c,
        threads=160,
        blocks=2 * ctas,
        cluster=ctas,
        shared=8192,
        target="sm_100a",
    )
    np.testing.assert_array_equal(c, a @ b.T * (4 if scaled else 1))


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("ctas", [1, 2])
def test_a_kernel_that_follows_the_isa_needs_no_waiver(ctas, scaled):
    multiply(ctas, scaled)


@pytest.mark.parametrize("ctas", [1, 2])
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (BEFORE, "", "no tcgen05.fence::before_thread_sync between the tcgen05.ld"),
        (f"{AFTER} // before the product", "", "after_thread_sync between the tcgen05.ld"),
        (f"{AFTER} // before the load", "", "after_thread_sync between the tcgen05.mma"),
        (f"{WAIT_LOAD} {BEFORE}", f"{BEFORE} {WAIT_LOAD}", "no tcgen05.fence::before_thread_sync"),
        (WAIT_LOAD, "", "overwritten while the tcgen05.ld"),
        (wait(DRAINED, "%r3"), "", "overwritten while the tcgen05.ld|read while the tcgen05.mma"),
        (wait(DONE, "round"), "", "uninitialised tensor memory|read while the tcgen05.mma"),
        (wait(FULL, 0), "", "is read before the wait for the asynchronous copy"),
        ("tcgen05.commit", "// ", "deadlock"),
        (" 0;\n      tcgen05.commit", " 1; tcgen05.commit", "uninitialised tensor memory"),
        (f"{MEET} // before freeing", "", "is freed while|is not allocated|has exited"),
        ("@!%p1 tcgen05.dealloc", "// ", "exits with the tensor memory that line"),
        ("tmem, 64", "tmem, 32", "no allocation of 32 columns"),
        (f"ld.shared.b32 tmem, [%smem+{SLOT}]", "mov.b32 tmem, 0", "column 31 .* not allocated"),
        ("%r4, %t, 96", "%r4, %t, 32", "of which this warp reaches"),
        ("%r4, %t, 96", "%r4, %t, 112", "the lanes of a warp disagree"),
    ],
)
def test_a_broken_kernel_is_caught(ctas, old, new, message):
    with pytest.raises(SimulationError, match=message):
        multiply(ctas, edit=(old, new))


COPY = "tcgen05.cp.cta_group::1.32x128b.warpx4 [tmem+32], %d3;"
COMMIT = "tcgen05.commit"
LATE_COMMIT = f"tcgen05.commit.cta_group::1.mbarrier::arrive::one.b64 [%smem+{FULL}];"
REFILL = "st.shared.b32 [%smem], 0;"
RELINQUISH = "tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (COPY, "", "uninitialised tensor memory"),
        (COMMIT, COPY + COMMIT, "overwritten while the tcgen05.(cp|mma)"),
        (COPY, COPY.replace("+32", ""), "overwritten while the tcgen05.cp"),
        ("[tmem+32], [tmem+32]", "[tmem+32], [tmem+64]", "out of bounds"),
        (COMMIT, REFILL + COMMIT, "overwritten while the instruction at line"),
        ("bra multiply;", f"bra multiply; {LATE_COMMIT}", "exits before the commit at line"),
        ("@!%p1 tcgen05.alloc", f"{RELINQUISH} @!%p1 tcgen05.alloc", "follows tcgen05.relinquish"),
        ("@!issuer bra end;", "", "too many arrivals|is overwritten before the wait"),
    ],
)
def test_a_broken_kernel_with_scales_is_caught(old, new, message):
    with pytest.raises(SimulationError, match=message):
        multiply(scaled=True, edit=(old, new))


def test_a_commit_tracks_only_its_own_thread():
    body = f"""
      .reg .b32 tmem; setp.eq.u32 %p1, %t, 0; setp.eq.u32 %p2, %t, 1;
      @%p1 mbarrier.init.shared.b64 [%smem+{FULL}], 1;
      tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%smem+{SLOT}], 64;
      ld.shared.b32 tmem, [%smem+{SLOT}]; {matrix("%d3", 0, VERSION | 8 << 32)}
      @%p1 {COPY} @%p2 {LATE_COMMIT}"""
    with pytest.raises(SimulationError, match=r"thread 1: lane 0 of this warp has tcgen05"):
        run(body, shared=8192, target="sm_100a")


def test_a_pair_needs_both_of_its_ctas():
    body = "tcgen05.alloc.cta_group::2.sync.aligned.shared::cta.b32 [%smem], 32;"
    with pytest.raises(SimulationError, match="does not divide into pairs"):
        run(body, target="sm_100a")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape_flips": 1 << 6}, "bit 6 must be 0"),
        ({"shape_flips": 1 << 3}, "bit 3 must be 0"),
        ({"shape_flips": 1 << 2}, "it is sparse"),
        ({"shape_flips": 1 << 8}, "A has no type 3"),
        ({"shape_flips": 1 << 7}, "A is f16 and B is bf16"),
        ({"shape_flips": F32_SUMS}, "bf16 is summed in f32"),
        ({"shape_flips": 1 << 5}, "D has no type 3"),
        ({"shape_flips": 1 << 24}, "M is 64 or 128, found 144"),
        ({"shape_flips": N >> 3 << 17}, "N is a multiple of 8 up to 256, found 0"),
        ({"shape_flips": 1 << 22}, "up to 256, found 288"),
        ({"shape_flips": 1 << 17, "ctas": 2}, "N is a multiple of 16"),
        ({"shape_flips": UE8M0, "scaled": True}, "ue4m3 scales are for blocks of 16"),
        ({"shape_flips": 1 << 26, "scaled": True}, "bit 26 must be 0"),
        ({"shape_flips": 3 << 16, "scaled": True}, "N is a multiple of 16"),
        ({"shape_flips": 5 << 7 | 1 << 15, "scaled": True}, "e2m1 cannot be transposed"),
        ({"layout_flips": VERSION}, "bit 46 must be 1"),
        ({"layout_flips": 1 << 14}, "bit 14 must be 0"),
        ({"layout_flips": 1 << 61}, "there is no swizzle 7"),
    ],
)
def test_an_illegal_descriptor_is_refused(options, message):
    with pytest.raises(SimulationError, match=f"illegal .* descriptor .*{message}"):
        multiply(**options)
