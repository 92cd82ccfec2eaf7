"""Turns a labelled graph and its layout into a `Problem`: the products, then the epilogue.

Steps are written in the product's own orientation, (batch, m, n), whatever transposes the user
wrote: only arguments and results are transposed. A reduced dimension stays, with extent 1, so a
value that is computed from the product differs from it only in its *frame*: the granularity of
each dimension. Any other value is computed in the frame of its user, and over just the dimensions
that its operands have, so a bias is cast before it is broadcast.
"""

from __future__ import annotations

import math
import re

from gemmc.dialect.plan.workload import BATCH, WHOLE, K, M, N, swap_last_two
from gemmc.dialect.rules.axes import Label, Use, axes_of
from gemmc.dialect.rules.graph import (
    APPEND,
    ARGUMENT,
    BROADCAST,
    CONSTANT,
    CONVERT,
    CROP,
    DECOMPRESS,
    EXCHANGE,
    GROUPED_MATMUL,
    GUARD,
    IOTA,
    LONE,
    MATMUL,
    PER_GROUP,
    POOL,
    REDUCE,
    RESHAPES,
    ROOTS,
    SCALE,
    SLICE,
    SPLIT,
    SPREAD,
    SWEEP,
    SWIZZLED,
    TAKE,
    TRANSPOSE,
    array_under,
)
from gemmc.dialect.rules.signature import divisions_of, is_exact
from gemmc.frontend.errors import error_at
from gemmc.frontend.specialize.axis_folding import INDEXED, RESULT_DIMS, Frame, Layout, loaded_dims
from gemmc.frontend.specialize.axis_labelling import GROUP, Labelling
from gemmc.frontend.specialize.binding import Binding
from gemmc.frontend.specialize.problem import Built, Problem, ProblemSteps, stored_type


def build_problem(name: str, labelling: Labelling, layout: Layout, binding: Binding) -> Problem:
    graph, builder = labelling.graph, _Builder(labelling, layout, binding)
    results, steps = builder.build(), builder.steps
    placements = (*(source.placement for source in binding.sources), *layout.results)
    interleaved = {
        graph.nodes[array_under(graph.nodes, node)].detail
        for node in graph.nodes
        if node.packing and node.packing.interleaved
    }
    return Problem(
        _symbol(name),
        tuple(steps.steps),
        tuple(result.step for result in results),
        tuple(placement.align if placement else None for placement in placements),
        tuple(
            (position, placement.dims.index(K))
            for position, placement in enumerate(placements)
            if placement and placement.packed_axis is not None
        ),
        tuple(i for i, source in enumerate(binding.sources) if source.position in interleaved),
        binding.depth,
        _has_ragged_parts(labelling),
        tuple(parameter.name for parameter in binding.signature.arguments),
        tuple(steps.sites),
    )


def _has_ragged_parts(labelling: Labelling) -> bool:
    """Whether a part starts inside a block of scales."""
    parts = labelling.parts
    return any(
        label.block > 1 and labelling.extents[label.full] // parts[label.axis] % label.block
        for use, operands in labelling.uses.items()
        if labelling.node(use).op == SCALE
        for label in operands[1].labels
        if label.axis in parts
    )


def _symbol(name: str) -> str:
    """A name that PTX accepts."""
    symbol = re.sub(r"[^A-Za-z0-9_]", "", name).lstrip("_0123456789")
    return symbol or "kernel"


class _Builder:
    def __init__(self, labelling: Labelling, layout: Layout, binding: Binding) -> None:
        self._labelling = labelling
        self._layout = layout
        self.steps = ProblemSteps(labelling.site(labelling.product))
        for index, (_, dtype, placement) in enumerate(binding.sources):
            dims = placement.dims if placement else None
            self.steps.add(ARGUMENT, stored_type(dtype), dims, detail=index)
        self._parameters = {
            use: Built(number, layout.arguments[use].dims if use in layout.arguments else None)
            for use, number in binding.parameter_of.items()
        }
        # To all that follows, a take is one more parameter.
        takes = (use for use in labelling.uses if labelling.node(use).op == TAKE)
        self._parameters |= {use: self._take(use) for use in takes}
        self._dims = layout.result_dims
        self._full: Frame = tuple(map(Label, self._dims))
        # What is computed from a product, each in its own frame; and the rest, in each user's.
        self._dependents: dict[Use, Built] = {}
        self._others: dict[tuple[Use, Frame], Built] = {}
        # For each frame, a value that has it.
        self._likes: dict[Frame, Built] = {}

    def build(self) -> list[Built]:
        """The results, as they are stored."""
        self._dependents = {use: self._product(use) for use in self._labelling.computed_products}
        self._likes[self._full] = next(iter(self._dependents.values()))
        for use in self._labelling.computed(self._labelling.results):
            node, operands = self._labelling.node(use), self._labelling.read_by(use)
            if node.op in RESHAPES and use.node in self._layout.frames:
                before, after = (self._layout.frames[x.node] for x in (*operands, use))
                self._keep(use, self._reshape(use, self._filling(*operands), before, after))
            elif node.op in (CROP, EXCHANGE):
                self._keep(use, self._along_columns(use, self._filling(*operands)))
            elif node.op not in ROOTS and any(operand in self._dependents for operand in operands):
                frame = self._layout.frames[use.node]
                self._keep(use, self._apply(use, self._in_frame(operands, frame), frame))

        results = []
        for use, placement in zip(self._labelling.results, self._layout.results, strict=True):
            value = self._filling(use)
            value = self.steps.cast(value, stored_type(self.steps.dtype(value)))
            results.append(value if placement.dims == value.dims else self.steps.transpose(value))
        return results

    def _take(self, use: Use) -> Built:
        source, index = (self._parameters[operand] for operand in self._labelling.uses[use])
        dims, steps = loaded_dims(self._labelling, self._layout.arguments, use), self.steps
        steps.site, axis = self._labelling.site(use), (source.dims or ()).index(INDEXED)
        return steps.add(TAKE, steps.dtype(source), dims, source, index, axis=axis)

    def _product(self, product: Use) -> Built:
        node = self._labelling.node(product)
        if node.op == SWEEP:
            array = self._argument(self._labelling.uses[product][0], self._full)
            swept = self.steps.add(SWEEP, self.steps.dtype(array), self._dims, array)
            return self.steps.cast(swept, node.dtype)
        lhs, rhs, *ends = self._labelling.uses[product]
        operands = [self._operand(lhs, depth_axis=-1), self._operand(rhs, depth_axis=-2)]
        operands += [self._parameters[use] for use in ends]
        self.steps.site = self._labelling.site(product)
        options = {name: value for name, value in node.options._asdict().items() if value}
        return self.steps.add(
            GROUPED_MATMUL if ends else MATMUL, node.dtype, self._dims, *operands, **options
        )

    def _operand(self, use: Use, depth_axis: int) -> Built:
        links = self._labelling.chain(use)
        is_sparse = any(self._labelling.node(link).op == DECOMPRESS for link in links)
        value = self._oriented(use, -1 if is_sparse else depth_axis)
        for link in links:
            node = self._labelling.node(link)
            if node.op == CONVERT:
                value = self.steps.add(CONVERT, node.dtype, value.dims, value)
            elif node.op == SCALE:
                value = self._scale(link, value, depth_axis)
            elif node.op == DECOMPRESS:
                value = self._decompress(link, depth_axis)
            elif node.op == APPEND:
                tail = self._oriented(self._labelling.uses[link][1], depth_axis)
                axis = (value.dims or ()).index(N if node.block else K)
                place = {"axis": axis, "ends": node.block} if node.block else {"axis": axis}
                value = self.steps.add(APPEND, node.dtype, value.dims, value, tail, **place)
        return value

    def _decompress(self, use: Use, depth_axis: int) -> Built:
        kept, metadata = (self._oriented(array, -1) for array in self._labelling.uses[use])
        if TRANSPOSE in (self.steps.steps[array.step].op for array in (kept, metadata)):
            raise error_at(
                self.steps.site, "a sparse weight's arrays must stay row-major; load it again"
            )
        value = self.steps.add(DECOMPRESS, self.steps.dtype(kept), kept.dims, kept, metadata)
        return value if depth_axis == -1 else self.steps.transpose(value)

    def _scale(self, use: Use, source: Built, depth_axis: int) -> Built:
        """Scales a source in the product's orientation, which the user's may not have been."""
        factors = [
            self._oriented(factor, depth_axis)
            if factor.labels
            else self._in_frame([factor], self._full)[0]
            for factor in self._labelling.uses[use][1:]
        ]
        node = self._labelling.node(use)
        block, swizzled = node.block, {SWIZZLED: True} if node.detail == SWIZZLED else {}
        block = block if use.labels[depth_axis].axis == K else swap_last_two(block)
        self.steps.site = self._labelling.site(use) or self._labelling.site(self._labelling.product)
        return self.steps.add(SCALE, "f32", source.dims, source, *factors, block=block, **swizzled)

    def _oriented(self, use: Use, depth_axis: int) -> Built:
        """The argument behind a use, with K as its `depth_axis`."""
        value = self._parameters[self._labelling.chain(use)[0]]
        return value if (value.dims or ())[depth_axis] == K else self.steps.transpose(value)

    def _keep(self, use: Use, value: Built) -> None:
        self._dependents[use] = value
        self._likes.setdefault(self._layout.frames[use.node], value)

    def _filling(self, use: Use) -> Built:
        """A value in its own frame, over all the dimensions."""
        frame = self._layout.frames[use.node]
        (value,) = self._in_frame([use], frame)
        return value if value.dims == self._dims else self.steps.broadcast(value, self._like(frame))

    def _in_frame(self, uses: list[Use], frame: Frame) -> list[Built]:
        others = [use for use in uses if use not in self._dependents]
        for use in self._labelling.computed(others, stops=RESHAPES):
            if (use, frame) in self._others:
                continue
            if self._labelling.node(use).op in RESHAPES:
                self._others[use, frame] = self._cut_argument(use, frame)
            else:
                operands = [self._others[x, frame] for x in self._labelling.read_by(use)]
                self._others[use, frame] = self._apply(use, operands, frame)
        return [
            self._spread(use, frame) if use in self._dependents else self._others[use, frame]
            for use in uses
        ]

    def _spread(self, use: Use, frame: Frame) -> Built:
        value, own = self._dependents[use], self._layout.frames[use.node]
        if own == frame:
            return value
        return self.steps.broadcast(value, self._like(frame), block=_blocks(frame, own))

    def _apply(self, use: Use, operands: list[Built], frame: Frame) -> Built:
        node, steps = self._labelling.node(use), self.steps
        steps.site = self._labelling.site(use) or steps.site
        if node.op in (ARGUMENT, TAKE):
            return steps.cast(self._argument(use, frame), node.dtype)
        if node.op == IOTA:
            if (dim := self._layout.iotas[use]) is None:
                return steps.add(CONSTANT, "i32", None, detail="0")
            like = self._like(frame)
            return steps.add(IOTA, "i32", self._dims, like, axis=self._dims.index(dim))
        if node.op == BROADCAST and any(node.start):
            period = tuple(max(node.start) * (dim == N) for dim in operands[0].dims or ())
            return steps.broadcast(operands[0], self._like(frame), period=period)
        if node.op in (BROADCAST, TRANSPOSE, SPREAD, PER_GROUP, GUARD, LONE):
            return operands[0]
        tensors = [operand for operand in operands if operand.dims is not None]
        if not tensors:
            return steps.add(node.op, node.dtype, None, *operands, detail=node.detail)
        dims = _in_order({dim for tensor in tensors for dim in tensor.dims or ()})
        narrower = (tensor for tensor in tensors if tensor.dims == dims != self._dims)
        if all(operand.dims == dims for operand in operands):
            like = operands[0]
        else:
            like = next(narrower, None) or self._like(frame)
        operands = [x if x.dims == like.dims else steps.broadcast(x, like) for x in operands]
        return steps.add(node.op, node.dtype, like.dims, *operands, detail=node.detail)

    def _argument(self, use: Use, frame: Frame) -> Built:
        """An argument, turned as the product is. One of each group is laid over the rows."""
        value = self._parameters[use]
        if value.dims and value.dims != _in_order(set(value.dims)):
            value = self.steps.transpose(value)
        if BATCH in self._dims or BATCH not in (value.dims or ()):
            return value
        ends = self._parameters[self._labelling.uses[self._labelling.product][2]]
        dtype = self.steps.dtype(value)
        return self.steps.add(PER_GROUP, dtype, self._dims, value, ends, self._like(frame))

    def _along_columns(self, use: Use, value: Built) -> Built:
        node, axis = self._labelling.node(use), self._dims.index(N)
        self.steps.site = self._labelling.site(use) or self.steps.site
        if node.op == CROP:
            # Nothing may follow a crop, not even a mask's widening.
            value = self.steps.cast(value, dtype := stored_type(node.dtype))
            return self.steps.add(CROP, dtype, self._dims, value, axis=axis, ends=node.block)
        (window,) = node.block
        return self.steps.add(EXCHANGE, node.dtype, self._dims, value, axis=axis, window=window)

    def _cut_argument(self, use: Use, frame: Frame) -> Built:
        """Cuts an argument after laying it over the product, so that the two are cut alike."""
        (source,) = self._labelling.uses[use]
        pairs = zip(source.labels, use.labels, strict=True)
        finer = {before.axis: before for before, after in pairs if before != after}
        before = tuple(map(finer.get, self._dims, frame))
        (value,) = self._in_frame([source], before)
        return self._reshape(use, self.steps.broadcast(value, self._like(before)), before, frame)

    def _reshape(self, use: Use, value: Built, before: Frame, after: Frame) -> Built:
        node, (source,) = self._labelling.node(use), self._labelling.uses[use]
        self.steps.site = self._labelling.site(use) or self.steps.site
        if before == after:
            return value
        if (node.op, node.detail) == (POOL, "mean"):
            return self._window_mean(value, _blocks(before, after))
        if node.op in (REDUCE, POOL):
            exact = {"exact": True} if node.op == POOL else {}
            return self._reduce(value, str(node.detail), _blocks(before, after), **exact)

        def on_matrix(entries: tuple[int, ...], default: int) -> tuple[int, ...]:
            along = dict(zip(axes_of(source.labels), entries, strict=True))
            return tuple(along.get(dim, default) for dim in self._dims[-2:])

        start, size = on_matrix(node.start, 0), on_matrix(node.block, 1)
        if node.op == SPLIT:
            return self.steps.add(SLICE, node.dtype, self._dims, value, part=start, parts=size)
        return self.steps.add(SLICE, node.dtype, self._dims, value, offset=start, step=size)

    def _reduce(self, value: Built, kind: str, block: tuple[int, ...], **exact: bool) -> Built:
        dtype = self.steps.dtype(value)
        return self.steps.add(REDUCE, dtype, self._dims, value, kind=kind, block=block, **exact)

    def _window_mean(self, value: Built, block: tuple[int, ...]) -> Built:
        steps, dtype = self.steps, self.steps.dtype(value)
        total = self._reduce(value, "sum", block, exact=True)
        if GROUP in self._labelling.extents and block[self._dims.index(M)] > 1:
            # A window may hold rows past the last group. Ones made from the value have its rows.
            ones = steps.add("arith.cmpf", "bool", self._dims, value, value, detail="true")
            count = self._reduce(steps.cast(ones, dtype), "sum", block, exact=True)
            return steps.add("arith.divf", dtype, self._dims, total, count)
        share = steps.add(CONSTANT, dtype, None, detail=repr(1 / math.prod(block)))
        factor = steps.broadcast(share, total)
        return steps.add("arith.mulf", dtype, self._dims, total, factor, detail="contract")

    def _like(self, frame: Frame) -> Built:
        """A value that lends a frame's shape. If there is none yet, the product is cut to it."""
        if frame not in self._likes:
            like = self._likes[self._full]
            parts = tuple(self._labelling.parts.get(dim, 1) for dim in self._dims)
            finest = tuple(Label(dim, 1, n) for dim, n in zip(self._dims, parts, strict=True))
            # A kernel reduces the parts of a split, never its full width.
            if max(parts) > 1:
                dtype = self.steps.dtype(like)
                like = self.steps.add(SLICE, dtype, self._dims, like, part=(0, 0), parts=parts[-2:])
            like, even = self._cut_evenly(like, finest, frame)
            self._likes[frame] = (
                like if frame == even else self._reduce(like, "max", _blocks(even, frame))
            )
        return self._likes[frame]

    def _cut_evenly(self, like: Built, fine: Frame, frame: Frame) -> tuple[Built, Frame]:
        """Takes the frame's steps or windows, so that the kernel asks them to divide its sizes."""
        nodes = self._labelling.graph.nodes
        divisions = dict(divisions_of(nodes, self._labelling.uses))
        even = tuple(x if is_exact(x, divisions) else y for x, y in zip(frame, fine, strict=True))
        if even == fine:
            return like, fine
        if any(nodes[number].op == POOL for number in divisions.values()):
            return self._reduce(like, "max", _blocks(fine, even), exact=True), even
        dtype, step = self.steps.dtype(like), _blocks(fine, even)[-2:]
        return self.steps.add(SLICE, dtype, self._dims, like, offset=(0, 0), step=step), even


def _blocks(fine: Frame, coarse: Frame) -> tuple[int, ...]:
    """How many elements of one frame each of the other's covers."""
    return tuple(
        1 if small == large else WHOLE if large.is_whole else large.block // small.block
        for small, large in zip(fine, coarse, strict=True)
    )


def _in_order(dims: set[str]) -> tuple[str, ...]:
    return tuple(dim for dim in RESULT_DIMS if dim in dims)
