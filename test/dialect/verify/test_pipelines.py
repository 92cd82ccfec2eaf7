"""Real kernels keep to the protocol of their pipelines, and no longer do once they are damaged."""

from contextlib import contextmanager
from functools import cache

import pytest
from mlir import ir
from support.ir.problems import PROBLEMS, STRUCTURED

from gemmc.dialect.context import create_context
from gemmc.dialect.ir.index_builder import Int
from gemmc.dialect.ir.scf_builder import find_all, users_of
from gemmc.dialect.ops.mma import Mma
from gemmc.dialect.ops.pipeline import (
    Acquire,
    AsyncCopy,
    Commit,
    LocalLoad,
    MmaWait,
    Pipeline,
    Release,
    Wait,
)
from gemmc.dialect.ops.tile_queue import ClaimTile, NextTile
from gemmc.dialect.plan.config import parse_preset
from gemmc.dialect.printing import Printer
from gemmc.dialect.verify.function import verify
from gemmc.frontend.compile.compiler import configure
from gemmc.passes.pipeline import PIPELINE
from gemmc.runtime.errors import Error
from gemmc.tools.opt.pass_pipeline import PassRunner, PassStep

SMALL = {"tile": (64, 64, 64), "stages": 3, "split_k": 1}
COOPERATIVE, MULTISTAGE = SMALL | {"schedule": "cooperative"}, SMALL | {"schedule": "multistage"}
TALL = COOPERATIVE | {"tile": (128, 64, 64), "warps": (8, 1), "swap_ab": False}
KERNELS = {
    "rotated_groups": (PROBLEMS["plain"], "sm_80", MULTISTAGE),
    "one_stage_groups": (PROBLEMS["plain"], "sm_80", MULTISTAGE | {"stages": 1}),
    "multistage": (PROBLEMS["plain"], "sm_90a", MULTISTAGE),
    "overlapped": (PROBLEMS["plain"], "sm_90a", COOPERATIVE),
    "pingpong": (PROBLEMS["plain"], "sm_90a", SMALL | {"schedule": "pingpong"}),
    "early_waits": (PROBLEMS["fp8_block"], "sm_90a", COOPERATIVE | {"tile": (64, 64, 128)}),
    "resting": (STRUCTURED["gated_groups"], "sm_90a", TALL),
}


@cache
def pipelined(name):
    text, target, preset = KERNELS[name]
    with create_context():
        module = ir.Module.parse(text)
        configure(module, target=target, preset=parse_preset(preset))
        for each in PIPELINE[:-1]:
            each().run(module.operation)
        return str(module)


@pytest.fixture(scope="module", autouse=True)
def context():
    with create_context(), ir.Location.unknown():
        yield


@contextmanager
def damaged(name, message):
    module = ir.Module.parse(pipelined(name))
    yield module.operation.opview
    with pytest.raises(Error, match=message):
        verify(module.operation)


@pytest.mark.parametrize("name", KERNELS)
def test_every_schedule_passes_and_needs_each_op_that_it_has(name):
    module = ir.Module.parse(pipelined(name))
    verify(module.operation)
    for kind in (Acquire, Commit, Wait, Release):
        ops = find_all(module.operation.opview, kind)
        # Where copies run ahead on `groups`, the barriers of the waits acquire.
        assert ops or (name, kind) == ("rotated_groups", Acquire)
        if ops:
            with damaged(name, f"'{kind.OPERATION_NAME}'") as kernel:
                for op in find_all(kernel, kind):
                    op.erase()
        for index in range(len(ops)) if len(ops) > 1 else ():
            with damaged(name, r"index \d|has no 'gemm|'gemm.commit' must follow") as kernel:
                find_all(kernel, kind)[index].erase()


def test_a_stage_is_written_only_before_its_commit():
    with damaged("overlapped", "outside its 'gemm.acquire' and 'gemm.commit'") as kernel:
        find_all(kernel, AsyncCopy)[0].move_before(find_all(kernel, Acquire)[0])


def test_a_stage_is_read_only_after_its_wait():
    with damaged("overlapped", "'gemm.local_load' uses index 0 outside") as kernel:
        find_all(kernel, LocalLoad)[0].move_before(find_all(kernel, Wait)[0])


def test_an_mma_reads_its_stage_when_it_runs():
    with damaged("early_waits", "'gemm.mma' uses index 0 outside") as kernel:
        wait = find_all(kernel, Wait)[0]
        with ir.InsertionPoint(find_all(kernel, Mma)[0]):
            Release.emit(list(wait.operands))


def test_an_mma_holds_its_stage_until_it_is_awaited():
    with damaged("overlapped", "frees index 0 before its reader's 'gemm.mma_wait'") as kernel:
        find_all(kernel, MmaWait)[0].pending = 2


def test_a_wait_leaves_only_later_groups_pending():
    with damaged("rotated_groups", "needs the 'gemm.commit' of index 0, and 2 more") as kernel:
        find_all(kernel, Wait)[0].pending = 2


def test_resting_warps_release_only_what_they_waited_for():
    with damaged("resting", "'gemm.release' uses index 1 outside") as kernel:
        guard = find_all(kernel, Release)[-1].operation.parent
        guard.operands[0] = guard.operands[0].owner.operands[0]


@pytest.mark.parametrize(
    ("kind", "count", "message"),
    [
        (ClaimTile, 1, "follows 0 'gemm.claim_tile'"),
        (ClaimTile, 2, "in exactly one role"),
        (NextTile, 1, "in every role"),
    ],
)
def test_one_role_claims_tiles_and_all_follow(kind, count, message):
    with damaged("resting", message) as kernel:
        for op in find_all(kernel, kind)[:count]:
            for result in op.results:
                result.replace_all_uses_with(op.turn)
            op.erase()


def test_a_turn_that_never_comes_is_a_deadlock():
    with damaged("pingpong", "forever, as role 'consumer' never releases index 0") as kernel:
        (acquire,) = (op for op in find_all(kernel, Acquire) if op.pipeline.owner.stages == 2)
        with ir.InsertionPoint(acquire):
            acquire.operands[1] = (Int(acquire.pipeline_index) + 1).value


def test_without_turns_one_consumer_group_runs_a_lap_ahead():
    with damaged("pingpong", "'gemm.wait' comes a lap early, before 'producer' commits") as kernel:
        (turns,) = (op for op in find_all(kernel, Pipeline) if op.stages == 2)
        for op in users_of(turns.result):
            op.erase()


def test_a_buffer_that_is_read_must_be_filled():
    with damaged("overlapped", "'gemm.local_load' reads a buffer that no pipeline fills") as kernel:
        find_all(kernel, AsyncCopy)[0].erase()


def test_a_buffer_has_one_pipeline():
    with damaged("multistage", "fills a buffer that belongs to another pipeline") as kernel:
        (pipeline,) = find_all(kernel, Pipeline)
        other = pipeline.operation.clone(ip=ir.InsertionPoint(pipeline))
        for kind in (AsyncCopy, Commit):
            find_all(kernel, kind)[0].operands[0] = other.results[0]


def test_the_copies_of_a_role_take_turns():
    with damaged("early_waits", "signals index 0, as role 'scale_producer' already") as kernel:
        guard = find_all(kernel, Commit)[-1].operation.parent
        with ir.InsertionPoint(guard):
            guard.operands[0] = Int(0).equals(0)


def test_a_pipeline_names_every_role_that_uses_it():
    message = r"is in role 'scale_producer', but its pipeline's producers are \['producer'\]"
    with damaged("early_waits", message) as kernel:
        find_all(kernel, Pipeline)[0].producers = ["producer"]


def test_a_position_must_be_counted():
    with damaged("overlapped", "needs an index that is counted from a constant") as kernel:
        (wait,), (copy, _) = find_all(kernel, Wait), find_all(kernel, AsyncCopy)
        wait.operands[1] = next(op.results[0] for op in users_of(copy.source) if op != copy)


class DropWaits(PassStep):
    """Stands for a pass with a fault."""

    def run(self, module):
        for op in find_all(module.opview, Wait):
            op.erase()
        return []


@pytest.mark.parametrize(
    ("implied", "dump"), [(False, None), (True, "print_before"), (True, "print_after")]
)
def test_gemm_opt_rehearses_after_a_pass_that_is_named_or_dumped(implied, dump):
    runner = PassRunner("input", print, Printer(plain=True), **{dump: True} if dump else {})
    module = ir.Module.parse(pipelined("overlapped"))
    with pytest.raises(Error, match=r"has no 'gemm\.wait'"):
        runner.run([DropWaits("drop-waits", None)], module, implied=implied)


def test_gemm_opt_rehearses_nothing_that_nobody_sees():
    module = ir.Module.parse(pipelined("overlapped"))
    runner = PassRunner("input", print, Printer())
    runner.run([DropWaits("drop-waits", None)], module, implied=True)
    assert not find_all(module.operation.opview, Wait)
