"""Compiles with a list of passes other than the usual one."""

from mlir import ir, passmanager

from gemmc.dialect.context import create_context
from gemmc.dialect.plan.config import parse_preset
from gemmc.dialect.verify.function import verify
from gemmc.frontend.compile.compiler import configure
from gemmc.lowering.emit.program import build_program
from gemmc.passes.pipeline import PIPELINE
from gemmc.passes.schedule.schedule_tiles import ScheduleTiles
from gemmc.runtime import Kernel

OPTIONAL = (
    "gemm-claim-tiles",
    "gemm-deal-blocks",
    "gemm-load-early",
    "gemm-overlap-mma",
    "gemm-pipeline-copies",
    "gemm-prefetch-fragments",
    "gemm-prefetch-scales",
    "gemm-rest-warps",
    "gemm-specialize-warps",
    "gemm-take-turns",
    "gemm-wait-early",
    "persistence",
)


def passes_without(names):
    assert set(names) - {"persistence"} <= {each.name for each in PIPELINE}
    return [
        ScheduleTiles(persistent="persistence" not in names) if each is ScheduleTiles else each()
        for each in PIPELINE
        if each.name not in names
    ]


def compile_with(passes, text, target, preset, between=None):
    """Verifies after every pass. `between` names upstream passes to run there too."""
    with create_context():
        module = ir.Module.parse(text)
        configure(module, target=target, preset=parse_preset(preset))
        for each in passes:
            each.run(module.operation)
            if between:
                passmanager.PassManager.parse(f"builtin.module({between})").run(module.operation)
            module.operation.verify()
            verify(module.operation)
        return Kernel(build_program(module.operation))
