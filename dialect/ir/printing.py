"""Prints IR for people to read. The text parses back to the same IR.

A dialect in C++ tells MLIR's printer its aliases through an interface, which IRDL lacks.
"""

from __future__ import annotations

import re

from mlir import ir

_STRING = r'"(?:[^"\\]|\\.)*"'
_LAYOUT = re.compile(rf"{_STRING}|#gemm\.(?P<kind>regs|smem)<\{{[^{{}}<>]*\}}>")


def readable_text(
    op: ir.Operation, generic: bool = False, debug_info: bool = False, local_scope: bool = False
) -> str:
    """The text of `op`, under aliases for its layouts. The options are those of MLIR's printer."""
    text = op.get_asm(
        print_generic_op_form=generic, enable_debug_info=debug_info, use_local_scope=local_scope
    )
    text = str(text).rstrip("\n") + "\n"
    return text if local_scope else _with_aliases(text)


def _with_aliases(text: str) -> str:
    aliases: dict[str, str] = {}

    def alias(found: re.Match[str]) -> str:
        if not found["kind"]:
            return found[0]
        if found[0] not in aliases:
            stem = f"#{found['kind']}"
            earlier = sum(name.startswith(stem) for name in aliases.values())
            aliases[found[0]] = f"{stem}{earlier or ''}"
        return aliases[found[0]]

    text = _LAYOUT.sub(alias, text)
    return "".join(f"{name} = {meaning}\n" for meaning, name in aliases.items()) + text
