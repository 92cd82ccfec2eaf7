"""Writes a kernel's name, and reads a name or a pattern as the arguments that it implies.

Our names follow CUTLASS 3's, so that its users' patterns match. Its own are read too.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import TypeVar

from gemmc.dialect.hardware.targets import Target
from gemmc.dialect.plan.config import SCHEDULES, STREAM, Config, cross
from gemmc.tools.profile.cli.sweep_flags import BLOCK, BLOCKWISE, GROUPED, Point
from gemmc.tools.profile.cli.type_names import (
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
from gemmc.tools.profile.plan.defaults import AND, FAST_ACCUM, XOR
from gemmc.tools.profile.plan.problems import Subject

T = TypeVar("T")

# The accumulator, the instruction and the arithmetic, as in `s16816gemm` or `s64x128x8tf32gemm`.
_CORE = re.compile(
    r"(?P<sum>[shdi])?(?:(?P<mma>\d{3,6})|(?P<wgmma>\d+x\d+x\d+))?"
    rf"(?P<math>{TF32}|{XOR}|{AND}|{FAST_ACCUM})?(?P<gemm>gemm)?"
)
_SUMS = {"s": "f32", "h": "f16", "d": "f64", "i": "i32"}
_SCALED_TYPE = re.compile(r"(\d{1,9})x(\d{1,9})f32x(\w+)")
_LARGEST_CLUSTER = 16
_LACKING = {
    r"simt|wmma|wmmatensorop": "every gemmc kernel is a tensorop",
    r"\w*(fprop|dgrad|wgrad|conv)\w*": "gemmc has no convolution",
    r"sptensorop|\w*spgemm": "gemmc has no sparse products",
    r"planar|complex|c(b?f|tf)\d+|(c|g?z)\d*\w?gemm": "gemmc has no complex products",
    r"\w*(syr2?k|her2?k|trmm|symm|hemm)": "gemmc has no symmetric or triangular products",
    r"bstensorop|sm1\d\d[af]?|[12]sm": "gemmc has no Blackwell kernels",
}
# Choices that gemmc makes for itself, and words that all names have.
_CUTLASS_ONLY = re.compile(r"cutlass([23]x)?|epi|tma|nosmem|cpasync|cvt|shfl|ptr|array")
_NEUTRAL = re.compile(r"gemmc|tensorop|align\d*|fp8")
_WORDS: dict[str, Point] = {
    "streamk": {"split_k": STREAM},
    "swapped": {"swap_ab": True},
    "grouped": {"operation": GROUPED},
    "unspecialized": {"schedule": "multistage"},
    **{name: {"schedule": name} for name in SCHEDULES},
    **{family: {"atom": family} for family in ("mma", "wgmma")},
    **{math: {"math": math} for math in (FAST_ACCUM, XOR, AND)},
}


def oriented(extents: Sequence[T], swapped: bool) -> tuple[T, ...]:
    """Between a config's orientation and the caller's, either way."""
    return (extents[1], extents[0], *extents[2:]) if swapped else tuple(extents)


def capability(target: Target) -> int:
    return int(target.name.removeprefix("sm_").removesuffix("a"))


def problem_name(subject: Subject) -> str:
    """The function and its types."""
    words, block = [in_name(dtype) for dtype in subject.product.types], subject.product.block
    if block:
        words[:2] = (f"{block[side]}x{block[2]}f32x{words[side]}" for side in (0, 1))
    return "_".join([subject.name, *words])


def layout_letters(subject: Subject) -> str:
    letters = "".join("t" if layout == ROW else "n" for layout in subject.product.layouts)
    return letters[:3] if letters[2] == letters[3] else letters


def kernel_name(subject: Subject, target: Target, config: Config) -> str:
    def spelt(extents: Sequence[int]) -> str:
        return cross(oriented(extents, config.swap_ab))

    product, operands = subject.product, subject.workload.operands
    words = [
        f"gemmc_sm{capability(target)}_tensorop",
        problem_name(subject),
        spelt(config.tile),
        spelt((*config.cluster, 1)),
        str(config.stages),
        layout_letters(subject),
        f"align{max(8 * operand.align // bits(operand.dtype) for operand in operands)}",
        {1: "", STREAM: "stream_k"}.get(config.split_k, f"splitk{config.split_k}"),
        "warpspecialized" * SCHEDULES[config.schedule].specialized,
        config.schedule,
        f"fp8_{FAST_ACCUM}" if product.math == FAST_ACCUM else product.math,
        config.atom.partition(".")[0],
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
    instruction = "0x0x0" if re.search("3x|sm9", text) else "000"
    words = re.sub(r"(?<![a-z0-9])([shdi])\*gemm", rf"\g<1>{instruction}gemm", text)
    reader = _Reader()
    for piece in words.replace("stream_k", "streamk").split("*"):
        reader.read([word for word in piece.split("_") if word])
    point = reader.finish()
    is_whole = "*" not in text and "cta_k" in point and "layouts" in reader.seen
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
        for lacking, reason in _LACKING.items():
            if re.fullmatch(lacking, word):
                raise NoKernel(reason)
        scaled, core = _SCALED_TYPE.fullmatch(word), _CORE.fullmatch(word)
        if word in _WORDS:
            self._point |= _WORDS[word]
        elif word in SPELLINGS and word != F8:
            return self._read_type(SPELLINGS[word])
        elif scaled and scaled[3] in SPELLINGS:
            outer = BLOCK[BLOCK[0] in self._point]
            self._point |= {"operation": BLOCKWISE, outer: int(scaled[1]), BLOCK[2]: int(scaled[2])}
            return self._read_type(SPELLINGS[scaled[3]])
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

    def _read_type(self, dtype: str) -> str:
        if self._previous in ("core", "placed type") and self._places:
            self._types[self._places.pop(0)] = dtype
            return "placed type"
        if self._previous != "type":
            self._runs.append([])
        self._runs[-1].append(dtype)
        return "type"

    def _read_core(self, core: re.Match[str]) -> str:
        """CUTLASS 2 writes C's type before the core and the operands' after, if not the sum's."""
        self._core, self._places = core, ["A", "B", "accum", "C", "D"]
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
