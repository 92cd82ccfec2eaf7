"""Chooses how a sweep lays its threads over an array. Memory bounds it, so a rule does.

Neighbouring lanes take neighbouring 16 bytes of the swept array. A sweep is *flat*, with a warp on
one row or a few, unless it combines rows or transposes them: then each warp takes a square. But
where it combines a few gathered rows at a time, a thread takes whole columns.
"""

from __future__ import annotations

from collections.abc import Collection

from gemmc.dialect.hardware.layouts import CELL_BYTES, COLUMN, ROW, Digit, RegisterLayout
from gemmc.dialect.hardware.targets import WARP_SIZE
from gemmc.dialect.plan.config import COLUMN_SWEEP, ROW_SWEEP, SWEEP, Config
from gemmc.dialect.plan.workload import BATCH, WHOLE, Access, M, N, Sizes, Workload
from gemmc.passes.planning.size_classes import row_class, row_octave
from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.errors import Error

# The longest row that one CTA reduces by itself: 32 elements in each of 512 threads.
LONGEST_ROW = 16384
_WARPS, _ELEMENTS_PER_WARP = 8, 512
# Each element that an index picks is a request of its own. CTAs that start early crowd onto the
# few SMs that the kernel before leaves idle, so those must be brief.
_PICKED_PER_WARP = 128
# Wider tiles would leave more threads idle at the end of a row.
_USUAL_WIDTH = 1024
# A side of a warp's square. A row or a column of it in f64 fills the warp's scratch.
_SQUARE, _SQUARES_PER_SIDE = 32, 4
_LONGEST_RUN = 8
# The longest column that a thread reduces by itself.
LONGEST_COLUMN = 16


def sweep_config(workload: Workload, sizes: Sizes, bounded: Collection[str]) -> Config:
    """Along the `bounded` axes, the kernel need not take much more than `sizes`."""
    along, atom = _contiguous_dim(workload), SWEEP
    if M in bounded and sizes.m <= LONGEST_COLUMN and _reduces_only_columns(workload):
        strip = WARP_SIZE * _LONGEST_RUN
        width = min(1 << (max(sizes.n, strip) - 1).bit_length(), _USUAL_WIDTH)
        atom, warps, tile = COLUMN_SWEEP, (1, width // strip), (row_octave(sizes.m), width)
    elif _is_square(workload):
        warps = _SQUARES_PER_SIDE, _SQUARES_PER_SIDE
        tile = _SQUARE * warps[0], _SQUARE * warps[1]
    else:
        length = sizes.n if along == COLUMN else row_class(sizes.m)
        windows = [each.after[along] for each in workload.reshapes]
        if N in bounded and along == COLUMN and WHOLE in windows and length <= LONGEST_ROW:
            atom = ROW_SWEEP
        width = 1 << (max(length, 1) - 1).bit_length()
        width = max(width if atom == ROW_SWEEP else min(width, _USUAL_WIDTH), WARP_SIZE, *windows)
        elements = _PICKED_PER_WARP if _picks_elements(workload) else _ELEMENTS_PER_WARP
        # Each thread pays for a long row's reduction, so fewer of them take more elements.
        strip = min(width, elements * (1 + (width > _USUAL_WIDTH)))
        height = max(elements // strip, 1)
        down = max(_WARPS * elements // (height * width), 1)
        if along == COLUMN and workload.inputs[0].block_along(BATCH) != WHOLE:
            # A batch of short matrices, such as each token's heads, would leave warps idle.
            down = min(down, max(row_octave(sizes.m) // height, 1))
        warps, tile = (down, width // strip), (down * height, width)
    if along == ROW:
        tile, warps = tile[::-1], warps[::-1]
    return Config(atom, (*tile, 1), warps, 1, (1, 1), "multistage", 1, False, 1)


def check_sweep_config(workload: Workload, config: Config) -> None:
    """A sweep's config is no choice of the user's: it must be one that the rule gives."""
    sizes = Sizes(m=config.tile[ROW], n=config.tile[COLUMN])
    bounded = {ROW_SWEEP: [N], COLUMN_SWEEP: [M]}.get(config.atom, [])
    if config != (wanted := sweep_config(workload, sizes, bounded)):
        raise Error(f"a sweep takes no presets; leave its config out, or write {wanted.to_dict()}")


def sweep_layout(workload: Workload, config: Config) -> RegisterLayout:
    """A thread holds a run of each of some neighbouring rows, so that it can store either way."""
    along = _contiguous_dim(workload)
    across = 1 - along
    length, height = (config.tile[dim] // config.warps[dim] for dim in (along, across))
    widest = max(DTYPES[each.dtype].bytes for each in _matrices(workload))
    run = min(CELL_BYTES // widest, _LONGEST_RUN, length * height // WARP_SIZE)
    lanes = min(length // run, WARP_SIZE)
    rows = height * lanes // WARP_SIZE
    own = RegisterLayout((), ()).repeat(run, along).repeat(rows, across)
    lane = Digit(lanes, along, run), Digit(WARP_SIZE // lanes, across, rows)
    warp = RegisterLayout(own.register, tuple(digit for digit in lane if digit.extent > 1))
    warp = warp.repeat(length // (lanes * run), along)
    return warp.spread(config.warps[along], along).spread(config.warps[across], across)


def _contiguous_dim(workload: Workload) -> int:
    return COLUMN if workload.inputs[0].contiguous_axis == N else ROW


def _matrices(workload: Workload) -> list[Access]:
    """The tensors that have rows and columns, from the swept one."""
    tensors = (*workload.inputs, *workload.results)
    return [each for each in tensors if WHOLE not in (each.block_along(M), each.block_along(N))]


def _reduces_only_columns(workload: Workload) -> bool:
    """Whether a batch of gathered rows has no windows but whole columns, and has those.

    The number of rows that are combined is seldom changed, so a kernel may limit it.
    """
    covers = {cover for each in workload.reshapes for cover in (each.before, each.after)}
    is_plain = all(x.contiguous_axis == N and max(x.blocks) == 1 for x in _matrices(workload))
    has_batch = any(x.gathered and BATCH in x.axes for x in workload.inputs)
    is_within = not any(each.across_batch for each in workload.reshapes)
    return has_batch and is_plain and is_within and covers == {(1, 1), (WHOLE, 1)}


def _picks_elements(workload: Workload) -> bool:
    """Whether it only maps an array that is gathered an element at a time."""
    swept = workload.inputs[0]
    return swept.gathered and swept.align == DTYPES[swept.dtype].bytes and not workload.reshapes


def _is_square(workload: Workload) -> bool:
    across = 1 - _contiguous_dim(workload)
    orders = {x.contiguous_axis for x in _matrices(workload) if max(x.blocks) == 1}
    return len(orders) > 1 or any(each.after[across] != 1 for each in workload.reshapes)
