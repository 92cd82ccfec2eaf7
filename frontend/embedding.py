"""gemmc as the backend of another compiler, in that compiler's own `Context` and `PassManager`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from mlir import ir
from mlir.passmanager import PassManager

from gemmc.dialect.analysis.axes import product_of
from gemmc.dialect.context import IRDL_FILE, create_context, load_dialect
from gemmc.dialect.ir.attributes import read, write
from gemmc.dialect.ir.diagnostics import LocatedError
from gemmc.dialect.plan.config import parse_preset
from gemmc.dialect.verify.function import verify
from gemmc.frontend.compile import compiler
from gemmc.frontend.compile.importing import with_callers_shapes
from gemmc.passes.linalg.convert_linalg import ALWAYS, ConvertLinalg
from gemmc.passes.linalg.remarks import Remark
from gemmc.passes.pipeline import compile_module
from gemmc.runtime import Kernel
from gemmc.runtime.errors import Error
from gemmc.runtime.format.description import Program

__all__ = ["IRDL_FILE", "Backend", "Remark"]


class Backend:
    """Loads the `gemm` dialect into `context`, and gathers what its passes make.

    `target` and `config` are those of `gemmc.compile`.
    """

    def __init__(
        self,
        context: ir.Context,
        *,
        target: str | None = None,
        config: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(context, ir.Context):
            raise Error(f"Backend takes an mlir.ir.Context; got {type(context).__name__}")
        if target is not None:
            compiler.check_target(target)
        self._target = target
        self._preset = parse_preset(config)
        # A model repeats its layers, so functions that differ only in name are compiled once.
        self._programs: dict[str, Program] = {}
        self.kernels: dict[str, Kernel] = {}
        """By the name of the function that each stands for."""
        self.remarks: list[Remark] = []
        """Why ops next to a product stayed with the host."""
        load_dialect(context)

    def add_import(self, manager: PassManager) -> None:
        """Adds the pass that outlines each `linalg` product, with what fuses, into a function."""
        convert = ConvertLinalg(outline=ALWAYS).convert
        _add(manager, ConvertLinalg.name, lambda module: self.remarks.extend(convert(module)))

    def add_compilation(self, manager: PassManager) -> None:
        """Adds the pass that compiles each problem-level function, and leaves its declaration."""
        _add(manager, "gemm-compile-kernels", self._compile_all)

    def _compile_all(self, module: ir.Operation) -> None:
        verify(module)
        body = module.regions[0].blocks[0]
        for function in [op for op in body if op.operation.name == "func.func" and product_of(op)]:
            name, key = read(function, "sym_name"), _without_name(function)
            if key not in self._programs:
                self._programs[key] = self._compile(function)
            self.kernels[name] = Kernel(replace(self._programs[key], name=name))
            _leave_declaration(function)

    def _compile(self, function: ir.OpView) -> Program:
        """In a context of its own: the host's cannot load dialects while its passes run."""
        text = function.operation.get_asm(enable_debug_info=True, use_local_scope=True)
        module = ir.Module.parse(str(text), create_context())
        compiler.configure(module, target=self._target, preset=self._preset)
        if compiler.lacks_target(module):
            compiler.default_target(module, compiler.local_target())
        return with_callers_shapes(compiler.compile_for_any_alignment(module, compile_module))


def _add(manager: PassManager, name: str, run: Callable[[ir.Operation], None]) -> None:
    """An `Error` fails the pass as one of MLIR's own would: with a diagnostic."""

    def as_pass(op: Any, running: Any) -> None:
        with op.context:
            try:
                if op.operation.name != "builtin.module":
                    raise Error(f"{name} runs on builtin.module, not on {op.operation.name}")
                run(op.operation)
            except Error as error:
                located = error if isinstance(error, LocatedError) else None
                position = located and located.position
                place = ir.Location.file(*position) if position else op.location
                place.emit_error(located.message if located else str(error))
                running.signal_pass_failure()

    manager.add(as_pass, name=name, argument=name)


def _without_name(function: ir.OpView) -> str:
    copy = function.operation.clone(ip=False)
    write(copy, "sym_name", "kernel")
    return str(copy)


def _leave_declaration(function: ir.OpView) -> None:
    attributes = {name: function.attributes[name] for name in function.attributes}
    attributes["sym_visibility"] = ir.StringAttr.get("private")
    with ir.InsertionPoint(function):
        ir.Operation.create("func.func", attributes=attributes, regions=1, loc=function.location)
    function.erase()
