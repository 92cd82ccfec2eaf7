"""Moves between registers, loads and stores in every state space, and conversions among those."""

import numpy as np

from .. import poison
from ..decoder import Decoder, handles
from ..errors import Fault
from ..lanes import Array, Lanes, expand, indices, select
from ..machine import Run, Warp
from ..operands import Vector
from ..spaces import SPACES, WINDOWS, map_to_rank, space_of
from ..symbols import TYPES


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
        return map_to_rank(address.astype(np.int64), np.minimum(rank, 255).astype(np.int64))

    return decoder.elementwise(apply, decoder.require("u32", "u64"), "u32")


def _element_type(decoder: Decoder) -> str:
    decoder.ignore_ordering()
    decoder.ignore_cache_hints()
    decoder.ignore("nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt", "v2", "v4", "v8")
    return decoder.require(*TYPES)


@handles("ld", "ldu")
def load(decoder: Decoder, opcode: str) -> Run:
    is_read_only = "nc" in decoder.modifiers
    type_ = _element_type(decoder)
    destination, source = decoder.operands
    name = space_of(decoder, source)
    # Math functions such as `sin` look their coefficients up, whatever their argument.
    space, address = SPACES[name], decoder.address(source, is_read_only or name == "local")
    decoder.is_private = True
    vector = Vector(decoder, destination, type_)
    line = decoder.line

    def run(warp: Warp, lanes: Lanes) -> None:
        data, poison = space.load(warp, indices(lanes), address(warp, lanes), vector.size, line)
        vector.write(
            warp, lanes, expand(data, lanes), None if poison is None else expand(poison, lanes)
        )

    return run


@handles("st")
def store(decoder: Decoder, opcode: str) -> Run:
    type_ = _element_type(decoder)
    destination, source = decoder.operands
    name = space_of(decoder, destination)
    decoder.is_private = name == "local"
    space, address = SPACES[name], decoder.address(destination, in_table=name == "local")
    vector = Vector(decoder, source, type_)

    def run(warp: Warp, lanes: Lanes) -> None:
        data, poison = vector.read(warp)
        if poison is not None:
            poison = select(poison, lanes)
        space.store(warp, indices(lanes), address(warp, lanes), select(data, lanes), poison)

    return run
