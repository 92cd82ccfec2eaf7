"""The stand-in for an array while a function is traced."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NoReturn

import numpy as np

from gemmc.dialect.rules.graph import TRANSPOSE, ProductOptions
from gemmc.frontend.errors import error_here, missing_attribute
from gemmc.frontend.tracing import arithmetic, record_reshape, record_views, searching
from gemmc.frontend.tracing.constants import axis_of
from gemmc.frontend.tracing.graph import Traced, Value, active_recorder, record
from gemmc.frontend.tracing.guards import with_formula
from gemmc.frontend.tracing.promotion import (
    ELEMENT_TYPES,
    Operand,
    cast,
    coerce,
    constant,
    is_float,
)
from gemmc.frontend.tracing.record_matmul import multiply_matrices
from gemmc.runtime.arrays import is_array
from gemmc.runtime.dtypes import dtype_of
from gemmc.runtime.errors import Error
from gemmc.runtime.weights import Weight

Axis = int | Sequence[int] | None
Rule = Callable[..., Value]
BinaryMethod = Callable[["Tracer", Any], "Tracer"]


def as_number(value: object) -> bool | int | float | None:
    """Python's and NumPy's real scalars as a plain number; None for anything else."""
    if isinstance(value, (bool, np.bool_)):
        return bool(value)
    if isinstance(value, (int, np.integer)):
        return int(value)
    # The scalars of ml_dtypes derive from none of NumPy's numeric classes.
    if isinstance(value, (float, np.floating)) or type(value).__module__ == "ml_dtypes":
        return float(value)  # type: ignore[arg-type]
    return None


def scalar_type(value: object) -> str | None:
    """What one of NumPy's scalars computes in. None for Python's, which `np.float64` is too."""
    if isinstance(value, np.integer):
        return "i64" if value.itemsize == 8 else "u32" if isinstance(value, np.uint32) else "i32"
    is_narrow = isinstance(value, np.generic) and value.itemsize < 8
    return "f32" if is_narrow and isinstance(as_number(value), float) else None


def operand_of(value: object) -> Operand:
    recorder = active_recorder()
    if isinstance(value, Tracer):
        if value._recorder is not recorder:
            raise error_here("this traced value was kept from another call; pass it as an argument")
        return value._value
    if (number := as_number(value)) is not None:
        return constant(number, dtype) if (dtype := scalar_type(value)) else number
    if is_array(value) or isinstance(value, Weight):
        raise _captured_array()
    raise error_here(f"expected a traced value or a real number, found {type(value).__name__}")


def apply(origin: str, rule: Rule, *operands: object) -> Tracer:
    given = list(map(operand_of, operands))
    value, name = rule(*given), origin.strip("'")
    if value.weak and not is_float(value.dtype):
        value = with_formula(name, value, given)
    # No array chose f32 here, and NumPy would have f64. A Python power may be a fraction, or vast.
    is_default = value.dtype == "f32" and not any(map(_has_float_type, given))
    if is_default or (value.formula and name == "**"):
        in_f64 = cache(lambda: rule(*(coerce(x, "f64").strong() for x in given)))
        value = value._replace(in_f64=in_f64)
    return Tracer(value, origin)


def _has_float_type(x: Operand) -> bool:
    return isinstance(x, Value) and is_float(x.dtype) and not x.weak and x.in_f64 is None


def origin_of(value: object) -> str:
    """The operation that made a traced value, as errors name it."""
    assert isinstance(value, Tracer)
    return value._origin


def product(lhs: object, rhs: object, options: ProductOptions, ends: Value | None = None) -> Tracer:
    a, b = operand_of(lhs), operand_of(rhs)
    if not (isinstance(a, Value) and isinstance(b, Value)):
        raise error_here("an operand of a product must be a vector or a matrix, found a number")
    return Tracer(multiply_matrices(a, b, options, ends), "'@'")


def _captured_array() -> Error:
    return error_here(
        "the function uses an array that is not one of its arguments; pass the array as an argument"
    )


def _operator(symbol: str, rule: Rule) -> tuple[BinaryMethod, BinaryMethod]:
    """An operator's method and its reflection."""
    origin = f"'{symbol}'"
    return (lambda a, b: apply(origin, rule, a, b)), (lambda a, b: apply(origin, rule, b, a))


def _reduction(kind: str) -> Callable[..., Tracer]:
    """The method, which takes PyTorch's names for its parameters too."""

    def reduce(x: Tracer, axis: Axis = None, keepdims: bool = False, **others: Any) -> Tracer:
        axis = others.pop("dim", None) if axis is None else axis
        keepdims = keepdims or others.pop("keepdim", False)
        if others:
            raise error_here(
                f".{kind} takes axis= or dim=, and keepdims= or keepdim=; "
                f"found {next(iter(others))}= too"
            )
        return apply(f".{kind}", lambda v: searching.reduce_axes(kind, v, axis, keepdims), x)

    return reduce


def _one_of_a_family(symbol: str, family: Rule) -> tuple[BinaryMethod, BinaryMethod]:
    return _operator(symbol, partial(family, symbol))


class Tracer(Traced):
    """Has a type and a rank, but neither sizes nor values."""

    __slots__ = ("_origin", "_recorder", "_value")
    # Makes NumPy's scalars and arrays leave an operator to our reflected method.
    __array_priority__ = 1000

    def __init__(self, value: Value, origin: str) -> None:
        self._value = value
        self._origin = origin
        self._recorder = active_recorder()

    @property
    def dtype(self) -> str:
        return self._value.dtype

    @property
    def ndim(self) -> int:
        return self._value.ndim

    @property
    def T(self) -> Tracer:
        if self.ndim > 2:
            raise error_here(
                f".T would reverse all {self.ndim} axes, which is not supported; "
                ".mT swaps the last two"
            )
        return self.mT if self.ndim == 2 else self

    @property
    def mT(self) -> Tracer:
        if self.ndim < 2:
            raise error_here(f".mT needs at least 2 axes, found {self.ndim}")
        return apply(self._origin, lambda x: record(TRANSPOSE, x.dtype, x), self)

    def astype(self, dtype: object) -> Tracer:
        """Floats round to nearest, floats to integers truncate, and fp8 and integers saturate."""
        name = element_type(dtype)
        value = operand_of(self)
        assert isinstance(value, Value)
        return Tracer(record_views.cast_early(value, name).strong(), f'.astype("{name}")')

    __add__, __radd__ = _operator("+", searching.added)
    __sub__, __rsub__ = _operator("-", arithmetic.subtract)
    __mul__, __rmul__ = _operator("*", arithmetic.multiply)
    __truediv__, __rtruediv__ = _operator("/", arithmetic.divide)
    __floordiv__, __rfloordiv__ = _operator("//", arithmetic.floor_divide)
    __mod__, __rmod__ = _operator("%", arithmetic.remainder)
    __pow__, __rpow__ = _operator("**", arithmetic.power)
    __lshift__, __rlshift__ = _one_of_a_family("<<", arithmetic.shift)
    __rshift__, __rrshift__ = _one_of_a_family(">>", arithmetic.shift)
    __and__, __rand__ = _one_of_a_family("&", arithmetic.bitwise)
    __or__, __ror__ = _one_of_a_family("|", arithmetic.bitwise)
    __xor__, __rxor__ = _one_of_a_family("^", arithmetic.bitwise)
    __lt__, __gt__ = _one_of_a_family("<", arithmetic.compare)
    __le__, __ge__ = _one_of_a_family("<=", arithmetic.compare)

    def __eq__(self, other: object) -> Tracer:  # type: ignore[override]
        return apply("'=='", partial(arithmetic.compare, "=="), self, other)

    def __ne__(self, other: object) -> Tracer:  # type: ignore[override]
        return apply("'!='", partial(arithmetic.compare, "!="), self, other)

    def __matmul__(self, other: object) -> Tracer:
        return product(self, other, ProductOptions())

    def __rmatmul__(self, other: object) -> Tracer:
        return product(other, self, ProductOptions())

    def __neg__(self) -> Tracer:
        return apply("'-'", arithmetic.negative, self)

    def __pos__(self) -> Tracer:
        return apply("'+'", arithmetic.positive, self)

    def __invert__(self) -> Tracer:
        return apply("'~'", arithmetic.invert, self)

    def __abs__(self) -> Tracer:
        return apply("abs", arithmetic.absolute, self)

    def __round__(self, ndigits: None = None) -> Tracer:
        if ndigits not in (None, 0):
            raise error_here(f"round goes to whole numbers only, found ndigits={ndigits!r}")
        rounded = apply("round", arithmetic.round_to_even, self)
        if ndigits is None and self._value.weak and is_float(self.dtype):
            # Python rounds its own floats to integers.
            whole = cast(rounded._value, "i64").strong()
            return Tracer(whole._replace(in_f64=rounded._value.strong), "round")
        return rounded

    def __getitem__(self, index: object) -> Tracer:
        """Ranges, steps and new axes, as in `x[a:b, None, j::q]`; and rows, as in `x[index]`."""
        given = index if isinstance(index, tuple) else [index]
        is_gather = any(isinstance(x, Tracer) or is_array(x) for x in given)
        entries = [operand_of(x) if isinstance(x, Tracer) or is_array(x) else x for x in given]
        origin = "an index" if is_gather else "a slice"
        return apply(origin, lambda value: record_reshape.indexed(value, entries), self)

    def reshape(self, *shape: int | Sequence[int]) -> Tracer:
        return self._refolded(".reshape", 0, -1, shape[0] if len(shape) == 1 else shape)

    def unflatten(self, dim: int, sizes: Sequence[int]) -> Tracer:
        """PyTorch's: it splits one axis, and needs no size of the others."""
        return self._refolded(".unflatten", dim, dim, sizes)

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Tracer:
        return self._refolded(".flatten", start_dim, end_dim, -1)

    def _refolded(self, name: str, first: int, last: int, shape: object) -> Tracer:
        value = record_reshape.cuttable(name, operand_of(self), min_rank=1)
        start, end = (axis_of(name, axis, value.ndim) for axis in (first, last))
        if end < start:
            raise error_here(f"{name}'s first axis, {first}, lies after its last, {last}")
        return Tracer(record_views.refolded(name, value, start, end - start + 1, shape), name)

    sum = _reduction("sum")
    mean = _reduction("mean")
    max = amax = _reduction("max")
    min = amin = _reduction("min")
    argmax = _reduction("argmax")
    argmin = _reduction("argmin")

    def __repr__(self) -> str:
        return f"<traced {self.dtype} value of rank {self.ndim}>"

    # The rest refuses what needs values, sizes or an op that kernels lack.

    def __bool__(self) -> NoReturn:
        raise error_here(
            "a traced value has no truth value, so 'if', 'while', 'and', 'or' and 'not' cannot "
            "use it; use gemmc.where, '&', '|' or '~'"
        )

    def __float__(self) -> NoReturn:
        raise error_here(
            "a traced value, also a number passed as an argument, is known only at run time; "
            "use operators and gemmc's functions on it"
        )

    __int__ = __index__ = __float__

    def __len__(self) -> NoReturn:
        raise error_here(_NO_SIZES)

    def __iter__(self) -> NoReturn:
        raise error_here("a traced value cannot be iterated; for its parts, use gemmc.split")

    def __setitem__(self, index: object, value: object) -> NoReturn:
        raise error_here("a traced value cannot be assigned to; use gemmc.where")

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise error_here("NumPy's functions cannot take a traced value; use gemmc's")

    @classmethod
    def __torch_function__(
        cls, function: object, types: object, args: tuple[object, ...] = (), kwargs: object = None
    ) -> NoReturn:
        if any(map(is_array, args)):
            raise _captured_array()
        raise error_here("PyTorch's functions cannot take a traced value; use gemmc's")

    def __getattr__(self, name: str) -> NoReturn:
        if name in ("shape", "size"):
            raise missing_attribute(_NO_SIZES)
        raise missing_attribute(
            f"a traced value has no attribute '{name}'; it has .T, .mT, .astype, .sum, .mean, "
            ".max, .min, .amax, .amin, .argmax, .argmin, .reshape, .unflatten, .flatten, .dtype "
            "and .ndim"
        )


_NO_SIZES = "a traced value has no sizes, as a kernel serves them all; pass a size as an argument"


def named_type(dtype: object) -> str:
    try:
        return dtype_of(dtype).name
    except Error as error:
        raise error_here(str(error)) from None


def element_type(dtype: object) -> str:
    """A type that values can be cast to."""
    name = named_type(dtype)
    if name not in ELEMENT_TYPES:
        raise error_here(f"cannot cast to {name}; the types are {', '.join(ELEMENT_TYPES)}")
    return name
