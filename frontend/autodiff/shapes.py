"""The derivatives of what changes a value's shape: broadcasts, views, steps and reductions.

A rule takes the value `y` and its cotangent `g`, which need only broadcast to the shape of `y`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

from gemmc.dialect.plan.workload import WHOLE
from gemmc.frontend.autodiff.cotangents import Piece, Shares, Term
from gemmc.frontend.autodiff.quantized import QUANTIZE
from gemmc.frontend.autodiff.tape import Tape, value_of
from gemmc.frontend.specialize.shape_inference import Shape
from gemmc.frontend.tracing.arithmetic import float_op
from gemmc.frontend.tracing.functions import exp, iota, where
from gemmc.frontend.tracing.record_gather import gathered
from gemmc.frontend.tracing.record_views import ranged
from gemmc.frontend.tracing.shape_functions import concatenate, pool
from gemmc.frontend.tracing.tracer import Tracer
from gemmc.runtime.format.aliases import CONCAT


def rounded(tape: Tape, g: Tracer, dtype: str) -> Tracer:
    """A cast. A concatenation's parts are cast, so that their kernels store nothing wider."""
    if tape.node(g).op != CONCAT:
        return g.astype(dtype)
    return concatenate([x.astype(dtype) for x in tape.operands(g)], int(tape.node(g).detail))


def summed_to(tape: Tape, g: Tracer, shape: Shape) -> Tracer:
    """Undoes the broadcast of a value of that shape to the shape of `g`."""
    own = tape.shape(g)
    added = len(own) - len(shape)
    widened = [at for at, n in enumerate(shape, added) if n == 1 and own[at] != 1]
    if widened:
        totals = g.sum((*range(added), *widened), keepdims=True)
        return totals.flatten(0, added) if added else totals
    if not added:
        return g
    # The kernels of a concatenation's parts can sum them in passing.
    if (node := tape.node(g)).op == CONCAT and int(node.detail) >= added:
        sums = [x.sum(tuple(range(added))) for x in tape.operands(g)]
        return concatenate(sums, int(node.detail) - added)
    return g.sum(tuple(range(added)))


def of_transpose(tape: Tape, y: Tracer, g: Tracer) -> Shares:
    g = tape.with_new_axis(g, 0) if g.ndim == 1 else g
    return [(tape.operands(y)[0], Term(g.mT if g.ndim else g))]


def of_refold(tape: Tape, y: Tracer, g: Tracer) -> Shares:
    (x,), node = tape.operands(y), tape.node(y)
    axis, g = int(node.detail), tape.filled(g, tape.shape(y))
    if joined := tape.shape(x)[axis : axis + node.start[0]]:
        return [(x, Term(tape.refolded(g, axis, len(node.block), joined)))]
    first = max(axis - 1, 0)  # The axis is new, so it joins a neighbour.
    return [(x, Term(g.flatten(first, first + 1)))]


def of_concatenation(tape: Tape, y: Tracer, g: Tracer) -> Shares:
    parts, axis = tape.operands(y), int(tape.node(y).detail)
    whole = value_of(tape.filled(g, tape.shape(y)))
    starts = [0, *itertools.accumulate(int(tape.shape(x)[axis]) for x in parts[:-1])]
    ranges = itertools.pairwise([*starts, None])
    return [
        (x, Term(Tracer(ranged(whole, axis, start or 0, stop), "")))
        for x, (start, stop) in zip(parts, ranges, strict=True)
    ]


def of_range(tape: Tape, y: Tracer, g: Tracer) -> Shares:
    (x,), node = tape.operands(y), tape.node(y)
    axis, start = int(node.detail), node.block[0]
    start += tape.shape(x)[axis] if start < 0 else 0
    return [(x, Piece(tape.filled(g, tape.shape(y)), axis, start, start + tape.shape(y)[axis]))]


def of_split(tape: Tape, y: Tracer, g: Tracer) -> Shares:
    (x,), node, shape = tape.operands(y), tape.node(y), tape.shape(y)
    axis = node.block.index(max(node.block))
    start = node.start[axis] * shape[axis]
    return [(x, Piece(tape.filled(g, shape), axis, start, start + shape[axis]))]


def joined(tape: Tape, pieces: Sequence[Piece], shape: Shape) -> list[Tracer]:
    """Cotangents of that shape. Pieces that do not overlap make one, with zeros between them."""
    runs: list[list[Piece]] = []
    for piece in sorted(pieces, key=lambda piece: piece.start):
        fitting = (run for run in runs if run[-1].axis == piece.axis)
        if run := next((run for run in fitting if run[-1].stop <= piece.start), None):
            run.append(piece)
        else:
            runs.append([piece])
    return [_padded(tape, run, shape) for run in runs]


def _padded(tape: Tape, run: Sequence[Piece], shape: Shape) -> Tracer:
    axis, dtype, parts = run[0].axis, run[0].cotangent.dtype, []

    def gap(start: int, stop: int) -> list[Tracer]:
        sizes = (*shape[:axis], stop - start, *shape[axis + 1 :])
        return [] if start == stop else [tape.zeros(sizes).astype(dtype)]

    for end, piece in zip([0, *(piece.stop for piece in run)], run, strict=False):
        parts += [*gap(end, piece.start), piece.cotangent]
    return concatenate([*parts, *gap(run[-1].stop, shape[axis])], axis)


def of_steps(tape: Tape, y: Tracer, g: Tracer) -> Shares:
    node = tape.node(y)
    return [(tape.operands(y)[0], Term(_repeated(tape, g, y, node.start)))]


def of_pool(tape: Tape, y: Tracer, g: Tracer) -> Shares:
    (x,), node = tape.operands(y), tape.node(y)
    if node.detail in ("sum", "mean"):
        g = g / math.prod(node.block) if node.detail == "mean" else g
        return [(x, Term(_repeated(tape, g, y)))]
    best = _repeated(tape, y, y)
    is_best = tape.pin(x) == best
    ties = pool(is_best.astype(y.dtype), (node.block[-2], node.block[-1]))
    return [(x, Term(where(is_best, _repeated(tape, g / ties, y), _nan_or_zero(best))))]


def _repeated(tape: Tape, g: Tracer, y: Tracer, only: Sequence[int] = ()) -> Tracer:
    """Lays each element over its window or step of `y`, or `only` at these offsets in it."""
    g, cut = tape.filled(g, tape.shape(y)), []
    for axis, (extent, size) in enumerate(zip(tape.shape(y), tape.node(y).block, strict=True)):
        if size > 1:
            index = iota(tape.zeros((extent * size,)), 0) // size
            g = Tracer(gathered(value_of(g), value_of(index), axis), "")
            cut += [(axis, size)]
    for axis, size in cut if only else ():
        g = where(iota(g, axis) % size == only[axis], g, 0)
    return g


def of_reduction(
    tape: Tape, y: Tracer, g: Tracer, counted: Callable[[], Tracer] | None = None
) -> Shares:
    """`counted` gives the elements that took part, if not all did."""
    (x,), node = tape.operands(y), tape.node(y)
    axes = tuple(axis for axis, size in enumerate(node.block) if size == WHOLE)
    if max(node.block, default=1) > 1:
        raise tape.refusal(y, QUANTIZE)

    def kept(total: Tracer) -> Tracer:
        """With the axes that the reduction dropped, where broadcasting would not add them."""
        for axis in reversed(axes if y.ndim < x.ndim else ()):
            behind = sum(other > axis for other in range(x.ndim))
            if total.ndim > behind:
                total = tape.with_new_axis(total, total.ndim - behind)
        return total

    def count(flags: Tracer) -> Tracer:
        return flags.astype(y.dtype).sum(axes, keepdims=True)

    if node.detail == "sum":
        return [(x, Term(kept(g)))]
    if node.detail == "mean":
        extents = (tape.shape(x)[axis] for axis in axes)
        size = count(counted()) if counted else tape.size(math.prod(extents)).astype(y.dtype)
        return [(x, Term(kept(g) / size))]
    if node.detail == "logsumexp":
        # No FMA may take `x` unrounded, since `y` saw it rounded.
        powers = exp(Tracer(float_op("arith.subf", value_of(x), value_of(kept(y))), ""))
        powers = where(counted(), powers, 0) if counted else powers
        # Beside a mask of -1e9, `y` has lost the count of equal terms, so these may not sum to 1.
        return [(x, Term(kept(g), powers / powers.sum(axes, keepdims=True)))]
    # Equal elements share the gradient.
    is_best = tape.pin(x) == kept(y)
    is_best = is_best & counted() if counted else is_best
    return [(x, Term(where(is_best, kept(g) / count(is_best), _nan_or_zero(kept(y)))))]


def _nan_or_zero(extremum: Tracer) -> Tracer:
    """A NaN equals none of its elements, and must not vanish from their gradients."""
    return where(extremum == extremum, 0, extremum)
