"""Blocks that span several tiles, which then meet in further launches."""

import numpy as np
import pytest
from support.guarded import Guarded, assert_equal, by_device, small_integers
from support.reshapes import check, operands

import gemmc

SQUARE = (128, 128)
SETTINGS = {
    "mma": ("sm_80", {"tile": (32, 64, 32), "warps": (2, 2)}),
    "swapped_pairs": ("sm_90a", {"tile": (64, 32, 64), "swap_ab": True, "cluster": (1, 2)}),
    "two_accumulators": ("sm_90a", {"tile": (256, 16, 64), "schedule": "pingpong"}),
    "stream": ("sm_90a", {"tile": (64, 64, 64), "split_k": "stream"}),
}
settings = pytest.mark.parametrize(
    "setting",
    [
        "mma",
        "swapped_pairs",
        *(pytest.param(n, marks=pytest.mark.thorough) for n in ("two_accumulators", "stream")),
    ],
)
SUMS_OF_SUMS = """
!bytes = tensor<?x?xi8>
!ints = tensor<?x?xi32>
func.func @f(%a: !bytes, %b: !bytes, %c: !ints) -> (!ints, !ints) {
  %x = "gemm.matmul"(%a, %b) : (!bytes, !bytes) -> !ints
  %wide = "gemm.broadcast"(%c, %x) {dims = array<i64: 0, 1>, block = array<i64: 128, 128>}
      : (!ints, !ints) -> !ints
  %y = arith.addi %x, %wide : !ints
  %sums = "gemm.reduce"(%y) {kind = "sum", block = array<i64: 128, 128>} : (!ints) -> !ints
  %pairs = "gemm.reduce"(%sums) {kind = "sum", block = array<i64: 1, 2>} : (!ints) -> !ints
  return %sums, %pairs : !ints, !ints
}"""


def quantized(y, block=SQUARE):
    """The scales are whole numbers over a power of two, so their sums are exact."""
    return gemmc.quantize(y, "i8", block, max=64)


def pooled(a, b):
    return quantized(gemmc.pool(a @ b.T, (2, 2)))


def plain(y):
    return y


def halves(y):
    gate, up = gemmc.split(y, 2)
    return gate * up


def alternate(y):
    return y[:, 0::2] * y[:, 1::2]


def launches_of(function, *arguments):
    return len(function.compile(*arguments).program.variants[0].launches)


def sums_of(x, rows, columns):
    down = np.add.reduceat(x, range(0, x.shape[0], rows), axis=0)
    return np.add.reduceat(down, range(0, x.shape[1], columns), axis=1)


@pytest.mark.parametrize("target", ["sm_90a", pytest.param("sm_80", marks=pytest.mark.thorough)])
def test_pooled_values_quantised_in_square_blocks(target):
    values = operands(*by_device((264, 280, 16), (1100, 1560, 200)))
    check(gemmc.jit(pooled, target=target), *values, types=["f16", "f16"])


@pytest.mark.parametrize("target", ["sm_89", pytest.param("sm_80", marks=pytest.mark.thorough)])
def test_f32_operands_quantised_in_square_blocks(target):
    function = gemmc.jit(lambda a, b: quantized(a @ b.T), target=target)
    check(function, *operands(*by_device((136, 40, 8), (900, 520, 200))), types=["f32", "f32"])


@pytest.mark.parametrize(
    ("target", "dtype", "gate"),
    [
        ("sm_80", "f64", plain),
        ("sm_89", "bf16", halves),
        ("sm_90a", "i8", alternate),
        pytest.param("sm_90a", "f64", halves, marks=pytest.mark.thorough),
        pytest.param("sm_90a", "e4m3", alternate, marks=pytest.mark.thorough),
    ],
)
def test_groups_quantised_in_square_blocks(target, dtype, gate):
    def function(x, w, ends):
        return quantized(gate(gemmc.matmul(x, w.mT, ends=ends)))

    m, n, k = by_device((140, 80, 16), (900, 800, 144))
    jitted = gemmc.jit(function, target=target)
    for ends in ([5, 77, m - 9], [0, 30, 31]):
        values = small_integers(m, k), small_integers(3, n, k, seed=1), ends
        check(jitted, *values, types=[dtype, dtype, "i32"])


@settings
def test_blocks_beside_and_before_whole_axes(setting):
    def function(a, b):
        x = a @ b.T
        values, scales = quantized(x)
        by_column, by_row = quantized(x, (None, 128))[1], quantized(x, (1, 128))[1]
        return values, scales, scales.sum(axis=0), scales.sum(), by_column, by_row.sum(axis=1)

    target, config = SETTINGS[setting]
    values = operands(*by_device((168, 136, 16), (900, 1320, 200)))
    check(gemmc.jit(function, target=target, config=config), *values, types=["f16", "f16"])


@settings
def test_sums_count_each_element_once(setting):
    target, config = SETTINGS[setting]
    m, n, k = by_device((130, 300, 16), (700, 1400, 208))
    (a, b), c = operands(m, n, k), small_integers(-(-m // 128), -(-n // 128), seed=2)
    y = a @ b.T + c.repeat(128, axis=0).repeat(128, axis=1)[:m, :n]
    kernel = gemmc.compile(SUMS_OF_SUMS, target=target, config=config)
    with Guarded() as arrays:
        found = kernel(arrays.input(a, "i8"), arrays.input(b.T, "i8"), arrays.input(c, "i32"))
        assert_equal(found[0], sums_of(y, 128, 128))
        assert_equal(found[1], sums_of(y, 128, 256))


def test_tiles_that_start_where_groups_do():
    def function(x, w, ends):
        return quantized(gemmc.matmul(x, w.mT, ends=ends), (1, 128))

    target, config = SETTINGS["mma"]
    values = small_integers(50, 16), small_integers(3, 136, 16, seed=1), [3, 3, 41]
    check(gemmc.jit(function, target=target, config=config), *values, types=["f16", "f16", "i32"])


def test_batches_and_empty_products():
    target, config = SETTINGS["mma"]
    function = gemmc.jit(lambda a, b: quantized(a @ b.T), target=target, config=config)
    for m, n, batch in [(40, 136, 2), (0, 16, 2), (40, 0, 2)]:
        check(function, *operands(m, n, 16, (batch,)), types=["f16", "f16"])


def test_a_tile_holds_the_block_wherever_one_can():
    a, b = np.zeros((8, 64), np.float16), np.zeros((512, 64), np.float16)
    for config, count in [({}, 1), ({"stages": 2}, 1), ({"tile": (64, 64, 64)}, 3)]:
        function = gemmc.jit(lambda a, b: quantized(a @ b.T), target="sm_80", config=config)
        assert launches_of(function, a, b) == count
