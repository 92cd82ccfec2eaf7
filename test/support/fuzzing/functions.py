"""Random epilogues, each with the results that NumPy itself gives.

NumPy picks every type and computes every value. Only what the docs add is modelled here: narrow
types widen, a float is f32 unless an operand is f64, and casts saturate.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np

import gemmc

SHAPE = (4, 8)
MAX_RESULTS = 14
FLOATS = (np.float16, ml_dtypes.bfloat16, np.float32, np.float64)
INTEGERS = (np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64)
EDGES = (0, 1, 2, 3, 7, 31, 32, 33, 63, 64, 255, 50000, 65536, 2**24 + 1, 2**31 - 1, 2**31)
EDGES += (3 * 10**9, 2**32 - 1, 2**32, 2**53 + 1, 2**63 - 1, 2**63)
REALS = (0.0, 0.5, 1.5, 2.0, 3.0, 0.1, 1 / 3, 1e-3, 1e10)

COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
LOGIC = ("and_", "or_", "xor", "invert", "where")
REDUCTIONS = ("sum", "mean", "max", "min")
UNARY = ("neg", "abs", "invert", "round", "sqrt", "astype", "astype", "iota", *REDUCTIONS)
BINARY = (*["add", "sub", "mul", "truediv"] * 2, "floordiv", "mod", "pow", "lshift", "rshift")
BINARY += (*LOGIC[:3], "maximum", "minimum", *COMPARISONS)
OPS = {1: UNARY, 2: BINARY, 3: ("where",)}
# A small relative error in an operand stays small, and they may add one.
SMOOTH = ("mul", "truediv", "sqrt", "neg", "abs")
ROUNDING = ("truediv", "sqrt", "pow", "sum", "mean")


@dataclass(frozen=True)
class Term:
    """`value` is NumPy's. `trace` takes the function's product and its arguments.

    A float may be wrong by `error`, a share of itself, and by `slack`.
    """

    text: str
    value: Any
    trace: Callable
    dtype: Any = None
    has_product: bool = False
    error: float = 0
    slack: Any = 0

    @property
    def is_float(self):
        return isinstance(self.value, float) or (self.dtype is not None and self.dtype in FLOATS)


@dataclass
class Case:
    """The function takes the two operands, and then the other `arguments`."""

    arguments: list
    results: list[Term]
    # NumPy raises an error for each of these.
    refused: list[Term]

    def jitted(self, terms, **options):
        def function(x, w, *rest):
            return tuple(term.trace(x @ w, rest) for term in terms)

        return gemmc.jit(function, **options)

    def check(self, results):
        for term, found in zip(self.results, results, strict=True):
            context = f"{term.text}, of {self.arguments[2:]}"
            assert (found.dtype, found.shape) == (term.dtype, np.shape(term.value)), context
            if not term.is_float:
                np.testing.assert_array_equal(found, term.value, context)
                continue
            found, wanted = found.astype(np.float64), np.asarray(term.value).astype(np.float64)
            with np.errstate(all="ignore"):
                is_near = np.abs(found - wanted) <= term.error * np.abs(wanted) + term.slack
            is_right = is_near | (found == wanted) | (np.isnan(found) & np.isnan(wanted))
            assert is_right.all(), f"{found[~is_right]} for {wanted[~is_right]} in {context}"
            # Which of two zeros NumPy finds the greater depends on its vector instructions.
            picks_a_zero = "max" in term.text or "min" in term.text
            if not (term.error or np.any(term.slack) or picks_a_zero):
                zeros = wanted == 0
                assert (np.signbit(found) == np.signbit(wanted))[zeros].all(), context


def random_case(seed):
    random = np.random.default_rng(seed)
    dtype = _pick(random, (np.int8, np.int8, np.float16, np.float64))
    x, w = (random.integers(1, 12, shape) for shape in [(SHAPE[0], 16), (16, SHAPE[1])])
    x, w = x.astype(dtype), (w * random.choice([-1, 1], SHAPE[1])).astype(dtype)
    y = _widened(x) @ _widened(w)
    case = Case([x, w], [], [])
    terms = [Term("y", y, lambda y, rest: y, y.dtype, has_product=True)]
    for index in range(10):
        value = _random_array(random) if index < 5 else _random_number(random)
        dtype = getattr(value, "dtype", None)
        if index < 8:
            case.arguments.append(value)
            terms.append(Term(f"arg{index}", value, lambda y, rest, i=index: rest[i], dtype))
        else:
            terms.append(Term(repr(value), value, lambda y, rest, value=value: value, dtype))
    reductions = 0
    # A term is several ops, and a function may have only so many.
    while len(case.results) < MAX_RESULTS and not (case.results and len(terms) > 200):
        count = _pick(random, (1, 1, 2, 2, 2, 2, 2, 3))
        scalars = [term for term in terms if not np.ndim(term.value)]
        pool = scalars if random.random() < 0.2 and scalars else terms
        name, operands = _pick(random, OPS[count]), [_pick(random, pool) for _ in range(count)]
        if name in REDUCTIONS and reductions == 2:
            continue
        with np.errstate(all="ignore"):
            term = _applied(name, operands, random, case.refused)
        if term is None:
            continue
        case.results += [term] * term.has_product
        reductions += name in REDUCTIONS
        terms += [term] * (name not in REDUCTIONS and not np.any(term.slack))
    return case


def _pick(random, choices):
    return choices[random.integers(len(choices))]


def _random_integer(random, low, high):
    edges = [edge * sign for edge in EDGES for sign in (1, 1, -1) if low <= edge * sign <= high]
    return _pick(random, edges) if random.random() < 0.7 else int(random.integers(max(low, -4), 9))


def _random_array(random):
    dtype = _pick(random, (bool, *FLOATS, *INTEGERS, np.uint32, np.uint32, np.int64))
    shape = _pick(random, (SHAPE, SHAPE, SHAPE[1:], (SHAPE[0], 1), ()))
    if dtype in INTEGERS:
        limits = np.iinfo(dtype)
        values = [_random_integer(random, limits.min, limits.max) for _ in np.ndindex(shape)]
        return np.array(values, dtype).reshape(shape)
    values = random.integers(-16, 17, shape) / 4
    return np.asarray(values > 0 if dtype is bool else values).astype(dtype)


def _random_number(random):
    kind = _pick(random, (int, int, int, int, float, float, np.uint32, np.int64, np.float32))
    if kind in (float, np.float32):
        return kind(_pick(random, REALS) * _pick(random, (1, 1, -1)))
    limits = np.iinfo(kind)
    return kind(_random_integer(random, limits.min, limits.max))


def _widened(x, bools=False):
    if not hasattr(x, "dtype") or x.dtype.itemsize >= 4 or (x.dtype == bool and not bools):
        return x
    return x.astype(np.float32 if x.dtype in FLOATS else np.int32)


def _saturated(x, dtype):
    if dtype not in INTEGERS:
        return np.asarray(x).astype(dtype)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    clamped = [
        int(min(max(each, low), high)) if each == each else 0 for each in np.ravel(x).tolist()
    ]
    return np.array(clamped, dtype).reshape(np.shape(x))


def _function(library, name, option):
    if name == "astype":
        return (lambda x: _saturated(x, option)) if library is np else lambda x: x.astype(option)
    if name == "iota":
        indices = np.indices(SHAPE, np.int32)[option]
        return (lambda x: indices) if library is np else lambda x: gemmc.iota(x, option)
    if name in REDUCTIONS:
        return lambda x: getattr(x, name)(option)
    return getattr(operator, name, None) or getattr(library, name)


def _applied(name, operands, random, refused):
    """None where NumPy has no answer, or where rounding may decide it."""
    is_traced = any("arg" in each.text or each.has_product for each in operands)
    has_product = any(each.has_product for each in operands)
    if not is_traced or (name in ("iota", *REDUCTIONS) and not has_product):
        return None
    if name not in SMOOTH and any(each.error for each in operands):
        return None
    choices = {"astype": (bool, *FLOATS, *INTEGERS), "iota": (0, 1)}.get(name, (0, 1, None))
    option = _pick(random, choices)
    shown = getattr(option, "__name__", option) if name in ("astype", "iota", *REDUCTIONS) else ""
    term = Term(
        f"{name}({', '.join(each.text for each in operands)}){shown}",
        None,
        lambda *given: _function(gemmc, name, option)(*(each.trace(*given) for each in operands)),
        has_product=has_product,
    )
    values = [each.value for each in operands]
    inputs = operands[name == "where" :]
    is_python = not any(hasattr(value, "dtype") for value in values)
    if name == "astype":
        is_python = False
    elif is_python and not _python_has_answer(name, values):
        return None
    # Bools count as narrow integers, unless the other operand has a type to give them.
    bools = name not in (*LOGIC, "astype") or not all(_is_bool(each.value) for each in inputs)
    bools &= not any(each.dtype == np.uint32 for each in inputs if each.dtype is not None)
    values = [_widened(value, bools) for value in values]
    function = _function(np, name, option)
    try:
        if name == "where":  # NumPy before 2.4 wraps a Python integer that does not fit.
            np.add(*(_widened(value, bools) for value in values[1:]))
        value = function(*values)
    except OverflowError:
        refused += [term] * has_product
        return None
    except (TypeError, ValueError, ZeroDivisionError):
        return None
    if is_python:
        value = value.item() if hasattr(value, "item") else value
        is_legal = isinstance(value, int) and abs(value) < 2**63
        is_legal |= isinstance(value, float) and (1e-30 < abs(value) < 1e30 or value == 0)
        error = 1e-14 * (name in ("pow", "truediv") and isinstance(value, float))
        return (
            replace(term, value=value, error=error + sum(x.error for x in operands))
            if is_legal
            else None
        )
    if name == "astype" or name == "iota":
        return replace(term, value=value, dtype=value.dtype)
    if value.dtype == np.uint64:
        value = value.astype(np.int64)
    term = replace(term, value=value, dtype=value.dtype)
    if not term.is_float and not any(each.is_float for each in inputs):
        return term
    return _with_rounding(term, name, inputs, function, values)


def _is_bool(x):
    return np.asarray(x).dtype == bool


def _python_has_answer(name, values):
    """Within a sane size, and unlike `~True` not deprecated."""
    if name in ("pow", "lshift"):
        return abs(values[1]) <= 70 and (name == "lshift" or values[1] >= 0 or _is_real(values))
    if name in ("invert", "sqrt", "round"):
        return not isinstance(values[0], bool)
    # NumPy's function gives NumPy's bool, which the host cannot follow either.
    is_mixed = any(isinstance(value, float) for value in values)
    return not (is_mixed and name in (*COMPARISONS, "where"))


def _is_real(values):
    return any(isinstance(value, float) for value in values)


def _with_rounding(term, name, inputs, function, values):
    is_double = any(each.dtype == np.float64 for each in inputs if each.dtype is not None)
    width = np.float64 if is_double else np.float32
    exact = [np.asarray(value, np.longdouble) for value in values]
    are_held = all(np.array_equal(x.astype(width), x, equal_nan=True) for x in exact)
    if not are_held and name not in (*SMOOTH, "add", "sub", "where", "maximum", "minimum", "mean"):
        return None
    if not term.is_float:
        return term
    sizes = np.abs(np.concatenate([np.ravel(x) for x in (*exact, term.value)]))
    if ((sizes > 1e30) & np.isfinite(sizes) | (sizes < 1e-30) & (sizes > 0)).any():
        return None
    is_exact = are_held and name not in ROUNDING
    if is_exact:
        is_exact = np.array_equal(np.asarray(term.value, width), function(*exact), equal_nan=True)
    # A large quotient may be a unit off, as NumPy's own is in f32.
    is_exact &= name != "floordiv" or not (np.abs(term.value) > 2**22).any()
    if name in ("floordiv", "mod") and not is_exact:
        return None
    unit = 16 * float(np.finfo(width).eps) * (not is_exact)
    # A float whose width no array chose has all of NumPy's digits, for when it meets an f64.
    inherited = sum(each.error for each in inputs if not (is_double and _is_default(each)))
    inherited += 1e-14 * any(each.error for each in inputs)
    cancels = name in ("add", "sub", "sum", "mean")
    slack = unit * sum(np.abs(np.nan_to_num(x, posinf=0, neginf=0)).sum() for x in exact) * cancels
    text = term.text + "~" * (not is_double and all(map(_is_default, inputs)))
    return replace(term, text=text, dtype=np.dtype(width), error=unit + inherited, slack=slack)


def _is_default(term):
    return term.dtype is None or not term.is_float or term.text.endswith("~")
