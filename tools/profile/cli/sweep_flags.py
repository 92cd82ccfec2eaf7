"""The arguments that a sweep varies, which are also the columns of a report."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from gemmc.dialect.plan.workload import Sizes
from gemmc.runtime.errors import Error
from gemmc.tools.profile.cli import list_files, values
from gemmc.tools.profile.cli.type_names import parse_tensor, parse_type
from gemmc.tools.profile.cli.values import integers, list_of, one_of, warn

GEMM, GROUPED, BLOCKWISE = "gemm", "grouped_gemm", "blockwise_gemm"
BLOCK_SCALED, SPARSE = "block_scaled_gemm", "spgemm"
_UNIVERSAL = ("gemm", "batched", "array")
# One value for each argument that was given, and for what a kernel's name says besides.
Point = dict[str, Any]


class Argument(NamedTuple):
    """`parse` gives the list of values. Without one, they are integers of at least `least`."""

    help: str
    aliases: tuple[str, ...] = ()
    parse: Callable[[str], Sequence[Any]] | None = None
    least: int = 1


class Groups(NamedTuple):
    """The problems of one grouped launch, and the file that lists them, if one does."""

    shapes: tuple[Sizes, ...]
    file: str = ""

    def __str__(self) -> str:
        return self.file or "".join(f"[{s.m}x{s.n}x{s.k}]" for s in self.shapes)


def _only(supported: str, what: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.strip().lower() != supported:
            raise Error(f"every kernel's {what} is {supported}, so none is '{text}'")
        return supported

    return parse


def _kind(text: str) -> str:
    """One kind of kernel serves single products and batches alike."""
    if re.match("planar", text, re.IGNORECASE):
        raise Error("gemmc has no complex products")
    aliases = dict.fromkeys(_UNIVERSAL, "universal") | {"sparse": SPARSE}
    return one_of("universal", "grouped", SPARSE, **aliases)(text)


def _noted(parse: Callable[[str], Any], usual: object, note: str) -> Callable[[str], list[Any]]:
    def parse_list(text: str) -> list[Any]:
        found = list_of(parse)(text)
        if any(value != usual for value in found):
            warn(note)
        return found

    return parse_list


def _experiments(text: str) -> list[Groups]:
    def groups(experiment: str) -> Groups:
        if not re.fullmatch(r"(\s*\[[^][]*\])+|[^][]+", experiment):
            raise Error(f"expected groups such as [64x128x256][16x8x8]; got '{experiment}'")
        return Groups(
            tuple(list_files.shape(s) for s in re.split(r"[][]", experiment) if s.strip())
        )

    return list_of(groups)(text)


def _per_axis(name: str, alias: str, text: str, **more: Any) -> dict[str, Argument]:
    return {
        name.format(axis): Argument(text.format(axis.upper()), (alias.format(axis),), **more)
        for axis in "mnk"
    }


_SCALARS = list_of(values.real)
_FALLBACK = _noted(values.integer, 0, "a cluster's shape is fixed, so its fallback is not used")

ARGUMENTS = {
    "gemm_kind": Argument("universal, grouped or spgemm", (), list_of(_kind)),
    **_per_axis("{}", "problem-size::{}", "the size of {} (1024)"),
    **{
        name: Argument(f"type[:layout] of {what}", (), list_of(parse_tensor))
        for name, what in zip("ABCD", ("[M,K]", "[K,N]", "the addend", "the result"), strict=True)
    },
    "alpha": Argument("multiplies the product (1)", ("epilogue::alpha",), _SCALARS),
    "beta": Argument("multiplies C (0)", ("epilogue::beta",), _SCALARS),
    "split_k_mode": Argument(
        "serial or parallel",
        parse=_noted(
            one_of("serial", "parallel"),
            "serial",
            "both split-K modes run one kernel, in which the last slice to finish adds them all",
        ),
    ),
    "split_k_slices": Argument("the ways in which K is cut"),
    "batch_count": Argument("products in a batch (1)"),
    "raster_order": Argument(
        "heuristic, along_m or along_n",
        parse=list_of(
            one_of("heuristic", "along_m", "along_n", h="heuristic", m="along_m", n="along_n")
        ),
    ),
    **{
        f"runtime_input_datatype_{side}": Argument(
            f"the encoding of an f8 {side.upper()}",
            (f"runtime-input-datatype::{side}",),
            list_of(parse_type),
        )
        for side in "ab"
    },
    "use_pdl": Argument("programmatic dependent launch (true)", (), list_of(values.boolean)),
    "enable_sm90_mixed_dtype_shuffle_test": Argument(
        "has no effect",
        parse=_noted(values.boolean, False, "mixed input is never shuffled, so that is not timed"),
    ),
    "swizzle_size": Argument("the rows of tiles in a raster group"),
    "op_class": Argument("tensorop", ("opcode-class",), list_of(_only("tensorop", "class"))),
    "accum": Argument("the accumulator's type", ("accumulator-type",), list_of(parse_type)),
    **_per_axis("cta_{}", "threadblock-shape::{}", "the tile along {}"),
    **_per_axis("cluster_{}", "cluster-shape::{}", "CTAs of a cluster along {}"),
    **_per_axis(
        "cluster_{}_fallback", "cluster-shape-fallback::{}", "has no effect", parse=_FALLBACK
    ),
    "stages": Argument("of the pipeline; 0 is any", ("threadblock-stages",), least=0),
    **_per_axis("warps_{}", "warp-count::{}", "the warps of a tile along {}"),
    **_per_axis("inst_{}", "instruction-shape::{}", "the instruction along {}"),
    "min_cc": Argument("the oldest target, such as 80", ("minimum-compute-capability",), least=0),
    "max_cc": Argument("the newest target", ("maximum-compute-capability",)),
    **_per_axis("scale_vec_size_{}", "scale-vec-size-{}", "a scale's block along {}"),
    "num_groups": Argument("groups, each of m, n and k"),
    "problem-sizes": Argument("groups, as [MxNxK][MxNxK]", (), _experiments),
    "problem-sizes-file": Argument(
        "groups, one MxNxK to a line",
        parse=list_of(lambda path: Groups(list_files.read_shapes(path), path)),
    ),
}

_NAMES = list(ARGUMENTS)
_KERNEL = _NAMES[_NAMES.index("op_class") : _NAMES.index("max_cc") + 1]
_ENCODINGS = ["runtime_input_datatype_a", "runtime_input_datatype_b"]
BLOCK = ["scale_vec_size_m", "scale_vec_size_n", "scale_vec_size_k"]
GROUPING = ["num_groups", "problem-sizes", "problem-sizes-file"]

COLUMNS = {
    GEMM: _NAMES[: _NAMES.index("max_cc") + 1],
    SPARSE: _NAMES[: _NAMES.index("max_cc") + 1],
    BLOCKWISE: [
        *("gemm_kind", *"mnk", *BLOCK, *"ABCD", "alpha", "beta"),
        *("split_k_mode", "split_k_slices", "batch_count", *_ENCODINGS),
        *("raster_order", "swizzle_size", "use_pdl", *_KERNEL),
    ],
    BLOCK_SCALED: [
        *("gemm_kind", *"mnk", *"ABCD", "alpha", "beta"),
        *("split_k_mode", "split_k_slices", "batch_count", *_ENCODINGS),
        *("raster_order", "swizzle_size", "use_pdl", *_KERNEL),
    ],
    GROUPED: [
        *("gemm_kind", *"mnk", "num_groups", *"ABCD", "alpha", "beta", *_ENCODINGS),
        *("raster_order", "swizzle_size", "use_pdl", *GROUPING[1:], *_KERNEL),
    ],
}


def normal(spelling: str) -> str:
    """What all spellings of one flag or column have in common."""
    return re.sub(r"[-_\s]+", "_", spelling.strip().lstrip("-").lower())


ARGUMENT_NAMED = {
    normal(spelling): name
    for name, argument in ARGUMENTS.items()
    for spelling in (name, *argument.aliases)
}


def parse_argument(name: str, text: str, seed: int) -> Sequence[Any]:
    """Each argument draws its own random numbers, the same for the same `seed`."""
    argument = ARGUMENTS[name]
    parse = argument.parse or partial(integers, least=argument.least, seed=f"{seed} {name}")
    return parse(text)


def as_text(point: Point) -> dict[str, str]:
    """Each value as a flag or a report has it."""

    def text(value: object) -> str:
        if isinstance(value, float):
            return repr(value).removesuffix(".0")
        return str(value).lower() if isinstance(value, bool) else str(value)

    return {name: text(value) for name, value in point.items()}
