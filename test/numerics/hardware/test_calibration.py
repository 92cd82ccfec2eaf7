"""The simulator computes what a GPU computes: the same kernel runs on both.

`pytest -rP` shows the largest difference that each test saw.
"""

import numpy as np
import pytest
from support.guarded import (
    ROW_MAJOR,
    Guarded,
    Layout,
    assert_nowhere,
    converted,
    small_integers,
    to_numpy,
)
from support.products import STRIDED, Scaling, cases, on, product

import gemmc

M, N, K = 139, 75, 200
SIZES = {"b": 1, "m": M, "n": N, "k": 304}
F32_EPSILON = 2.0**-23

_HOPPER = {"atom": "wgmma", "tile": (64, 32, 64), "warps": (4, 1), "stages": 2}
PATHS = {
    "mma": ("sm_80", {"tile": (64, 32, 32), "warps": (2, 2), "stages": 3}),
    "cooperative": ("sm_90a", _HOPPER | {"schedule": "cooperative"}),
    "pingpong": ("sm_90a", _HOPPER | {"schedule": "pingpong"}),
}
WGMMA = {"atom": "wgmma", "swap_ab": False}

pytestmark = pytest.mark.gpu
every_path = pytest.mark.parametrize("path", PATHS)


@pytest.fixture
def on_both(monkeypatch):
    """Gives a list of results from the GPU and one from the simulator."""

    def run(function, path, inputs, result_types, layout=ROW_MAJOR):
        target, config = PATHS[path]
        if layout.align == 16 and config.get("schedule") == "cooperative":
            config = config | {"cluster": (2, 1)}
        kernel, results = None, []
        for device in ("cuda", "simulator"):
            monkeypatch.setenv("GEMMC_DEVICE", device)
            with Guarded() as arrays:
                arguments = [arrays.input(values, dtype, layout) for values, dtype in inputs]
                outs = tuple(arrays.output((M, N), dtype, layout) for dtype in result_types)
                jitted = gemmc.jit(function, target=target, config=config)
                kernel = kernel or jitted.compile(*arguments, out=outs)
                kernel(*arguments, out=outs)
                results.append([to_numpy(out) for out in outs])
        return results

    return run


def assert_same_bits(on_gpu, simulated):
    for found, wanted in zip(simulated, on_gpu, strict=True):
        bits = f"u{found.itemsize}"
        assert_nowhere(found.view(bits) != wanted.view(bits), found, wanted)


def assert_within(bound, unit, on_gpu, simulated, what):
    differences = np.abs(simulated.astype(np.float64) - on_gpu) / unit
    print(f"{what}: the largest difference is {differences.max():.3g}; the bound is {bound}")
    assert_nowhere(~(differences <= bound), simulated, on_gpu)


def whole_number_operands(dtype):
    return [(small_integers(M, K), dtype), (small_integers(K, N), dtype)]


@every_path
@pytest.mark.parametrize(
    "layout",
    [Layout("row"), Layout("column"), Layout("row", 4), Layout("column", 2)],
    ids=lambda layout: f"{layout.order}-{layout.align}",
)
def test_whole_number_products_and_data_movement_agree_in_every_bit(on_both, path, layout):
    def function(a, b, matrix):
        product = a @ b
        return product, product.astype("bf16"), gemmc.where(product > 0, matrix, -matrix)

    matrix = np.random.default_rng(0).standard_normal((M, N))
    inputs = [*whole_number_operands("bf16"), (matrix, "f32")]
    assert_same_bits(*on_both(function, path, inputs, ["f32", "bf16", "f32"], layout))


@every_path
def test_integers_and_correctly_rounded_floats_agree_in_every_bit(on_both, path):
    def function(a, b, words, reals):
        product = a @ b
        whole = product.astype("i32")
        mixed = (words * whole ^ words >> (whole & 31)) + words // whole - words % whole
        real = product * reals / (gemmc.sqrt(gemmc.abs(reals)) + 0.5)
        return mixed, real, real.astype("f16"), real.astype("i8")

    rng = np.random.default_rng(0)
    words, reals = rng.integers(-(2**31), 2**31, (M, N)), rng.standard_normal((M, N))
    inputs = [*whole_number_operands("f16"), (words, "i32"), (reals, "f32")]
    on_gpu, simulated = on_both(function, path, inputs, ["i32", "f32", "f16", "i8"])
    assert_same_bits(on_gpu, simulated)


@every_path
@pytest.mark.parametrize("dtype", ["f16", "bf16"])
@pytest.mark.parametrize("signs", ["mixed", "positive"])
def test_real_products_differ_only_by_the_tensor_cores_rounding(on_both, path, dtype, signs):
    """Tensor cores truncate where the simulator rounds: up to two units an instruction."""
    rng = np.random.default_rng(0)
    a, b = (converted(rng.standard_normal(shape), dtype) for shape in [(M, K), (K, N)])
    if signs == "positive":
        a, b = np.abs(a), np.abs(b)
    (on_gpu,), (simulated,) = on_both(lambda a, b: a @ b, path, [(a, dtype), (b, dtype)], ["f32"])
    unit = F32_EPSILON * (np.abs(a).astype(np.float64) @ np.abs(b).astype(np.float64))
    instructions = -(-K // 16)
    assert_within(2 * instructions, unit, on_gpu, simulated, "in 2^-23 of |a| @ |b|")


@pytest.mark.parametrize("path", ["mma", "pingpong"])
def test_approximate_instructions_differ_by_a_few_units(on_both, path):
    functions = {
        "gelu": gemmc.gelu,
        "tanh-gelu": lambda x: gemmc.gelu(x, "tanh"),
        "silu": gemmc.silu,
        "tanh": gemmc.tanh,
        "exp": gemmc.exp,
        "log": lambda x: gemmc.log(gemmc.abs(x) + 0.125),
        "rsqrt": lambda x: gemmc.rsqrt(gemmc.abs(x) + 0.125),
    }

    def function(a, b):
        x = a @ b / 32
        return tuple(each(x) for each in functions.values())

    results = on_both(function, path, whole_number_operands("f16"), ["f32"] * len(functions))
    for name, on_gpu, simulated in zip(functions, *results, strict=True):
        unit = F32_EPSILON * np.maximum(np.abs(on_gpu), 1)
        assert_within(8, unit, on_gpu, simulated, f"{name}, in 2^-23 of max(|y|, 1)")


def on_both_devices(monkeypatch, case, target, config, fill):
    """`fill` makes the arguments from a `Guarded`."""
    arguments, out = case.blank(SIZES)
    kernel = gemmc.jit(case.function(), target=target, config=config).compile(*arguments, out=out)
    results = []
    for device in ("cuda", "simulator"):
        monkeypatch.setenv("GEMMC_DEVICE", device)
        with Guarded() as arrays:
            results.append(to_numpy(kernel(*fill(arrays), out=arrays.output((M, N), case.dtype))))
    return results


@cases(
    on("80", product("i8", "u8"), product("u4", "i4"), tile=(64, 32, 128)),
    on("80", product("b1", "b1"), product("b1", "b1", op="and_popc"), tile=(64, 32, 256)),
    on("90a", product("u8", "i8"), product("i4", "u4"), product("b1", "b1"), **WGMMA),
    # These give wgmma its left operand in registers.
    on("90a", product("i8", "u8").but(STRIDED), product("i4", "bf16"), **WGMMA),
    on("90a", product("b1", "b1", count=299, op="and_popc"), **WGMMA),
    on("80 90a", product("i8", "i8", Scaling(1, 128), Scaling(24, 64)), tile=(64, 32, 128)),
)
def test_integer_and_bit_products_agree_in_every_bit(monkeypatch, case, target, config):
    on_gpu, simulated = on_both_devices(
        monkeypatch, case, target, config, lambda arrays: case.filled(arrays, SIZES)[0]
    )
    assert_same_bits([on_gpu], [simulated])


def allowed_difference(case):
    """As a share of |a| @ |b|. An instruction may be two units of its own precision off."""
    if case.options.get("acc") == "f16":
        return 2.0**-8
    if case.a.dtype == "e4m3":
        # Hopper sums fp8 in 14 bits, and loses more per instruction than the simulator does. An
        # H200 differs by 6.6e-4 with promotion, and by 4.1e-3 without.
        return 2.0**-7 if case.options else 2.0**-10
    if case.a.dtype == "f64":
        return SIZES["k"] * 2.0**-53
    return 2 * (SIZES["k"] // 8 + 1) * F32_EPSILON


@cases(
    on("89 90a", product("e4m3", "e5m2"), product("e4m3", "e4m3", acc="f16"), tile=(64, 32, 128)),
    on("90a", product("e4m3", "e4m3", fast_accum=True).but(STRIDED), **WGMMA),
    on("80 90a", product("f32", "f32"), product("f32", "f32", precision="tf32"), tile=(64, 32, 32)),
    on("80 90a", product("f64", "f64"), tile=(64, 32, 16)),
)
def test_real_fp8_tf32_and_f64_products_differ_only_by_rounding(monkeypatch, case, target, config):
    """The left operand's first rows are positive, as is the right one: there errors add up."""
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((M, SIZES["k"])), np.abs(rng.standard_normal((N, SIZES["k"])))
    a[: M // 2] = np.abs(a[: M // 2])

    def fill(arrays):
        return [arrays.input(x, o.dtype, o.layout) for x, o in [(a, case.a), (b, case.b)]]

    results = on_both_devices(monkeypatch, case, target, config, fill)
    assert_within(allowed_difference(case), np.abs(a) @ b.T, *results, "as a share of |a| @ |b|")
