import numpy as np
import pytest
from mlir import ir
from support.arrays.quantized import integers, pack
from support.tools import PRODUCT
from support.traced import mlir_of

import gemmc
from gemmc.dialect.context import create_context
from gemmc.dialect.hardware.targets import TARGETS
from gemmc.frontend.compile import compiler


def test_a_module_compiles_unchanged_to_a_kernel_for_any_shape():
    module = ir.Module.parse(PRODUCT, create_context())
    before = str(module)
    kernel = gemmc.compile(module, target="sm_80", config={"stages": 3})
    assert str(module) == before
    assert kernel.config["stages"] == 3
    assert [variant.target for variant in kernel.program.variants] == ["sm_80", "sm_80"]
    for m, n, k in [(16, 24, 32), (5, 7, 3)]:
        a = (np.arange(m * k).reshape(m, k) % 7).astype(np.float16)
        b = (np.arange(k * n).reshape(k, n) % 5).astype(np.float16)
        np.testing.assert_array_equal(kernel(a, b), a.astype(np.float32) @ b)


def test_text_that_only_mentions_a_target_gets_the_default(monkeypatch):
    monkeypatch.setattr(compiler, "local_target", lambda: TARGETS["sm_86"])
    with pytest.raises(gemmc.Error, match="which sm_86 cannot run"):
        gemmc.compile(f"// It has no gemm.target.\n{PRODUCT}", config={"schedule": "pingpong"})


def test_a_packed_argument_is_any_integer_array():
    a, b = integers(-8, 8, 5, 64), integers(-8, 8, 8, 64)
    text = mlir_of(lambda a, b: gemmc.unpack(a, "i4") @ gemmc.unpack(b, "i4").T, pack(a), pack(b))
    found = gemmc.compile(text)(pack(a, dtype=np.int8), pack(b, dtype=np.int32))
    np.testing.assert_array_equal(found, a @ b.T)


def test_the_function_names_its_target_and_stated_alignments_need_one_variant(monkeypatch):
    """Asking for a GPU's target could start its check."""
    monkeypatch.delattr(compiler, "local_target")
    text = PRODUCT.replace(
        "(%a: tensor<?x?xf16>, %b: tensor<?x?xf16>) -> tensor<?x?xf32> {",
        "(%a: tensor<?x?xf16> {gemm.align = 16}, %b: tensor<?x?xf16> {gemm.align = 16})"
        ' -> (tensor<?x?xf32> {gemm.align = 16}) attributes {gemm.target = "sm_86"} {',
    )
    kernel = gemmc.compile(text.encode("utf-16"))
    assert [variant.target for variant in kernel.program.variants] == ["sm_86"]


def configs_under(preset):
    """Of the aligned variant, and of the one for all other arrays."""
    return [variant.config for variant in gemmc.compile(PRODUCT, config=preset).program.variants]


def test_the_unaligned_variant_gives_up_a_cluster_and_keeps_the_rest_of_the_preset():
    configs = configs_under({"cluster": (2, 1), "tile": (64, 32, 32), "stages": 3})
    assert [config["cluster"] for config in configs] == [(2, 1), (1, 1)]
    assert {(config["tile"], config["stages"]) for config in configs} == {((64, 32, 32), 3)}


@pytest.mark.thorough
def test_the_unaligned_variant_drops_a_preset_that_it_cannot_use():
    # A producer that copies without TMA leaves the consumers too few registers for this tile.
    aligned, unaligned = configs_under({"tile": (256, 208, 64), "schedule": "cooperative"})
    assert (aligned["tile"], aligned["schedule"]) == ((256, 208, 64), "cooperative")
    assert unaligned == configs_under({})[1]


@pytest.mark.parametrize(
    ("mlir", "options", "message"),
    [
        (None, {}, "takes MLIR text or an ir.Module; got NoneType"),
        ("examples/linear_gelu.mlir", {}, "not a file's name"),
        (PRODUCT, {"target": "sm_90"}, "did you mean 'sm_90a'"),
        (PRODUCT, {"config": {"stage": 3}}, "no field 'stage'"),
        (PRODUCT, {"target": "sm_86", "config": {"stages": 99}}, r"<mlir>:1:1: error: .*99"),
        ("module attributes {a.b = array<index: 1>} {}", {}, "<mlir>:1:1: error: .* aborts"),
        ("module {}", {}, "<mlir>: error: no function holds a 'gemm.matmul'"),
    ],
    ids=["type", "path", "target", "field", "illegal preset", "abort", "no kernel"],
)
def test_bad_input_is_an_error(mlir, options, message):
    with pytest.raises(gemmc.Error, match=message):
        gemmc.compile(mlir, **options)
