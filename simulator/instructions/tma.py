"""The tensor memory accelerator: copies of whole boxes between global and shared memory."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .. import poison
from ..asynchronous import Signal
from ..decoder import Decoder, each_lane, handles
from ..errors import Check, Fault, check_alignment
from ..floats import FORMATS
from ..lanes import Array, Lanes, indices
from ..machine import Cta, Run, Warp
from ..memory import Buffer
from ..parser import Operand
from ..shared import CELL, swizzled
from ..spaces import SHARED_SPACES, locate_shared
from ..tensor_map import TENSOR_MAP_BYTES, TensorMap, decode_tensor_map
from .mbarrier import mbarrier_at

_MAP_ALIGNMENT = 64
_SHARED_ALIGNMENT = 128


class _Box(NamedTuple):
    map: TensorMap
    buffer: Buffer
    inside: Array  # The part of the tensor that the box covers.
    place: tuple[slice, ...]  # Where that part lies in the box.

    def cells(self, start: int) -> Array:
        """The shared address of each cell of the box, in the box's own order."""
        check_alignment(np.array([start]), _SHARED_ALIGNMENT, "shared")
        row = self.map.box[0] * (2 if self.map.fp4 == "padded" else 1)
        if self.map.swizzle not in (0, row):
            raise Fault(
                f"a box row of {row} bytes under a {self.map.swizzle}-byte swizzle: "
                "the ISA does not define that layout"
            )
        size = row * math.prod(self.map.box[1:])
        return swizzled(np.arange(start, start + size, CELL), self.map.swizzle)


def _box(decoder: Decoder, operand: Operand, is_store: bool) -> Callable[[Warp, int], _Box]:
    read_address = decoder.address(operand)
    coordinates = [decoder.control(name, "s32") for name in decoder.brackets(operand).coordinates]
    decoder.require(f"{len(coordinates)}d")

    def box(warp: Warp, lane: int) -> _Box:
        address = read_address(warp, 1 << lane)
        check_alignment(address, _MAP_ALIGNMENT, "tensor map")
        encoded = warp.memory.load(address + np.arange(0, TENSOR_MAP_BYTES, CELL), CELL)
        map_ = decode_tensor_map(encoded.tobytes())
        corner = [int(read(warp)[lane]) for read in coordinates]
        if map_.fp4:
            warp.forms.add(f"tensor map of {map_.fp4} fp4, {'stored' if is_store else 'loaded'}")
        if is_store and map_.fp4 == "padded":
            raise Fault("a tensor map of padded 4-bit elements is only for loads")
        if is_store and min(corner) < 0:
            raise Fault(f"out of bounds: a store's coordinates may not be negative, found {corner}")
        if is_store:
            # Measured on an H100: a row that ends inside a cell is written to the cell's end.
            map_ = replace(map_, sizes=(-(-map_.sizes[0] // CELL) * CELL, *map_.sizes[1:]))
        buffer = warp.global_memory().buffer_at(map_.address)
        return _Box(map_, buffer, *map_.clip(buffer, corner))

    return box


@handles("cp.async.bulk.tensor")
def copy(decoder: Decoder, opcode: str) -> Run:
    decoder.ignore("tile")
    decoder.ignore_cache_hints()
    space = decoder.require("global", *SHARED_SPACES)
    return each_lane(_store(decoder) if space == "global" else _load(decoder, space))


def _as_cells(data: Array, map_: TensorMap) -> Array:
    if map_.tf32:
        data = FORMATS["tf32"].encode(FORMATS["f32"].decode(data.view(np.float32))).view(np.uint8)
    if map_.fp4 == "padded":
        return np.pad(data.reshape(-1, CELL // 2), ((0, 0), (0, CELL // 2)), constant_values=0xCD)
    return data.reshape(-1, CELL)


def _load(decoder: Decoder, space: str) -> Callable[[Warp, int], None]:
    decoder.require("global")
    decoder.require("mbarrier::complete_tx::bytes")
    destination, source, signal, *rest = decoder.operands
    read_box = _box(decoder, source, is_store=False)
    read_destination, read_mbarrier = decoder.address(destination), decoder.address(signal)
    read_mask = decoder.control(rest[0], "u16") if decoder.take("multicast::cluster") else None
    is_paired = decoder.take("cta_group::1", "cta_group::2") == "cta_group::2"
    if is_paired:
        decoder.forms.append("cp.async.bulk.tensor cta_group::2" + " multicast" * bool(read_mask))
    instruction = decoder.instruction

    def issue(warp: Warp, lane: int) -> None:
        box = read_box(warp, lane)
        data = np.zeros(box.map.box_shape, np.uint8)
        data[box.place] = box.inside
        stores = box.buffer.stores
        landing = _as_cells(data, box.map)
        cta, start = locate_shared(warp, int(read_destination(warp, 1 << lane)[0]), space)
        owner, address = locate_shared(warp, int(read_mbarrier(warp, 1 << lane)[0]), space)
        if owner is not cta and not (is_paired and owner.rank == cta.rank ^ 1):
            raise Fault("the mbarrier and the destination are in different CTAs")
        cells = box.cells(start)

        def send(target: Cta) -> None:
            # In a pair, each signal goes to the CTA of the same parity as the mbarrier's.
            rank = target.rank & ~1 | owner.rank & 1 if is_paired else target.rank
            mbarrier = mbarrier_at(cta.cluster.cta(rank), address)
            target.shared.begin_write(cells, CELL, instruction.line)
            if Check.FENCE_BEFORE_LOAD in cta.cluster.launch.waived:
                target.shared.forget_stores(cells)
            else:
                target.shared.require_fence_before_bulk_write(cells, warp.clock)

            def land() -> None:
                if box.buffer.stores != stores and (data[box.place] != box.inside).any():
                    raise warp.error(instruction, lane, "its source is overwritten in flight")
                if target.exited:
                    raise warp.error(instruction, lane, f"CTA {target.index} exits before it lands")
                target.shared.finish_write(cells, landing, None)
                try:
                    mbarrier.expect_bytes(-data.size)
                except Fault as fault:
                    raise warp.error(instruction, lane, fault) from None

            mbarrier.signals.append(Signal(instruction.line, "copy", land))

        if read_mask is None:
            send(cta)
        else:
            for rank in indices(int(read_mask(warp)[lane])).tolist():
                send(cta.cluster.cta(rank))

    return issue


def _store(decoder: Decoder) -> Callable[[Warp, int], None]:
    space = decoder.require("shared::cta")
    decoder.require("bulk_group")
    destination, source = decoder.operands
    read_box, read_source = _box(decoder, destination, is_store=True), decoder.address(source)
    line = decoder.line

    def issue(warp: Warp, lane: int) -> None:
        box = read_box(warp, lane)
        cta, start = locate_shared(warp, int(read_source(warp, 1 << lane)[0]), space)
        cells = box.cells(start)
        data, taint = cta.shared.begin_read(cells, line, warp.clock)
        if taint is not None:
            poison.refuse(taint.reshape(box.map.box_shape)[box.place], "reaches global memory")
        box.buffer.note_store()

        def land(lanes: Lanes) -> None:
            box.buffer.note_store()
            box.inside[...] = data.reshape(box.map.box_shape)[box.place]

        warp.bulk_reads.add(1 << lane, lambda lanes: cta.shared.finish_read(cells))
        warp.bulk_writes.add(1 << lane, land)

    return issue


@handles("cp.async.bulk.commit_group")
def commit(decoder: Decoder, opcode: str) -> Run:
    def run(warp: Warp, lanes: Lanes) -> None:
        warp.bulk_reads.commit(lanes)
        warp.bulk_writes.commit(lanes)

    return run


@handles("cp.async.bulk.wait_group")
def wait(decoder: Decoder, opcode: str) -> Run:
    reads_only = decoder.take("read")
    pending = decoder.integer(decoder.operands[0])

    def run(warp: Warp, lanes: Lanes) -> None:
        warp.bulk_reads.wait(lanes, pending)
        if not reads_only:
            warp.bulk_writes.wait(lanes, pending)

    return run
