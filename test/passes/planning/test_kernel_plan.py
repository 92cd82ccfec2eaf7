"""A kernel takes exactly the resources that were planned for it, whatever its kind."""

import pytest
from mlir import ir
from mlir.dialects import nvvm
from support.ir.operand_text import Scaled, product_text
from support.ir.problems import BLOCK, E4M3, GROUP, PROBLEMS, STRUCTURED, factors, scaled

from gemmc.dialect.analysis.signature import hinted_sizes
from gemmc.dialect.analysis.to_workload import describe
from gemmc.dialect.context import create_context
from gemmc.dialect.hardware.copy_kinds import QUEUE_BYTES
from gemmc.dialect.hardware.layouts import BUFFER_ALIGNMENT, CELL_BYTES
from gemmc.dialect.hardware.targets import TARGETS, WARP_SIZE
from gemmc.dialect.ir.attributes import from_record, read, write
from gemmc.dialect.ir.function_attrs import CONFIG, LAUNCHES, plan_of
from gemmc.dialect.ir.scf_builder import find_all
from gemmc.dialect.ir.types import shared_layout
from gemmc.dialect.ops.pipeline import AsyncCopy, AsyncCopyScales, Shared
from gemmc.dialect.ops.staged_store import StagedStore
from gemmc.dialect.ops.tile_queue import TileQueue
from gemmc.dialect.plan.config import parse_preset
from gemmc.dialect.plan.kernel_plan import BARRIERS, CONSUMER, EPILOGUE, SCALES, OperandCopy
from gemmc.frontend.compile.compiler import configure
from gemmc.passes.pipeline import PIPELINE
from gemmc.passes.planning import best_candidate
from gemmc.passes.planning.resources import padded

GROUPED_BLOCKS = """
!f = tensor<?x?xf32>
!x = tensor<?x?xf8E4M3FN>
func.func @f(%x: !x, %s: !f, %w: tensor<?x?x?xf8E4M3FN>, %ends: tensor<?xi32>) -> !f {
  %a = "gemm.scale"(%x, %s) {block = array<i64: 128, 128>} : (!x, !f) -> !f
  %b = "gemm.transpose"(%w) : (tensor<?x?x?xf8E4M3FN>) -> tensor<?x?x?xf8E4M3FN>
  %c = "gemm.convert"(%b) : (tensor<?x?x?xf8E4M3FN>) -> tensor<?x?x?xf32>
  %y = "gemm.grouped_matmul"(%a, %c, %ends) : (!f, tensor<?x?x?xf32>, tensor<?xi32>) -> !f
  return %y : !f
}
"""
DENSE_HALVES = factors((1, 64), "bf16", "i8", transposed=True)
TEXTS = {
    **PROBLEMS,
    **STRUCTURED,
    "grouped_blocks": GROUPED_BLOCKS,
    "dense_halves": product_text("bf16", "ui4", on_b=[DENSE_HALVES]).replace(
        "xbf16>, %arg3: tensor<?x?xi8>", "xbf16> {gemm.align = 16}, %arg3: tensor<?x?xi8>"
    ),
    "row_zero_points": product_text("ui8", "i8", on_a=[factors((1, -1), "f32", "i32")]),
    "number_as_zero_point": product_text(
        "i8", "bf16", on_a=[Scaled((1, 128), "tensor<?x?xf32>", "f32")]
    ),
    "straddled_blocks": scaled(E4M3, E4M3, Scaled((12, 128)), Scaled((24, 32))),
    "nested_scales": product_text(E4M3, E4M3, on_a=[GROUP, Scaled((-1, 256))], on_b=[BLOCK]),
}
PINGPONG, TWO_BY_TWO = {"schedule": "pingpong", "split_k": 1}, {"warps": (2, 2)}
TRADING = {"tile": (128, 32, 128), "warps": (8, 1), "schedule": "cooperative", "split_k": 1}
CASES = [
    ("plain", "sm_90a", TRADING | {"cluster": (2, 1)}),
    ("plain", "sm_90a", {"schedule": "cooperative", "warps": (4, 1)}),
    ("plain", "sm_90a", PINGPONG | {"split_k": 2}),
    ("layout_tn", "sm_80", TWO_BY_TWO),
    ("two_results", "sm_90a", {"schedule": "multistage", "warps": (4, 1)}),
    ("aligned_to_2", "sm_90a", PINGPONG),
    ("aligned_to_8", "sm_90a", TRADING),
    ("f64", "sm_86", TWO_BY_TWO),
    ("int4", "sm_90a", PINGPONG),
    ("b1_xor", "sm_90a", PINGPONG),
    ("fp8_row", "sm_90a", PINGPONG),
    ("fp8_block", "sm_90a", TRADING),
    ("fp8_group", "sm_90a", TRADING | {"tile": (256, 16, 128)}),
    ("fp8_e8m0", "sm_90a", TRADING),
    ("int8_block", "sm_80", TWO_BY_TWO),
    ("bf16_x_fp8_block", "sm_89", TWO_BY_TWO),
    ("dense_halves", "sm_90a", PINGPONG),
    ("row_zero_points", "sm_90a", PINGPONG),
    ("number_as_zero_point", "sm_80", TWO_BY_TWO),
    ("straddled_blocks", "sm_90a", TRADING),
    ("nested_scales", "sm_89", TWO_BY_TWO),
    ("column_maxima", "sm_90a", PINGPONG | {"swap_ab": False, "split_k": "stream"}),
    ("gated_groups", "sm_90a", PINGPONG),
    ("grouped_blocks", "sm_90a", TRADING),
    ("straddled_groups", "sm_90a", PINGPONG),
    ("plain", "sm_100a", {"tile": (128, 256, 64), "cluster": (2, 1)}),
    ("aligned_to_8", "sm_100a", {"tile": (128, 32, 64)}),
    ("fp8_block", "sm_100a", {"tile": (128, 32, 128)}),
]


def compiled(name, target, preset):
    """The planner's plan, the function that multiplies before its lowering, and the module."""
    module = ir.Module.parse(TEXTS[name])
    configure(module, target=target, sizes={"m": 16, "n": 64})
    function = module.body.operations[0]
    arguments = describe(function), hinted_sizes(function), TARGETS[target], parse_preset(preset)
    candidate = best_candidate(*arguments)
    write(function, CONFIG, candidate.config.to_dict())
    for pass_type in PIPELINE[:-1]:
        pass_type().run(module.operation)
    return candidate.kernel_plan, module.body.operations[0], module


@pytest.fixture(scope="module", autouse=True)
def context():
    with create_context():
        yield


@pytest.mark.parametrize(("name", "target", "preset"), CASES)
def test_a_kernel_has_the_resources_of_its_plan(name, target, preset):
    plan, function, module = compiled(name, target, preset)
    assert plan_of(function) == plan
    copies = find_all(function, AsyncCopy)
    emitted = {OperandCopy(op.via, op.width, shared_layout(op.buffer).swizzle) for op in copies}
    assert emitted == set(plan.copies)
    assert bool(find_all(function, AsyncCopyScales)) == (SCALES in plan.shared)

    # Stores that go straight to global memory leave the epilogue stages unused.
    end = 0
    unused = None if find_all(function, StagedStore) else plan.region(EPILOGUE)
    for buffer in sorted(find_all(function, Shared), key=lambda op: op.offset):
        assert buffer.offset == end, "the plan leaves a gap"
        is_swizzled = buffer.result in (copy.buffer for copy in copies)
        end += padded(buffer.bytes, BUFFER_ALIGNMENT if is_swizzled else CELL_BYTES)
        end += unused.bytes if unused and end == unused.offset else 0
    for queue in find_all(function, TileQueue):
        assert queue.offset == end
        end += QUEUE_BYTES
    total = sum(region.bytes for region in plan.shared.values())
    assert end == (plan.region(BARRIERS).offset if BARRIERS in plan.shared else total)

    PIPELINE[-1]().run(module.operation)
    kernel = module.body.operations[0]
    launch = max(from_record(read(kernel, LAUNCHES)), key=lambda launch: launch.shared_bytes)
    assert padded(launch.shared_bytes, CELL_BYTES) == total
    assert launch.threads == sum(role.warps for role in plan.roles.values()) * WARP_SIZE
    budgets = {role.registers for role in plan.roles.values()}
    traded = {read(op, "regCount") for op in find_all(kernel, nvvm.SetMaxRegisterOp)}
    assert traded == (budgets if len(budgets) > 1 else set())


def test_scales_too_narrow_to_copy_take_no_memory_and_no_registers():
    plan, *_ = compiled("fp8_e8m0", "sm_90a", TRADING)
    assert SCALES not in plan.shared and plan.role(CONSUMER).registers == 240


@pytest.mark.parametrize(("stages", "is_staged"), [(10, True), (11, False)])
def test_scales_that_do_not_fit_stay_in_global_memory(stages, is_staged):
    preset = {"tile": (128, 24, 128), "warps": (8, 1), "stages": stages}
    plan, function, _ = compiled("fp8_group", "sm_90a", preset)
    assert (SCALES in plan.shared) == bool(find_all(function, AsyncCopyScales)) == is_staged
