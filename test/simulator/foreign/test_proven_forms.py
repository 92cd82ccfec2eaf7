"""All that the compiler's table of instructions allows on Blackwell is proven.

That covers the kernels that no test runs. `test/conftest.py` checks those that one does.
"""

import itertools

from support.foreign.proven import require_proven

from gemmc.dialect.hardware.atoms import A_SCALES, ATOMS
from gemmc.runtime.dtypes import DTYPES

KINDS = {"f16": "f16", "bf16": "f16", "tf32": "tf32", "e4m3": "f8f6f4", "e5m2": "f8f6f4"}
KINDS |= {"s8": "i8", "u8": "i8"}
SWIZZLES = (32, 64, 128)


def forms_of(atom):
    family, scales = "tcgen05.mma" if atom.uses_tensor_memory else "mma.sync", atom.scales_per_row
    a, b, d = atom.ptx_types
    kind = f"{family} kind::{atom.scaled_kind.partition('.')[0] if scales else KINDS[a]}"
    yield from (f"{kind} A {a}", f"{kind} B {b}")
    if scales:
        yield f"{kind} {scales} scales in u{atom.operands[A_SCALES].dtype}"
    if not atom.uses_tensor_memory:
        return
    yield f"{kind} cta_group::{atom.ctas} M={atom.m * atom.ctas}"
    for name, operand in zip("AB", atom.operands[:2], strict=True):
        bits, majors = DTYPES[operand.dtype].bits, ("K", "MN") if operand.transposes else ("K",)
        for major, swizzle in itertools.product(majors, SWIZZLES):
            yield f"{family} {name} {bits}-bit {major}-major, swizzle {swizzle}"
    if atom.ctas == 2 and atom.operands[1].transposes:
        yield f"{kind} cta_group::2 B MN-major"
    if scales:
        yield from (f"{family} scales of B, {n} from column 0 of 4" for n in atom.widths)
        for name, byte in itertools.product("AB", range(0, 4, scales)):
            yield f"{family} scales of {name}, {scales} from byte {byte}"
    else:
        yield f"{kind} D {d}"


def test_every_atom_is_proven():
    atoms = [atom for atom in ATOMS if atom.uses_tensor_memory or atom.scale_block]
    assert atoms
    require_proven({form for atom in atoms for form in forms_of(atom)})
