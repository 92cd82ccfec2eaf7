"""Blackwell's kernels: `tcgen05` alone and in pairs, block scales, and what `mma.sync` serves."""

from dataclasses import replace

import numpy as np
import pytest
from support.guarded import Guarded, Layout, assert_equal, small_integers, to_numpy
from support.products import BATCHED, STRIDED, Scaling, cases, on, product, skewed

import gemmc

MX, NV = Scaling(1, 32, "e8m0"), Scaling(1, 16, "e4m3")
MXFP8, MXFP4 = product("e4m3", "e5m2", MX, MX), product("e2m1", "e2m1", MX, MX)
NVFP4 = product("e2m1", "e2m1", (NV, Scaling(None, None, "number")), NV)
BF16 = product("bf16", "bf16", result="bf16")
ALONE, PAIR = {"tile": (128, 64, 64), "cluster": (1, 1)}, {"tile": (128, 64, 64), "cluster": (2, 1)}
BYTES = {"tile": (128, 64, 128), "cluster": (2, 1)}


def check(case, target, config, atom):
    assert atom in case.check_on(target, config).config["atom"]


@cases(
    on("100a", BF16),
    on("103a", product("f16", "f16").but(STRIDED | BATCHED, STRIDED), **PAIR),
    on("100a", product("f16", "f16").but(STRIDED, STRIDED), tile=(128, 48, 32), stages=1),
    on("100a", product("u8", "i8").but(b=STRIDED), tile=(256, 64, 128), cluster=(2, 1)),
    on("(100a) 103a", product("e4m3", "e5m2").but(STRIDED), **BYTES),
    on("100a", product("f32", "f32", precision="tf32"), tile=(128, 16, 32)),
    on("100a", product("i4", "u4"), tile=(128, 32, 128)),
    on("100a", BF16.but(skewed(4), skewed(2)), **ALONE),
    on("100a", BF16, **PAIR, split_k=3),
    on("(100a)", BF16, **ALONE, split_k="stream", swap_ab=True),
    on("100a", product("e4m3", "e4m3", Scaling(1, 128), Scaling(128, 128)), tile=(128, 128, 256)),
    on("(100a)", product("i8", "i8", Scaling(1, 64, "e8m0")), **BYTES),
)
def test_sums_in_tensor_memory(case, target, config):
    check(case, target, config, "tcgen05")


@cases(
    on("120a", BF16, product("e4m3", "e5m2")),
    on("(100a) 121a", product("b1", "b1", count=1029)),
    on("(103a) 121a", product("i4", "u4")),
    on("100a (120a)", product("bf16", "i4", (), Scaling(1, 128, "bf16", "i8"))),
    on("103a", product("i8", "i8"), tile=(64, 64, 64)),
    on("(100a) (120a)", product("f32", "f32"), product("f64", "f64"), product("e2m1", "e2m1")),
    on("(103a) (121a)", product("f16", "f16", acc="f16"), product("f16", "bf16")),
)
def test_what_mma_sync_serves(case, target, config):
    check(case, target, config, "mma.")


def with_layout(case, **layout):
    def changed(operand):
        first, *others = operand.scalings
        return {"scalings": (Scaling(1, first.depth, first.dtype, None, Layout(**layout)), *others)}

    return case.but(changed(case.a), changed(case.b))


@cases(
    on("100a 120a", MXFP8, NVFP4),
    on("103a 121a", MXFP4.but(BATCHED), tile=(128, 32, 256)),
    on("100a (120a)", with_layout(MXFP8, align=1), tile=(128, 16, 128)),
    on("(100a) 120a", with_layout(NVFP4, align=2).but(skewed(4)), tile=(128, 64, 64)),
    on("100a", NVFP4, tile=(256, 64, 128), split_k=2, swap_ab=True),
    on("(100a) (120a)", MXFP8.but(STRIDED, STRIDED)),
)
def test_the_instruction_applies_block_scales(case, target, config):
    check(case, target, config, "fp8" if case.a.dtype == "e4m3" else "fp4")


@pytest.mark.parametrize("target", ["sm_103a"])
def test_sm_103a_names_the_size_of_a_scale_block(target):
    """`ptxas` takes `scale_vec` there too, but the ISA has that for sm_100a alone."""
    kernel = NVFP4.check_on(target, {"tile": (128, 32, 128)})
    assert "mxf4nvf4.block_scale.block16 " in kernel.ptx


@cases(on("100a (120a)", with_layout(MXFP8, order="column"), tile=(128, 32, 128)))
def test_scales_that_do_not_lie_along_k_multiply_partial_sums(case, target, config):
    assert "mxfp8" not in case.check_on(target, config).config["atom"]


SWIZZLED_MXFP8, SWIZZLED_MXFP4, SWIZZLED_NVFP4 = (
    product(dtype, dtype, *[replace(scaling, swizzled=True)] * 2)
    for dtype, scaling in (("e4m3", MX), ("e2m1", MX), ("e2m1", NV))
)


@cases(
    on("100a 120a", SWIZZLED_NVFP4),
    on("103a (121a)", SWIZZLED_MXFP8.but(BATCHED), tile=(128, 128, 128)),
    on("100a", SWIZZLED_MXFP4, tile=(128, 256, 256), cluster=(2, 1), split_k=2),
    on("100a (120a)", SWIZZLED_MXFP4, tile=(128, 32, 256), swap_ab=True),
    on("(100a)", SWIZZLED_MXFP8, tile=(128, 192, 128)),
)
def test_the_instruction_applies_swizzled_scales(case, target, config):
    check(case, target, config, "fp8" if case.a.dtype == "e4m3" else "fp4")


def test_a_pair_that_is_refused_gives_its_own_reason():
    with pytest.raises(gemmc.Error, match=r"nvfp4\.pair needs TMA for all its copies"):
        NVFP4.compile("sm_100a", BYTES | {"atom": "tcgen05"})


@cases(
    on("90a (89)", SWIZZLED_MXFP8, tile=(64, 64, 128)),
    on("80 (90a)", SWIZZLED_NVFP4.but({"dtype": "bf16", "scalings": ()}), tile=(32, 64, 64)),
)
def test_swizzled_scales_serve_other_instructions_too(case, target, config):
    case.check_on(target, config)


def experts(x, w, ends):
    return gemmc.matmul(x, w.mT, ends=ends)


def pooled_experts(x, w, ends):
    return gemmc.pool(experts(x, w, ends), (2, 2), "max")


def gradients(x, w, ends):
    return gemmc.matmul(x.T, x, ends=ends)


def gated_experts(x, w, ends):
    gate, up = gemmc.split(experts(x, w, ends), 2)
    return gemmc.relu(gate) * up


def centred(x, w, ends):
    y = x @ w.mT
    return y - y.max(axis=1, keepdims=True)


@pytest.mark.parametrize(
    ("function", "target", "config"),
    [
        (gated_experts, "sm_100a", PAIR),
        (pooled_experts, "sm_100a", PAIR),
        (gradients, "sm_100a", ALONE),
        (centred, "sm_103a", ALONE),
        (experts, "sm_120a", {"tile": (64, 64, 64), "schedule": "pingpong"}),
    ],
)
def test_groups_gates_and_reductions(function, target, config):
    """One cluster takes every tile, some of which have no k-tile."""
    jitted = gemmc.jit(function, target=target, config=config, max_sms=2)
    with Guarded() as arrays:
        x = arrays.input(small_integers(300, 72), "bf16")
        w = arrays.input(small_integers(3, 48, 72, seed=1), "bf16")
        arguments = x, w, arrays.input(np.array([5, 5, 270]), "i32")
        assert_equal(jitted(*arguments), to_numpy(jitted.reference(*arguments)))


@pytest.mark.parametrize("target", ["sm_100a"])
def test_pairs_take_a_list_of_problems(target):
    function = gemmc.jit(lambda a, b: a @ b.T, target=target, config=PAIR)
    sizes = [(130, 40, 72), (5, 72, 0)]
    problems = [[small_integers(x, k).astype(np.float16) for x in (m, n)] for m, n, k in sizes]
    for (a, b), found in zip(problems, function.grouped(problems), strict=True):
        assert_equal(found, a.astype(np.float32) @ b.T)


@pytest.mark.parametrize("target", ["sm_100a", "sm_120a"])
def test_block_scales_over_groups_that_start_anywhere(target):
    def function(x, s, w, t, ends):
        return experts(gemmc.scale(x, s, (1, 32)), gemmc.scale(w, t, (1, 32)), ends)

    jitted = gemmc.jit(function, target=target, config={"tile": (128, 32, 128)})
    with Guarded() as arrays:
        arguments = [
            arrays.input(each, dtype)
            for shape in ((200,), (2, 40))
            for each, dtype in (
                (small_integers(*shape, 256), "e4m3"),
                (2.0 ** small_integers(*shape, 8, seed=1), "e8m0"),
            )
        ]
        arguments.append(arrays.input(np.array([37, 190]), "i32"))
        assert jitted.compile(*arguments).config["atom"].endswith("mxfp8")
        assert_equal(jitted(*arguments), to_numpy(jitted.reference(*arguments)))
