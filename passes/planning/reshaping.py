"""What an epilogue that changes the shape asks of a config."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gemmc.passes.planning.candidate import Candidate


def objection(candidate: Candidate) -> str | None:
    return None


def scratch_bytes(candidate: Candidate) -> int:
    """The shared memory in which a block's warps meet."""
    return 0


def epilogue_cycles(candidate: Candidate) -> float:
    """What its shuffles and barriers add to one tile's epilogue."""
    return 0
