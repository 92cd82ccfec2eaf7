"""nf4, whose values are a table. Its code 0 is -1, so a tile's padding is not zero."""

import json

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.arrays.quantized import as_torch, dequantized, integers, pack, powers_of_two
from support.guarded import Guarded, on_gpu, small_integers, to_numpy

import gemmc
from gemmc.runtime.dtypes import DTYPES

TABLE = np.array(DTYPES["nf4"].table)
ROUNDED = {"f16": TABLE.astype(np.float16), "bf16": TABLE.astype(bfloat16)}
THOROUGH = pytest.mark.thorough


def run(function, *arguments):
    with Guarded() as arrays:
        return to_numpy(function(*(arrays.input(*each) for each in arguments)))


@pytest.mark.parametrize(
    ("target", "dtype", "rows"),
    [
        ("sm_90a", "bf16", 9),
        ("sm_80", "f16", 70),
        pytest.param("sm_90a", "f16", 200, marks=THOROUGH),
        pytest.param("sm_90a", "bf16", 200, marks=THOROUGH),
        pytest.param("sm_80", "bf16", 9, marks=THOROUGH),
    ],
)
def test_each_code_is_its_value_in_the_other_operands_type(target, dtype, rows):
    x, codes, scales = small_integers(rows, 176), integers(0, 16, 40, 176), powers_of_two(40, 3)
    layer = gemmc.jit(
        lambda x, q, s: x @ gemmc.scale(gemmc.unpack(q, "nf4"), s, (1, 64)).T, target=target
    )
    found = run(layer, (x, dtype), (pack(codes), "u8"), (scales, "f32"))
    np.testing.assert_array_equal(found, x @ dequantized(ROUNDED[dtype][codes], scales, (1, 64)).T)


@pytest.mark.parametrize(
    ("target", "dtype", "block", "config"),
    [
        ("sm_90a", "bf16", 64, {"atom": "mma", "tile": (128, 16, 128), "swap_ab": True}),
        pytest.param("sm_90a", "f16", 16, {"tile": (64, 64, 64), "swap_ab": True}, marks=THOROUGH),
        pytest.param("sm_80", "bf16", 32, {"tile": (32, 64, 32), "swap_ab": False}, marks=THOROUGH),
    ],
)
def test_a_loaded_weight_has_those_values_too(target, dtype, block, config):
    x, codes = small_integers(9, 192), integers(0, 16, 40, 192, dtype=np.uint8)
    scales = powers_of_two(40, 192 // block).astype(np.float32)
    state = json.dumps({"quant_type": "nf4", "blocksize": block, "shape": codes.shape})
    tensors = {
        "weight": (codes[:, 0::2] << 4 | codes[:, 1::2]).reshape(-1, 1),
        "weight.absmax": scales.ravel(),
        "weight.quant_map": TABLE.astype(np.float32),
        "weight.quant_state.bitsandbytes__nf4": np.frombuffer(state.encode(), np.uint8).copy(),
    }
    if on_gpu():
        tensors = {name: as_torch(tensor, "cuda") for name, tensor in tensors.items()}
    weight = gemmc.load_weight("nf4", **tensors)
    assert weight.encoding.interleaved
    layer = gemmc.jit(lambda x, w: x @ w.T, target=target, config=config)
    with Guarded() as arrays:
        found = to_numpy(layer(arrays.input(x, dtype), weight))
    wanted = x @ dequantized(ROUNDED[dtype][codes], scales, (1, block)).T
    np.testing.assert_array_equal(found, wanted)


def test_on_the_left_in_groups_along_k():
    codes, x, ends = integers(0, 16, 24, 78), small_integers(77, 16), np.array([13, 13, 70])
    function = gemmc.jit(
        lambda q, x, ends: gemmc.matmul(gemmc.unpack(q, "nf4", count=77), x, ends=ends)
    )
    found = run(function, (pack(codes), "u8"), (x, "f16"), (ends, "i32"))
    w = ROUNDED["f16"][codes].astype(np.float64)
    wanted = [w[:, a:b] @ x[a:b] for a, b in zip([0, *ends], ends, strict=False)]
    np.testing.assert_array_equal(found, wanted)


def test_it_goes_only_with_16_bits():
    q = pack(integers(0, 16, 8, 32))
    with pytest.raises(gemmc.Error, match=r"nf4 x nf4; .* only with f16 or bf16"):
        gemmc.jit(lambda a, b: gemmc.unpack(a, "nf4") @ gemmc.unpack(b, "nf4").T)(q, q)
