"""Lowers pipelined functions to a `gpu.module`, whose attributes say how to launch it."""

from __future__ import annotations

import importlib
import pkgutil
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from mlir import ir
from mlir.dialects import llvm, nvvm

from gemmc.dialect.analysis.axes import body_of
from gemmc.dialect.hardware.layouts import BUFFER_ALIGNMENT
from gemmc.dialect.hardware.targets import KB, WARP_SIZE, Target
from gemmc.dialect.ir import function_attrs
from gemmc.dialect.ir.attributes import from_record, read, to_attribute, to_record, write
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.elements import dtype_of_value, shape_of
from gemmc.dialect.ir.index_builder import Int, i32, shared_constants
from gemmc.dialect.ir.scf_builder import find_all
from gemmc.dialect.ops.grid_reduce import LAUNCH_OF, formula_of
from gemmc.dialect.ops.mma import Mma
from gemmc.dialect.ops.pipeline import MBARRIERS, Pipeline, Shared
from gemmc.dialect.ops.tensor_memory import TensorAlloc
from gemmc.dialect.ops.tile import Grid
from gemmc.dialect.ops.tile_queue import TileQueue
from gemmc.dialect.ops.warp_specialize import AwaitPriorKernel, LaunchDependents, Specialize
from gemmc.dialect.plan.config import STREAM
from gemmc.lowering.copy.pipelines import Barriers, MbarrierPipeline, shared_bytes
from gemmc.lowering.core.kernel_params import Parameters
from gemmc.lowering.core.memory import SHARED_SPACE, GlobalTensor, pointer_type
from gemmc.lowering.core.state import LAUNCHES_BEFORE, State, Threads, sync_cta, uniform
from gemmc.lowering.core.workspace import Workspace, repeats_over
from gemmc.lowering.launch.grid import cta_count, current_chunk, host_expression, repeated_axes
from gemmc.lowering.launch.problem_table import MAP_FENCE_PTX_VERSION, read_from_table
from gemmc.lowering.launch.tile_queue import Slots
from gemmc.lowering.math.elementwise import scalar_type
from gemmc.runtime.errors import Error
from gemmc.runtime.format.description import Assumption, Launch, TensorMap

# Importing a module of rules registers them.
for _folder in ("copy", "epilogue", "launch", "mma"):
    _package = importlib.import_module(f"{__package__}.{_folder}")
    for _module in pkgutil.iter_modules(_package.__path__):
        importlib.import_module(f"{_package.__name__}.{_module.name}")

_SHARED_SYMBOL = "shared_memory"


def lower_kernel(launches: Sequence[ir.OpView]) -> None:
    """Emits the `gpu.module` at the insertion point. The functions have the same arguments."""
    named = (each for each in launches if read(each, LAUNCH_OF) in (None, read(each, "sym_name")))
    module = _Module(next(named, launches[0]))
    for function in launches:
        _add_launches(function, module)
    module.describe(limits_workspace=len(launches) > 1)


def _add_launches(function: ir.OpView, module: _Module) -> None:
    target = function_attrs.target_of(function)
    (grid,) = find_all(function, Grid)
    pipelines: list[Barriers] = [
        *(MbarrierPipeline.of(op) for op in find_all(function, Pipeline) if op.sync == MBARRIERS),
        *map(Slots.of, find_all(function, TileQueue)),
    ]
    shared = shared_bytes(find_all(function, Shared), pipelines)
    if shared > target.shared_bytes:
        raise Error(
            f"the kernel needs {-(-shared // KB)} KB of shared memory; "
            f"{target.name} has {target.shared_bytes // KB} KB"
        )

    for index, op in enumerate(op for op in body_of(function) if type(op) in LAUNCHES_BEFORE):
        label, threads, _ = LAUNCHES_BEFORE[type(op)]
        if (formula := formula_of(op.results[0])) not in module.prepared:
            module.prepared.add(formula)
            module.add_kernel(function, f"_{label}{index}", partial(_prepare, op), threads)
    specialized = (op.warps for op in body_of(function) if isinstance(op, Specialize))
    threads = next(specialized, function_attrs.config_of(function).tile_warps) * WARP_SIZE
    body = partial(_emit_body, function, grid, pipelines)
    repeats = repeats_over(repeated_axes(grid))
    module.add_kernel(function, "", body, threads, grid.cluster, shared, repeats)


def _check_can_share(function: ir.OpView, is_ahead: bool) -> None:
    if is_ahead:
        raise Error(
            "problems cannot share a launch if each needs one ahead of it, as groups (ends=) and "
            "xor_popc do; call the function on each"
        )
    if (split := function_attrs.config_of(function).split_k) != 1:
        raise Error(f"problems that share a launch split no K, so split_k is 1; got {split!r}")


def _prepare(op: ir.OpView, state: State) -> str:
    _join_stream(op, state.target)
    return LAUNCHES_BEFORE[type(op)].emit(op, state)


def _emit_body(function: ir.OpView, grid: Grid, pipelines: list[Barriers], state: State) -> str:
    set_up = _initialize_barriers(pipelines, state) if pipelines else None
    _join_stream(function, state.target)
    state.lower_block(body_of(function))
    if grid.cluster > 1:
        # A CTA must outlive the last arrival that another makes on its barriers.
        nvvm.cluster_arrive()
        nvvm.cluster_wait()
    if set_up is not None and not read(function, function_attrs.TABLE):
        with set_up:
            for tensor_map in state.parameters.tensor_maps:
                nvvm.prefetch(tensor_map, tensormap=True)
    return cta_count(grid, state)


def _initialize_barriers(pipelines: list[Barriers], state: State) -> ir.InsertionPoint:
    """Gives a place for more work on the one thread that does this."""
    with state.threads.one():
        for pipeline in pipelines:
            pipeline.initialize(state)
        fence = nvvm.fence_mbarrier_init()
    if state.cluster > 1:
        nvvm.cluster_arrive_relaxed()
        nvvm.cluster_wait()
    else:
        sync_cta()
    return ir.InsertionPoint(fence)


def _join_stream(body: ir.OpView, target: Target) -> None:
    """Waits for the kernel before and lets the next one start, unless `body` says when to."""
    actions = nvvm.GridDepActionKind
    if target.has_dependent_launch:
        # A kernel with a table never starts early.
        if not (find_all(body, AwaitPriorKernel) or read(body, function_attrs.TABLE)):
            nvvm.griddepcontrol(actions.wait)
        if not find_all(body, LaunchDependents):
            nvvm.griddepcontrol(actions.launch_dependents)


class _Module:
    """A `gpu.module` and the launches of its kernels, in the order in which they are added."""

    def __init__(self, function: ir.OpView) -> None:
        self._function = function
        self._target = function_attrs.target_of(function)
        self._launches: list[Launch] = []
        self._guard: dict[Assumption, None] = dict.fromkeys(
            from_record(read(function, function_attrs.GUARD, []))
        )
        self._workspace = Workspace()
        # What launches ahead of a product have left in the workspace.
        self.prepared: set[Hashable] = set()
        self._uses_tensor_memory = bool(find_all(function, TensorAlloc))
        self._ptx_versions = {self._target.ptx_version}
        attributes = {"sym_name": function.attributes["sym_name"]}
        self._op: Any = ir.Operation.create("gpu.module", attributes=attributes, regions=1)
        self._body = ir.InsertionPoint(self._op.regions[0].blocks.append())
        with self._body:
            llvm.mlir_global(
                ir.Type.parse("!llvm.array<0 x i8>"),
                _SHARED_SYMBOL,
                ir.Attribute.parse("#llvm.linkage<external>"),
                alignment=BUFFER_ALIGNMENT,
                addr_space=SHARED_SPACE,
            )

    def add_kernel(
        self,
        function: ir.OpView,
        suffix: str,
        emit: Callable[[State], str],
        threads: int,
        cluster: int = 1,
        shared: int = 0,
        repeats: str = "1",
    ) -> None:
        """`emit` fills the kernel's body, and gives the number of CTAs."""
        name = re.sub(r"\W", "_", read(function, "sym_name"), flags=re.ASCII)
        entry = f"gemmc_{name}{suffix}"
        with self._body:
            kernel = _kernel_function(entry, threads, cluster)
        with ir.InsertionPoint(block := kernel.regions[0].blocks.append()), shared_constants(block):
            parameters = Parameters(block, self._workspace)
            state = self._initial_state(function, parameters, threads, cluster)
            count = emit(state)
            llvm.ReturnOp()
        values, early = tuple(parameters.values), self._target.has_dependent_launch
        launch = Launch(entry, count, threads, cluster, shared, values, early, repeats=repeats)
        if not suffix and function_attrs.config_of(function).split_k == STREAM:
            # The grid decides where K is cut, and a product that is computed again must sum alike.
            launch = replace(launch, matched=True)
        if read(function, function_attrs.TABLE):
            _check_can_share(function, is_ahead=bool(suffix))
            (grid,) = find_all(function, Grid)
            tiles = host_expression(grid.work_tiles, grid, state, current_chunk(grid))
            launch = read_from_table(launch, parameters, tiles, state.cluster_index)
            if any(isinstance(field, TensorMap) for field in launch.table):
                self._ptx_versions.add(MAP_FENCE_PTX_VERSION)
        self._ptx_versions.update(op.instruction.ptx_version for op in find_all(function, Mma))
        parameters.declare(kernel)
        self._launches.append(launch)
        self._guard |= parameters.guard

    def describe(self, limits_workspace: bool) -> None:
        name, version = self._target.name, max(self._ptx_versions)
        # MLIR's own check refuses tcgen05 for sm_103a, which has it.
        checks = ", verifyTarget = false" * self._uses_tensor_memory
        chip = f'#nvvm.target<chip = "{name}", features = "+ptx{version}", O = 3{checks}>'
        self._op.attributes["targets"] = to_attribute([ir.Attribute.parse(chip)])
        if limits_workspace:
            self._guard[self._workspace.limit] = None
        write(self._op, function_attrs.LAUNCHES, to_record(tuple(self._launches)))
        write(self._op, function_attrs.GUARD, to_record(tuple(self._guard)))
        write(self._op, function_attrs.WORKSPACE, self._workspace.bytes)
        if definitions := self._workspace.definitions:
            write(self._op, function_attrs.DEFINITIONS, to_record(definitions))
        write(self._op, function_attrs.TARGET, name)
        for key in (function_attrs.CONFIG, function_attrs.SIGNATURE):
            if key in self._function.attributes:
                self._op.attributes[key] = self._function.attributes[key]

    def _initial_state(
        self, function: ir.OpView, parameters: Parameters, threads: int, cluster: int
    ) -> State:
        # The remainder changes nothing, and tells LLVM the range.
        thread = Int(nvvm.read_ptx_sreg_tid_x(i32())) % threads
        warp = uniform(thread // WARP_SIZE)
        state = State(
            self._target,
            parameters,
            Threads(threads, thread, warp, warp),
            llvm.mlir_addressof(pointer_type(SHARED_SPACE), _SHARED_SYMBOL),
            cluster,
            Int(nvvm.read_ptx_sreg_cluster_ctarank(i32()) if cluster > 1 else 0),
            (nvvm.read_ptx_sreg_clusterid_x if cluster > 1 else nvvm.read_ptx_sreg_ctaid_x)(i32()),
        )
        for position, argument in enumerate(body_of(function).arguments):
            state.values[argument] = _lower_argument(argument, position, parameters)
        return state


def _kernel_function(entry: str, threads: int, cluster: int) -> Any:
    kernel = llvm.func(entry, ir.TypeAttr.get(ir.Type.parse("!llvm.func<void ()>")))
    kernel.attributes["nvvm.kernel"] = ir.UnitAttr.get()
    # Without both bounds ptxas ignores `setmaxnreg`.
    kernel.attributes["nvvm.maxntid"] = ir.DenseI32ArrayAttr.get([threads, 1, 1])
    kernel.attributes["nvvm.minctasm"] = ir.IntegerAttr.get(i32(), 1)
    if cluster > 1:
        kernel.attributes["nvvm.cluster_dim"] = ir.DenseI32ArrayAttr.get([cluster, 1, 1])
    return kernel


def _lower_argument(argument: Value, position: int, parameters: Parameters) -> GlobalTensor | Value:
    dtype = dtype_of_value(argument)
    if isinstance(argument.type, ir.MemRefType):
        return GlobalTensor.of_argument(parameters, position, dtype, shape_of(argument))
    return parameters.scalar(dtype.name, f"arg{position}", scalar_type(argument.type))
