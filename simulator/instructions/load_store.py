"""ld and st, scalar and vector, in every state space."""

from ..decoder import Decoder
from ..lanes import Lanes, expand, indices, select
from ..machine import Run, Warp
from ..spaces import SPACES, space_of
from ..symbols import TYPES
from ..vectors import Vector
from .table import handles


def _element_type(decoder: Decoder) -> str:
    decoder.ignore_ordering()
    decoder.ignore_cache_hints()
    decoder.ignore("nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt", "v2", "v4")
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
