"""What one thread does for one element of an elementwise op.

An op that is in no table here is its own rule: it is recreated on scalars. The `math` ops left
that way become single instructions or, for f64 and rare functions, libdevice's code.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

from mlir import ir

from gemmc.dialect.hardware.targets import Target
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.diagnostics import LocatedError
from gemmc.dialect.ir.elements import NARROW_FLOATS, element_type
from gemmc.dialect.ops.tile import Splat, Subtile
from gemmc.lowering.core.scalar import Scalar, width_of
from gemmc.lowering.math import conversions, fast_math, integer_math
from gemmc.lowering.math.conversions import FLOAT8, Format, is_narrow_float, resize_float
from gemmc.runtime.dtypes import DTYPES, WIDE_FLOATS

Rule = Callable[[Sequence[Value]], list[Value]]
# Takes one `Scalar` per operand.
Formula = Callable[..., Scalar]


def scalar_type(element: ir.Type) -> ir.Type:
    """The type in which a thread holds an element: LLVM has no signs and no 8-bit floats."""
    if is_narrow_float(element):
        return ir.IntegerType.get_signless(8, element.context)
    if isinstance(element, ir.IntegerType) and not element.is_signless:
        return ir.IntegerType.get_signless(element.width, element.context)
    return element


def elementwise_rule(op: ir.OpView, target: Target) -> Rule:
    """Reads `op` once. The rule emits one element's code at the current insertion point."""
    _check_types(op, target)
    operand_types = [scalar_type(element_type(operand.type)) for operand in op.operands]
    formulas = _formulas(op, operand_types, target)
    if formulas is None:
        return _recreated(op)

    def rule(operands: Sequence[Value]) -> list[Value]:
        scalars = list(map(Scalar, operands, operand_types))
        return [formula(*scalars).value for formula in formulas]

    return rule


def _check_types(op: ir.OpView, target: Target) -> None:
    name = op.operation.name
    sides = ("operand", op.operands, _NARROW_OPERANDS), ("result", op.results, _NARROW_RESULTS)
    for side, values, narrow in sides:
        allowed = (*WIDE_FLOATS, *narrow.get(name, ()))
        for value in values:
            element = element_type(value.type)
            if isinstance(element, ir.FloatType) and str(element) not in allowed:
                raise LocatedError(
                    op.location,
                    f"'{name}' has no code for {element} on {target.name}; "
                    f"its float {side} types are {', '.join(allowed)}",
                )


def _recreated(op: ir.OpView) -> Rule:
    name = op.operation.name
    types = [scalar_type(element_type(result.type)) for result in op.results]
    # Discardable attributes have a dialect's prefix, and describe the tensor op.
    attributes = {key: op.attributes[key] for key in op.attributes if "." not in key}
    if isinstance(splat := attributes.get("value"), ir.DenseElementsAttr):
        attributes["value"] = splat.get_splat_value()
    return lambda operands: list(
        ir.Operation.create(name, types, list(operands), attributes).results
    )


def _formulas(op: ir.OpView, operand_types: list[ir.Type], target: Target) -> list[Formula] | None:
    """One formula per result, or None if the op is its own rule."""
    name = op.operation.name
    if name in _CASTS:
        return [_cast(op, target)]
    if name in _INTEGER_FORMULAS:
        return [_INTEGER_FORMULAS[name]]
    if name in _FLOAT_CLASSES:
        return [_FLOAT_CLASSES[name]]
    if name in _EXACT_IN_ANY_TYPE or not operand_types:
        return None
    if not isinstance(operand_types[0], ir.FloatType):
        return None
    if name in ("math.fpowi", "math.powf") and (power := _constant(op.operands[1])) in _POWERS:
        return [_small_power(_POWERS[power], operand_types[0])]
    names = ["math.sin", "math.cos"] if name == "math.sincos" else [name]
    return [_float_formula(each, op.attributes["fastmath"], operand_types[0]) for each in names]


def _cast(op: ir.OpView, target: Target) -> Formula:
    """Where `arith`'s casts would give poison they saturate, as `gemm.convert` does."""
    signed = _CASTS[op.operation.name]
    source, result = _format(op.operands[0], signed), _format(op.results[0], signed)
    source_element = element_type(op.operands[0].type)
    float8 = FLOAT8.get(str(element_type(op.results[0].type)))
    to_bool = op.operation.name == "gemm.convert" and result.width == 1

    def cast(x: Scalar, source: Format) -> Scalar:
        if float8:
            return conversions.encode(x, source, float8, target)
        return conversions.is_nonzero(x) if to_bool else conversions.convert(x, source, result)

    def decode_and_cast(code: Scalar) -> Scalar:
        x = conversions.decode(code, str(source_element), target)
        is_bf16 = isinstance(result.type, ir.BF16Type)
        return conversions.upper_half(x) if is_bf16 else cast(x, Format(x.type))

    return decode_and_cast if is_narrow_float(source_element) else lambda x: cast(x, source)


def _format(value: Value, signed: bool | None) -> Format:
    element = element_type(value.type)
    if signed is None:
        signed = not (
            isinstance(element, ir.IntegerType) and (element.is_unsigned or element.width == 1)
        )
    return Format(scalar_type(element), signed)


def _float_formula(name: str, fastmath: ir.Attribute, type_: ir.Type) -> Formula:
    if width_of(type_) < 32:
        return _through_f32(name, fastmath, type_)
    if width_of(type_) == 32 and name in _F32_FORMULAS:
        accurate, approximate = _F32_FORMULAS[name]
        allowing = {"fast", "afn", "arcp"} if name == "arith.divf" else {"fast", "afn"}
        return approximate if allowing & set(re.findall(r"\w+", str(fastmath))) else accurate
    if name in _FLOAT_FORMULAS:
        return _FLOAT_FORMULAS[name]

    def recreated(*operands: Scalar) -> Scalar:
        values = [operand.value for operand in operands]
        op = ir.Operation.create(name, [type_], values, {"fastmath": fastmath})
        return Scalar(op.result, type_)

    return recreated


def _through_f32(name: str, fastmath: ir.Attribute, type_: ir.Type) -> Formula:
    f32 = ir.F32Type.get(type_.context)
    if name in ("arith.addf", "arith.subf", "arith.mulf"):
        # Fusing these would skip the rounding between them.
        fastmath = ir.Attribute.parse("#arith.fastmath<none>", type_.context)
    formula = _float_formula(name, fastmath, f32)

    def widened(*operands: Scalar) -> Scalar:
        wide = (resize_float(x, f32) if x.is_float else x for x in operands)
        return resize_float(formula(*wide), type_)

    return widened


def _constant(value: Value) -> float | None:
    """The number in every element of a tile, if it is known."""
    op: Any = value.owner
    while isinstance(op, Splat | Subtile):
        op = op.operands[0].owner
    if isinstance(op, ir.Block) or op.operation.name != "arith.constant":
        return None
    number = op.attributes["value"]
    return number.value if isinstance(number, ir.FloatAttr | ir.IntegerAttr) else None


def _small_power(power: Callable[[Scalar], Scalar], type_: ir.Type) -> Formula:
    """Within 2 ulp, as libdevice's `pow` is with a hundred instructions."""
    wide = type_ if width_of(type_) >= 32 else ir.F32Type.get(type_.context)
    return lambda base, _: resize_float(power(resize_float(base, wide)), type_)


def _clamp(x: Scalar, low: Scalar, high: Scalar) -> Scalar:
    return x.apply("arith.minimumf", high).apply("arith.maximumf", low)


def _integer_power(base: Scalar, exponent: Scalar) -> Scalar:
    # A large exponent loses its parity as a float, so the sign is settled apart.
    magnitude = abs(base).apply("math.powf", exponent.apply("arith.sitofp", to=base.type))
    return magnitude.with_sign_of(base).where((exponent & 1).compare("ne", 0), magnitude)


def _is_normal(x: Scalar) -> Scalar:
    smallest = DTYPES[str(x.type)].smallest_normal
    return abs(x).compare("oge", smallest) & abs(x).compare("olt", float("inf"))


# Nothing computes on 8-bit floats. They are cast, or moved as bytes. `arith.truncf` makes none,
# since it would not saturate.
_MOVES = dict.fromkeys(("arith.bitcast", "arith.select"), NARROW_FLOATS)
_NARROW_OPERANDS = _MOVES | {"gemm.convert": NARROW_FLOATS, "arith.extf": NARROW_FLOATS}
_NARROW_RESULTS = _MOVES | {"gemm.convert": FLOAT8}

# Whether the cast's integers are signed; None if their types say.
_CASTS = {
    "gemm.convert": None,
    "arith.extf": None,
    "arith.truncf": None,
    "arith.sitofp": True,
    "arith.fptosi": True,
    "arith.uitofp": False,
    "arith.fptoui": False,
}

_EXACT_IN_ANY_TYPE = {"arith.bitcast", "arith.cmpf", "arith.negf", "math.absf", "math.fma"}

_INTEGER_FORMULAS: dict[str, Formula] = {
    "arith.divsi": integer_math.divide,
    "arith.divui": integer_math.divide_unsigned,
    "arith.remsi": integer_math.remainder,
    "arith.remui": integer_math.remainder_unsigned,
    "arith.floordivsi": integer_math.floor_divide,
    "arith.ceildivsi": integer_math.ceil_divide,
    "arith.ceildivui": integer_math.ceil_divide_unsigned,
    "arith.shli": integer_math.shift_left,
    "arith.shrsi": integer_math.shift_right,
    "arith.shrui": integer_math.shift_right_unsigned,
    "math.ipowi": integer_math.power,
}

_FLOAT_CLASSES: dict[str, Formula] = {
    "math.isnan": lambda x: x.compare("uno", x),
    "math.isinf": lambda x: abs(x).compare("oeq", float("inf")),
    "math.isfinite": lambda x: abs(x).compare("olt", float("inf")),
    "math.isnormal": _is_normal,
}

_POWERS: dict[float | None, Callable[[Scalar], Scalar]] = {
    2: lambda x: x * x,
    3: lambda x: x * x * x,
}

_FLOAT_FORMULAS: dict[str, Formula] = {"math.clampf": _clamp, "math.fpowi": _integer_power}

# Each op's accurate formula, and the one for an op whose `fastmath` allows an approximation.
_F32_FORMULAS: dict[str, tuple[Formula, Formula]] = {
    "arith.divf": (fast_math.divide, fast_math.approximate_divide),
    "math.sqrt": (fast_math.sqrt, fast_math.approximate_sqrt),
    "math.rsqrt": (fast_math.rsqrt, fast_math.approximate_rsqrt),
    "math.exp": (fast_math.exp, fast_math.approximate_exp),
    "math.exp2": (fast_math.exp2, fast_math.approximate_exp2),
    "math.log": (fast_math.log, fast_math.approximate_log),
    "math.log2": (fast_math.log2, fast_math.approximate_log2),
    "math.tanh": (fast_math.tanh, fast_math.approximate_tanh),
    "math.erf": (fast_math.erf, fast_math.approximate_erf),
    "math.erfc": (fast_math.erfc, fast_math.approximate_erfc),
}
