"""Settles the types and layouts that filters leave open: `*` sweeps, and silence is a default."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from gemmc.runtime.dtypes import FP8_TYPES
from gemmc.tools.profile.cli.sweep_flags import BLOCK, Point
from gemmc.tools.profile.cli.type_names import (
    ANY,
    COLUMN,
    F8,
    OPERAND_TYPES,
    RESULT_TYPES,
    ROW,
    TF32,
    VOID,
    Tensor,
    admits,
    bits,
    in_name,
    is_float,
    stored_as,
)
from gemmc.tools.profile.cli.values import NoKernel

FAST_ACCUM, AND, XOR = "fastaccum", "and", "xor"
# Those of a linear layer, in which both operands are K-major.
_USUAL_LAYOUTS = (ROW, COLUMN, ROW, ROW)
# The types of scales: a blockwise product's, and a block-scaled one's.
F32_SCALES, MX_SCALES, NV_SCALES = "f32", "e8m0", "e4m3"
_BLOCKWISE_BLOCK = (1, 128, 128)
_BLOCK_SCALED_TYPES = ("e2m1", *FP8_TYPES)


class Types(NamedTuple):
    """In the order of a kernel's name."""

    a: str
    b: str
    accum: str
    c: str
    d: str


@dataclass(frozen=True)
class ProductKind:
    """A product's types, the layouts of A, B, C and D, and any scales' block and type.

    The block lies along M, N and K. If it is `sparse`, A keeps two of each four elements along K.
    """

    types: Types
    layouts: tuple[str, ...]
    math: str = ""
    block: tuple[int, ...] = ()
    scales: str = ""
    sparse: bool = False

    @property
    def is_block_scaled(self) -> bool:
        """Whether its scales are as Blackwell's instructions take them: narrow, and swizzled."""
        return self.scales in (MX_SCALES, NV_SCALES)

    @property
    def tensors(self) -> dict[str, Tensor]:
        a, b, _, c, d = self.types
        return dict(zip("ABCD", map(Tensor, (a, b, c, d), self.layouts), strict=True))


@dataclass(frozen=True)
class Wish:
    """`runs` are stretches of `Types` that a pattern holds, in order, at no known place.

    `scales` is their type, or `ANY` for the block-scaled one that suits the operands.
    """

    tensors: tuple[Tensor, ...]
    accum: str | None = None
    math: str = ""
    scales: str = ""
    block: tuple[int | None, ...] = ()
    runs: tuple[tuple[str, ...], ...] = ()

    @property
    def types(self) -> tuple[str | None, ...]:
        a, b, c, d = (tensor.dtype for tensor in self.tensors)
        return a, b, self.accum, c, d

    def admits(self, product: ProductKind) -> bool:
        layouts = (tensor.layout for tensor in self.tensors)
        return (
            all(map(admits, (*self.types, *layouts), (*product.types, *product.layouts)))
            and self.math in ("", product.math)
            and _place_of(self.runs, product.types) is not None
        )


def wish_of(point: Point) -> Wish:
    return Wish(
        tuple(point.get(name, Tensor()) for name in "ABCD"),
        *(point.get("accum"), point.get("math", ""), point.get("scales", "")),
        *(tuple(map(point.get, BLOCK)), point.get("runs", ())),
    )


@lru_cache(maxsize=256)
def products_for(wish: Wish) -> list[ProductKind]:
    products = [
        ProductKind(types, layouts, wish.math or AND * (types.a == "b1"), *_scaling(wish, types))
        for types in _chosen_types(wish)
        for layouts in _layouts(wish, types)
    ]
    if not products:
        raise NoKernel("a type of under 8 bits is packed along K, so A must be row and B column")
    return products


def _scaling(wish: Wish, types: Types) -> tuple[tuple[int, ...], str]:
    """The block and the scales' type. Two fp4 operands are NVFP4 unless a name says otherwise."""
    if not wish.scales:
        return (), ""
    if wish.scales == F32_SCALES:
        pairs = zip(wish.block, _BLOCKWISE_BLOCK, strict=True)
        return tuple(given or usual for given, usual in pairs), F32_SCALES
    depth, scales = wish.block[2], wish.scales
    if scales == ANY:
        scales = NV_SCALES if types.a == types.b == "e2m1" and depth != 32 else MX_SCALES
    return (1, 1, depth or (16 if scales == NV_SCALES else 32)), scales


def _chosen_types(wish: Wish) -> list[Types]:
    """The most usual types, for each value of those that are swept."""
    placed = [(_place_of(wish.runs, types), types) for types in _all_types(wish)]
    ranks = {
        types: (
            place,
            types.a != types.b,
            types.c not in (types.d, VOID),
            types.d not in (_usual_result(types), "f32"),
        )
        for place, types in placed
        if place is not None
    }
    if not ranks:
        wanted = " and ".join("_".join(map(in_name, run)) for run in wish.runs)
        raise NoKernel(f"no kernel with these flags has the types {wanted} in its name")
    a, b, accum, c, d = (dtype in (ANY, F8) for dtype in wish.types)
    swept = (a, b and wish.types[:2] != (ANY, ANY), accum, c and not d, d)
    chosen: dict[tuple[str, ...], Types] = {}
    for types in sorted(ranks, key=ranks.__getitem__):
        chosen.setdefault(tuple(itertools.compress(types, swept)), types)
    return list(chosen.values())


def _all_types(wish: Wish) -> Iterator[Types]:
    a, b, accum, c, d = wish.types
    usual = ("e4m3", *OPERAND_TYPES) if wish.scales or wish.math == FAST_ACCUM else OPERAND_TYPES
    if wish.scales not in ("", F32_SCALES):
        usual = _BLOCK_SCALED_TYPES
    pairs = [
        pair
        for pair in itertools.product(_among(usual, a, "A"), _among(usual, b, "B"))
        # Two open operands sweep together, unless a pattern parts them.
        if _can_multiply(*pair, wish) and (pair[0] == pair[1] or (a, b) != (ANY, ANY) or wish.runs)
    ]
    if not pairs:
        raise NoKernel(
            f"no {wish.math or 'scaled' * bool(wish.scales) or 'gemm'} kernel multiplies "
            f"{a or 'anything'} by {b or 'anything'}: b1 takes b1, with xor or and; 4-bit types do "
            "not take f32 or f64; f64 and b1 have no scales; and fastaccum needs fp8"
        )
    sums = [(*pair, each) for pair in pairs for each in _accumulators(*pair, bool(wish.scales))]
    if not any(admits(accum, each) for *_, each in sums):
        have = " or ".join(dict.fromkeys(in_name(each) for *_, each in sums))
        raise NoKernel(f"these operands accumulate in {have}, not in {in_name(str(accum))}")
    _among((*RESULT_TYPES, VOID), c, "C")
    for triple in sums:
        if admits(accum, triple[2]):
            first = _usual_result(triple)
            # `*` is the usual results, not every type that a number can be squeezed into.
            common = (first, *(RESULT_TYPES[:3] if triple[2] in ("f16", "f32") else ()))
            tied = c if d is None and c != VOID else d
            for result in _among(common if tied == ANY else (first, *RESULT_TYPES), tied, "D"):
                addends = (result,) if c == ANY else (result, VOID, *RESULT_TYPES)
                yield from (Types(*triple, addend, result) for addend in _among(addends, c, "C"))


def _among(types: Sequence[str], wanted: str | None, tensor: str) -> list[str]:
    wanted = stored_as(wanted) if wanted and tensor in "CD" else wanted
    found = [dtype for dtype in dict.fromkeys(types) if admits(wanted, dtype)]
    if not found:
        allowed = ", ".join(map(in_name, dict.fromkeys(types)))
        raise NoKernel(f"{tensor} cannot be {in_name(str(wanted))}; it may be {allowed}")
    return found


def _can_multiply(a: str, b: str, wish: Wish) -> bool:
    pair, widths = {a, b}, sorted((bits(a), bits(b)))
    if "b1" in pair or wish.math in (AND, XOR):
        return pair == {"b1"} and wish.math != FAST_ACCUM and not wish.scales
    return not (
        (widths[0] < 8 and widths[1] >= 32)
        or (TF32 in pair and not pair.isdisjoint(("f32", "f64")))
        or (wish.scales and "f64" in pair)
        or (wish.math == FAST_ACCUM and not pair <= {*FP8_TYPES})
    )


def _accumulators(a: str, b: str, scaled: bool) -> tuple[str, ...]:
    if "f64" in (a, b):
        return ("f64",)
    if not (is_float(a) or is_float(b) or scaled):
        return ("i32",)
    wide = {dtype for dtype in (a, b) if bits(dtype) > 8}
    return ("f32", "f16") if wide == {"f16"} or {a, b} <= {*FP8_TYPES} else ("f32",)


def _usual_result(types: Sequence[str]) -> str:
    widest = max(types[:2], key=bits)
    if bits(widest) > 8:
        return stored_as(widest)
    return "bf16" if types[2] == "f32" else types[2]


def _place_of(runs: Sequence[tuple[str, ...]], types: Types) -> int | None:
    """Where the first run starts, if all occur in order."""
    places, start = [], 0
    for run in runs:
        place = next((i for i in range(start, 5) if types[i : i + len(run)] == run), None)
        if place is None:
            return None
        places.append(place)
        start = place + len(run)
    return places[0] if places else 0


def _layouts(wish: Wish, types: Types) -> Iterator[tuple[str, ...]]:
    a, b, c, d = (tensor.layout for tensor in wish.tensors)
    # C lies as D does, unless each was given a layout of its own.
    tied = not (c in (ROW, COLUMN) and d is not None) and not (c == ANY and d in (ROW, COLUMN))
    choices = [
        (usual, ROW if usual == COLUMN else COLUMN) if wanted == ANY else (wanted or usual,)
        for wanted, usual in zip((a, b, c or d, d or c), _USUAL_LAYOUTS, strict=True)
    ]
    for layouts in itertools.product(*choices):
        is_packable = all(
            bits(types[side]) >= 8 or layouts[side] == _USUAL_LAYOUTS[side] for side in (0, 1)
        )
        if is_packable and (layouts[2] == layouts[3] or not tied):
            yield layouts
