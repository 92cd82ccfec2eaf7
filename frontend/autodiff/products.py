"""The derivatives of products, values of each group and gathers, all of which are products."""

from __future__ import annotations

import math

from gemmc.dialect.rules.graph import TRANSPOSE, Nodes
from gemmc.dialect.rules.operands import WIDENINGS
from gemmc.dialect.rules.stored_arrays import StoredArray, stored_arrays
from gemmc.frontend.autodiff.cotangents import Shares, Term
from gemmc.frontend.autodiff.quantized import decoded
from gemmc.frontend.autodiff.shapes import rounded, summed_to
from gemmc.frontend.autodiff.tape import Tape, number_of
from gemmc.frontend.tracing.functions import iota, where
from gemmc.frontend.tracing.matmul_functions import matmul
from gemmc.frontend.tracing.tracer import Tracer


def cotangent_type(nodes: Nodes, product: int) -> str:
    """What a product's cotangent is rounded to, so that it multiplies as fast as the operands."""
    operands = (array for array in stored_arrays(nodes, product) if array.role == "operand")
    types = {nodes[_as_widened(nodes, array)].dtype for array in operands}
    if nodes[product].dtype == "f64":
        return "f64"
    return next((dtype for dtype in ("f32", "bf16", "f16") if dtype in types), "bf16")


def _as_widened(nodes: Nodes, array: StoredArray) -> int:
    return next((link for link in array.links if nodes[link].op in WIDENINGS), array.node)


def of_product(tape: Tape, y: Tracer, g: Tracer) -> Shares:
    dtype = cotangent_type(tape.nodes, number_of(y))
    lhs, rhs, *ends = tape.operands(y)
    g = rounded(tape, tape.filled(g, tape.shape(y)), dtype)
    a, b = (decoded(tape, x, dtype, x is lhs) for x in (lhs, rhs))
    precision = tape.node(y).options.precision
    if ends:
        return _of_grouped(tape, (lhs, rhs), (a, b), g, ends[0], precision)

    # A vector is a matrix of one line.
    if b.ndim == 1:
        b, g = tape.with_new_axis(b, 1), _with_axis(tape, g, g.ndim)
    if a.ndim == 1:
        a, g = tape.with_new_axis(a, 0), tape.with_new_axis(g, g.ndim - 1)
    # The leading axes are more rows to a matrix that they share.
    shares_b = b.ndim == 2 < a.ndim
    rows, cotangents = (x.flatten(0, -2) if shares_b else x for x in (a, g))
    shares: Shares = []
    for x, matrix, left, right in ((lhs, a, g, b.mT), (rhs, b, rows.mT, cotangents)):
        shape = tape.shape(matrix)
        if tape.node(x).op == TRANSPOSE:  # The other way round, no kernel transposes its result.
            (x,), left, right, shape = tape.operands(x), right.mT, left.mT, tape.shape(matrix.mT)
        total = summed_to(tape, matmul(left, right, precision=precision), shape)
        shares.append((x, Term(total.flatten() if x.ndim == 1 else total)))
    return shares


def _of_grouped(
    tape: Tape,
    operands: tuple[Tracer, Tracer],
    matrices: tuple[Tracer, Tracer],
    g: Tracer,
    ends: Tracer,
    precision: str | None,
) -> Shares:
    """Groups of rows and groups along K are each other's adjoints."""
    (lhs, rhs), (a, b) = operands, matrices

    def product(left: Tracer, right: Tracer) -> Tracer:
        return matmul(left, right, ends=ends, precision=precision)

    if b.ndim == 2:
        return [(lhs, Term(product(b, g.mT).mT)), (rhs, Term(product(a.mT, g)))]
    if tape.node(rhs).op == TRANSPOSE:
        return [(lhs, Term(product(g, b.mT))), (tape.operands(rhs)[0], Term(product(g.mT, a)))]
    return [(lhs, Term(product(g, b.mT))), (rhs, Term(product(a.mT, g)))]


def of_per_group(tape: Tape, y: Tracer, g: Tracer) -> Shares:
    """A row of ones sums each group's rows."""
    source, ends = tape.operands(y)
    g = rounded(tape, tape.filled(g, tape.shape(y)), _summed_in(source))
    ones = (tape.zeros((1, tape.shape(y)[0])) + 1).astype(g.dtype)
    sums = matmul(ones, g, ends=ends)
    return [(source, Term(sums.flatten(0, -source.ndim)))]


def of_take(tape: Tape, y: Tracer, g: Tracer) -> Shares:
    """A matrix of flags sums the lines that each index took, in a fixed order."""
    (source, index), axis = tape.operands(y), int(tape.node(y).detail)
    shape, dtype = tape.shape(source), _summed_in(source)
    g = rounded(tape, tape.filled(g, tape.shape(y)), dtype)
    if index.ndim > 1:
        g, index = g.flatten(axis, axis + index.ndim - 1), index.flatten()
    places = iota(tape.zeros((shape[axis], *tape.shape(index))), 0)
    flags = (places == index).astype(dtype)
    inner = shape[axis + 1 :]
    g = g.flatten(axis + 1) if inner[1:] else g

    def summed(lines: Tracer) -> Tracer:
        return flags @ lines.astype(dtype) if inner else lines.astype(dtype) @ flags.mT

    # Times a flag of 0, what is not finite would reach every line. So that is counted apart, and a
    # NaN as both infinities.
    is_under, is_over = g < math.inf, g > -math.inf
    total = summed(where(is_under & is_over, g, 0))
    for is_short_of, infinity in ((is_under, math.inf), (is_over, -math.inf)):
        total = where(summed(~is_short_of) > 0, total + infinity, total)
    return [(source, Term(tape.refolded(total, axis + 1, 1, inner) if inner[1:] else total))]


def _summed_in(source: Tracer) -> str:
    """The operands' type in a product that only adds cotangents up."""
    return source.dtype if source.dtype in ("f64", "f32", "f16") else "bf16"


def _with_axis(tape: Tape, x: Tracer, axis: int) -> Tracer:
    return tape.with_new_axis(x, axis) if x.ndim else (x + tape.zeros((1,))).astype(x.dtype)
