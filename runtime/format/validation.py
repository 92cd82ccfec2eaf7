"""The rules that a kernel's description obeys. Expressions are checked as they are compiled."""

from __future__ import annotations

import keyword
import re
from collections.abc import Sequence

from gemmc.runtime.dtypes import ARRAY_TYPES
from gemmc.runtime.errors import Error
from gemmc.runtime.format.description import (
    Definition,
    Launch,
    Parameter,
    Program,
    Scalar,
    Signature,
    TensorMap,
)
from gemmc.runtime.format.expressions import FUNCTIONS
from gemmc.runtime.format.scalars import SCALAR_TYPES

MAX_RANK, MAX_DEFINITIONS = 32, 256

_TARGET = re.compile(r"sm_[0-9]{2,3}a?")
_ENTRY = re.compile(r"[A-Za-z_$%][A-Za-z0-9_$]*")
_DEFINED = re.compile(r"(?!arg[0-9])[a-z][a-z0-9_]*")
_RESERVED = ("workspace", "counters", "resident_clusters", "repeat", "stream")


def validate(program: Program) -> None:
    _validate_signature(program.signature)
    _require(bool(program.variants), "it has no variant")
    for variant in program.variants:
        _require(bool(_TARGET.fullmatch(variant.target)), f"{variant.target!r} is not a target")
        _require(bool(variant.launches), "a variant has no launch")
        for launch in variant.launches:
            _validate_launch(launch)
        used = {launch.module for launch in variant.launches}
        _require(used == set(range(len(variant.modules))), "its launches and modules do not match")
        _validate_definitions(variant.definitions)
        if has_table(program):
            tables = (launch.table for launch in variant.launches)
            _require(all(tables), "only some of its launches have a table")


def has_table(program: Program) -> bool:
    return any(launch.table for variant in program.variants for launch in variant.launches)


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise Error(problem)


def _validate_signature(signature: Signature) -> None:
    for parameter in signature.arguments + signature.results:
        _validate_parameter(parameter)
    arrays = {i for i, argument in enumerate(signature.arguments) if argument.shape is not None}
    _require(bool(arrays), "no argument is an array")
    _require(bool(signature.results), "it has no result")
    _require(all(result.shape is not None for result in signature.results), "a result has no shape")
    _require(all(result.packed_axis is None for result in signature.results), "a result is packed")
    for argument, result in signature.in_place:
        _require(
            argument in arrays and 0 <= result < len(signature.results),
            f"the in-place pair ({argument}, {result}) is not an array argument and a result",
        )


def _validate_parameter(parameter: Parameter) -> None:
    name, rank = parameter.name, len(parameter.shape or ())
    _require(parameter.dtype in ARRAY_TYPES, f"{name} has the unknown type {parameter.dtype!r}")
    _require(max(rank, len(parameter.axes)) <= MAX_RANK, f"{name} has more than {MAX_RANK} axes")
    used = [axis for group in parameter.axes for axis in group]
    _require(
        len(set(used)) == len(used) and all(0 <= axis < rank for axis in used),
        f"{name}'s axes {parameter.axes} are not distinct axes of an array of rank {rank}",
    )
    _require(
        parameter.packed_axis is None
        or (parameter.dtype == "u8" and parameter.packed_axis in used),
        f"{name} is packed, so it must be u8 and its packed axis one of its axes",
    )


def _validate_definitions(definitions: Sequence[Definition]) -> None:
    _require(len(definitions) <= MAX_DEFINITIONS, f"it has over {MAX_DEFINITIONS} definitions")
    taken = {*FUNCTIONS, *_RESERVED}
    for name in (definition.name for definition in definitions):
        is_free = name not in taken and not keyword.iskeyword(name)
        _require(is_free and bool(_DEFINED.fullmatch(name)), f"{name[:80]!r} cannot be defined")
        taken.add(name)


def _validate_launch(launch: Launch) -> None:
    _require(bool(_ENTRY.fullmatch(launch.entry)), f"{launch.entry!r} is not a PTX name")
    _require(1 <= launch.threads <= 1024, f"a CTA has {launch.threads} threads, not 1 to 1024")
    _require(1 <= launch.cluster <= 16, f"a cluster has {launch.cluster} CTAs, not 1 to 16")
    _require(
        0 <= launch.shared_bytes <= 2**20,
        f"a CTA has {launch.shared_bytes} bytes of shared memory, not 0 to 2^20",
    )
    for parameter in launch.parameters + launch.table:
        if isinstance(parameter, Scalar):
            _require(parameter.dtype in SCALAR_TYPES, f"{parameter.dtype!r} is not a scalar type")
        else:
            _validate_tensor_map(parameter)


def _validate_tensor_map(tensor_map: TensorMap) -> None:
    rank, box, swizzle = len(tensor_map.sizes), tensor_map.box, tensor_map.swizzle
    _require(
        1 <= rank <= 5 and len(box) == rank and len(tensor_map.strides) == rank - 1,
        "a tensor map needs 1 to 5 sizes, as many box sides, and one stride fewer",
    )
    _require(rank > 1 or not tensor_map.rows, "a tensor map of one axis has no rows")
    _require(tensor_map.element_bytes in (1, 2, 4, 8), "a tensor map's elements are 1 to 8 bytes")
    _require(not tensor_map.tf32 or tensor_map.element_bytes == 4, "a tf32 element is 4 bytes")
    _require(swizzle in (0, 32, 64, 128), f"a swizzle is {swizzle} bytes, not 0, 32, 64 or 128")
    _require(all(1 <= side <= 256 for side in box), f"the box {box} has a side outside 1 to 256")
    inner_bytes = box[0] * tensor_map.element_bytes
    _require(
        inner_bytes % 16 == 0 and (swizzle == 0 or inner_bytes <= swizzle),
        f"a box's inner side is {inner_bytes} bytes, not a multiple of 16 within the swizzle",
    )
