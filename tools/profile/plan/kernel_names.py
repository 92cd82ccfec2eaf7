"""Writes a kernel's name, and reads a name or a pattern as the arguments that it implies.

Our names follow CUTLASS 3's, so that its users' patterns match. Its own are read too.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import TypeVar

from gemmc.dialect.hardware.atoms import ATOMS, Atom
from gemmc.dialect.hardware.targets import Target
from gemmc.dialect.plan.config import SCHEDULES, STREAM, Config, cross
from gemmc.runtime.devices.architectures import sm_number
from gemmc.tools.profile.cli.sweep_flags import BLOCK, GROUPED, SPARSE, Point
from gemmc.tools.profile.cli.type_names import (
    ANY,
    COLUMN,
    F8,
    ROW,
    SPELLINGS,
    TF32,
    Tensor,
    bits,
    in_name,
)
from gemmc.tools.profile.cli.values import NoKernel
from gemmc.tools.profile.plan.defaults import AND, F32_SCALES, FAST_ACCUM, XOR
from gemmc.tools.profile.plan.problems import Subject

T = TypeVar("T")

# The accumulator, the instruction and the arithmetic, as in `s16816gemm` or `s64x128x8tf32gemm`.
_CORE = re.compile(
    r"(?P<sum>[shdi])?(?:(?P<mma>\d{3,6})|(?P<wgmma>\d+x\d+x\d+))?"
    rf"(?P<math>{TF32}|{XOR}|{AND}|{FAST_ACCUM})?(?P<gemm>gemm|{SPARSE})?"
)
_SUMS = {"s": "f32", "h": "f16", "d": "f64", "i": "i32"}
_BLOCKWISE_TYPE = re.compile(r"(\d{1,9})x(\d{1,9})f32x(\w+)")
_BLOCK_SCALED_TYPE = re.compile(r"u(e8m0|e4m3)(?:x(\w+))?")
_LARGEST_CLUSTER = 16
_LACKING = {
    r"simt|wmma|wmmatensorop": "every gemmc kernel is a tensorop",
    r"\w*(fprop|dgrad|wgrad|conv)\w*": "gemmc has no convolution",
    r"planar|complex|c(b?f|tf)\d+|(c|g?z)\d*\w?gemm": "gemmc has no complex products",
    r"\w*(syr2?k|her2?k|trmm|symm|hemm)": "gemmc has no symmetric or triangular products",
    r"(\w+x)?(e2m3|e3m2|f6)": "gemmc has no 6-bit floats",
    r"epivs\d+[tn]?": "a block-scaled result needs a function of your own, with gemmc.quantize",
}
# Choices that gemmc makes for itself, and words that all names have.
_CUTLASS_ONLY = re.compile(
    r"cutlass([23]x)?|epi|tma|nosmem|cpasync|cvt|shfl|ptr|array|[qo]|(no|tma)pf|ultra"
)
_BLOCK_SCALED_WORDS = ("bstensorop", "vs16", "vs32")
_NEUTRAL = re.compile(r"gemmc|(bs)?tensorop|align\d*|fp8")
_WORDS: dict[str, Point] = {
    "streamk": {"split_k": STREAM},
    "swapped": {"swap_ab": True},
    "grouped": {"operation": GROUPED},
    "sptensorop": {"operation": SPARSE},
    "unspecialized": {"schedule": "multistage"},
    **{name: {"schedule": name} for name in SCHEDULES},
    **{atom.family: {"atom": atom.family} for atom in ATOMS},
    **{f"{ctas}sm": {"atom": "tcgen05", "ctas": ctas} for ctas in (1, 2)},
    **{f"vs{depth}": {BLOCK[2]: depth} for depth in (16, 32)},
    **{math: {"math": math} for math in (FAST_ACCUM, XOR, AND)},
}


def oriented(extents: Sequence[T], swapped: bool) -> tuple[T, ...]:
    """Between a config's orientation and the caller's, either way."""
    return (extents[1], extents[0], *extents[2:]) if swapped else tuple(extents)


def atom_of(config: Config) -> Atom:
    return next(atom for atom in ATOMS if atom.name == config.atom)


def joint_tile(config: Config) -> tuple[int, ...]:
    """The tile as CUTLASS counts it: that of both CTAs of a pair."""
    return (config.tile[0] * atom_of(config).ctas, *config.tile[1:])


def capability(target: Target) -> int:
    return sm_number(target.name)


def problem_name(subject: Subject) -> str:
    """The function and its types."""
    product = subject.product
    words, block = list(map(in_name, product.types)), product.block
    if product.is_block_scaled:
        words[:2] = (f"u{product.scales}x{word}" for word in words[:2])
    elif block:
        words[:2] = (f"{block[side]}x{block[2]}f32x{words[side]}" for side in (0, 1))
    return "_".join([subject.name, *words])


def layout_letters(subject: Subject) -> str:
    letters = "".join("t" if layout == ROW else "n" for layout in subject.product.layouts)
    return letters[:3] if letters[2] == letters[3] else letters


def kernel_name(subject: Subject, target: Target, config: Config) -> str:
    def spelt(extents: Sequence[int]) -> str:
        return cross(oriented(extents, config.swap_ab))

    product, operands = subject.product, subject.workload.operands
    atom = atom_of(config)
    words = [
        f"gemmc_sm{capability(target)}_{'bs' * product.is_block_scaled}tensorop",
        problem_name(subject),
        spelt(joint_tile(config)),
        spelt((*config.cluster, 1)),
        str(config.stages),
        layout_letters(subject),
        f"align{max(8 * operand.align // bits(operand.dtype) for operand in operands)}",
        {1: "", STREAM: "stream_k"}.get(config.split_k, f"splitk{config.split_k}"),
        f"vs{product.block[2]}" if product.is_block_scaled else "",
        f"{atom.ctas}sm" * atom.uses_tensor_memory,
        "warpspecialized" * SCHEDULES[config.schedule].specialized,
        config.schedule,
        f"fp8_{FAST_ACCUM}" if product.math == FAST_ACCUM else product.math,
        atom.family,
        f"warps{spelt(config.warps)}",
        f"raster{config.raster}",
        "swapped" * config.swap_ab,
    ]
    return "_".join(filter(None, words))


def matches(pattern: str, name: str) -> bool:
    """The pieces between stars occur in order, anywhere."""
    rest = name.lower()
    for piece in filter(None, pattern.lower().split("*")):
        _, found, rest = rest.partition(piece)
        if not found:
            return False
    return True


@lru_cache(maxsize=1024)
def decode(pattern: str) -> Point:
    """The point has a `pattern` too, if our name must also match it as text.

    That cannot be asked of CUTLASS's names. They, and our own whole names, go by their meaning.
    """
    text = pattern.lower()
    if text in ("all", "*"):
        return {}
    # A star for the instruction, as in `s*gemm`, stays inside its word.
    instruction = "0x0x0" if re.search("3x|sm9|sm1", text) else "000"
    words = re.sub(r"(?<![a-z0-9])([shdi])\*((sp)?gemm)", rf"\g<1>{instruction}\g<2>", text)
    reader = _Reader()
    for piece in words.replace("stream_k", "streamk").split("*"):
        reader.read([word for word in piece.split("_") if word])
    point = reader.finish()
    is_whole = (
        "*" not in text
        and ("cta_k" in point or "ultra" in reader.seen)
        and "layouts" in reader.seen
    )
    if is_whole and (reader.is_foreign or text.startswith("gemmc")) and not reader.unknown:
        return {"split_k": 1} | ({} if reader.is_foreign else {"swap_ab": False}) | point
    if not reader.is_foreign:
        return point | {"pattern": text}
    if reader.unknown:
        raise NoKernel(f"'{reader.unknown[0]}' is no word of a CUTLASS kernel's name that we know")
    return point


class _Reader:
    """A word's meaning may depend on the kind of the word before it."""

    def __init__(self) -> None:
        self.is_foreign = False
        self.unknown: list[str] = []
        self.seen: set[str] = set()
        self._point: Point = {}
        self._types: dict[str, str] = {}
        self._layouts: dict[str, str] = {}
        self._runs: list[list[str]] = []
        self._core: re.Match[str] | None = None
        self._places: list[str] = []
        self._previous = ""

    def read(self, words: list[str]) -> None:
        self._previous = ""
        for word in words:
            self._previous = self._read_word(word)
            self.seen.add(self._previous)

    def finish(self) -> Point:
        point, types = self._point, self._types
        if "warpspecialized" in self.seen and self.is_foreign:
            point.setdefault("schedule", "cooperative")
        if not self.seen.isdisjoint(_BLOCK_SCALED_WORDS):
            point.setdefault("scales", ANY)
        if "ultra" in self.seen:
            # Its tile is a multiple of sm_103's K of 96, which gemmc does not use.
            point.pop("cta_k", None)
        if self._core and self._core["math"] == TF32:
            types |= {"A": TF32, "B": TF32}
        if "A" in types and self._core and self._core["mma"]:
            types.setdefault("B", types["A"])
        if accum := types.get("accum"):
            point["accum"] = accum
        for name in "ABCD":
            if name in types or name in self._layouts:
                point[name] = Tensor(types.get(name), self._layouts.get(name))
        return point | ({"runs": tuple(map(tuple, self._runs))} if self._runs else {})

    def _read_word(self, word: str) -> str:
        """Returns the word's kind."""
        word = re.sub(r"^(sm\d+)[af]$", r"\1", word)
        for lacking, reason in _LACKING.items():
            if re.fullmatch(lacking, word):
                raise NoKernel(reason)
        blockwise, core = _BLOCKWISE_TYPE.fullmatch(word), _CORE.fullmatch(word)
        scaled = _BLOCK_SCALED_TYPE.fullmatch(word)
        if word in _WORDS:
            self._point |= _WORDS[word]
        elif word in SPELLINGS and (word != F8 or self._has_place):
            return self._read_type(SPELLINGS[word])
        elif blockwise and blockwise[3] in SPELLINGS:
            outer = BLOCK[BLOCK[0] in self._point]
            block = {outer: int(blockwise[1]), BLOCK[2]: int(blockwise[2])}
            self._point |= {"scales": F32_SCALES, **block}
            return self._read_type(SPELLINGS[blockwise[3]])
        elif scaled and scaled[2] in (None, *SPELLINGS):
            self._point.setdefault("scales", scaled[1])
            if scaled[2]:
                return self._read_word(scaled[2])
        elif core and (core["gemm"] or (core["sum"] and (core["mma"] or core["wgmma"]))):
            return self._read_core(core)
        elif re.fullmatch(r"[tn]{2,4}", word):
            return self._read_layouts(word)
        elif numbered := re.fullmatch(r"(sm|splitk|raster|warps|)(\d{1,9}(?:x\d{1,9}){0,2})", word):
            return self._read_numbers(numbered[1], [int(n) for n in numbered[2].split("x")], word)
        elif _CUTLASS_ONLY.fullmatch(word):
            self.is_foreign = True
        elif word != "warpspecialized" and not _NEUTRAL.fullmatch(word):
            self.unknown.append(word)
        return "core" if word == "grouped" and self._previous == "core" else word

    @property
    def _has_place(self) -> bool:
        """Whether a type that comes next is known to be that of a certain tensor."""
        return self._previous in ("core", "placed type") and bool(self._places)

    def _read_type(self, dtype: str) -> str:
        if self._has_place:
            self._types[self._places.pop(0)] = dtype
            return "placed type"
        if self._previous != "type":
            self._runs.append([])
        self._runs[-1].append(dtype)
        return "type"

    def _read_core(self, core: re.Match[str]) -> str:
        """CUTLASS 2 writes C's type before the core and the operands' after, if not the sum's."""
        self._core, self._places = core, ["A", "B", "accum", "C", "D"]
        if core["gemm"] == SPARSE:
            self._point["operation"] = SPARSE
        if core["math"] and core["math"] != TF32:
            self._point["math"] = core["math"]
        if core["sum"]:
            self.is_foreign = True
            self._types["accum"] = _SUMS[core["sum"]]
            if core["sum"] != "i" and not (core["mma"] or core["wgmma"]):
                self._types["A"] = self._types["accum"]
        if core["mma"]:
            self._point |= {"atom": "mma", "schedule": "multistage"}
            if self._previous == "type":
                self._types["C"] = self._runs.pop()[-1]
            elif self._previous == "tensorop" and core["sum"]:
                self._types["C"] = self._types["accum"]
        return "core"

    def _read_layouts(self, word: str) -> str:
        if len(word) == 2 and self._core and self._core["mma"]:
            word += "n"
        self._layouts = {x: ROW if c == "t" else COLUMN for x, c in zip("ABCD", word, strict=False)}
        return "layouts"

    def _read_numbers(self, prefix: str, numbers: list[int], word: str) -> str:
        if prefix:
            kind = prefix
            names = {"sm": ["cc"], "splitk": ["split_k"], "warps": ["warps_m", "warps_n"]}.get(
                prefix, [prefix]
            )
        elif self._previous == "cluster":
            kind, names = "stages", ["stages"]
        elif self._previous == "tile" and "cta_k" not in self._point:
            kind, names = "stages", ["cta_k", "stages"]
        elif len(numbers) > 1 and max(numbers) <= _LARGEST_CLUSTER and numbers[2:] in ([], [1]):
            kind, names = "cluster", ["cluster_m", "cluster_n", "cluster_k"]
        else:
            kind, names = "tile", ["cta_m", "cta_n", "cta_k"] if numbers[1:] else []
        if len(numbers) > len(names):
            self.unknown.append(word)
            return word
        if kind == "tile" and self._previous == "core" and "accum" in self._types:
            self._types.setdefault("A", self._types["accum"])
        # CUTLASS writes 0 for what it decides late.
        self.is_foreign |= 0 in numbers
        self._point |= {name: n for name, n in zip(names, numbers, strict=False) if n}
        return kind
