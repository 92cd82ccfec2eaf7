"""How arguments reach a traced function, when it is traced again, and what it may not do."""

import types

import numpy as np
import pytest
from support.traced import array, mlir_of, specialization_of

import gemmc
from gemmc.frontend.tracing.closure_guard import Dependencies

X, W = array(5, 8), array(8, 7)
PRODUCT = X.astype(np.float32) @ W.astype(np.float32)
SCALE = 2.0
settings = types.ModuleType("settings")
settings.scale = 2.0


def scaled(y):
    return y * SCALE


def assert_scales_by(f, factor):
    np.testing.assert_array_equal(f.reference(X, W), PRODUCT * factor)


def test_keywords_defaults_and_variadic_arguments():
    @gemmc.jit
    def f(x, w, *biases, scale=2.0):
        return x @ w * scale + sum(biases)

    assert_scales_by(f, 2)
    np.testing.assert_array_equal(f.reference(w=W, scale=3, x=X), PRODUCT * 3)
    np.testing.assert_array_equal(f.reference(X, W, 1.0, np.float32(2)), PRODUCT * 2 + 3)


def test_numbers_are_run_time_arguments_and_literals_are_constants():
    def f(x, w, scale, shift):
        return x @ w * scale + shift + 0.25

    text = mlir_of(f, X, W, 3.5, 7)
    assert text == mlir_of(f, X, W, -1.0, 0)
    assert "%arg2: f32, %arg3: i64" in text
    assert "arith.constant 2.500000e-01" in text


def test_none_strings_bools_dtypes_and_functions_specialise():
    @gemmc.jit
    def f(x, w, bias=None, dtype="f32", negate=False, activation=None):
        y = x @ w if bias is None else x @ w + bias
        y = -y if negate else y
        return (activation(y) if activation else y).astype(dtype)

    assert_scales_by(f, 1)
    found = f.reference(X, W, 1.0, np.float16, True, gemmc.relu)
    np.testing.assert_array_equal(
        found, np.maximum(-PRODUCT - 1, 0).astype(np.float16), strict=True
    )


def test_a_tuple_of_one_stays_a_tuple():
    (y,) = gemmc.jit(lambda x, w: (x @ w,)).reference(X, W)
    np.testing.assert_array_equal(y, PRODUCT)


def test_a_jitted_function_is_inlined_into_another():
    inner = gemmc.jit(lambda x, w: gemmc.matmul(x.astype("f32"), w, acc="f32"))
    assert_scales_by(gemmc.jit(lambda x, w: inner(x, w) * 2), 2)


def test_names_and_lines_reach_the_ir_but_not_the_cache_key():
    first = lambda left, right: left @ right  # noqa: E731
    second = lambda x, w: x @ w  # noqa: E731
    text = mlir_of(first, X, W, locations=True)
    assert f'"{__file__}":{first.__code__.co_firstlineno}:' in text
    assert 'loc("left"' in text
    keys = {repr(specialization_of(f, X, W).problem) for f in (first, second)}
    assert len(keys) == 1


def test_a_changed_closure_value():
    scale = 2
    f = gemmc.jit(lambda x, w: x @ w * scale)
    assert_scales_by(f, 2)
    scale = 3
    assert_scales_by(f, 3)


@pytest.mark.parametrize("change", ["global", "callee", "code"])
def test_a_change_behind_a_called_function(change, monkeypatch):
    inner = gemmc.jit(lambda y: scaled(y))
    f = gemmc.jit(lambda x, w: sum(inner(y) for y in [x @ w]))
    assert_scales_by(f, 2)
    if change == "global":
        monkeypatch.setitem(globals(), "SCALE", 3.0)
    elif change == "callee":
        monkeypatch.setitem(globals(), "scaled", lambda y: y * 3)
    else:
        monkeypatch.setattr(scaled, "__code__", (lambda y: y * 3).__code__)
    assert_scales_by(f, 3)


def test_a_changed_attribute_of_a_module(monkeypatch):
    f = gemmc.jit(lambda x, w: x @ w * settings.scale)
    assert_scales_by(f, 2)
    monkeypatch.setattr(settings, "scale", 3.0)
    assert_scales_by(f, 3)


def test_a_change_inside_a_mutable_object():
    options = types.SimpleNamespace(scales=[2])
    f = gemmc.jit(lambda x, w: x @ w * options.scales[0])
    assert_scales_by(f, 2)
    options.scales[0] = 3
    assert_scales_by(f, 3)


def test_an_ordinary_function_is_not_traced_again():
    def f(x, w):
        return gemmc.gelu(scaled(abs(x @ w)) * settings.scale / np.sqrt(np.pi)).astype(np.float16)

    assert not Dependencies([f]).may_have_changed()


def branches(x, w):
    return x @ w if x @ w > 0 else 0


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (branches, "no truth value.*gemmc.where"),
        (lambda x, w: x @ w + PRODUCT, "array that is not one of its arguments"),
        (lambda x, w: PRODUCT + x @ w, "array that is not one of its arguments"),
        (lambda x, w: X @ w, "array that is not one of its arguments"),
        (lambda x, w: x + 1, "no product"),
        (lambda x, w: (x @ w, x), "result 1 is an argument as it is"),
        (lambda x, w: (x @ w, x + 1)[1], "no result depends on a product"),
        (lambda x, w: (x > 0) @ w, "left operand of the product is bool"),
        (lambda x, w: (x @ w, None), "must return a traced value .* found NoneType"),
        (lambda x, w: x @ 2, "vector or a matrix"),
        (lambda x, w: x @ w.T, r"cannot multiply shapes \(5, 8\) and \(7, 8\)"),
        (lambda x, w: x @ w + w, r"shapes \(5, 7\) and \(8, 7\) do not broadcast"),
        (lambda x, w: (x @ w).sum()[None], "takes a value of rank 1 or more"),
        (lambda x, w: (x @ w).astype("e8m0"), "cannot cast to e8m0"),
        (lambda x, w: x @ w / x.shape[1], "no sizes"),
        (lambda x, w: (x @ w).relu(), "no attribute 'relu'"),
        (lambda x, w: (x @ w).sum(0, dim=1), "takes axis= or dim=, .* found dim= too"),
        (lambda x, w: x @ w * 1e40, "beyond f32's largest finite value"),
        (lambda x, w: (x @ w).astype("bf61"), "did you mean bf16"),
        (lambda x, w: gemmc.gelu(x @ w, "fast"), "approximate= .* found 'fast'"),
        (lambda x, w: gemmc.iota(x @ w, 2), "from -2 to 1, found 2"),
        (lambda x, w: x @ w & 1, "'&' takes integers and bools, found f32"),
        (lambda x, w: (x @ w > 0) + 2**31, "outside i32's range"),
        (lambda x, w: (x @ w > 0) ** -1, "integer to the power -1"),
        (lambda x, w: x @ w + "1", "found str"),
        (lambda x, w: np.exp(x @ w), "NumPy's functions"),
        (lambda x, w: float(x @ w), "known only at run time"),
    ],
)
def test_errors_name_the_line(function, message):
    line = function.__code__.co_firstlineno + (function is branches)
    with pytest.raises(gemmc.Error, match=message) as raised:
        gemmc.jit(function).reference(X, W)
    assert str(raised.value).startswith(f"{__file__}:{line}: ")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((X,), "missing a required argument: 'w'"),
        ((X, W.tolist()), "argument 'w': expected a PyTorch tensor.* found list"),
        ((X, W.astype(np.int64)), "cannot multiply f16 x i64"),
        ((X, W.astype(np.int16)), "cannot multiply f16 x i16; the operand types are"),
        ((array(2, 5, 8), array(3, 8, 7)), "leading axes do not broadcast"),
    ],
)
def test_bad_arguments(args, message):
    with pytest.raises(gemmc.Error, match=message):
        gemmc.jit(lambda x, w: x @ w)(*args)


def test_reversing_three_axes_is_refused():
    with pytest.raises(gemmc.Error, match=r"\.mT swaps the last two"):
        gemmc.jit(lambda x, w: x @ w.T).reference(X, array(8, 8, 8))


def test_results_of_different_shapes_are_refused():
    with pytest.raises(gemmc.Error, match=r"results have shapes \(5, 7\) and \(2, 5, 7\)"):
        gemmc.jit(lambda x, w, v: (x @ w, x @ w + v)).reference(X, W, array(2, 1, 1))


def test_a_traced_value_cannot_outlive_its_trace():
    kept = []
    gemmc.jit(lambda x, w: (kept.append(x), x @ w)[1]).reference(X, W)
    with pytest.raises(gemmc.Error, match="kept from another call"):
        gemmc.jit(lambda x, w: kept[0] @ w).reference(X, W)
    with pytest.raises(gemmc.Error, match=r"only inside a function decorated with gemmc\.jit"):
        gemmc.relu(X)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "sm_75"}, "unknown target 'sm_75'"),
        ({"config": {"tiles": 1}}, "no field 'tiles'"),
        ({"max_sms": 0}, "max_sms is a positive integer"),
        ({"batch_invariant": "yes"}, "True or False"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(gemmc.Error, match=message):
        gemmc.jit(**options)


def test_what_cannot_be_jitted():
    with pytest.raises(gemmc.Error, match="takes a Python function"):
        gemmc.jit("sm_90a")
    with pytest.raises(gemmc.Error, match="parameter named 'out'"):
        gemmc.jit(lambda x, w, out: x @ w)
