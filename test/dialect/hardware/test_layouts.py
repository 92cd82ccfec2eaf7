import itertools

import pytest

from gemmc import Error
from gemmc.dialect.hardware.layouts import (
    CELL_BYTES,
    COLUMN,
    LINE_BYTES,
    ROW,
    Digit,
    RegisterLayout,
    SharedLayout,
    count_of,
    offset_of,
    parse_digits,
)

FRAGMENT = RegisterLayout.parse("2c1 2r8", "4c2 8r1")


def test_digits_are_read_as_they_are_printed():
    digits = parse_digits("2c1 24r8 2r0")
    assert digits == (Digit(2, COLUMN, 1), Digit(24, ROW, 8), Digit(2, ROW, 0))
    assert " ".join(map(str, digits)) == "2c1 24r8 2r0"


def test_a_digit_with_one_value_is_dropped():
    assert parse_digits("1c1 2r8") == parse_digits("2r8")


@pytest.mark.parametrize("word", ["0c1", "2x1", "c1", "2c", "2c-1", "1000c1"])
def test_a_malformed_digit_is_named(word):
    with pytest.raises(Error, match=f"'{word}' is no layout digit"):
        parse_digits(f"2r8 {word}")


def test_the_first_digit_is_the_least_significant():
    assert FRAGMENT.offsets == ((0, 0), (0, 1), (8, 0), (8, 1))
    assert [offset_of(FRAGMENT.lane, lane) for lane in (1, 4, 31)] == [(0, 2), (1, 0), (7, 6)]
    assert FRAGMENT.register_at[8, 0] == 2


def test_repeating_takes_registers_and_spreading_takes_warps():
    layout = FRAGMENT.repeat(26, COLUMN).spread(4, ROW)
    assert layout == RegisterLayout.parse("2c1 2r8 26c8", "4c2 8r1", "4r16")
    assert layout.shape == (64, 208)
    assert FRAGMENT.repeat(1, ROW).spread(1, COLUMN).replicate(1) == FRAGMENT


def test_replicating_adds_warps_but_no_elements():
    layout = FRAGMENT.replicate(4)
    assert (layout.shape, count_of(layout.warp)) == ((16, 8), 4)


def test_a_warps_extent_ends_where_another_warps_rows_begin():
    layout = FRAGMENT.repeat(4, COLUMN).spread(2, ROW).repeat(2, ROW)
    assert layout.shape == (64, 32)
    assert (layout.warp_extent(ROW), layout.warp_extent(COLUMN)) == (16, 32)
    assert (layout.lane_extent(ROW), layout.lane_extent(COLUMN)) == (8, 8)
    assert (layout.run_length(ROW), layout.run_length(COLUMN)) == (1, 2)


def test_a_window_is_one_warps_first_elements():
    layout = FRAGMENT.repeat(32, COLUMN).spread(4, ROW).repeat(2, ROW)
    assert layout.subtile((16, 64)) == FRAGMENT.repeat(8, COLUMN)


@pytest.mark.parametrize("run", [2, 4])
def test_each_thread_holds_the_bytes_of_its_own_packed_values(run):
    values = RegisterLayout.parse(f"{run}c1 2r8 2c{4 * run}", f"4c{run} 8r1")
    bytes_ = values.packed(COLUMN, 2)
    assert bytes_.offsets == tuple((row, column // 2) for row, column in values.offsets[::2])
    for lane in range(32):
        row, column = offset_of(values.lane, lane)
        assert offset_of(bytes_.lane, lane) == (row, column // 2)


def shared_layouts():
    for swizzle, size, contiguous in itertools.product((16, 32, 64, 128), (1, 2, 4, 8), (0, 1)):
        shape = (24, 3 * swizzle // size)
        layout = SharedLayout(shape if contiguous else shape[::-1], size, contiguous, swizzle)
        yield pytest.param(layout, id=f"swizzle{swizzle}-bytes{size}-contiguous{contiguous}")


def offset(layout, row, column):
    """`column` runs along the contiguous dimension."""
    return layout.offset((row, column) if layout.contiguous == COLUMN else (column, row))


@pytest.mark.parametrize("layout", list(shared_layouts()))
def test_swizzling_is_a_bijection(layout):
    points = itertools.product(*map(range, layout.shape))
    assert sorted(map(layout.offset, points)) == list(range(0, layout.bytes, layout.element_bytes))


@pytest.mark.parametrize("layout", list(shared_layouts()))
def test_a_cell_stays_whole_and_eight_rows_of_it_share_no_bank(layout):
    per_cell = CELL_BYTES // layout.element_bytes
    for column in range(0, layout.shape[layout.contiguous], per_cell):
        for first in range(0, layout.rows, 8):
            starts = [offset(layout, first + row, column) for row in range(8)]
            assert sorted(s % LINE_BYTES for s in starts) == list(range(0, LINE_BYTES, CELL_BYTES))
            cell = [offset(layout, first + 7, column + i) for i in range(per_cell)]
            assert cell == list(range(starts[7], starts[7] + CELL_BYTES, layout.element_bytes))


def test_the_widest_swizzle_xors_a_cells_number_with_its_rows():
    layout = SharedLayout((16, 128), 1, COLUMN, 128)
    for row, cell in itertools.product(range(16), range(8)):
        assert layout.offset((row, 16 * cell)) == 128 * row + 16 * (cell ^ row % 8)


@pytest.mark.parametrize(
    ("columns", "unit", "swizzle"), [(256, 0, 128), (32, 0, 64), (208, 0, 32), (128, 8, 16)]
)
def test_panels_are_as_wide_as_divides_the_tile_and_the_unit(columns, unit, swizzle):
    layout = SharedLayout.widest((64, columns), 2, COLUMN, unit)
    assert (layout.swizzle, layout.bytes) == (swizzle, 64 * columns * 2)


def holders(layout):
    """For each element, the warps and lanes that hold it."""
    parts = layout.warp, layout.lane, layout.register
    found = {}
    for numbers in itertools.product(*(range(count_of(part)) for part in parts)):
        point = tuple(map(sum, zip(*map(offset_of, parts, numbers), strict=True)))
        found.setdefault(point, set()).add(numbers[:2])
    return found


STRIPS = FRAGMENT.repeat(2, COLUMN).spread(2, ROW).repeat(2, ROW).spread(2, COLUMN)


@pytest.mark.parametrize("block", [(1, 2), (2, 2), (8, 4), (4, 16), (32, 1), (64, 32)])
def test_whoever_holds_some_of_a_block_holds_its_element(block):
    wanted = {}
    for (row, column), threads in holders(STRIPS).items():
        wanted.setdefault((row // block[ROW], column // block[COLUMN]), set()).update(threads)
    assert STRIPS.has_windows(block)
    assert holders(STRIPS.coarsened(block)) == wanted


def test_coarsening_in_steps_gives_the_same_spelling():
    assert STRIPS.coarsened((2, 4)).coarsened((4, 2)) == STRIPS.coarsened((8, 8))


def test_dealing_leaves_each_element_with_one_of_its_holders():
    coarse = FRAGMENT.repeat(8, COLUMN).coarsened((4, 2))
    before, after = holders(coarse), holders(coarse.dealt())
    assert before.keys() == after.keys()
    assert all(len(after[point]) == 1 and after[point] < before[point] for point in before)


def test_a_block_may_not_straddle_two_warps_strips():
    strips = FRAGMENT.repeat(3, COLUMN).spread(2, COLUMN)
    assert [size for size in (8, 16, 24, 32, 48) if strips.has_windows((1, size))] == [8, 24, 48]
