"""The shapes of a verified problem-level function, as its caller sees them.

Throughout, m and n are the caller's: swapping the operands changes nothing here.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, replace
from numbers import Integral
from operator import attrgetter

from mlir import ir

from gemmc.dialect.analysis.axes import (
    Axes,
    body_of,
    crop_of,
    granularity,
    products_of,
    result_uses,
    sized_by,
    sweep_of,
    swept_argument,
    takes_of,
    uses_in_order,
)
from gemmc.dialect.analysis.extents import (
    ALIGN,
    AXES,
    SHAPE_HINT,
    Extents,
    extents_of,
    parameters_of,
)
from gemmc.dialect.analysis.group_windows import work_tiles_of
from gemmc.dialect.analysis.operand_chains import OperandChain, operand_chains
from gemmc.dialect.ir.attributes import to_attribute
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import dtype_of_value, shape_of
from gemmc.dialect.ir.function_attrs import SWAPPED
from gemmc.dialect.ir.limits import STEPS
from gemmc.dialect.plan.workload import AXIS_AFTER_SWAP, DEFAULT_ALIGN, K, M, N, Sizes
from gemmc.dialect.rules.axes import Label, count_blocks
from gemmc.dialect.rules.signature import Division, LabelledParameter, build_signature
from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.errors import Error
from gemmc.runtime.format.description import Assumption, Signature

DEFAULT_BATCH = 16


def signature_of(function: ir.OpView) -> Signature:
    """Extents are numbers, or are named batch, m, n and k; an unused argument's have own names."""
    extents, packing = extents_of(function), _packing(function)
    arguments = list(body_of(function).arguments)
    results = [value for value, _ in parameters_of(function)[len(arguments) :]]

    def parameter(name: str, value: Value, position: int) -> LabelledParameter:
        dtype = dtype_of_value(value).name
        if not _is_tensor(value):
            return LabelledParameter(name, dtype, None)
        sizes = shape_of(value)
        unused = [n if n >= 0 else Label(f"unused{position}_{d}") for d, n in enumerate(sizes)]
        shape: Sequence[Label | int] = extents.of_value.get(value, unused)
        packed_axis = None
        if per_byte := packing.get(value):
            shape = tuple(map(Label.coarser, extents.of_value[value], per_byte))
            packed_axis = per_byte.index(max(per_byte))
        return LabelledParameter(name, dtype, shape, tuple(zip(range(len(sizes)))), packed_axis)

    names = parameter_names(arguments, len(results))
    return build_signature(
        [parameter(names[i], value, i) for i, value in enumerate(arguments)],
        [parameter(names[len(arguments) + i], value, i) for i, value in enumerate(results)],
        {Label(name): str(size) for name, size in extents.static.items()},
        extents.divisions,
        _in_place_pairs(function, extents),
    )


def parameter_names(arguments: Sequence[Value], results: int) -> list[str]:
    given = (x.location.name_str if x.location.is_a_name() else "" for x in arguments)
    names = [name or f"arg{position}" for position, name in enumerate(given)]
    return names + (["result"] if results == 1 else [f"result{i}" for i in range(results)])


def requirements(function: ir.OpView) -> tuple[Assumption, ...]:
    """What ranges, steps, windows and splits ask of the sizes, for a kernel's guard.

    Each part of a split must also start as aligned as its array.
    """
    extents = extents_of(function)
    arguments = list(body_of(function).arguments)
    sweep = sweep_of(function)
    sources = [swept_argument(sweep)] if sweep else [x.argument for x in _chains(function)]

    def size_of(argument: Value, dim: int) -> str:
        return f"arg{arguments.index(argument)}_size{dim}"

    sizes = {
        label.axis: size_of(*sized_by(source.value, dim))
        for source in reversed(sources)
        for dim, label in enumerate(extents.of_value[source.value])
        if source.axes[dim] != K or label.is_full
    }
    sizes |= {name: str(size) for name, size in extents.static.items()}
    divisions = list(extents.divisions)
    aligned = zip(parameters_of(function), alignments(function), strict=True)
    for position, ((value, _), align) in enumerate(aligned):
        start = _part_start(extents, value)
        if start and (elements := align // dtype_of_value(value).bytes) > 1:
            reason = f"starting each part of {{arg{position}}} on {align} bytes"
            divisions.append(Division(start, elements, reason))
    callers = AXIS_AFTER_SWAP if SWAPPED in function.attributes else {M: M, N: N}
    crops = sorted(filter(None, map(crop_of, result_uses(function))), key=attrgetter("stop"))
    stops = {extents.of_axis[callers[axis]]: stop for axis, _, stop in crops}
    ranges = (
        Assumption(f"{sizes[name]} >= {stop}", f"{name} is at least {stop}, where a range ends")
        for name, stop in stops.items()
    )
    return tuple(ranges) + tuple(
        Assumption(
            f"{division.label.spell(sizes[division.extent])} % {division.divisor} == 0",
            division.assumption(),
        )
        for division in divisions
        if division.extent not in extents.static
    )


def hinted_sizes(function: ir.OpView) -> Sizes:
    """The sizes to tune for: those that types fix, else those hinted, else large ones."""
    extents = extents_of(function)
    known = _known_sizes(extents)
    return replace(Sizes(), **{axis: known[name] for axis, name in extents.of_axis.items()})


def set_hints(function: ir.OpView, **sizes: int | None) -> None:
    """Hints any of batch, m, n and k. The others, and any given as None, keep their sizes."""
    extents = extents_of(function)
    chosen: dict[str, int] = {}
    for axis, size in sizes.items():
        if size is None:
            continue
        _check_hint(extents, axis, size)
        name = extents.of_axis[axis]
        if chosen.setdefault(name, int(size)) != size:
            raise Error(
                f"{axis} = {size} was given along with {chosen[name]} for an axis that one "
                "argument ties to it; they must be equal"
            )
    if chosen:
        _write_hints(function, extents, _known_sizes(extents) | chosen)


def argument_shapes(function: ir.OpView, sizes: Sizes) -> list[tuple[int, ...] | None]:
    """The shapes of a kernel's arrays, None for a scalar. Static extents override `sizes`."""
    return parameter_shapes(function, sizes)[: len(body_of(function).arguments)]


def parameter_shapes(function: ir.OpView, sizes: Sizes) -> list[tuple[int, ...] | None]:
    """The shapes of the arguments, and then those of the results."""
    extents, packing = extents_of(function), _packing(function)
    known = asdict(sizes) | extents.further_sizes(sizes.m) | extents.static

    def shape(value: Value) -> tuple[int, ...]:
        return tuple(n if n >= 0 else 1 for n in _array_shape(value, extents, packing, known))

    return [shape(value) if _is_tensor(value) else None for value, _ in parameters_of(function)]


def alignments(function: ir.OpView, sizes: Sizes | None = None) -> list[int]:
    """For each argument, then result, the bytes that divide its address and pitches.

    A scalar has 0. Without `gemm.align`, a dense tensor of a static shape always qualifies, and so
    does one of any shape that counts blocks. Where types or `sizes` settle the start of each
    part of a split, they divide that too.
    """
    extents, packing = extents_of(function), _packing(function)

    known = (asdict(sizes) if sizes else {}) | extents.static

    def alignment(value: Value, given: object) -> int:
        if not _is_tensor(value):
            return 0
        if isinstance(given, int):
            return min(given, DEFAULT_ALIGN)
        shape = _array_shape(value, extents, packing, extents.static)
        element_bytes = dtype_of_value(value).bytes
        if len(shape) >= 2 and shape[-1] >= 0:
            return math.gcd(shape[-1] * element_bytes, DEFAULT_ALIGN)
        return element_bytes if extents.counts_blocks(value) else DEFAULT_ALIGN

    def of_parts(value: Value, align: int) -> int:
        start = _part_start(extents, value)
        if start is None or start.axis not in known:
            return align
        return math.gcd(align, start.count(known[start.axis]) * dtype_of_value(value).bytes)

    unaligned = work_tiles_of(function).unaligned_axis
    ragged = {value for value, axes in granularity(function) if unaligned in axes[-1:]}
    # Indices are read one at a time, and so is whatever they pick from within a row.
    for take in takes_of(function):
        is_within_rows = take.result in ragged or take.axis == len(shape_of(take.source)) - 1
        ragged.update([take.index, take.source][: 1 + is_within_rows])
    return [
        dtype_of_value(value).bytes
        if value in ragged
        else of_parts(value, alignment(value, given.get(ALIGN)))
        for value, given in parameters_of(function)
    ]


def _part_start(extents: Extents, value: Value) -> Label | None:
    """If a split cuts a value's contiguous dimension, the label of one part of that."""
    if not extents.of_value.get(value) or (label := extents.of_value[value][-1]).is_whole:
        return None
    parts = extents.parts_along(label.axis)
    return label._replace(parts=parts) if parts > label.parts else None


def _is_tensor(value: Value) -> bool:
    return isinstance(value.type, ir.RankedTensorType)


def _chains(function: ir.OpView) -> list[OperandChain]:
    return [chain for product in products_of(function) for chain in operand_chains(product)]


def _packing(function: ir.OpView) -> dict[Value, tuple[int, ...]]:
    """For each packed argument, the elements that one byte covers along each dimension."""
    packing = {}
    for chain in (chain for chain in _chains(function) if DTYPES[chain.dtype].packed):
        argument, dim = sized_by(chain.argument.value, chain.argument.axes.index(K))
        dims = range(len(shape_of(argument)))
        packing[argument] = tuple(DTYPES[chain.dtype].per_byte if d == dim else 1 for d in dims)
    return packing


def _array_shape(
    value: Value, extents: Extents, packing: dict[Value, tuple[int, ...]], sizes: dict[str, int]
) -> tuple[int, ...]:
    """The shape of the array that holds a value, negative where `sizes` do not settle it."""
    shape = extents.shape(value, sizes) if value in extents.of_value else shape_of(value)
    return tuple(map(count_blocks, shape, packing[value])) if value in packing else shape


def _known_sizes(extents: Extents) -> dict[str, int]:
    return asdict(Sizes(batch=DEFAULT_BATCH)) | extents.hinted | extents.static


def _in_place_pairs(function: ir.OpView, extents: Extents) -> tuple[tuple[int, int], ...]:
    """The pairs that may share an array: only the thread that writes an element reads it.

    An operand of the product is read along k, as are its scales and zeros, so none has a result's
    axes. An element that stands for a large block has readers in several warps.
    gemm-split-launches drops the pairs whose argument a later launch reads.
    """
    results = result_uses(function)
    reads: dict[Value, set[Axes]] = defaultdict(set)
    for value, axes in uses_in_order(results):
        reads[value].add(axes)
    # Any thread may read any element of these.
    reads |= {operand: set() for take in takes_of(function) for operand in take.operands}
    reads |= {tail: set() for chain in _chains(function) for tail in chain.appended}
    return tuple(
        (i, j)
        for i, argument in enumerate(body_of(function).arguments)
        for j, result in enumerate(results)
        if reads[argument] == {result.axes}
        and dtype_of_value(argument) == dtype_of_value(result.value)
        and extents.of_value[argument] == extents.of_value[result.value]
        and all(x.block in STEPS and not x.length for x in extents.of_value[argument])
    )


def _check_hint(extents: Extents, axis: str, size: object) -> None:
    if axis not in AXES:
        raise Error(f"there is no size '{axis}'; the sizes are {', '.join(AXES)}")
    if not isinstance(size, Integral) or isinstance(size, bool) or not 0 <= int(size) < 2**63:
        raise Error(f"{axis} must be an integer from 0 to 2^63 - 1; got {size!r}")
    if axis not in extents.of_axis:
        raise Error(f"{axis} = {size} was given, but the problem has no {axis} axis")
    fixed = extents.static.get(extents.of_axis[axis], size)
    if fixed != size:
        raise Error(f"{axis} = {size} was given, but the function's types fix it at {fixed}")


def _write_hints(function: ir.OpView, extents: Extents, sizes: dict[str, int]) -> None:
    """Hints every tensor argument in use, and updates the results that have a hint."""
    values = [value for value, _ in parameters_of(function)]
    count, sizes = len(body_of(function).arguments), sizes | extents.further_sizes(sizes[M])
    with function.context:
        for key, group in (("arg_attrs", values[:count]), ("res_attrs", values[count:])):
            entries = _raw_attributes(function, key, len(group))
            for value, entry in zip(group, entries, strict=True):
                if extents.of_value.get(value) and (key == "arg_attrs" or SHAPE_HINT in entry):
                    entry[SHAPE_HINT] = to_attribute(extents.shape(value, sizes))
            if any(entries):
                function.attributes[key] = to_attribute(entries)


def _raw_attributes(function: ir.OpView, key: str, count: int) -> list[dict[str, ir.Attribute]]:
    """Each parameter's attributes, unconverted, so that other dialects' are written back intact."""
    if key not in function.attributes:
        return [{} for _ in range(count)]
    dictionaries = map(ir.DictAttr, ir.ArrayAttr(function.attributes[key]))
    return [{d[i].name: d[i].attr for i in range(len(d))} for d in dictionaries]
