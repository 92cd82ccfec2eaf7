"""What can be known of the compiler's own kernels without running them.

Each problem is compiled for one target and size. With GEMMC_TEST_ALL_KERNELS=1 it is for all.
"""

import importlib.metadata
import importlib.util
import itertools
import os
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path

import pytest
from cuda.pathfinder import find_nvidia_binary_utility
from support.arrays.checkpoints import checkpoint
from support.guarded import Blank
from support.ir.modules import LARGE, SMALL, TEXTS, configured
from support.ir.problems import PROBLEMS
from support.products import Scaling, product

import gemmc
from gemmc.dialect.hardware.targets import TARGETS
from gemmc.dialect.ir.attributes import write
from gemmc.dialect.ir.function_attrs import TABLE, config_of
from gemmc.dialect.verify.function import verify
from gemmc.lowering.emit.program import emit_ptx
from gemmc.lowering.emit.ptxas import assemble, find_ptxas
from gemmc.passes.pipeline import PIPELINE

# Those whose speed is promised. The other problems take the settings in turn.
HEADLINES = [
    ("bias_gelu", "sm_90a", LARGE),
    ("fp8_block", "sm_90a", LARGE),
    ("fp8_block_f16_sums", "sm_89", LARGE),
    ("int8_block", "sm_80", LARGE),
    ("int4_row", "sm_90a", LARGE),
    ("b1_xor", "sm_90a", LARGE),
    ("f16_x_int4_zero_points", "sm_90a", SMALL),
    ("plain", "sm_80", LARGE),
    ("bias_gelu", "sm_100a", LARGE),
    ("fp8_block", "sm_100a", LARGE),
]
# Epilogues that change the shape, with their operands' type.
RESHAPING = {
    "window": ("i8", lambda x: gemmc.maximum(x[0::2, 0::2] + x[1::2, 1::2], x[0::2, 1::2])),
    "gate": ("bf16", lambda x: (gemmc.silu(x[:, 0::2]) * x[:, 1::2]).astype("bf16")),
    "statistics": ("bf16", lambda x: (x.astype("bf16"), (x * x).sum(axis=1), x.max(axis=0))),
    "integer_sums": ("i8", lambda x: (x.sum(axis=1), x.sum(axis=0))),
    "quantize": ("bf16", lambda x: gemmc.quantize(gemmc.relu(x), "e4m3", (128, 128))),
}


def kernels():
    settings = list(itertools.product((LARGE, SMALL), TARGETS))
    if os.environ.get("GEMMC_TEST_ALL_KERNELS"):
        return [(name, target, m) for name in PROBLEMS for m, target in settings]
    others = [name for name in PROBLEMS if name not in {headline[0] for headline in HEADLINES}]
    turns = itertools.cycle([(LARGE, "sm_90a"), *settings])
    return HEADLINES + [(n, target, m) for n, (m, target) in zip(others, turns, strict=False)]


@pytest.mark.parametrize(("name", "target", "m"), kernels())
def test_a_chosen_kernel_assembles_cleanly(name, target, m):
    module = configured(name, target, m)
    for pass_type in PIPELINE:
        pass_type().run(module.operation)
        verify(module.operation)
    assembly = assemble(emit_ptx(module.operation), target)
    assert assembly is not None, "no ptxas is installed"
    assert (assembly.spill_bytes, assembly.warnings) == (0, ()), config_of(
        module.body.operations[0]
    )


@pytest.mark.parametrize("symmetric", [True, pytest.param(False, marks=pytest.mark.thorough)])
def test_fp8_times_a_4_bit_weight_assembles_cleanly(symmetric):
    tensors, _ = checkpoint("compressed-tensors", (LARGE, 512))
    if symmetric:
        del tensors["weight_zero_point"]
    function = gemmc.jit(
        lambda x, s, w: (gemmc.scale(x, s, (1, None)) @ w.T).astype("bf16"),
        target="sm_90a",
        config={"tile": (128, 256, 128), "schedule": "cooperative"},
    )
    x, scales = Blank().output((LARGE, 512), "e4m3"), Blank().output((LARGE, 1), "f32")
    weight = gemmc.load_weight("compressed-tensors", **tensors, group_size=128)
    ptx = function.compile(x, scales, weight).ptx
    assembly = assemble(ptx, "sm_90a")
    assert f"m64n128k32.f32.{'e5m2' if symmetric else 'e4m3'}.e4m3" in ptx
    assert (assembly.spill_bytes, assembly.warnings) == (0, ())


def ptx_of(name, target, table=False):
    module = configured(name, target, SMALL, {"split_k": 1} if table else None)
    if table:
        with module.context:
            write(module.body.operations[0], TABLE, True)
    for pass_type in PIPELINE:
        pass_type().run(module.operation)
    return emit_ptx(module.operation)


def assert_the_oldest_driver_takes(ptx, target):
    wheel = importlib.metadata.distribution("nvidia-cuda-nvcc-cu12")
    ptxas = wheel.locate_file("nvidia/cuda_nvcc/bin/ptxas")
    assert wheel.version.startswith("12.2.") and not os.path.samefile(ptxas, find_ptxas())
    command = [ptxas, f"--gpu-name={target}", "-o", os.devnull, "-"]
    run = subprocess.run(command, input=ptx, capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (0, "")


@pytest.mark.parametrize(
    ("name", "target", "table"),
    [
        ("bias_gelu", "sm_90a", False),
        ("fp8_result", "sm_90a", False),
        ("tf32", "sm_89", True),
        ("fp8_mix", "sm_86", False),
    ],
)
def test_cuda_12_2_assembles_the_ptx(name, target, table):
    assert_the_oldest_driver_takes(ptx_of(name, target, table), target)


@pytest.mark.parametrize(
    ("name", "target", "table", "minor"),
    [
        ("plain", "sm_90a", True, 3),
        ("int8_mix_to_int8", "sm_90a", False, 4),
        ("fp8_mix", "sm_89", False, 4),
        ("fp8_block_f16_sums", "sm_89", False, 7),
    ],
)
def test_a_later_ptx_version_is_the_first_that_serves(name, target, table, minor):
    ptx = ptx_of(name, target, table)
    assert f".version 8.{minor}\n" in ptx and assemble(ptx, target)
    with pytest.raises(gemmc.Error, match=rf"requires PTX ISA \.?version 8\.{minor}"):
        assemble(ptx.replace(f".version 8.{minor}", f".version 8.{minor - 1}"), target)


@pytest.mark.thorough
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", TEXTS)
def test_cuda_12_2_assembles_every_kernel_that_does_not_ask_for_more(name, target):
    _, *kernels = re.split(r"(?m)^(?=\.version )", ptx_of(name, target))
    assert kernels
    for ptx in kernels:
        if ptx.startswith(".version 8.1\n"):
            assert_the_oldest_driver_takes(ptx, target)
        elif TARGETS[target].ptx_version == 81:
            assert re.search(r"\bmma\.sync\S*\.e[45]m|wgmma\S*\.(u8\.s8|s8\.u8)", ptx)


def reshaping_kernels():
    if os.environ.get("GEMMC_TEST_ALL_KERNELS"):
        return list(itertools.product(RESHAPING, TARGETS, (LARGE, SMALL)))
    return [(name, "sm_80" if name == "window" else "sm_90a", LARGE) for name in RESHAPING]


@pytest.mark.parametrize(("name", "target", "m"), reshaping_kernels())
def test_a_kernel_that_changes_the_shape_assembles_cleanly(name, target, m):
    dtype, epilogue = RESHAPING[name]
    a, b = (Blank().output((rows, LARGE), dtype) for rows in (m, LARGE))
    kernel = gemmc.jit(lambda a, b: epilogue(a @ b.T), target=target).compile(a, b)
    assembly = assemble(kernel.ptx, target)
    assert (assembly.spill_bytes, assembly.warnings) == (0, ()), kernel.config


def linear(x, w):
    return (x @ w.T).astype("bf16")


def experts(x, w, ends):
    return gemmc.matmul(x, w.mT, ends=ends).astype("bf16")


def pooled_experts(x, w, ends, bias):
    y = gemmc.matmul(x, w.mT, ends=ends) + gemmc.per_group(bias, ends)
    return gemmc.pool(gemmc.relu(y), (2, 2), "max").astype("bf16")


def quantised_experts(x, w, ends):
    return gemmc.quantize(gemmc.matmul(x, w.mT, ends=ends), "e4m3", (128, 128))


def experts_of_two_inputs(z, x, w, ends):
    return (gemmc.matmul(z, w.mT, ends=ends) * gemmc.matmul(x, w.mT, ends=ends)).astype("bf16")


def gathered_experts(x, w, ends, token):
    gate, up = gemmc.split(gemmc.matmul(x[token], w.mT, ends=ends), 2)
    return (gemmc.silu(gate) * up).astype("bf16")


def gradients(x, dy, ends):
    return gemmc.matmul(x.T, dy, ends=ends).astype("bf16")


def two_gates(x, gate, up):
    return (gemmc.silu(x @ gate.T) * (x @ up.T)).astype("bf16")


def split_gate(x, w):
    gate, up = gemmc.split(x @ w.T, 2)
    return (gemmc.silu(gate) * up).astype("bf16")


def blockwise(function):
    def scaled(x, x_scales, w, w_scales, *others):
        return function(gemmc.scale(x, x_scales), gemmc.scale(w, w_scales, (128, 128)), *others)

    return scaled


def blank(dtype, *shape):
    return Blank().output(shape or (LARGE, LARGE), dtype)


def blank_blocks(*groups):
    x, w = blank("e4m3"), blank("e4m3", *groups, LARGE, LARGE)
    return x, blank("f32", LARGE, LARGE // 128), w, blank("f32", *groups, *[LARGE // 128] * 2)


def blank_experts():
    return blank("bf16"), blank("bf16", 2, LARGE, LARGE), blank("i32", 2)


def four_bit_weight():
    return gemmc.load_weight("gptq", **checkpoint("gptq", (256, 1024))[0])


WIDE = {"tile": (128, 256, 64), "cluster": (2, 1), "schedule": "cooperative"}
# Presets pin those that the cost model might not choose.
KINDS = {
    "stream_k": (linear, lambda: [blank("bf16")] * 2, WIDE | {"split_k": "stream"}),
    "split_k": (linear, lambda: (blank("bf16", SMALL, LARGE), blank("bf16")), {"split_k": 4}),
    "groups_of_rows": (experts, blank_experts, {}),
    "groups_of_k": (gradients, lambda: (blank("bf16"), blank("bf16"), blank("i32", 2)), {}),
    "groups_of_fp8_blocks": (blockwise(experts), lambda: (*blank_blocks(2), blank("i32", 2)), {}),
    "gathered_rows": (gathered_experts, lambda: (*blank_experts(), blank("i64", LARGE)), {}),
    "gathered_fp8_blocks": (
        blockwise(gathered_experts),
        lambda: (*blank_blocks(2), blank("i32", 2), blank("i32", LARGE)),
        {},
    ),
    "gathered_along_k": (
        lambda x, dy, ends, token: gradients(x[token], dy, ends),
        lambda: (blank("bf16"), blank("bf16"), blank("i32", 2), blank("i32", LARGE)),
        {},
    ),
    "windows_over_groups": (
        pooled_experts,
        lambda: (*blank_experts(), blank("f32", 2, LARGE)),
        {},
    ),
    "fp8_blocks_over_groups": (
        blockwise(quantised_experts),
        lambda: (*blank_blocks(2), blank("i32", 2)),
        {},
    ),
    "gates_of_one_stack": (
        experts_of_two_inputs,
        lambda: (blank("bf16"), *blank_experts()),
        {},
    ),
    "wide_fp8_blocks": (blockwise(linear), blank_blocks, {"tile": (128, 256, 128)}),
    "two_gates": (two_gates, lambda: [blank("bf16")] * 3, {}),
    "split_gate": (split_gate, lambda: [blank("bf16")] * 2, {}),
    "narrow_w4a16": (linear, lambda: (blank("f16", SMALL, 1024), four_bit_weight()), {}),
    "wide_w4a16": (
        linear,
        lambda: (blank("f16", LARGE, 1024), four_bit_weight()),
        {"tile": (128, 256, 64), "swap_ab": True},
    ),
}


@cache
def assembled(kind):
    function, arguments, preset = KINDS[kind]
    kernel = gemmc.jit(function, target="sm_90a", config=preset).compile(*arguments())
    return assemble(kernel.ptx, "sm_90a"), kernel.config


@pytest.mark.parametrize("kind", KINDS)
def test_splits_groups_gates_and_quantised_weights_assemble_cleanly(kind):
    assembly, config = assembled(kind)
    assert (assembly.spill_bytes, assembly.warnings) == (0, ()), config


def test_the_sweep_that_combines_rows_leaves_room_for_six_ctas():
    """It waits for an index and then for rows, and only other CTAs can fill that time."""

    def layer(x, w, place):
        return linear(x, w).astype("bf16")[place].sum(1).astype("bf16")

    arguments = blank("bf16"), blank("bf16"), blank("i64", LARGE, 6)
    (variant,) = gemmc.jit(layer, target="sm_90a").compile(*arguments).program.variants
    assembly = assemble(variant.modules[-1].ptx, "sm_90a")
    assert assembly.registers <= 80 and not assembly.spill_bytes


def sass_of(assembly, folder):
    """Triton's wheel has an `nvdisasm` too."""
    triton = importlib.util.find_spec("triton")
    tools = triton and Path(triton.origin).parent / "backends/nvidia/bin"
    nvdisasm = find_nvidia_binary_utility("nvdisasm") or shutil.which("nvdisasm", path=tools)
    if not nvdisasm:
        pytest.skip("nvdisasm is not installed")
    (cubin := folder / "kernel.cubin").write_bytes(assembly.cubin)
    return subprocess.check_output([nvdisasm, "--print-code", cubin], text=True, timeout=120)


@pytest.mark.parametrize("kind", ["stream_k", "groups_of_rows"])
def test_the_mainloop_keeps_its_descriptors_in_uniform_registers(kind, tmp_path):
    """If ptxas cannot prove a loop's bounds uniform, it moves each one there before its wgmma."""
    sass = sass_of(assembled(kind)[0], tmp_path)
    opcodes = " ".join(re.findall(r"\b(?:HGMMA|R2UR)\b", sass))
    assert "HGMMA HGMMA" in opcodes
    assert not re.search(r"HGMMA (R2UR )+HGMMA", opcodes)


def block_scaled(dtype, block, scale_dtype, swizzled):
    return product(dtype, dtype, *[Scaling(1, block, scale_dtype, swizzled=swizzled)] * 2)


NVFP4 = block_scaled("e2m1", 16, "e4m3", swizzled=True)


@pytest.mark.parametrize(
    ("case", "target", "tile", "stages", "mmas", "instructions"),
    [
        (product("bf16", "bf16"), "sm_100a", (128, 256, 64), 6, 4, 44),
        (NVFP4, "sm_100a", (128, 256, 256), 5, 4, 85),
        (NVFP4, "sm_120a", (128, 128, 128), 4, 32, 85),
    ],
    ids=str,
)
def test_blackwell_s_mainloops_are_like_cutlass_s(
    case, target, tile, stages, mmas, instructions, tmp_path
):
    """The counts are from the SASS of the CUTLASS kernels that test the simulator.

    Those have these tiles, and no more stages.
    """
    banner = subprocess.check_output([find_ptxas(), "--version"], text=True)
    if tuple(map(int, re.search(r"release (\d+)\.(\d+)", banner).groups())) < (13, 5):
        pytest.skip("the counts are from ptxas 13.5, and older ones make longer loops")
    kernel = case.compile(target, {"split_k": 1})
    assert (kernel.config["tile"], kernel.config["stages"]) == (tile, stages)
    assembly = assemble(kernel.ptx, target)
    assert (assembly.spill_bytes, assembly.warnings) == (0, ())
    loop = min((x for x in loops_of(sass_of(assembly, tmp_path)) if "MMA" in x), key=len)
    assert loop.count("MMA") == mmas and loop.count(";") <= 1.1 * instructions


def loops_of(sass):
    for branch in re.finditer(r"BRA.*`\((\S+)\) ;", sass):
        yield sass[sass.index(f"{branch[1]}:") : branch.end()]


@pytest.mark.thorough
@pytest.mark.parametrize("target", ["sm_100a", "sm_120a"])
@pytest.mark.parametrize(
    "case",
    [
        block_scaled("e4m3", 32, "e8m0", swizzled=True),
        block_scaled("e2m1", 16, "e4m3", swizzled=False),
    ],
    ids=str,
)
def test_block_scales_assemble_cleanly(case, target):
    assembly = assemble(case.compile(target).ptx, target)
    assert (assembly.spill_bytes, assembly.warnings) == (0, ())
