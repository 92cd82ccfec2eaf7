"""The one test of whether a config can be built, for the search and for a user's preset alike."""

from __future__ import annotations

import itertools

from gemmc.dialect.hardware.copy_kinds import MAX_BOX_EXTENT
from gemmc.dialect.hardware.layouts import CELL_BYTES, COLUMN, ROW, SWIZZLE_ROWS, TENSOR_COLUMNS
from gemmc.dialect.hardware.targets import KB, WARPGROUP_WARPS
from gemmc.dialect.plan.config import STREAM, cross
from gemmc.dialect.plan.kernel_plan import OPERANDS
from gemmc.dialect.plan.workload import WHOLE, K, M, N
from gemmc.passes.planning.candidate import Candidate
from gemmc.passes.planning.resources import MAX_SPLITS, SUBTILE_COLUMNS
from gemmc.runtime.dtypes import DTYPES

MAX_STAGES = 32
MAX_RASTER = 1024
MAX_WARPS = 16
MAX_CONSUMER_WARPS = 8
# These say where something starts, and have no windows.
_STARTS = ("crop", "piece")


def reason_against(candidate: Candidate) -> tuple[int, str] | None:
    """How many rules it passes, which tells how near it is to legal, and why it fails the next."""
    for passed, rule in enumerate(_RULES):
        if reason := rule(candidate):
            return passed, reason
    return None


def _schedule(candidate: Candidate) -> str | None:
    config, target = candidate.config, candidate.target
    if config.stages > MAX_STAGES:
        return f"stages = {config.stages} is past the limit of {MAX_STAGES}"
    if config.raster > MAX_RASTER:
        return f"raster = {config.raster} is past the limit of {MAX_RASTER}"
    if candidate.schedule.specialized and not target.has_register_trading:
        return (
            f"the {config.schedule} schedule needs a producer warpgroup, which {target.name} "
            "cannot run; it takes the multistage schedule"
        )
    schedule = candidate.schedule
    if candidate.atom.uses_tensor_memory and (
        not schedule.specialized or schedule.consumer_groups > 1
    ):
        return f"{config.atom} takes the cooperative schedule; got {config.schedule}"
    return None


def _warps(candidate: Candidate) -> str | None:
    warps, atom, schedule = candidate.config.warps, candidate.atom, candidate.schedule
    if any(count.bit_count() != 1 for count in warps):
        return f"warps = {cross(warps)} must be powers of two"
    if warps[ROW] % atom.warps:
        return f"{atom.name} needs a multiple of {atom.warps} warps along M; got {cross(warps)}"
    least, most = 1, MAX_WARPS
    if schedule.specialized:
        least, most = WARPGROUP_WARPS, MAX_CONSUMER_WARPS // schedule.consumer_groups
    if not least <= candidate.tile_warps <= most:
        allowed = f"{least} to {most}" if least < most else str(most)
        return f"the {schedule.name} schedule takes {allowed} warps a tile; got {cross(warps)}"
    return None


def _tile(candidate: Candidate) -> str | None:
    tile, warps, atom = candidate.config.tile, candidate.config.warps, candidate.atom
    columns = atom.column_unit(candidate.footprint[COLUMN] // warps[COLUMN]) * warps[COLUMN]
    if atom.uses_tensor_memory:
        columns = atom.column_unit(candidate.footprint[COLUMN])
    down, across = candidate.workload.accumulators
    unit = (atom.m * warps[ROW] // atom.warps * down, columns * across, atom.k)
    if any(extent % step for extent, step in zip(tile, unit, strict=True)):
        return (
            f"tile = {cross(tile)} must be a multiple of {cross(unit)} "
            f"for {atom.name} on {cross(warps)} warps"
            + f", with {down * across} gates"
            * (down * across > 1)
        )
    deepest = MAX_BOX_EXTENT * min(
        DTYPES[access.dtype].per_byte for access in candidate.workload.operands
    )
    if max(tile[:2]) > MAX_BOX_EXTENT or tile[2] > deepest:
        limit = (MAX_BOX_EXTENT, MAX_BOX_EXTENT, deepest)
        return f"tile = {cross(tile)} is past the limit of {cross(limit)}"
    return None


def _operands(candidate: Candidate) -> str | None:
    tile = candidate.config.tile
    if reason := candidate.recipe.reason_against(tile[2]):
        return reason
    # No other compiler's kernel has shown how `tcgen05` reads a tile that is not swizzled.
    least = CELL_BYTES * (2 if candidate.atom.uses_tensor_memory else 1)
    for path, layout in zip(candidate.recipe.paths, candidate.stage_layouts, strict=True):
        if layout.swizzle < least or layout.rows % SWIZZLE_ROWS:
            return (
                f"tile = {cross(tile)} keeps its {path.access.dtype} tile in {layout.rows} rows "
                f"of {layout.swizzle} bytes; it needs multiples of {SWIZZLE_ROWS} and {least}"
            )
    tiled = candidate.tiled
    if candidate.scale_layouts and tiled.width < tiled.columns and tiled.width.bit_count() > 1:
        return f"warps that load block scales need a power of two of columns; got {tiled.width}"
    return None


def _cluster(candidate: Candidate) -> str | None:
    cluster, target, atom = candidate.config.cluster, candidate.target, candidate.atom
    if cluster[ROW] % atom.ctas:
        return f"{atom.name} needs a multiple of {atom.ctas} CTAs along M; got {cross(cluster)}"
    if candidate.cluster_size == 1:
        return None
    if atom.uses_tensor_memory:
        reason = f"{atom.name} takes a cluster of {atom.ctas}x1; got {cross(cluster)}"
        return None if cluster == (atom.ctas, 1) else reason
    if candidate.cluster_size > target.max_cluster:
        return (
            f"cluster = {cross(cluster)} has {candidate.cluster_size} CTAs; "
            f"{target.name} allows {target.max_cluster}"
        )
    if any(operand.gathered for operand in candidate.workload.operands):
        return f"cluster = {cross(cluster)} shares operands by TMA, which copies no gathered rows"
    if not candidate.copies_by_tma:
        lhs, rhs = candidate.workload.lhs.align, candidate.workload.rhs.align
        return (
            f"cluster = {cross(cluster)} shares operands by TMA, which needs them unconverted and "
            f"aligned to 16 bytes; they are aligned to {lhs} and {rhs}"
        )
    layouts = *candidate.stage_layouts, *candidate.metadata_layouts
    for layout, multicast in zip(layouts, itertools.cycle(reversed(cluster))):
        if layout.rows % (multicast * layout.row_unit):
            return (
                f"cluster = {cross(cluster)} splits {layout.rows} rows of an operand "
                f"{multicast} ways; each part must be a multiple of {layout.row_unit}"
            )
    return None


def _pair(candidate: Candidate) -> str | None:
    """Only the first CTA of a pair learns that a stage is full, and only from TMA."""
    if (atom := candidate.atom).ctas == 1:
        return None
    if not candidate.copies_by_tma or candidate.threads_copy_scales:
        return (
            f"{atom.name} needs TMA for all its copies: operands that are unconverted and aligned "
            "to 16 bytes, no gathered rows, and along K no scales but swizzled ones, for multiples "
            "of 128 columns"
        )
    if candidate.workload.tiles.grouped_axis == K:
        return f"{atom.name} takes no groups along K"
    return None


def _split(candidate: Candidate) -> str | None:
    split, workload = candidate.config.split_k, candidate.workload
    if split == STREAM:
        reason = "stream-K needs tiles of equal depth, which groups lack"
        return None if workload.tiles.are_uniform else reason
    assert isinstance(split, int)
    if split > MAX_SPLITS:
        return f"split_k = {split} is past the limit of {MAX_SPLITS}"
    if split > 1 and not candidate.splitting.most_tiles(split):
        return f"split_k = {split} needs more workspace for one cluster's tiles than a call has"
    return None


def _pieces(candidate: Candidate) -> str | None:
    """An accumulator takes its rows, and its columns, from one array."""
    for piece in (each.after for each in candidate.workload.reshapes if each.kind == "piece"):
        size = max(piece)
        if size % (extent := candidate.accumulator_shape[piece.index(size)]):
            return (
                f"tile = {cross(candidate.config.tile)} takes {extent} lines of an operand at a "
                f"time, which must divide the {size} that its pieces are multiples of"
            )
    return None


def _heads(candidate: Candidate) -> str | None:
    """A subtile lies on one side of a range's start, and a tile holds all that it combines."""
    reshapes, shape = candidate.workload.reshapes, candidate.accumulator_shape
    if not any(each.kind in ("crop", "exchange", "period") for each in reshapes):
        return None
    for each in reshapes:
        size = max(each.after)
        run = candidate.tiled.accumulator_layout.warp_extent(each.after.index(size))
        run = run if run % SUBTILE_COLUMNS else SUBTILE_COLUMNS
        if each.kind == "crop" and size % run:
            need = f"a warp stores runs of {run}, which must divide a range's start, {size}"
        elif each.kind in ("exchange", "reduce") and candidate.spans_tiles(each):
            need = f"those must hold the epilogue's windows of {cross(each.after)}"
        else:
            continue
        return f"tile = {cross(candidate.config.tile)} multiplies {cross(shape)} at a time; {need}"
    return None


def _windows(candidate: Candidate) -> str | None:
    workload, config = candidate.workload, candidate.config
    if not workload.reshapes and all({*a.blocks} <= {1, WHOLE} for a in workload.inputs):
        return None
    layout = candidate.tiled.accumulator_layout
    covers = [c for x in workload.reshapes if x.kind not in _STARTS for c in (x.before, x.after)]
    covers += [(access.block_along(M), access.block_along(N)) for access in workload.inputs]
    for window in map(candidate.window, covers):
        if not layout.has_windows(window):
            return (
                f"tile = {cross(config.tile)} on {cross(config.warps)} warps multiplies "
                f"{cross(layout.shape)} elements at a time, of which a warp holds runs of "
                f"{cross(map(layout.warp_extent, (ROW, COLUMN)))}; the epilogue's windows of "
                f"{cross(window)} must divide each of those or be a multiple of it"
            )
    return None


def _registers(candidate: Candidate) -> str | None:
    config = candidate.config
    if candidate.needed_registers > candidate.available_registers:
        return (
            f"tile = {cross(config.tile)} on {cross(config.warps)} warps needs "
            f"{candidate.needed_registers} registers a thread, {candidate.accumulator_registers} "
            f"of them for the accumulator; the {config.schedule} schedule has "
            f"{candidate.available_registers}"
        )
    return None


def _stages(candidate: Candidate) -> str | None:
    config, target = candidate.config, candidate.target
    if (total := candidate.shared_bytes()) > target.shared_bytes:
        operands = candidate.shared_sizes()[OPERANDS]
        return (
            f"tile = {cross(config.tile)} with stages = {config.stages} needs "
            f"{-(-total // KB)} KB of shared memory ({operands // KB} KB for the "
            f"operands); {target.name} has {target.shared_bytes // KB} KB"
        )
    if (columns := sum(candidate.tensor_columns().values())) > TENSOR_COLUMNS:
        return (
            f"tile = {cross(config.tile)} with stages = {config.stages} needs {columns} columns "
            f"of tensor memory; {target.name} has {TENSOR_COLUMNS}"
        )
    return None


_RULES = (
    _schedule,
    _warps,
    _tile,
    _operands,
    _cluster,
    _pair,
    _split,
    _pieces,
    _heads,
    _windows,
    _registers,
    _stages,
)
