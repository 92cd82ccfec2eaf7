from __future__ import annotations

from dataclasses import dataclass

from gemmc.passes.configure.selection import Selection


@dataclass(frozen=True)
class SelectAtom(Selection):
    """Chooses the target's fastest tensor-core instruction for the operands' types.

    Before:  func.func @f(...)
    After:   func.func @f(...) attributes {gemm.config = {atom = "wgmma.m64k16"}, gemm.target = ...}
    """

    name = "gemm-select-atom"
    fills = ("atom",)
