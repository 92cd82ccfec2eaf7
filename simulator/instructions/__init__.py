"""The meaning of each instruction, one family a file. Importing a family registers it."""

from . import (  # noqa: F401
    atomic,
    barrier,
    bits,
    compare,
    control,
    convert,
    cp_async,
    floating,
    integer,
    matrix_move,
    mbarrier,
    mma,
    move,
    tma,
    warp,
    wgmma,
)
from .table import decode

__all__ = ["decode"]
