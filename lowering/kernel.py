"""Lowers one pipelined function to a `gpu.module`, whose attributes say how to launch it."""

from __future__ import annotations

import re
from typing import Any

from mlir import ir
from mlir.dialects import llvm, nvvm

from gemmc.dialect.attributes import read, to_attribute, write
from gemmc.dialect.definition import Value
from gemmc.dialect.elements import dtype_of_value, shape_of
from gemmc.dialect.indexing import body_of
from gemmc.dialect.integers import Int, i32
from gemmc.dialect.layouts import COLUMN, LINE_BYTES, ROW, SWIZZLE_ROWS
from gemmc.dialect.records import to_record
from gemmc.dialect.ring_ops import MBARRIERS, Ring, Shared, Specialize
from gemmc.dialect.settings import CONFIG, GUARD, LAUNCH, SIGNATURE, TARGET, config_of, target_of
from gemmc.dialect.structure import find_all
from gemmc.dialect.targets import KB, WARP_SIZE, Target
from gemmc.dialect.tile_ops import Grid
from gemmc.lowering import epilogue, products, transfers  # noqa: F401 (importing registers rules)
from gemmc.lowering.control import block_threads
from gemmc.lowering.grid import block_count
from gemmc.lowering.memory import SHARED_SPACE, GlobalTensor, pointer_type
from gemmc.lowering.parameters import Parameters
from gemmc.lowering.rings import MbarrierRing, shared_bytes
from gemmc.lowering.scalar_rules import scalar_type
from gemmc.lowering.state import State, Threads, sync_block, warp_uniform
from gemmc.runtime.description import Launch
from gemmc.runtime.errors import Error

_SHARED_SYMBOL = "shared_memory"


def lower_kernel(function: ir.OpView) -> None:
    """Emits the `gpu.module` at the insertion point."""
    target, warps = target_of(function), config_of(function).warps
    team_warps = warps[ROW] * warps[COLUMN]
    (grid,) = find_all(function, Grid)
    roles = find_all(function, Specialize)
    threads = block_threads(roles, team_warps)
    rings = [MbarrierRing.of(op) for op in find_all(function, Ring) if op.sync == MBARRIERS]
    shared = shared_bytes(find_all(function, Shared), rings)
    if shared > target.shared_bytes:
        raise Error(
            f"the kernel needs {-(-shared // KB)} KB of shared memory; "
            f"{target.name} has {target.shared_bytes // KB} KB"
        )

    name = read(function, "sym_name")
    entry = "gemmc_" + re.sub(r"\W", "_", name, flags=re.ASCII)
    module = _gpu_module(name, target)
    with ir.InsertionPoint(module.regions[0].blocks.append()):
        kernel = _kernel_function(entry, threads, grid.cluster)
    block = kernel.regions[0].blocks.append()
    with ir.InsertionPoint(block):
        state = _initial_state(function, block, threads, grid.cluster)
        if rings:
            producer_threads = roles[0].producer_threads if roles else threads
            with state.threads.one():
                for ring in rings:
                    ring.initialize(producer_threads, team_warps, state)
                fence = nvvm.fence_mbarrier_init()
            _sync_cluster() if grid.cluster > 1 else sync_block()
        if target.has_dependent_launch:
            nvvm.griddepcontrol(nvvm.GridDepActionKind.wait)
            nvvm.griddepcontrol(nvvm.GridDepActionKind.launch_dependents)
        state.lower_block(body_of(function))
        if grid.cluster > 1:
            # A block must outlive the last arrival that another makes on its barriers.
            _sync_cluster()
        llvm.ReturnOp()
    for tensor_map in state.parameters.tensor_maps:
        with ir.InsertionPoint(fence):
            nvvm.prefetch(tensor_map, tensormap=True)
    state.parameters.declare(kernel)

    blocks = block_count(grid, state)
    parameters, early = tuple(state.parameters.values), target.has_dependent_launch
    launch = Launch(entry, blocks, threads, grid.cluster, shared, parameters, early)
    write(module, LAUNCH, to_record(launch))
    write(module, GUARD, to_record(tuple(state.parameters.guard)))
    write(module, TARGET, target.name)
    for key in (CONFIG, SIGNATURE):
        if key in function.attributes:
            module.attributes[key] = function.attributes[key]


def _gpu_module(name: str, target: Target) -> Any:
    chip = f'#nvvm.target<chip = "{target.name}", features = "+ptx{target.ptx_version}", O = 3>'
    attributes = {
        "sym_name": to_attribute(name),
        "targets": to_attribute([ir.Attribute.parse(chip)]),
    }
    return ir.Operation.create("gpu.module", attributes=attributes, regions=1)


def _kernel_function(entry: str, threads: int, cluster: int) -> Any:
    llvm.mlir_global(
        ir.Type.parse("!llvm.array<0 x i8>"),
        _SHARED_SYMBOL,
        ir.Attribute.parse("#llvm.linkage<external>"),
        alignment=SWIZZLE_ROWS * LINE_BYTES,
        addr_space=SHARED_SPACE,
    )
    kernel = llvm.func(entry, ir.TypeAttr.get(ir.Type.parse("!llvm.func<void ()>")))
    kernel.attributes["nvvm.kernel"] = ir.UnitAttr.get()
    # Without both bounds ptxas ignores `setmaxnreg`.
    kernel.attributes["nvvm.maxntid"] = ir.DenseI32ArrayAttr.get([threads, 1, 1])
    kernel.attributes["nvvm.minctasm"] = ir.IntegerAttr.get(i32(), 1)
    if cluster > 1:
        kernel.attributes["nvvm.cluster_dim"] = ir.DenseI32ArrayAttr.get([cluster, 1, 1])
    return kernel


def _initial_state(function: ir.OpView, block: ir.Block, threads: int, cluster: int) -> State:
    # The remainder changes nothing, and tells LLVM the range.
    thread = Int(nvvm.read_ptx_sreg_tid_x(i32())) % threads
    warp = warp_uniform(thread // WARP_SIZE)
    state = State(
        target_of(function),
        Parameters(block),
        Threads(threads, thread, warp, warp),
        llvm.mlir_addressof(pointer_type(SHARED_SPACE), _SHARED_SYMBOL),
        cluster,
        Int(nvvm.read_ptx_sreg_cluster_ctarank(i32()) if cluster > 1 else 0),
    )
    for position, argument in enumerate(body_of(function).arguments):
        state.values[argument] = _lower_argument(argument, position, state.parameters)
    return state


def _lower_argument(argument: Value, position: int, parameters: Parameters) -> GlobalTensor | Value:
    dtype = dtype_of_value(argument)
    if isinstance(argument.type, ir.MemRefType):
        return GlobalTensor(parameters, position, dtype, shape_of(argument))
    return parameters.scalar(dtype.name, f"arg{position}", scalar_type(argument.type))


def _sync_cluster() -> None:
    nvvm.cluster_arrive_relaxed()
    nvvm.cluster_wait()
