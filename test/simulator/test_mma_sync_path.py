"""cp.async, ldmatrix, stmatrix and mma.sync, alone and in a pipelined product."""

import itertools
import time

import ml_dtypes
import numpy as np
import pytest
from support.kernels.ptx import aligned, assembled, kernel, run, without, zeros

from gemmc.simulator import SimulationError

PITCH = 80  # Bytes between rows of 32 elements in shared memory.
TILE_BYTES = 128 * PITCH


def product_kernel(size, type_):
    """D = A * B^T on square matrices: 128x128x32 tiles, four warps of 64x64, two stages."""

    def copy_stage():
        for operand, row in itertools.product(range(2), range(0, 128, 32)):
            to, source = operand * TILE_BYTES + row * PITCH, row * size * 2
            yield f"@%p0 cp.async.cg.shared.global [%r9+{to}], [%d{operand}+{source}], 16;"
        yield "cp.async.commit_group; add.u64 %d0, %d0, 64; add.u64 %d1, %d1, 64;"

    def multiply():
        for k in (0, 32):
            for i, (name, base) in itertools.product(range(4), [("a", "%r10"), ("b", "%r11")]):
                registers = ", ".join(f"{name}{4 * i + j}" for j in range(4))
                address = f"[{base}+{16 * i * PITCH + k}]"
                yield f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {{{registers}}}, {address};"
            for i, j in itertools.product(range(4), range(8)):
                c = ", ".join(f"c{32 * i + 4 * j + n}" for n in range(4))
                a = ", ".join(f"a{4 * i + n}" for n in range(4))
                b = f"b{j // 2 * 4 + j % 2}, b{j // 2 * 4 + j % 2 + 2}"
                opcode = f"mma.sync.aligned.m16n8k16.row.col.f32.{type_}.{type_}.f32"
                yield f"{opcode} {{{c}}}, {{{a}}}, {{{b}}}, {{{c}}};"

    def store():
        for i, j, half in itertools.product(range(4), range(8), range(2)):
            c, offset = 32 * i + 4 * j + 2 * half, ((16 * i + 8 * half) * size + 8 * j) * 4
            yield f"st.global.v2.f32 [%d2+{offset}], {{c{c}, c{c + 1}}};"

    lines = "\n".join
    return f"""
      .reg .b32 a<16>, b<16>, c<128>, m, n, lane, wm, wn, stage;
      div.u32 m, %b, {size // 128}; rem.u32 n, %b, {size // 128};
      shl.b32 m, m, 7; shl.b32 n, n, 7; and.b32 lane, %t, 31;
      and.b32 wm, %t, 64; and.b32 wn, %t, 32; shl.b32 wn, wn, 1;
      shr.u32 %r0, %t, 2; and.b32 %r1, %t, 3;
      add.u32 %r2, m, %r0; mad.wide.u32 %d0, %r2, {2 * size}, %arg0; mad.wide.u32 %d0, %r1, 16, %d0;
      add.u32 %r2, n, %r0; mad.wide.u32 %d1, %r2, {2 * size}, %arg1; mad.wide.u32 %d1, %r1, 16, %d1;
      mad.lo.u32 %r3, %r0, {PITCH}, %smem; mad.lo.u32 %r3, %r1, 16, %r3;
      and.b32 %r4, lane, 15; and.b32 %r5, lane, 16; mad.lo.u32 %r4, %r4, {PITCH}, %r5;
      add.u32 %r4, %r4, %smem;
      {lines(f"mov.b32 c{i}, 0;" for i in range(128))}
      mov.u32 %r9, %r3; mov.pred %p0, -1; mov.u32 %r8, {size // 32}; mov.u32 stage, 0;
      {lines(copy_stage())}
    LOOP:
      cp.async.wait_group 0;
      bar.sync 0;
      mad.lo.u32 %r10, wm, {PITCH}, %r4; add.u32 %r10, %r10, stage;
      mad.lo.u32 %r11, wn, {PITCH}, %r4; add.u32 %r11, %r11, stage;
      add.u32 %r11, %r11, {TILE_BYTES};
      xor.b32 stage, stage, {2 * TILE_BYTES}; add.u32 %r9, %r3, stage;
      sub.u32 %r8, %r8, 1; setp.ne.u32 %p0, %r8, 0;
      {lines(copy_stage())}
      {lines(multiply())}
      @%p0 bra LOOP;
      shr.u32 %r0, lane, 2; add.u32 m, m, wm; add.u32 m, m, %r0;
      add.u32 n, n, wn; mad.lo.u32 n, %r1, 2, n; mad.lo.u32 m, m, {size}, n;
      mad.wide.u32 %d2, m, 4, %arg2;
      {lines(store())}"""


def multiply(body, size, dtype=ml_dtypes.bfloat16, seed=0):
    a, b = np.random.default_rng(0).integers(-4, 5, (2, size, size))
    d = zeros((size, size), np.float32)
    launch = {"threads": 128, "blocks": (size // 128) ** 2, "shared": 4 * TILE_BYTES}
    run(body, aligned(a, dtype), aligned(b, dtype), d, seed=seed, **launch)
    np.testing.assert_array_equal(d, a @ b.T)


def test_f16_product():
    multiply(product_kernel(128, "f16"), 128, np.float16)


def test_a_256_cubed_product_takes_under_three_seconds():
    body = product_kernel(256, "bf16")
    assembled(kernel(body, [None] * 3))
    start = time.process_time()
    multiply(body, 256)
    assert time.process_time() - start < 3


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "part", ["cp.async.wait_group 0;", "bar.sync 0;", "cp.async.commit_group;"]
)
def test_dropped_synchronisation_is_caught(part, seed):
    with pytest.raises(SimulationError, match=r"before the wait for the asynchronous|uninitial"):
        multiply(without(product_kernel(128, "bf16"), part), 128, seed=seed)


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("transpose", ["", ".trans"])
def test_ldmatrix_and_stmatrix(count, transpose):
    matrices = aligned(np.arange(256).reshape(4, 8, 8), np.uint16)
    fragments, copied = zeros((32, 4, 2), np.uint16), zeros((4, 8, 8), np.uint16)
    registers = "{" + ", ".join(f"%r{i}" for i in range(count)) + "}"
    form = f"sync.aligned.m8n8.x{count}{transpose}.shared.b16"
    body = f"""
      mad.lo.u32 %r8, %t, 16, %smem; mul.wide.u32 %d0, %t, 16; add.u64 %d1, %arg0, %d0;
      cp.async.ca.shared.global [%r8], [%d1], 16; cp.async.wait_all; bar.warp.sync -1;
      ldmatrix.{form} {registers}, [%r8];
      add.u64 %d1, %arg1, %d0; st.global.v4.b32 [%d1], {{%r0, %r1, %r2, %r3}};
      stmatrix.{form} [%r8+512], {registers}; bar.warp.sync -1;
      ld.shared.v4.b32 {{%r0, %r1, %r2, %r3}}, [%r8+512]; setp.lt.u32 %p0, %t, {8 * count};
      add.u64 %d1, %arg2, %d0; @%p0 st.global.v4.b32 [%d1], {{%r0, %r1, %r2, %r3}};"""
    run(body, matrices, fragments, copied)
    for i in range(count):
        expected = matrices[i].T if transpose else matrices[i]
        np.testing.assert_array_equal(fragments[:, i], expected.reshape(32, 2))
    np.testing.assert_array_equal(copied[:count], matrices[:count])


def test_uninitialised_rows_of_a_spoil_only_their_rows_of_the_result():
    body = """
      mad.lo.u32 %r0, %t, 4, %smem; ld.shared.u32 %r1, [%r0]; mov.b32 %r2, 0x3C003C00;
      mov.b32 %r3, 0;
      mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32
        {%r4, %r5, %r6, %r7}, {%r2, %r1, %r2, %r1}, {%r2, %r2}, {%r3, %r3, %r3, %r3};
      st.global.f32 [%arg0], """
    out = zeros(1, np.float32)
    run(body + "%r5;", out)
    assert out[0] == 16
    with pytest.raises(SimulationError, match="uninitialised shared memory"):
        run(body + "%r6;", out)


def test_a_source_size_limits_the_read_and_fills_with_zeros():
    source, out = aligned(np.arange(1, 12), np.uint8), zeros((3, 8), np.uint8)
    body = """
      mad.lo.s32 %r0, %t, -8, 11; max.s32 %r0, %r0, 0; min.s32 %r0, %r0, 8;
      mad.lo.u32 %r1, %t, 8, %smem; mad.wide.u32 %d0, %t, 8, %arg0;
      cp.async.ca.shared.global [%r1], [%d0], 8, %r0; cp.async.wait_all;
      ld.shared.b64 %d1, [%r1]; mad.wide.u32 %d0, %t, 8, %arg1; st.global.b64 [%d0], %d1;"""
    run(body, source, out, threads=3)
    assert out.ravel().tolist() == [*range(1, 12), *[0] * 13]


TWO_GROUPS = """
  cp.async.ca.shared.global [%smem], [%arg0], 4; cp.async.commit_group;
  cp.async.ca.shared.global [%smem+4], [%arg0+4], 4; cp.async.commit_group;
  cp.async.wait_group 1;
"""


def test_a_wait_completes_the_older_group():
    data = aligned([5, 6, 0], np.uint32)
    run(TWO_GROUPS + "ld.shared.u32 %r0, [%smem]; st.global.u32 [%arg0+8], %r0;", data, threads=1)
    assert data[2] == 5


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        ("ld.shared.u32 %r0, [%smem+4];", "offset 4 is read before the wait .* at line 13"),
        ("st.shared.u32 [%smem+4], 0;", "offset 4 is overwritten before the wait"),
        ("st.global.u32 [%arg0+4], 1; cp.async.wait_all;", "line 13 .* source is overwritten"),
    ],
)
def test_the_newer_group_is_still_in_flight(misuse, message):
    with pytest.raises(SimulationError, match=message):
        run(TWO_GROUPS + misuse, zeros(2), threads=1)
