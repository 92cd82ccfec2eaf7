"""Divergence, calls, exchanges within a warp, named barriers and deadlocks."""

import numpy as np
import pytest
from support.kernels.ptx import evaluate, run, without, zeros

from gemmc.simulator import SimulationError

LANES = np.arange(32, dtype=np.uint32)


def test_lanes_leave_a_loop_at_different_times():
    code = """
      mov.u32 out, 0;
    LOOP:
      setp.eq.u32 %p0, x, 0; @%p0 bra DONE;
      add.u32 out, out, x; sub.u32 x, x, 1; bra LOOP;
    DONE:"""
    assert (evaluate(code, np.uint32, LANES) == LANES.cumsum()).all()


def test_a_shuffle_waits_for_lanes_in_a_block_laid_out_after_it():
    code = """
      setp.lt.u32 %p0, x, 5; @%p0 bra COLD;
    JOIN:
      shfl.sync.bfly.b32 out, x, 31, 31, -1; bra END;
    COLD:
      add.u32 x, x, 100; bra JOIN;
    END:"""
    assert (evaluate(code, np.uint32, LANES) == (LANES + 100 * (LANES < 5))[::-1]).all()


def test_scopes_may_repeat_labels_and_registers():
    scope = "{ .reg .pred p; setp.lt.u32 p, x, 9; @p bra SKIP; add.u32 x, x, 1; SKIP: }\n"
    found = evaluate(2 * scope + "mov.u32 out, x;", np.uint32, LANES)
    assert (found == LANES + 2 * (LANES >= 9)).all()


def test_indexed_branch():
    code = """
      and.b32 %r0, x, 1;
    TABLE: .branchtargets EVEN, ODD;
      brx.idx %r0, TABLE;
    EVEN: mov.u32 out, 7; bra END;
    ODD: mov.u32 out, 9;
    END:"""
    assert (evaluate(code, np.uint32, LANES) == 7 + LANES % 2 * 2).all()


def test_a_function_with_a_table_and_an_early_return():
    header = """
    .const .align 4 .b8 table[8] = {5, 0, 0, 0, 6};
    .func (.param .b32 result) look_up(.param .b32 index) {
      .reg .pred p; .reg .b32 i; .reg .b64 at;
      ld.param.b32 i, [index]; st.param.b32 [result], i;
      setp.ge.u32 p, i, 2; @p ret;
      mov.u64 at, table; mad.wide.u32 at, i, 4, at;
      ld.const.b32 i, [at]; st.param.b32 [result], i;
      ret;
    }"""
    code = """{
      .param .b32 a; .param .b32 b;
      st.param.b32 [a], x; call.uni (b), look_up, (a); ld.param.b32 out, [b];
    }"""
    assert evaluate(code, np.uint32, LANES[:4], header=header).tolist() == [5, 6, 2, 3]


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("shfl.sync.idx.b32 out, x, 3, 0x181F, -1;", LANES // 8 * 8 + 3),
        ("shfl.sync.up.b32 out, x, 2, 0, -1;", np.where(LANES < 2, LANES, LANES - 2)),
        ("shfl.sync.down.b32 %r0|%p0, x, 2, 31, -1; selp.u32 out, 1, 0, %p0;", LANES < 30),
        ("setp.lt.u32 %p0, x, 4; vote.sync.ballot.b32 out, %p0, -1;", 15),
        ("setp.lt.u32 %p0, x, 4; vote.sync.all.pred %p0, %p0, -1; selp.u32 out, 1, 0, %p0;", 0),
        ("elect.sync _|%p0, -1; selp.u32 out, 1, 0, %p0;", LANES == 0),
        ("redux.sync.add.u32 out, x, -1;", 496),
        ("setp.lt.u32 %p0, x, 4; bar.red.popc.u32 out, 0, %p0;", 4),
    ],
)
def test_exchange(code, expected):
    assert (evaluate(code, np.uint32, LANES) == expected).all()


def test_a_spinning_lane_does_not_starve_its_warp():
    code = """
      st.shared.u32 [%smem], 0; bar.warp.sync -1;
      setp.ne.u32 %p0, x, 0; @%p0 bra SET;
    SPIN:
      ld.volatile.shared.u32 out, [%smem]; setp.eq.u32 %p1, out, 0; @%p1 bra SPIN;
      bra END;
    SET:
      st.volatile.shared.u32 [%smem], 7;
    END:"""
    assert evaluate(code, np.uint32, LANES)[0] == 7


EXCHANGE = """
  mad.lo.u32 %r0, %t, 4, %smem; st.shared.u32 [%r0], %t;
  mov.u32 %r1, 3; bar.sync %r1, 64;
  xor.b32 %r0, %r0, 128; ld.shared.u32 %r2, [%r0];
  mad.wide.u32 %d0, %t, 4, %arg0; st.global.u32 [%d0], %r2;"""


@pytest.mark.parametrize("seed", range(3))
def test_warps_need_a_barrier_to_exchange(seed):
    out = zeros(64)
    run(EXCHANGE, out, threads=64, seed=seed)
    assert (out == np.arange(64) ^ 32).all()
    with pytest.raises(SimulationError, match="uninitialised shared memory"):
        run(without(EXCHANGE, "bar.sync %r1, 64;"), out, threads=64, seed=seed)


def test_arriving_does_not_wait_and_exited_warps_do_not_count():
    body = """
      setp.ge.u32 %p0, %t, 32; @%p0 bra WAIT;
      st.shared.u32 [%smem], 5; bar.arrive 1, 64; ret;
    WAIT:
      bar.sync 1, 64; bar.sync 0; ld.shared.u32 %r0, [%smem]; st.global.u32 [%arg0], %r0;"""
    out = zeros(1)
    run(body, out, threads=64)
    assert out[0] == 5


def test_a_deadlock_says_what_each_warp_waits_for():
    body = """
      setp.eq.u32 %p0, %t, 0; @%p0 mbarrier.init.shared.b64 [%smem+8], 2; bar.sync 0;
      setp.ge.u32 %p1, %t, 32; @%p1 bra OTHER;
      @%p0 mbarrier.arrive.shared.b64 _, [%smem+8];
    SPIN:
      mbarrier.try_wait.parity.shared.b64 %p2, [%smem+8], 0; @!%p2 bra SPIN;
    OTHER:
      bar.sync 1, 64;"""
    with pytest.raises(SimulationError, match="deadlock") as caught:
        run(body, threads=64)
    _, first, second = str(caught.value).splitlines()
    assert "warp 0 at PTX line 16 `mbarrier.try_wait" in first
    assert "offset 8, in phase 0 with 1 of 2 arrivals" in first
    assert "warp 1 at PTX line 18" in second
    assert "barrier 1, which 32 of 64 threads have reached" in second


def test_a_failed_test_of_an_mbarrier_is_no_deadlock():
    code = """
      mbarrier.init.shared.b64 [%smem], 2; mbarrier.arrive.shared.b64 %d0, [%smem];
      mbarrier.test_wait.shared.b64 %p0, [%smem], %d0; selp.u32 %r0, 1, 0, %p0;
      mbarrier.arrive.shared.b64 _, [%smem];
      mbarrier.test_wait.shared.b64 %p0, [%smem], %d0; selp.u32 out, 2, 0, %p0;
      add.u32 out, out, %r0; mbarrier.inval.shared.b64 [%smem]; st.shared.u32 [%smem], 0;"""
    assert evaluate(code, np.uint32, LANES[:1])[0] == 2


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("setp.eq.u32 %p0, %t, 9; @%p0 trap;", "thread 9: the kernel trapped"),
        ("setp.eq.u32 %p0, %t, 9; @%p0 bar.sync 0;", "only some lanes execute"),
        ("bar.sync %t, 32;", "lanes of a warp disagree"),
        ("mbarrier.arrive.shared.b64 _, [%smem];", "no initialised mbarrier at offset 0"),
        ("mbarrier.init.shared.b64 [%smem], 1; st.shared.u32 [%smem], 0;", "holds an mbarrier"),
        ("barrier.cluster.wait;", "no arrival before it"),
    ],
)
def test_misuse(body, message):
    with pytest.raises(SimulationError, match=message):
        run(body)


def test_an_endless_loop_is_an_error(monkeypatch):
    monkeypatch.setattr("gemmc.simulator.executor._BRANCHES_BEFORE_GIVING_UP", 5000)
    with pytest.raises(SimulationError, match="`bra FOREVER`, CTA 0, thread 0: endless loop"):
        run("FOREVER: bra FOREVER;")
