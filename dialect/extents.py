"""Gathers what a function's types and hints say about the extents of its problem axes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from mlir import ir

from gemmc.dialect.attributes import argument_attributes, read
from gemmc.dialect.definition import Value
from gemmc.dialect.diagnostics import LocatedError, position_of
from gemmc.dialect.elements import shape_of
from gemmc.dialect.indexing import Axes, Use, body_of, depth_first, operand_uses, result_uses
from gemmc.dialect.operands import links_of
from gemmc.dialect.problem_ops import Scale, count_blocks, spell_shape
from gemmc.dialect.settings import SWAPPED
from gemmc.dialect.workload import AXIS_AFTER_SWAP, BATCH, WHOLE, K, M, N

AXES = (BATCH, M, N, K)
ALIGN, SHAPE_HINT, PACKED_AXIS = "gemm.align", "gemm.shape_hint", "gemm.packed_axis"

# For each dimension of a value, how much of its axis one element covers.
Blocks = tuple[int, ...]


@dataclass(frozen=True)
class Extents:
    """Extents go by the caller's names: m and n are those from before any operand swap.

    Axes that an argument ties together, as m and n in `x @ x.T`, are one extent, which takes the
    name of the first.
    """

    # For each of the caller's axes that the problem has, its extent.
    of_axis: dict[str, str]
    # For each value that a result needs, the extent of each dimension.
    of_value: dict[Value, Axes]
    # For each of those values. Only scales and zeros have blocks other than 1.
    blocks: dict[Value, Blocks]
    static: dict[str, int]
    hinted: dict[str, int]

    def shape(self, value: Value, sizes: Mapping[str, int]) -> tuple[int, ...]:
        """A value's shape when the extents have `sizes`; -1 where they do not settle it."""
        dimensions = zip(self.of_value[value], self.blocks[value], strict=True)
        return tuple(count_blocks(sizes.get(name, -1), block) for name, block in dimensions)

    def counts_blocks(self, value: Value) -> bool:
        """Whether a value is a tensor of scales or zeros."""
        return any(block != 1 for block in self.blocks.get(value, ()))


def extents_of(function: ir.OpView) -> Extents:
    """Raises if two types or hints disagree."""
    reads = list(_reads(function))
    if read(function, SWAPPED):
        reads = [
            (Use(v, tuple(AXIS_AFTER_SWAP[a] for a in axes)), blocks) for (v, axes), blocks in reads
        ]
    extents = Extents(_tie_axes(reads), {}, {}, {}, {})
    for (value, axes), blocks in reads:
        _add_value(function, extents, value, tuple(extents.of_axis[a] for a in axes), blocks)
    for value in extents.of_value:
        _add_static_sizes(function, extents, value)
    for value in filter(extents.counts_blocks, extents.of_value):
        _check_block_counts(function, extents, value)
    # A count of blocks only bounds an extent, so the hints that state one go first.
    for value, hint in sorted(_hints(function), key=lambda pair: extents.counts_blocks(pair[0])):
        # An unused argument runs along no axis.
        if value in extents.of_value:
            _add_hint(function, extents, value, hint)
    return extents


def parameters_of(function: ir.OpView) -> list[tuple[Value, dict[str, object]]]:
    """The arguments and then the returned values, each with its attributes."""
    body = body_of(function)
    *_, terminator = body
    attributes = argument_attributes(function) + argument_attributes(function, "res_attrs")
    return list(zip([*body.arguments, *terminator.operands], attributes, strict=True))


def location_of(value: Value, function: ir.OpView) -> ir.Location:
    """Where a value is defined; the function, if that is all that has a place in a file."""
    return value.location if position_of(value.location) else function.location


def _hints(function: ir.OpView) -> Iterator[tuple[Value, tuple[int, ...]]]:
    for value, attributes in parameters_of(function):
        hint = attributes.get(SHAPE_HINT)
        if isinstance(hint, tuple):
            yield value, hint


def _reads(function: ir.OpView) -> Iterator[tuple[Use, Blocks]]:
    """Every way in which the results use a value, if only for its shape."""

    def unblocked_operands(use: Use) -> list[Use]:
        return operand_uses(use, shapes=not isinstance(use.value.owner, Scale))

    for use in depth_first(result_uses(function), unblocked_operands):
        yield use, (1,) * len(use.axes)
        op = use.value.owner
        if isinstance(op, Scale):
            block = dict(zip(use.axes[-2:], op.block, strict=True))
            for factor in operand_uses(use, shapes=True)[1:]:
                for link in links_of(factor) if factor.axes else ():
                    yield link, tuple(block.get(axis, 1) for axis in link.axes)


def _tie_axes(reads: list[tuple[Use, Blocks]]) -> dict[str, str]:
    """Two axes have one extent when one dimension of a value runs along both, one to one."""
    extent = {axis: axis for use, _ in reads for axis in use.axes}
    first_axis: dict[tuple[Value, int], str] = {}
    for (value, axes), blocks in reads:
        for dim, axis in enumerate(axes):
            if blocks[dim] == 1:
                first = first_axis.setdefault((value, dim), axis)
                kept, dropped = sorted((extent[first], extent[axis]), key=AXES.index)
                if kept != dropped:
                    extent = {a: kept if name == dropped else name for a, name in extent.items()}
    return extent


def _add_value(
    function: ir.OpView, extents: Extents, value: Value, names: Axes, blocks: Blocks
) -> None:
    """A signature has one expression for each size, so all uses must come to the same."""
    first = spell_extents(
        extents.of_value.setdefault(value, names), extents.blocks.setdefault(value, blocks)
    )
    if first != (second := spell_extents(names, blocks)):
        raise LocatedError(
            location_of(value, function),
            f"{value.type} is read both as ({', '.join(first)}) and as ({', '.join(second)}); "
            "pass it as two arguments",
        )


def spell_extents(names: Axes, blocks: Blocks) -> tuple[str, ...]:
    """Sizes as a signature writes them."""
    return tuple(
        {1: name, WHOLE: "1"}.get(block, f"ceildiv({name}, {block})")
        for name, block in zip(names, blocks, strict=True)
    )


def _add_static_sizes(function: ir.OpView, extents: Extents, value: Value) -> None:
    static, names = extents.static, extents.of_value[value]
    for name, block, size in zip(names, extents.blocks[value], shape_of(value), strict=True):
        if block == 1 and size >= 0 and static.setdefault(name, size) != size:
            raise LocatedError(
                location_of(value, function),
                f"{value.type} makes {name} {size}, but another type makes it {static[name]}",
            )


def _check_block_counts(function: ir.OpView, extents: Extents, value: Value) -> None:
    wanted = extents.shape(value, extents.static)
    if any(0 <= size != count for size, count in zip(shape_of(value), wanted, strict=True)):
        sizes = ", ".join(spell_extents(extents.of_value[value], extents.blocks[value]))
        raise LocatedError(
            location_of(value, function),
            f"{value.type} has one element for each block, ({sizes}), "
            f"so the other types make its shape {spell_shape(wanted)}",
        )


def _add_hint(function: ir.OpView, extents: Extents, value: Value, hint: tuple[int, ...]) -> None:
    static, names = extents.static, extents.of_value[value]
    for name, block, size in zip(names, extents.blocks[value], hint, strict=True):
        if block == WHOLE:
            known, source = 1, "its block"
        elif name in static:
            known, source = count_blocks(static[name], block), "a type"
        else:
            hinted = extents.hinted.setdefault(name, min(size * block, 2**63 - 1))
            known, source = count_blocks(hinted, block), "another hint"
        if known != size:
            what = "a size" if block == WHOLE else spell_extents((name,), (block,))[0]
            raise LocatedError(
                location_of(value, function),
                f"'{SHAPE_HINT}' makes {what} {size}, but {source} makes it {known}",
            )
