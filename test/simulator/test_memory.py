"""Loads, stores and atomics, their bounds, and the tracking of uninitialised shared memory."""

import numpy as np
import pytest
from support.kernels.ptx import Scratch, aligned, evaluate, run, zeros

from gemmc.simulator import SimulationError

LANES = np.arange(32, dtype=np.uint32)


def test_vectors_and_sign_extension():
    source, out = aligned([-1, 2, -3, 4], np.int8), zeros(4, np.int32)
    body = """
      ld.global.nc.v4.s8 {%r0, %r1, %r2, %r3}, [%arg0];
      st.global.v4.b32 [%arg1], {%r3, %r2, 7, %r0};"""
    run(body, source, out)
    assert out.tolist() == [4, -3, 7, -1]


def test_a_generic_access_goes_to_each_lane_s_own_space():
    code = """
      .local .align 4 .b8 depot[4];
      st.local.u32 [depot], x; st.shared.u32 [%smem+4], 99;
      mov.u64 %d0, depot; cvta.local.u64 %d0, %d0;
      cvta.shared.u64 %d1, dynamic+4;
      setp.eq.u32 %p0, %t, 1; selp.b64 %d0, %d1, %d0, %p0;
      setp.eq.u32 %p0, %t, 2; selp.b64 %d0, %arg2, %d0, %p0;
      ld.u32 out, [%d0];"""
    assert evaluate(code, np.uint32, LANES[:4], LANES[:4] + 50).tolist() == [0, 99, 52, 3]


def test_addresses_have_64_bits():
    huge = np.zeros(2**32 + 64, np.uint8)
    run("add.u64 %d0, %arg0, 0x100000000; st.global.u8 [%d0+5], 9;", huge, threads=1)
    assert (huge[2**32 + 5], huge[5]) == (9, 0)


def test_atomics_serialise_across_lanes_and_ctas():
    counter, total, tickets = zeros(1), zeros(1, np.float32), zeros(128)
    body = """
      atom.global.add.u32 %r0, [%arg0], 1; red.relaxed.gpu.global.add.f32 [%arg1], 0f3F000000;
      mad.wide.u32 %d0, %r0, 4, %arg2; atom.cas.b32 %r0, [%d0], 0, 3;"""
    run(body, counter, total, tickets, threads=64, blocks=2)
    assert (counter[0], total[0], set(tickets)) == (128, 64, {3})


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("ld.global.u32 %r1, [%d0+4];", "thread 31: out of bounds: 4 bytes at offset 128 of a"),
        ("st.global.u32 [%d0+-4], 0;", "thread 0: out of bounds: 4 bytes at offset -4"),
        ("ld.global.u32 %r1, [%d0+2];", "thread 0: misaligned"),
        ("ld.global.v2.u32 {%r1, %r2}, [%d0];", "thread 1: misaligned"),
        ("mov.u64 %d0, 0; ld.u32 %r1, [%d0];", "in no buffer"),
        ("setp.gt.u32 %p0, %t, 7; @%p0 st.shared.u32 [%r0+8], 0;", "thread 30: out of bounds"),
        ("ld.shared.u32 %r1, [%r0+-4];", "thread 0: out of bounds: 4 bytes at offset -4 of 128"),
        ("st.shared.u16 [%r0+1], 0;", "misaligned access: shared"),
        (".local .b32 one; mov.u64 %d0, one; st.local.u32 [%d0+4], 0;", "of local memory"),
    ],
)
def test_bad_access(body, message):
    addresses = "mad.wide.u32 %d0, %t, 4, %arg0; mad.lo.u32 %r0, %t, 4, %smem;\n"
    with pytest.raises(SimulationError, match=rf"PTX line 12 `.*`, CTA 0, .*{message}"):
        run(addresses + body, zeros(32), shared=128)


def test_a_read_only_buffer_refuses_stores():
    frozen = zeros(1)
    frozen.flags.writeable = False
    with pytest.raises(SimulationError, match="read-only"):
        run("st.global.u32 [%arg0], 1;", frozen)


# Lanes 0 to 15 get a defined low half. Everything else in %r1 is uninitialised.
HALF_WRITTEN = """
  mad.lo.u32 %r0, %t, 4, %smem; setp.lt.u32 %p0, %t, 16; @%p0 st.shared.u16 [%r0], 1;
  ld.shared.u32 %r1, [%r0];
"""


# A branch that only chooses %r2, with one arm out of line.
CHOICE = """
  bra START; COLD: add.u32 %r2, %r1, 0; bra DONE;
  START: cvt.u16.u32 %h0, %r1; setp.ne.u16 %p1, %h0, 1; @%p1 bra COLD; mov.u32 %r2, %r1; DONE:"""


@pytest.mark.parametrize(
    "use",
    [
        "add.u32 %r2, %r1, 1;",
        "mov.u32 %r1, 0; st.global.u32 [%arg0], %r1;",
        "@%p0 st.global.u16 [%arg0], %r1;",
        "mov.b32 {%h0, _}, %r1; selp.b16 %h0, %h0, 0, %p0; st.global.u16 [%arg0], %h0;",
        "prmt.b32 %r1, %r1, 0, 0x1010; @%p0 st.global.u32 [%arg0], %r1;",
        "shfl.sync.idx.b32 %r1, %r1, 0, 31, -1; st.global.u16 [%arg0], %r1;",
        "shfl.sync.idx.b32 %r1, 1, %r1, 31, -1; @%p0 st.global.u16 [%arg0], %r1;",
        CHOICE + "@%p0 st.global.u16 [%arg0], %r2;",
        ".local .b8 table[4]; mov.u64 %d0, table; and.b32 %r2, %r1, 3; cvt.u64.u32 %d1, %r2;"
        "add.u64 %d0, %d0, %d1; st.local.u8 [%d0], %t; ld.local.u8 %r2, [%d0];",
    ],
)
def test_uninitialised_data_that_reaches_no_result_is_legal(use):
    out = zeros(1)
    run(HALF_WRITTEN + use, out)
    assert out[0] in (0, 1, 0x10001)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        ("st.global.u16 [%arg0], %r1;", "thread 16: .* reaches global memory"),
        ("mul.f32 %r2, %r1, 0f00000000; st.global.u32 [%arg0], %r2;", "reaches global memory"),
        (
            "st.shared.u32 [%r0+512], %r1; ld.shared.u32 %r2, [%r0+512]; st.u32 [%arg0], %r2;",
            "reaches global memory",
        ),
        ("shfl.sync.idx.b32 %r1, 1, %r1, 31, -1; st.u32 [%arg0], %r1;", "reaches global memory"),
        ("setp.eq.u32 %p1, %r1, 0; @%p1 ret;", "decides an address or a branch"),
        (CHOICE + "st.global.u16 [%arg0], %r2;", "reaches global memory"),
        (CHOICE.replace("COLD:", "COLD: st.global.u32 [%arg0], 1;"), "decides an address or a"),
        (CHOICE.replace("bra DONE;", "ret;"), "decides an address or a branch"),
        ("ld.shared.u32 %r2, [%r1];", "decides an address or a branch"),
        ("red.global.add.u32 [%arg0], %r1;", "reaches an atomic"),
    ],
)
def test_uninitialised_data_that_reaches_a_result(use, message):
    with pytest.raises(SimulationError, match=message) as caught:
        run(HALF_WRITTEN + use, zeros(1))
    assert "uninitialised shared memory, read at line 13" in str(caught.value)


def test_data_stays_uninitialised_on_its_way_through_a_scratch_buffer():
    through = """
      mad.wide.u32 %d0, %t, 2, %arg1; st.global.u16 [%d0], %r1; ld.global.u16 %h0, [%d0];"""
    out, scratch = zeros(1), zeros(16).view(Scratch)
    run(HALF_WRITTEN + through + "@%p0 st.global.u16 [%arg0], %h0;", out, scratch)
    assert out[0] == 1
    with pytest.raises(SimulationError, match=r"thread 16: .* reaches global memory"):
        run(HALF_WRITTEN + through + "st.global.u16 [%arg0], %h0;", out, scratch)
