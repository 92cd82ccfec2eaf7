"""Pipelined-level ops: shared buffers, the ring that hands their stages around, and warp roles.

A ring's position counts K steps since the kernel began, and position `p` uses stage `p % stages`.
For each position a producer does acquire, copy, commit, and a consumer wait, fetch, release.
"""

from __future__ import annotations

from mlir import ir

from gemmc.dialect.definition import Attribute, Body, Op, Operand, Operands, Result, Value
from gemmc.dialect.elements import element_of, shape_of
from gemmc.dialect.product_ops import check_part
from gemmc.dialect.tile_ops import check_indices, check_tile, check_window

RING_TYPE = "!gemm.ring"
MBARRIERS, GROUPS = "mbarriers", "groups"


def _check_position(op: Op, ring: Value, position: Value) -> None:
    if not isinstance(ring.owner, Ring):
        raise op.error(f"needs the result of a 'gemm.make_ring', not {ring.type}")
    check_indices(op, position)


def _check_buffer(op: Op, buffer: Value) -> None:
    if not isinstance(buffer.owner, Shared):
        raise op.error(f"needs the result of a 'gemm.shared', not {buffer.type}")


class Shared(Op, name="gemm.shared"):
    """A buffer at a byte `offset` in shared memory.

    %a = "gemm.shared"() {offset = 0} : () -> memref<4x128x64xf16, {contiguous = 1, swizzle = 128}>
    """

    offset = Attribute(int)
    result = Result()

    def check(self) -> None:
        type_ = self.result.type
        if not isinstance(type_, ir.MemRefType) or type_.rank != 3 or not type_.has_static_shape:
            raise self.error(f"gives a three-dimensional memref of static shape, not {type_}")
        if self.offset < 0 or self.offset % 1024:
            raise self.error(f"has offset {self.offset}; swizzling needs a multiple of 1024")


class Ring(Op, name="gemm.make_ring"):
    """Orders the producers and consumers of `stages` stages.

    %ring = "gemm.make_ring"() {stages = 4, sync = "mbarriers", offset = 229376} : () -> !gemm.ring

    With `mbarriers`, which lie at `offset`, warps proceed on their own. With `groups` every warp
    both copies and reads, and they meet at the block's barrier.
    """

    stages = Attribute(int)
    sync = Attribute(str)
    offset = Attribute(int, 0)
    result = Result()

    def check(self) -> None:
        if self.stages < 1:
            raise self.error(f"has {self.stages} stages; it needs at least one")
        if self.sync not in (MBARRIERS, GROUPS):
            raise self.error(f"has sync = '{self.sync}'; it is '{MBARRIERS}' or '{GROUPS}'")


class Acquire(Op, name="gemm.acquire", pure=False):
    """Waits until the position's stage has been released and may be overwritten.

    "gemm.acquire"(%ring, %position) : (!gemm.ring, i32) -> ()
    """

    ring = Operand()
    position = Operand()

    def check(self) -> None:
        _check_position(self, self.ring, self.position)


class Copy(Op, name="gemm.copy", pure=False):
    """Starts a `gemm.load` into the position's stage of a buffer.

    "gemm.copy"(%ring, %position, %a, %x, %row, %k) {dims = array<i64: 0, 1>, via = "tma", ...}

    With `packed`, it does a `gemm.unpack` of that type on the way.
    """

    ring = Operand()
    position = Operand()
    buffer = Operand()
    source = Operand()
    indices = Operands()
    dims = Attribute(tuple)
    via = Attribute(str)
    width = Attribute(int)
    sharers = Attribute(tuple, None)
    tf32 = Attribute(bool, False)
    packed = Attribute(str, None)

    def check(self) -> None:
        _check_position(self, self.ring, self.position)
        _check_buffer(self, self.buffer)
        check_window(
            self, element_of(self.source if self.packed else self.buffer), self.source, self.indices
        )


class Commit(Op, name="gemm.commit", pure=False):
    """Says that all of the position's copies have started.

    "gemm.commit"(%ring, %position) : (!gemm.ring, i32) -> ()
    """

    ring = Operand()
    position = Operand()

    def check(self) -> None:
        _check_position(self, self.ring, self.position)


class Wait(Op, name="gemm.wait", pure=False):
    """Waits for the position's copies. On a `groups` ring, `pending` later commits precede it.

    "gemm.wait"(%ring, %position) {pending = 2} : (!gemm.ring, i32) -> ()
    """

    ring = Operand()
    position = Operand()
    pending = Attribute(int, 0)

    def check(self) -> None:
        _check_position(self, self.ring, self.position)


class Fetch(Op, name="gemm.fetch"):
    """The part at `offset` of the position's stage: loaded, if its layout is one of registers.

    %f = "gemm.fetch"(%a, %position) {offset = array<i64: 0, 16>} : (...) -> tensor<128x16xf16, ...>
    """

    buffer = Operand()
    position = Operand()
    offset = Attribute(tuple)
    result = Result()

    def check(self) -> None:
        _check_buffer(self, self.buffer)
        check_part(self, self.result, self.buffer, self.offset)


class Release(Op, name="gemm.release", pure=False):
    """Says that this warp has finished with the position's stage.

    "gemm.release"(%ring, %position) : (!gemm.ring, i32) -> ()
    """

    ring = Operand()
    position = Operand()

    def check(self) -> None:
        _check_position(self, self.ring, self.position)


class MmaWait(Op, name="gemm.mma_wait", pure=False):
    """Waits for all but the last `pending` asynchronous `gemm.mma`s, and passes a tile through.

    %sum = "gemm.mma_wait"(%started) {pending = 0} : (tensor<...>) -> tensor<...>

    Only another `gemm.mma` may use an accumulator before a wait that leaves none pending.
    """

    accumulator = Operand()
    pending = Attribute(int)
    result = Result()

    def check(self) -> None:
        check_tile(self, self.accumulator, "its operand")
        if self.result.type != self.accumulator.type:
            raise self.error(f"gives {self.accumulator.type}, not {self.result.type}")


class StagedStore(Op, name="gemm.staged_store", pure=False):
    """A `gemm.store` of one warp's tile through a `slot` of that warp's row of `staging`.

    "gemm.staged_store"(%part, %staging, %y, %row, %column) {slot = 1, pending = 1, ...}

    If stores by TMA may be in flight, it first waits for all but the warp's last `pending`.
    """

    tile = Operand()
    staging = Operand()
    destination = Operand()
    indices = Operands()
    dims = Attribute(tuple)
    via = Attribute(str)
    width = Attribute(int)
    slot = Attribute(int)
    pending = Attribute(int, None)

    def check(self) -> None:
        check_tile(self, self.tile, "its value")
        _check_buffer(self, self.staging)
        check_window(self, element_of(self.tile), self.destination, self.indices)
        slots = shape_of(self.staging)[1]
        if not 0 <= self.slot < slots:
            raise self.error(f"uses slot {self.slot} of {slots}")


class AwaitStores(Op, name="gemm.await_stores", pure=False):
    """Waits until this warp's staged stores have left shared memory.

    "gemm.await_stores"() : () -> ()
    """


class Specialize(Op, name="gemm.specialize", pure=False):
    """Runs `producer` on a warpgroup of its own, and `consumer` on each of `teams` teams of warps.

    "gemm.specialize"() ({ ... }, { ^bb0(%team: i32): ... })
        {teams = 2, producer_threads = 1, registers = array<i64: 40, 232>} : () -> ()

    `registers`, if given, is how many a thread of each role keeps.
    """

    teams = Attribute(int)
    producer_threads = Attribute(int)
    registers = Attribute(tuple, None)
    producer = Body()
    consumer = Body()

    def check(self) -> None:
        if self.producer_threads not in (1, 128):
            raise self.error(f"has {self.producer_threads} producer threads; it is 1 or 128")
        if len(self.consumer.arguments) != 1:
            raise self.error("needs the team's index as the consumer's one block argument")


PRODUCER_OPS = (Acquire, Copy, Commit)


def ring_behind(ring: Value) -> Ring:
    owner = ring.owner
    assert isinstance(owner, Ring), "the verifier checks this"
    return owner
