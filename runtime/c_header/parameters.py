"""The C that declares a kernel's arguments and results, and checks them against its signature."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from gemmc.runtime.c_header import syntax
from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.format.description import Parameter, Signature
from gemmc.runtime.format.expressions import FUNCTIONS

# The floats that C has. Any other is passed as its bits.
REALS = {name: row.c_name for name, row in DTYPES.items() if not row.c_name.endswith("_t")}


class Parameters:
    def __init__(self, signature: Signature) -> None:
        self.all = signature.arguments + signature.results
        self._argument_count = len(signature.arguments)
        self._in_place = signature.in_place
        self.names = [_name(position, each) for position, each in enumerate(self.all)]

    def declarations(self) -> str:
        return ", ".join(f"{_type(p)} {name}" for p, name in zip(self.all, self.names, strict=True))

    def notes(self) -> Iterator[str]:
        width = max(map(len, self.names))
        for parameter, name in zip(self.all, self.names, strict=True):
            shape = "" if parameter.shape is None else f" ({', '.join(parameter.shape)})"
            order = f", {_stride_order(parameter)}" if len(parameter.shape or ()) > 1 else ""
            yield f"   {name:<{width}}  {parameter.dtype}{shape}{order}"

    def reading(self) -> Iterator[str]:
        """Statements. Each stage returns at its first failure, as the next one builds on it."""
        arrays = [(i, p, p.shape) for i, p in enumerate(self.all) if p.shape is not None]
        sources: dict[str, str] = {}
        for position, parameter, shape in arrays:
            name = self.names[position]
            problem = f"{parameter.name} must have rank {len(shape)}, and no negative extent"
            yield _require(f"gemmc_has_rank(&{name}, {len(shape)})", problem)
            for axis, extent in enumerate(shape if position < self._argument_count else ()):
                if extent.isidentifier() and extent not in FUNCTIONS:
                    sources.setdefault(extent, f"{name}.shape[{axis}]")
        for position, parameter, shape in arrays:
            for axis, extent in enumerate(shape):
                found = f"{self.names[position]}.shape[{axis}]"
                if (wanted := syntax.expression(extent, sources.__getitem__)) != found:
                    problem = f"{parameter.name} must have the shape ({', '.join(shape)})"
                    yield _require(f"{found} == {wanted}", problem)
        for position, parameter in enumerate(self.all):
            yield from self._values(position, parameter)

    def overlaps(self) -> Iterator[str]:
        """Statements for after the `reading`."""
        arrays = {i: p for i, p in enumerate(self.all) if p.shape is not None}
        for i, array in arrays.items():
            arguments = f"call, {i}, {len(array.axes)}, {DTYPES[array.dtype].bytes}"
            yield f"const gemmc_bytes bytes{i} = gemmc_bytes_of({arguments});"
        for other, result in itertools.combinations(arrays, 2):
            if result < self._argument_count:
                continue
            holds = f"!gemmc_meet(bytes{other}, bytes{result})"
            problem = f"{arrays[result].name} overlaps {arrays[other].name}"
            is_alike = arrays[other].dtype == arrays[result].dtype
            if is_alike and (other, result - self._argument_count) in self._in_place:
                holds = f"gemmc_same(&{self.names[other]}, &{self.names[result]}) || {holds}"
                problem += "; to work in place they must be the very same view"
            yield _require(holds, problem)

    def _values(self, position: int, parameter: Parameter) -> Iterator[str]:
        name, value = self.names[position], f"call->arg[{position}]"
        if parameter.shape is None:
            yield f"{value}.{'real' if parameter.dtype in REALS else 'number'} = {name};"
            return
        axes = ", ".join(str(axis) for group in parameter.axes for axis in (*group, -1))
        is_result = position >= self._argument_count
        problem = f"{parameter.name} must have {_stride_order(parameter)}, and no negative stride"
        arguments = f"&{value}, &{name}, {len(parameter.axes)}, axes{position}, {int(is_result)}"
        yield f"static const int axes{position}[] = {{{axes or -1}}};"
        overlap = ", and its elements must not overlap" if is_result else ""
        yield _require(f"gemmc_fold(call, {arguments})", problem + overlap)


def _require(condition: str, problem: str) -> str:
    return f"if (!gemmc_require(call, {condition}, {syntax.string(problem)})) return;"


def _name(position: int, parameter: Parameter) -> str:
    """The prefix keeps it from being a keyword, or another parameter's name."""
    own, given = f"arg{position}", syntax.identifier(parameter.name)
    return own if given == own else f"{own}_{given}"


def _type(parameter: Parameter) -> str:
    dtype = DTYPES[parameter.dtype]
    if parameter.shape is not None:
        return "gemmc_tensor"
    return dtype.c_name


def _stride_order(parameter: Parameter) -> str:
    order = [axis for group in parameter.axes for axis in group]
    rules = [f"stride 1 on axis {group[-1]}" for group in parameter.axes[-1:] if group]
    rules += [f"no gaps between axes {list(g)}" for g in parameter.axes if len(g) > 1]
    rules += [f"extent 1 on axis {a}" for a in range(len(parameter.shape or ())) if a not in order]
    return " and ".join(rules) or "any strides"
