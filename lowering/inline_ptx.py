"""The single instructions that the `nvvm` dialect lacks."""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir
from mlir.dialects import llvm

from gemmc.dialect.definition import Value
from gemmc.dialect.integers import i32
from gemmc.lowering.fragments import unpack


def _emit(result: ir.Type | None, operands: Sequence[Value], text: str, constraints: str) -> Value:
    value: Value = llvm.inline_asm(result, list(operands), text, constraints, has_side_effects=True)
    return value


def pin(register: Value) -> Value:
    """Keeps LLVM from reading an accumulator before this point: it thinks `wgmma` synchronous."""
    kind = "f" if isinstance(register.type, ir.F32Type) else "r"
    return _emit(register.type, [register], "", f"={kind},0")


def access_type(width: int) -> ir.Type:
    """The type that holds `width` bytes of a copy."""
    if width > 4:
        return ir.VectorType.get([width // 4], i32())
    return ir.IntegerType.get_signless(8 * width)


def load_global_or_zero(address: Value, condition: Value, width: int) -> Value:
    """A predicated load of 1 or 2 bytes. A branch would keep a batch of them from overlapping."""
    text = f"mov.b16 $0, 0; @$2 ld.global.b{8 * width} $0, [$1];"
    half = _emit(access_type(2), [address, condition], text, "=h,l,b")
    value: Value = half if width == 2 else llvm.trunc(access_type(1), half, 0)
    return value


def store_global_if(address: Value, value: Value, condition: Value, width: int) -> None:
    if width > 4:
        words = unpack(value, width // 4)
        registers = ", ".join(f"${index + 2}" for index in range(len(words)))
        text = f"@$1 st.global.v{len(words)}.b32 [$0], {{{registers}}};"
    else:
        words = [llvm.zext(access_type(2), value) if width == 1 else value]
        text = f"@$1 st.global.b{8 * width} [$0], $2;"
    kinds = ",".join(("r" if width >= 4 else "h") * len(words))
    _emit(None, [address, condition, *words], text, f"l,b,{kinds},~{{memory}}")
