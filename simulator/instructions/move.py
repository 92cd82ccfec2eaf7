"""Moves between registers, and conversions between address spaces."""

import numpy as np

from .. import poison
from ..decoder import Decoder
from ..errors import Fault
from ..lanes import Array, Lanes
from ..machine import Run, Warp
from ..spaces import WINDOWS, map_to_rank
from ..symbols import TYPES
from .table import handles


@handles("mov")
def move(decoder: Decoder, opcode: str) -> Run:
    type_ = decoder.require(*TYPES)
    destinations, sources = map(decoder.items, decoder.operands)
    decoder.flow = poison.side_by_side
    if len(destinations) == len(sources) == 1:
        decoder.is_copy = True
        write, read = decoder.destination(destinations[0]), decoder.source(sources[0], type_)
        return lambda warp, lanes: write(warp, lanes, read(warp))

    dtype = TYPES[type_]
    part = f"b{8 * dtype.itemsize // max(len(destinations), len(sources))}"
    if part not in TYPES or min(len(destinations), len(sources)) != 1:
        raise Fault("mov packs or unpacks two or four equal parts")
    if len(sources) > 1:
        decoder.operands = [*destinations, *sources]
        return decoder.elementwise(
            lambda *parts: np.array(parts).T.copy().view(dtype)[:, 0], *[part] * len(sources)
        )

    whole = decoder.source(sources[0], type_)
    writes = [decoder.destination(name) for name in destinations]
    kept = np.repeat([name != "_" for name in destinations], TYPES[part].itemsize)
    decoder.flow = lambda warp, inputs: inputs[0][:, kept]

    def unpack(warp: Warp, lanes: Lanes) -> None:
        parts = whole(warp).view(TYPES[part]).reshape(-1, len(writes)).T.copy()
        for write, value in zip(writes, parts, strict=True):
            write(warp, lanes, value)

    return unpack


@handles("cvta")
def convert_address(decoder: Decoder, opcode: str) -> Run:
    decoder.require("u64")
    sign = -1 if decoder.take("to") else 1
    shift = sign * WINDOWS[decoder.require(*WINDOWS)]
    return decoder.elementwise(lambda address: address + shift, "s64")


@handles("mapa")
def map_address(decoder: Decoder, opcode: str) -> Run:
    decoder.ignore("shared::cluster")

    def apply(address: Array, rank: Array) -> Array:
        # A rank outside the cluster is an error only if the address is used.
        return map_to_rank(address.astype(np.int64), np.minimum(rank, 254).astype(np.int64))

    return decoder.elementwise(apply, decoder.require("u32", "u64"), "u32")
