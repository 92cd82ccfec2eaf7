import math
from fractions import Fraction

import numpy as np
import pytest
from mlir import ir
from mlir.dialects import arith
from mlir.dialects import math as math_dialect

from gemmc.dialect.context import create_context
from gemmc.dialect.evaluator import evaluate
from gemmc.dialect.evaluator.elementwise import REFUSED, RULES
from gemmc.dialect.verify.function import verify
from gemmc.runtime.dtypes import ARRAY_TYPES
from gemmc.runtime.errors import Error

pytestmark = pytest.mark.filterwarnings("error")

CONTEXT = create_context()
NUMPY = {dtype.mlir: dtype.numpy for dtype in ARRAY_TYPES.values()}
HALF, SINGLE = "tensor<?x?xf16>", "tensor<?x?xf32>"
NAN, INF = math.nan, math.inf


def run(text, *arguments, wide=False):
    module = ir.Module.parse(text, CONTEXT)
    verify(module.operation)
    return evaluate(module.body.operations[0], arguments, wide=wide)


def apply(op, operand_type, result_type, *operands):
    """One op on row vectors; `op` has `{0}` for each operand and `{t}` and `{r}` for the types.

    It is not verified, so that any type can be an argument or a result.
    """
    t, r = f"tensor<1x?x{operand_type}>", f"tensor<1x?x{result_type}>"
    names = [f"%x{i}" for i in range(len(operands))]
    text = f"""
    func.func @f(%a: {HALF}, %b: {HALF}, {", ".join(f"{name}: {t}" for name in names)}) -> {r} {{
      %c = "gemm.matmul"(%a, %b) : ({HALF}, {HALF}) -> {SINGLE}
      {op.format(*names, t=t, r=r)}
      %out = "gemm.broadcast"(%y, %c) {{dims = array<i64: 0, 1>}} : ({r}, {SINGLE}) -> {r}
      return %out : {r}
    }}"""
    module = ir.Module.parse(text, CONTEXT)
    rows = [np.array([operand], NUMPY[operand_type]) for operand in operands]
    factors = [np.ones((1, 1), np.float16), np.ones(rows[0].shape, np.float16)]
    (result,) = evaluate(module.body.operations[0], factors + rows)
    assert result.dtype == NUMPY[result_type]
    return result[0].tolist()


def simple(name, type_, *operands, gives=None):
    fields = ", ".join(f"{{{i}}}" for i in range(len(operands)))
    return apply(f"%y = {name} {fields} : {{t}}", type_, gives or type_, *operands)


def same(found, expected):
    """Tells -0 from 0, and NaN equals NaN."""
    return [repr(float(x)) for x in found] == [repr(float(x)) for x in expected]


def test_every_upstream_op_has_a_rule_or_a_reason():
    classes = [*vars(arith).values(), *vars(math_dialect).values()]
    names = {cls.OPERATION_NAME for cls in classes if hasattr(cls, "OPERATION_NAME")}
    assert sorted([*RULES, *REFUSED]) == sorted(names)


LINEAR = """
func.func @f(%x: tensor<?x?x?xbf16>, %w: tensor<?x?xbf16>, %bias: tensor<?x?xf32>, %alpha: f32)
    -> (!acc, tensor<?x?x?xi32>) {
  %wt = "gemm.transpose"(%w) : (tensor<?x?xbf16>) -> tensor<?x?xbf16>
  %c = "gemm.matmul"(%x, %wt) : (tensor<?x?x?xbf16>, tensor<?x?xbf16>) -> !acc
  %half = arith.constant 0.5 : f32
  %s = arith.mulf %alpha, %half : f32
  %scale = "gemm.broadcast"(%s, %c) {dims = array<i64>} : (f32, !acc) -> !acc
  %b = "gemm.broadcast"(%bias, %c) {dims = array<i64: 0, 1>} : (tensor<?x?xf32>, !acc) -> !acc
  %y = math.fma %c, %scale, %b : !acc
  %i = "gemm.iota"(%c) {axis = 1} : (!acc) -> tensor<?x?x?xi32>
  return %y, %i : !acc, tensor<?x?x?xi32>
}""".replace("!acc", "tensor<?x?x?xf32>")


def linear_arguments(batch=2, m=3, n=5, k=7):
    random = np.random.default_rng(0).standard_normal
    x, w = (random(shape).astype(NUMPY["bf16"]) for shape in ((batch, m, k), (n, k)))
    return [x, w, random((batch, m)).astype(np.float32), 4]


@pytest.mark.parametrize("sizes", [(2, 3, 5, 7), (1, 1, 1, 1), (2, 0, 5, 7), (2, 3, 5, 0)])
def test_batched_linear(sizes):
    x, w, bias, _ = arguments = linear_arguments(*sizes)
    product = np.einsum("bmk,nk->bmn", x.astype(float), w.astype(float))
    y, rows = run(LINEAR, *arguments)
    assert y.dtype == np.float32
    np.testing.assert_array_equal(y, product.astype(np.float32) * 2 + bias[..., None])
    np.testing.assert_array_equal(rows, np.indices(y.shape)[1])

    y, rows = run(LINEAR, *arguments, wide=True)
    assert (y.dtype, rows.dtype) == (np.float64, np.int32)
    np.testing.assert_allclose(y, product * 2 + bias[..., None], rtol=1e-13)


def test_the_product_rounds_once():
    text = f"""
    func.func @f(%a: {HALF}, %b: {HALF}) -> {SINGLE} {{
      %c = "gemm.matmul"(%a, %b) : ({HALF}, {HALF}) -> {SINGLE}
      return %c : {SINGLE}
    }}"""
    a = np.array([[4096, 1, 1, 1, 1]], np.float16)
    assert run(text, a, a.T)[0].item() == 2**24 + 4


@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (1, np.ones((5, 8), NUMPY["bf16"]), r"shape \(5, 8\); it must be \(n, k\), and arg0 makes"),
        (2, np.ones(3, np.float32), r"arg2 has shape \(3,\); it must be \(batch, m\)"),
        (2, np.ones((2, 3)), "arg2 must hold float32; got float64"),
        (2, 1.0, "arg2 must be a NumPy array; got float"),
        (3, np.ones(2), "arg3 must be a number; got ndarray"),
        (slice(3, 4), [], "takes 4 arguments"),
    ],
)
def test_bad_arguments(position, value, message):
    arguments = linear_arguments()
    arguments[position] = value
    with pytest.raises(Error, match=message):
        run(LINEAR, *arguments)


def test_scalars_constants_and_masks():
    text = """
    !t = tensor<1x2xf32>
    func.func @f(%a: tensor<1x1xf16>, %b: tensor<1x2xf16>, %mask: tensor<1x2xi8>, %on: i1,
                 %s: tensor<f32>) -> !t {
      %c = "gemm.matmul"(%a, %b) : (tensor<1x1xf16>, tensor<1x2xf16>) -> !t
      %keep = "gemm.convert"(%mask) : (tensor<1x2xi8>) -> tensor<1x2xi1>
      %fill = "gemm.broadcast"(%s, %c) {dims = array<i64>} : (tensor<f32>, !t) -> !t
      %masked = arith.select %keep, %c, %fill : tensor<1x2xi1>, !t
      %splat = arith.constant dense<0.25> : tensor<1x2xbf16>
      %other = arith.extf %splat : tensor<1x2xbf16> to !t
      %y = arith.select %on, %masked, %other : !t
      return %y : !t
    }"""
    tensors = np.ones((1, 1), np.float16), np.ones((1, 2), np.float16), np.array([[True, False]])
    assert run(text, *tensors, True, np.float32(9))[0].tolist() == [[1, 9]]
    assert run(text, *tensors, False, np.float32(9))[0].tolist() == [[0.25, 0.25]]
    with pytest.raises(Error, match="arg3 must be an integer from 0 to 1; got 2"):
        run(text, *tensors, 2, np.float32(9))


@pytest.mark.parametrize(
    ("source", "result", "values", "expected"),
    [
        ("f32", "i8", [1.9, -1.9, 128, -129, NAN, INF], [1, -1, 127, -128, 0, 127]),
        ("f32", "ui8", [-3, 255.9, 256], [0, 255, 255]),
        ("f32", "i32", [2.0**31, -INF], [2**31 - 1, -(2**31)]),
        ("f64", "ui32", [2.0**32 - 1, 1e30], [2**32 - 1, 2**32 - 1]),
        ("i32", "i16", [40000, -40000, -5], [32767, -32768, -5]),
        ("i8", "ui16", [-1, 5], [0, 5]),
        ("ui32", "i32", [2**32 - 1], [2**31 - 1]),
        ("ui8", "f16", [200], [200]),
        ("f32", "i1", [0.5, -0.0, NAN], [1, 0, 1]),
        ("i32", "i1", [2, 0], [1, 0]),
        ("i1", "i8", [1, 0], [1, 0]),
        ("f32", "f16", [1e6, 2049], [INF, 2048]),
        # Just off a tie: rounding to f32 on the way would land on it.
        ("f64", "bf16", [257 + 1e-9, -259 + 1e-9, 257, 1e300, NAN], [258, -258, 256, INF, NAN]),
        ("i32", "bf16", [2**30 + 2**22 + 1], [2**30 + 2**23]),
    ],
)
def test_convert(source, result, values, expected):
    assert same(apply('%y = "gemm.convert"({0}) : ({t}) -> {r}', source, result, values), expected)


@pytest.mark.parametrize(
    ("name", "source", "result", "values", "expected"),
    [
        ("extsi", "i1", "i32", [1, 0], [-1, 0]),
        ("extui", "i1", "i32", [1, 0], [1, 0]),
        ("extui", "i8", "i32", [-1], [255]),
        ("trunci", "i32", "i8", [384], [-128]),
        ("trunci", "i32", "i1", [2, 3], [0, 1]),
        ("uitofp", "i64", "f32", [-1], [2.0**64]),
        ("sitofp", "i64", "f32", [-(2**60) - 2**36 - 1], [-(2**60) - 2**37]),
        ("fptosi", "f32", "i64", [-2.5, 1e30], [-2, 2**63 - 1]),
        ("fptoui", "f32", "i8", [200.5], [-56]),
        ("truncf", "f32", "bf16", [257, 259], [256, 260]),
        ("bitcast", "bf16", "i16", [1], [0x3F80]),
    ],
)
def test_arith_casts(name, source, result, values, expected):
    assert apply(f"%y = arith.{name} {{0}} : {{t}} to {{r}}", source, result, values) == expected


def unsigned(x):
    return x % 256


def toward_zero(a, b):
    return math.trunc(Fraction(a, b))


BINARY_ON_BYTES = {
    "addi": lambda a, b: a + b,
    "subi": lambda a, b: a - b,
    "muli": lambda a, b: a * b,
    "andi": lambda a, b: a & b,
    "ori": lambda a, b: a | b,
    "xori": lambda a, b: a ^ b,
    "divsi": toward_zero,
    "remsi": lambda a, b: a - b * toward_zero(a, b),
    "floordivsi": lambda a, b: a // b,
    "ceildivsi": lambda a, b: -(-a // b),
    "maxsi": max,
    "minsi": min,
    "divui": lambda a, b: unsigned(a) // unsigned(b),
    "remui": lambda a, b: unsigned(a) % unsigned(b),
    "ceildivui": lambda a, b: -(-unsigned(a) // unsigned(b)),
    "maxui": lambda a, b: max(a, b, key=unsigned),
    "minui": lambda a, b: min(a, b, key=unsigned),
}


@pytest.mark.parametrize("name", BINARY_ON_BYTES)
def test_integer_arithmetic(name):
    pairs = [(a, b) for a in range(-128, 128) for b in (-128, -7, -2, 1, 3, 127)]
    found = simple(f"arith.{name}", "i8", *zip(*pairs, strict=True))
    assert list(map(unsigned, found)) == [unsigned(BINARY_ON_BYTES[name](*pair)) for pair in pairs]


@pytest.mark.parametrize(
    ("name", "type_", "operands", "expected"),
    [
        ("arith.shli", "i8", ([65], [1]), [-126]),
        ("arith.shrsi", "i8", ([-8], [1]), [-4]),
        ("arith.shrui", "i8", ([-8], [1]), [124]),
        ("arith.xori", "i1", ([1, 1, 0], [1, 0, 0]), [0, 1, 0]),
        ("math.absi", "i8", ([-5, -128],), [5, -128]),
        ("math.ctlz", "i16", ([0, 1, -1, 300],), [16, 15, 0, 7]),
        ("math.cttz", "i64", ([0, 1, 48],), [64, 0, 4]),
        ("math.ctpop", "i32", ([0, -1, 7],), [0, 32, 3]),
        ("math.ipowi", "i32", ([3, 2, -1, 1, 2], [4, -1, -3, -2, 32]), [81, 0, -1, 1, 0]),
        ("arith.addf", "f16", ([2048, 60000], [1, 60000]), [2048, INF]),
        ("arith.subf", "f32", ([1, INF], [3, INF]), [-2, NAN]),
        ("arith.divf", "f32", ([1, -1, 0], [4, 0, 0]), [0.25, -INF, NAN]),
        ("arith.remf", "f32", ([-7, 7], [4, -4]), [-3, 3]),
        ("arith.negf", "bf16", ([0, 2],), [-0.0, -2]),
        ("arith.maximumf", "f32", ([NAN, -0.0, 0.0, 1], [1, 0.0, -0.0, 2]), [NAN, 0, 0, 2]),
        ("arith.minimumf", "f32", ([NAN, -0.0, 0.0, 1], [1, 0.0, -0.0, 2]), [NAN, -0.0, -0.0, 1]),
        ("arith.maxnumf", "f32", ([NAN, 1], [1, 2]), [1, 2]),
        ("arith.minnumf", "f32", ([1, 1], [NAN, 2]), [1, 1]),
        ("math.absf", "f32", ([-2, -0.0],), [2, 0]),
        ("math.copysign", "f32", ([2], [-0.0]), [-2]),
        ("math.atan2", "f64", ([0], [-1]), [math.pi]),
        ("math.powf", "f32", ([4, -1], [0.5, 0.5]), [2, NAN]),
        ("math.rsqrt", "f32", ([4, 0, -1],), [0.5, INF, NAN]),
        ("math.cbrt", "f32", ([-8],), [-2]),
        ("math.exp2", "f32", ([3, 200],), [8, INF]),
        ("math.round", "f64", ([2.5, -0.5, 0.49999999999999994, INF],), [3, -1, 0, INF]),
        ("math.roundeven", "f32", ([2.5, -0.5],), [2, -0.0]),
        ("math.fma", "f64", ([1 + 2**-30, INF], [1 - 2**-30, 1], [-1, 1]), [-(2**-60), INF]),
    ],
)
def test_edge_values(name, type_, operands, expected):
    assert same(simple(name, type_, *operands), expected)


@pytest.mark.parametrize(
    "name",
    [
        *("acos", "acosh", "asin", "asinh", "atan", "atanh", "ceil", "cos", "cosh", "erf", "erfc"),
        *("exp", "expm1", "floor", "log", "log10", "log1p", "log2", "sin", "sinh", "sqrt", "tan"),
        *("tanh", "trunc"),
    ],
)
def test_functions_match_python(name):
    values = [1.5, 7.25] if name == "acosh" else [0.125, 0.75]
    expected = [getattr(math, name)(value) for value in values]
    assert simple(f"math.{name}", "f64", values) == pytest.approx(expected, rel=1e-14)


def test_ops_with_their_own_syntax():
    clamp = "%y = math.clampf {0} to [{1}, {2}] : {t}"
    assert apply(clamp, "f32", "f32", [-5, 0.5, 5], [0] * 3, [1] * 3) == [0, 0.5, 1]
    power = "%n = arith.fptosi {1} : {t} to !n\n%y = math.fpowi {0}, %n : {t}, !n"
    assert apply(power.replace("!n", "tensor<1x?xi32>"), "f32", "f32", [-2], [-3]) == [-0.125]
    assert apply("%s, %y = math.sincos {0} : {t}", "f32", "f32", [0]) == [1]
    carry = "%s, %y = arith.addui_extended {0}, {1} : {t}, {r}"
    assert apply(carry, "i64", "i1", [-1, -2], [1, 1]) == [True, False]


@pytest.mark.parametrize("type_", ["i8", "i32", "i64"])
def test_high_halves_of_products(type_):
    high = "%low, %y = arith.mul{}i_extended {{0}}, {{1}} : {{t}}"
    assert apply(high.format("s"), type_, type_, [-1, -1], [-1, 3]) == [0, -1]
    assert apply(high.format("u"), type_, type_, [-1, -1], [-1, 3]) == [-2, 2]


def test_classification():
    values = [0, 2**-15, 2**-14, INF, NAN]
    assert simple("math.isnormal", "f16", values, gives="i1") == [0, 0, 1, 0, 0]
    assert simple("math.isfinite", "f16", values, gives="i1") == [1, 1, 1, 0, 0]
    assert simple("math.isinf", "f16", values, gives="i1") == [0, 0, 0, 1, 0]
    assert simple("math.isnan", "f16", values, gives="i1") == [0, 0, 0, 0, 1]


RELATIONS = {"eq": "010", "ne": "101", "lt": "100", "le": "110", "gt": "001", "ge": "011"}


def test_comparisons():
    def compare(op, type_, a, b):
        return "".join(str(int(x)) for x in simple(f"arith.{op},", type_, a, b, gives="i1"))

    floats = {"false": "0000", "ord": "1110", "uno": "0001", "true": "1111"}
    for relation, holds in RELATIONS.items():
        floats |= {f"o{relation}": holds + "0", f"u{relation}": holds + "1"}
        signed, unsigned = ("", "") if relation in ("eq", "ne") else "su"
        assert compare(f"cmpi {signed}{relation}", "i8", [-1, 0, 1], [0, 0, 0]) == holds
        assert compare(f"cmpi {unsigned}{relation}", "i8", [0, 1, -1], [1, 1, 1]) == holds
    for predicate, holds in floats.items():
        assert compare(f"cmpf {predicate}", "f32", [0, 1, 2, NAN], [1, 1, 1, 1]) == holds


@pytest.mark.parametrize(("name", "python"), [("math.erf", math.erf), ("math.erfc", math.erfc)])
def test_erf_over_its_whole_range(name, python):
    x = np.concatenate([np.linspace(-26, 26, 20011), np.logspace(-300, 300, 601), [INF, -INF, NAN]])
    np.testing.assert_allclose(RULES[name](None, x), [python(value) for value in x], rtol=1e-14)
    for view in (x[:6].reshape(2, 3).T, np.broadcast_to(x[9999], (2, 3)), np.empty((0, 3))):
        expected = np.vectorize(python, [float])(view)
        np.testing.assert_array_equal(RULES[name](None, view), expected)
