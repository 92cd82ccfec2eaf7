import itertools
import re
from collections import Counter

import pytest

from gemmc.dialect.hardware.atoms import ATOMS, REGISTERS, A, B, C, TiledAtom, atoms_of, find_atom
from gemmc.dialect.hardware.layouts import COLUMN, ROW, count_of, offset_of
from gemmc.dialect.hardware.targets import TARGETS, WARP_SIZE

each_atom = pytest.mark.parametrize(
    "atom", ATOMS, ids=lambda atom: f"{atom.name}-{atom.lhs}-{atom.rhs}-{atom.accumulator}"
)
each_instruction = pytest.mark.parametrize(
    "atom", list({atom.name: atom for atom in ATOMS}.values()), ids=lambda atom: atom.name
)


def held(layout, warp, lanes=range(WARP_SIZE)):
    """The positions in a warp's registers, lane by lane."""
    top, left = offset_of(layout.warp, warp)
    return [
        (top + lane_row + row, left + lane_column + column)
        for lane_row, lane_column in (offset_of(layout.lane, lane) for lane in lanes)
        for row, column in layout.offsets
    ]


def assert_covers(layout, shape, warps, times=1):
    assert (layout.shape, count_of(layout.lane), count_of(layout.warp)) == (shape, WARP_SIZE, warps)
    counts = Counter(point for warp in range(warps) for point in held(layout, warp))
    assert counts == dict.fromkeys(itertools.product(*map(range, shape)), times)


@each_atom
def test_each_layout_covers_its_tile_exactly_once(atom):
    shapes = (atom.m, atom.stored_k // atom.sparsity(A)), (atom.stored_k, 8), (atom.m, 8)
    # Only some lanes of a quad give scales, and the others hold copies.
    further, copies = ((atom.m, atom.scales_per_row), (atom.scales_per_row, 8)), (2, 4)
    if atom.sparse:
        further, copies = ((atom.m // 16, 32),), (atom.k // 32,)
    counts = 1, 1, 1, *copies
    for operand, shape, times in zip(atom.operands, shapes + further, counts, strict=False):
        is_held = REGISTERS in operand.spaces or operand is atom.operands[C]
        assert (operand.layout is not None) == is_held
        if is_held:
            assert_covers(operand.layout, shape, atom.warps, times)


@each_atom
def test_the_name_gives_the_shape_and_finds_the_atom(atom):
    m, n, k = re.search(r"\.m(\d+)(?:n(\d+))?k(\d+)", atom.name).groups(default=atom.n)
    assert (atom.m, atom.n, atom.k) == (int(m), int(n), int(k))
    assert find_atom(atom.name, atom.lhs, atom.rhs, atom.accumulator) is atom


def test_no_atom_is_found_for_types_that_it_does_not_take():
    assert find_atom("mma.m16n8k16", "bf16", "bf16", "f16") is None
    assert find_atom("mma.m16n8k16", "f16", "bf16", "f32") is None


@pytest.mark.parametrize("lane", [0, 5, 31])
def test_the_16_bit_fragments_are_those_of_the_ptx_manual(lane):
    atom = find_atom("mma.m16n8k16", "f16", "f16", "f32")
    group, first = lane // 4, lane % 4 * 2
    a = [(group + 8 * (i // 2 % 2), first + i % 2 + 8 * (i // 4)) for i in range(8)]
    b = [(first + i % 2 + 8 * (i // 2), group) for i in range(4)]
    assert [held(operand.layout, 0, [lane]) for operand in atom.operands] == [a, b, a[:4]]


def test_the_targets_and_the_table_name_the_same_instructions():
    for target in TARGETS.values():
        names = list(dict.fromkeys(atom.name for atom in atoms_of(target)))
        assert names == [name for name, _ in target.mma_rates]
    assert {atom for target in TARGETS.values() for atom in atoms_of(target)} == set(ATOMS)


def test_integer_wgmma_takes_multiples_of_16_columns_past_24():
    integer = find_atom("wgmma.m64k32.int8", "i8", "i8", "i32")
    assert [integer.column_unit(columns) for columns in (8, 24, 32, 40)] == [8, 8, 16, 16]
    assert find_atom("wgmma.m64k16", "f16", "f16", "f32").column_unit(40) == 8


@each_instruction
@pytest.mark.parametrize("warps", [(4, 1), (8, 2)])
def test_in_a_tiling_each_warp_holds_the_operands_of_its_own_sums(atom, warps):
    rows, columns, depth = 2 * atom.m * warps[ROW] // atom.warps, 24 * warps[COLUMN], atom.stored_k
    tiled, count = TiledAtom(atom, rows, columns, warps), warps[ROW] * warps[COLUMN]
    assert_covers(tiled.accumulator_layout, (rows, columns), count)
    for side in (side for side in (A, B) if atom.reads(side, REGISTERS)):
        layout = tiled.operand_layout(side, steps=2)
        shape = (2 * depth, columns) if side else (rows, 2 * depth // atom.sparsity(A))
        assert_covers(layout, shape, count, times=warps[1 - side])
        for warp in range(count):
            needed = {point[side] for point in held(tiled.accumulator_layout, warp)}
            assert {point[side] for point in held(layout, warp)} == needed
