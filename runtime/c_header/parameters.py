"""The C that declares a kernel's arguments and results, and checks them against its signature."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from gemmc.runtime.c_header import syntax
from gemmc.runtime.call.conditions import Branch, Check, Conditions, layout_rule
from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.format.description import Definition, Expression, Parameter, Signature

# The floats that C has. Any other is passed as its bits.
REALS = {name: row.c_name for name, row in DTYPES.items() if not row.c_name.endswith("_t")}


class Parameters:
    def __init__(self, signature: Signature) -> None:
        self.all = signature.arguments + signature.results
        self.names = [_name(position, each) for position, each in enumerate(self.all)]
        self._conditions = Conditions(signature, [result.name for result in signature.results])
        self._widths = {a: DTYPES[a.parameter.dtype].bytes for a in self._conditions.arrays}
        # Where C keeps each name of the checks. Any other is a local variable.
        self._places: dict[str, str] = {}
        for array, width in self._widths.items():
            name = self.names[array.position]
            for axis, (extent, step) in enumerate(zip(array.extents, array.steps, strict=True)):
                self._places |= {extent: f"{name}.shape[{axis}]", step: f"{name}.strides[{axis}]"}
            values = (array.address, *array.sizes, *array.strides)
            self._places |= {value: syntax.value_named(value) for value in values}
            self._places[array.memory] = (
                f"gemmc_bytes_of(call, {array.position}, {len(array.sizes)}, {width})"
            )

    def declarations(self) -> str:
        return ", ".join(f"{_type(p)} {name}" for p, name in zip(self.all, self.names, strict=True))

    def notes(self) -> Iterator[str]:
        width = max(map(len, self.names))
        for parameter, name in zip(self.all, self.names, strict=True):
            shape = "" if parameter.shape is None else f" ({', '.join(parameter.shape)})"
            order = f", in {layout_rule(parameter)}" if len(parameter.shape or ()) > 1 else ""
            yield f"   {name:<{width}}  {parameter.dtype}{shape}{order}"

    def reading(self) -> Iterator[str]:
        """Statements that give the parameters to `call`, and return at the first failed check."""
        for position, (parameter, name) in enumerate(zip(self.all, self.names, strict=True)):
            if parameter.shape is None:
                field = "real" if parameter.dtype in REALS else "number"
                yield f"call->arg[{position}].{field} = {name};"
        for array in self._conditions.arrays:
            name, rank = self.names[array.position], len(array.shape)
            problem = f"{array.label} must have rank {rank}, and no negative extent"
            yield _require(f"gemmc_has_rank(&{name}, {rank})", problem)
            address = f"{self._in_c(array.is_empty)} ? 0 : (int64_t){name}.address"
            yield f"{self._places[array.address]} = {address};"
        yield from self._statements(self._conditions.of_layouts(self._widths))

    def overlaps(self) -> Iterator[str]:
        """Statements for after the `reading`."""
        return self._statements(self._conditions.of_overlaps())

    def _statements(self, checks: Iterable[Check]) -> Iterator[str]:
        for check in checks:
            if isinstance(check, Definition):
                place = self._places.get(check.name, f"const int64_t {check.name}")
                yield f"{place} = {self._in_c(check.value)};"
            elif isinstance(check, Branch):
                yield f"if ({self._in_c(check.is_rare)}) {{"
                yield from (f"  {line}" for line in self._statements(check.rare))
                yield from ["} else {"] if check.usual else []
                yield from (f"  {line}" for line in self._statements(check.usual))
                yield "}"
            else:
                yield _require(f"{self._in_c(check.holds)} != 0", check.rule)

    def _in_c(self, text: Expression) -> str:
        return syntax.expression(text, lambda name: self._places.get(name, name))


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
