"""Scales and zero points of every extent, type and stride order. NaN lies all around them."""

import pytest
from support.guarded import COLUMN_MAJOR, Blank, Layout
from support.ir.operand_text import Scaled, product_text
from support.pipelines import OPTIONAL, compile_with, passes_without
from support.products import BATCHED, NUMBER, STRIDED, Scaling, cases, on, product, skewed
from support.traced import mlir_of

import gemmc

TENSOR, ROW, GROUP, BLOCK = (
    Scaling(None, None),
    Scaling(1, None),
    Scaling(1, 128),
    Scaling(128, 128),
)
FACTOR = Scaling(None, None, NUMBER)
FP8_BLOCKS = product("e4m3", "e4m3", GROUP, BLOCK)
INT8_BLOCKS = product("i8", "i8", GROUP, BLOCK)
INT4_WEIGHT = product("f16", "u4", (), Scaling(1, 128, "f16", "u8", COLUMN_MAJOR), result="f16")


def transposed(rows, depth, dtype="f32", zero=None):
    return Scaling(rows, depth, dtype, zero, COLUMN_MAJOR)


@cases(
    on("(89) 90a", product("e4m3", "e5m2", FACTOR, TENSOR)),
    on("(80) (89) (90a)", product("e4m3", "e4m3", ROW, ROW, result="bf16")),
    on("80 (90a)", product("i4", "i4", ROW, Scaling(1, None, "bf16"), result="bf16")),
    on("(80) (90a)", product("i8", "u8", Scaling(24, None, "f16"), Scaling(512, None, "e8m0"))),
    on("(90a)", product("bf16", "i8", (), ROW), product("f64", "f16", (), ROW)),
    on("(80) (90a)", product("f32", "f32", TENSOR, ROW)),
)
def test_scales_that_are_constant_along_k(case, target, config):
    case.check_on(target, config)


@cases(
    on("(80) (89) 90a", FP8_BLOCKS),
    on("80 (90a)", INT8_BLOCKS),
    on("(89) (90a)", product("e4m3", "e4m3", transposed(1, 128), transposed(1, 128))),
    on("(80) (90a)", product("i8", "i8", transposed(1, 128, "bf16"), Scaling(1, 128, "f16"))),
    on("89 (90a)", FP8_BLOCKS.but(options={"acc": "f16"})),
    on("(90a)", FP8_BLOCKS.but(options={"fast_accum": True}), FP8_BLOCKS.mirrored()),
    on("(89) 90a", product("e4m3", "e5m2", Scaling(1, 32, "e8m0"), transposed(1, 32, "e8m0"))),
    on("89 (90a)", product("e4m3", "e4m3", Scaling(1, 16), Scaling(24, 48, "f16"))),
    on("(80) (90a)", product("i8", "u8", Scaling(24, 48, "bf16"), Scaling(None, 16))),
    on("(89) (90a)", product("e5m2", "e4m3", transposed(512, 256), Scaling(24, 256))),
    on("(80) (90a)", product("i4", "i4", Scaling(1, 64), Scaling(1, 32, "f16"))),
    on("(80) (90a)", product("f16", "f16", Scaling(1, 16)), product("f32", "f32", (), GROUP)),
    on("(90a)", product("i8", "f64", Scaling(1, 48))),
)
def test_scales_that_vary_along_k(case, target, config):
    case.check_on(target, config)


@cases(
    on("(80) (90a)", product("bf16", "e2m1", (), transposed(1, 32, "e8m0"))),
    on("80 (90a)", product("i4", "f16", Scaling(1, 16, "f16"))),
    on("(80) (90a)", product("f16", "i4", (), Scaling(1, 48)), product("bf16", "e4m3", (), BLOCK)),
    on("(80) 90a", product("bf16", "i8", GROUP, Scaling(24, 256, "bf16"))),
)
def test_scaled_mixed_input(case, target, config):
    case.check_on(target, config)


@cases(
    on("(80) (90a)", INT4_WEIGHT),
    on("(80) 90a", product("bf16", "u4", (), Scaling(1, 32, "bf16", NUMBER))),
    on("(80) (90a)", product("u8", "i8", Scaling(1, None, zero="u8"), ROW)),
    on("(80) (90a)", product("u8", "u8", Scaling(1, 128, zero="u8"), Scaling(24, 48, zero="i32"))),
    on("80 (90a)", product("u4", "i8", *[Scaling(None, None, NUMBER, NUMBER)] * 2, count=75)),
    on("(90a)", product("f16", "f16", Scaling(1, 32, zero="f16"), transposed(1, 16, zero="f32"))),
    on("(89)", product("e4m3", "e4m3", Scaling(128, 128, zero="bf16"), BLOCK)),
)
def test_zero_points(case, target, config):
    """K ends inside a block, where two zero points would multiply each other."""
    case.check_on(target, config)


@cases(
    on("(89) (90a)", product("e4m3", "i4", GROUP, Scaling(1, 64, "bf16"))),
    on("(89) (90a)", product("e5m2", "e2m1", ROW, Scaling(1, 32, "e8m0")), product("u4", "e4m3")),
    on("(89) (90a)", product("e4m3", "u4", (), GROUP, count=203)),
    on("(90a)", product("e4m3", "i4", (), GROUP).but(b=skewed(4))),
    on("(90a)", product("e4m3", "i4", ROW, ROW)),
)
def test_4_bits_beside_fp8_take_its_instruction(case, target, config):
    assert case.check_on(target, config).config["atom"].endswith(".fp8")


@pytest.mark.parametrize(
    ("weight", "zero", "widen", "is_fp8"),
    [("u4", 16, False, True), ("i4", -9, False, True), ("i4", 0, True, False)]
    + [("u4", zero, False, False) for zero in (17, -2, 7.5, "array")],
)
def test_fp8_serves_only_where_it_is_exact_and_was_not_widened(weight, zero, widen, is_fp8):
    def function(x, w, s, z):
        w = gemmc.scale(gemmc.unpack(w, weight), s, zero=z if zero == "array" else zero or None)
        return (x.astype("f32") if widen else x) @ w.T

    shapes = {"e4m3": (8, 256), "u8": (64, 128), "f32": (64, 2), "i8": (64, 2)}
    arguments = [Blank().output(shape, dtype) for dtype, shape in shapes.items()]
    kernel = gemmc.jit(function, target="sm_89", config={"tile": (16, 32, 64)}).compile(*arguments)
    assert kernel.config["atom"].endswith(".fp8") == is_fp8


def test_a_zero_point_on_16_bits_beside_4_is_refused_by_name():
    """Only tf32 holds the difference, and it takes no packed type."""
    with pytest.raises(gemmc.Error, match="zero"):
        product("f16", "i4", Scaling(1, 128, zero=NUMBER)).compile("sm_90a")


@cases(
    on("(80) 90a", product("bf16", "e2m1", FACTOR, [Scaling(1, 16, "bf16"), TENSOR])),
    on("(89) (90a)", product("e4m3", "e4m3", [Scaling(1, 32, "e8m0"), GROUP], [BLOCK, ROW])),
    on("(80) (90a)", product("f16", "u4", (), [Scaling(1, 32, "f16", "u8"), Scaling(24, 256)])),
)
def test_nested_scalings(case, target, config):
    case.check_on(target, config)


@cases(
    on("(89) (90a)", FP8_BLOCKS.but(BATCHED, BATCHED, result="e4m3")),
    on("(80) (90a)", INT8_BLOCKS.but(BATCHED), INT4_WEIGHT.but(b=BATCHED)),
    on("(90a)", FP8_BLOCKS.but(STRIDED), FP8_BLOCKS.but(b=STRIDED), FP8_BLOCKS.but(skewed(1))),
    on("(80)", INT8_BLOCKS.but(STRIDED, STRIDED), INT4_WEIGHT.but(skewed(2), STRIDED)),
    on("(90a)", product("e4m3", "e4m3", *[Scaling(1, 128, "f16", layout=Layout(align=2))] * 2)),
)
def test_batches_and_layouts(case, target, config):
    case.check_on(target, config)


@cases(
    on("90a", FP8_BLOCKS, tile=(128, 192, 128), cluster=(2, 1), schedule="cooperative"),
    on("(90a)", FP8_BLOCKS, INT8_BLOCKS, tile=(128, 208, 128), cluster=(1, 2)),
    on("(90a)", FP8_BLOCKS, tile=(256, 128, 128), cluster=(1, 2)),
    on("(90a)", FP8_BLOCKS, INT4_WEIGHT.mirrored(), tile=(64, 176, 64), schedule="pingpong"),
    on("(90a)", FP8_BLOCKS, INT4_WEIGHT.mirrored(), tile=(128, 64, 256), schedule="multistage"),
    on("(90a)", FP8_BLOCKS, tile=(192, 64, 96), warps=(4, 1), cluster=(2, 2), swap_ab=True),
    on("(90a)", INT8_BLOCKS, INT4_WEIGHT, atom="mma", schedule="cooperative"),
    on("80", INT8_BLOCKS, tile=(48, 192, 96), warps=(1, 4)),
    on("(89)", FP8_BLOCKS, tile=(16, 208, 32), warps=(1, 2), swap_ab=True),
)
def test_tiles_that_straddle_blocks_in_every_schedule(case, target, config):
    """A few blocks of threads take all the tiles, so their scales change from one to the next."""
    kernel = case.compile(target, config, max_sms=4)
    (first, *others), tile = case.sizes_for(kernel), max(kernel.config["tile"][:2])
    for sizes in [first | {"n": 2 * tile + 3}, *others]:
        case.check(kernel, sizes)


@pytest.mark.parametrize(
    "omitted",
    [
        OPTIONAL,
        *(
            pytest.param([name], marks=pytest.mark.thorough)
            for name in ("gemm-overlap-mma", "gemm-prefetch-scales", "gemm-specialize-warps")
        ),
    ],
    ids=lambda names: names[0] if len(names) == 1 else "all",
)
@cases(
    on("(80) 90a", INT8_BLOCKS, tile=(128, 64, 128)),
    on("80 (90a)", INT4_WEIGHT.mirrored(), tile=(64, 64, 64)),
)
def test_without_optional_passes(case, target, config, omitted):
    arguments, _ = case.blank()
    text = mlir_of(case.function(), *arguments)
    kernel = compile_with(passes_without(omitted), text, target, config)

    def run(*arguments, out):
        """MLIR has no column-major arguments, only transposes of row-major ones."""
        kernel(*(x.T if is_column_major(x) else x for x in arguments), out=out)

    case.check(run, {"b": 1, "m": 130, "n": 70, "k": 394})


def is_column_major(array):
    strides = array.stride() if hasattr(array, "stride") else array.strides
    return strides[0] < strides[-1]


@pytest.mark.parametrize(
    ("target", "case", "text"),
    [
        (
            "sm_89",
            FP8_BLOCKS.but(options={"acc": "f16"}, result=None),
            product_text(
                *["f8E4M3FN"] * 2,
                on_a=[Scaled((1, 128))],
                on_b=[Scaled((128, 128))],
                options='acc = "f16"',
            ),
        ),
        pytest.param(
            "sm_90a",
            product("f16", "u4", (), Scaling(1, 32, "f16", "u8")),
            product_text(
                "f16", "ui4", on_b=[Scaled((1, 32), "tensor<?x?xf16>", "tensor<?x?xui8>")]
            ),
            marks=pytest.mark.thorough,
        ),
        ("sm_90a", product("b1", "b1"), product_text("i1", "i1", "i32", options='op = "xor_popc"')),
    ],
    ids=["blockwise", "zero-points", "bits"],
)
def test_from_mlir_text_at_any_alignment(target, case, text):
    kernel = gemmc.compile(text, target=target, config={"warps": (4, 1)})
    for each in (case, case.but(skewed(2), skewed(1))):
        each.check(kernel, {"b": 1, "m": 37, "n": 43, "k": 168})
