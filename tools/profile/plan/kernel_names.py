"""Our kernels' names. They follow CUTLASS 3's, so that its users' patterns match."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from gemmc.dialect.hardware.targets import Target
from gemmc.dialect.plan.config import SCHEDULES, STREAM, Config, cross
from gemmc.tools.profile.cli.type_names import ROW, bits, in_name
from gemmc.tools.profile.plan.defaults import FAST_ACCUM
from gemmc.tools.profile.plan.problems import Subject

T = TypeVar("T")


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
