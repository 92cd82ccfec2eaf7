"""Turns thread-level IR into PTX, with upstream passes alone, and into the runtime's `Program`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from mlir import ir
from mlir.dialects import gpu
from mlir.passmanager import PassManager

from gemmc.dialect.analysis.axes import body_of
from gemmc.dialect.analysis.kernels import aliases_in
from gemmc.dialect.analysis.signature import parameter_names
from gemmc.dialect.ir.attributes import from_record, read
from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.diagnostics import LocatedError, MLIRError
from gemmc.dialect.ir.elements import shape_of
from gemmc.dialect.ir.function_attrs import (
    DEFINITIONS,
    GUARD,
    LAUNCHES,
    SIGNATURE,
    WORKSPACE,
    config_of,
    target_of,
)
from gemmc.dialect.ops.call import Kernel, caller_in, calls_in
from gemmc.dialect.ops.problem_views import ViewOp
from gemmc.dialect.plan.config import Config
from gemmc.lowering.emit.ptxas import assemble
from gemmc.lowering.emit.templates import instantiate
from gemmc.runtime.errors import Error
from gemmc.runtime.format.description import Parameter, Program, Signature, Variant
from gemmc.runtime.format.linking import Intermediate, KernelCall, Linkage

_PIPELINE = (
    # Sends the math ops that have no instruction to libdevice. LLVM would abort on them.
    "gpu.module(convert-gpu-to-nvvm)",
    "convert-scf-to-cf",
    "convert-nvvm-to-llvm",
    "convert-math-to-llvm",
    "convert-arith-to-llvm",
    "convert-cf-to-llvm",
    "reconcile-unrealized-casts",
    "gpu-module-to-binary{format=isa}",
)


def emit_ptx(module: ir.Operation) -> str:
    """The PTX of a function's kernels, one after another. `module` is left as it was."""
    return "\n".join(_translate(module).values())


def _translate(module: ir.Operation) -> dict[str, str]:
    """The PTX of each `gpu.module`, by its name."""
    clone = module.operation.clone(ip=False)
    pipeline = f"builtin.module({','.join(_PIPELINE)})"
    try:
        clone.verify()
        manager = PassManager.parse(pipeline, clone.context)
        manager.enable_verifier(False)
        manager.run(clone.operation)
    except MLIRError as error:
        raise Error(f"cannot translate the kernel to PTX: {error}") from None
    binaries = [op for op in clone.regions[0].blocks[0] if isinstance(op, gpu.BinaryOp)]
    if len(binaries) != 1 and caller_in(module) is None:
        raise Error(f"PTX is made from exactly one gpu.module; found {len(binaries)}")
    texts = {read(op, "sym_name"): gpu.ObjectAttr(op.objects[0]).object for op in binaries}
    return {name: text.decode().rstrip("\0") for name, text in texts.items()}


def build_program(module: ir.Operation, source: str = "") -> Program:
    """`source` is the problem-level text that the program keeps for its user."""
    if (caller := caller_in(module)) is None:
        return _instance(build_template(module, source))
    ptx = _translate(module)
    programs = {name: _instance(_template(op, ptx[name], "")) for name, op in _kernels_in(module)}
    return _linked(caller, programs, source)


def build_template(module: ir.Operation, source: str) -> Program:
    if len(kernels := _kernels_in(module)) != 1:
        raise Error(
            f"a kernel is made from exactly one function with a product; found {len(kernels)}"
        )
    return _template(kernels[0][1], emit_ptx(module), source)


def _kernels_in(module: ir.Operation) -> list[tuple[str, ir.OpView]]:
    ops = module.regions[0].blocks[0]
    return [(read(op, "sym_name"), op) for op in ops if LAUNCHES in op.attributes]


def _instance(template: Program) -> Program:
    return instantiate(template, Config(**template.variants[0].config))


def _template(kernel: ir.OpView, ptx: str, source: str) -> Program:
    if SIGNATURE not in kernel.attributes:
        raise Error(f"the kernel has no {SIGNATURE}, which gemm-tile writes")
    target = target_of(kernel).name
    assembly = assemble(ptx, target)
    variant = Variant(
        target=target,
        config=config_of(kernel).to_dict(),
        guard=from_record(read(kernel, GUARD)),
        launches=from_record(read(kernel, LAUNCHES)),
        workspace_bytes=read(kernel, WORKSPACE),
        ptx=ptx,
        cubin=assembly.cubin if assembly else None,
        definitions=from_record(read(kernel, DEFINITIONS, [])),
    )
    return Program(
        read(kernel, "sym_name"), source, from_record(read(kernel, SIGNATURE)), (variant,)
    )


def _linked(caller: ir.OpView, programs: Mapping[str, Program], source: str) -> Program:
    """The program of a function that only calls kernels."""
    body, calls = body_of(caller), calls_in(caller)
    *ops, terminator = body
    arguments, results = list(body.arguments), list(terminator.operands)
    views = [op for op in ops if isinstance(op, ViewOp)]
    made = [value for op in ops if not isinstance(op, Kernel) for value in op.results]
    used = {value for call in calls for value in call.arguments}
    in_order = [*arguments, *made]
    aliases, copies = aliases_in(caller, in_order)
    if (
        sum(not isinstance(op, Kernel) for op in ops) != len(calls) + len(aliases.all)
        or len(set(results).intersection(made)) != len(results)
        or not used.issuperset(arguments)
        or copies
    ):
        raise LocatedError(
            caller.location,
            "a function that calls kernels has no other op but views that need no copy, passes "
            "each of its arguments to one, and returns their results, each at most once",
        )
    guests = [in_order[number] for number in aliases.guests]
    between = [value for value in made if value not in (*results, *guests)]
    values = [*arguments, *results, *between, *guests]
    shared = {value for op in views for value in (*op.operands, *op.results)}
    parameters: dict[Value, Parameter] = {}
    for call in calls:
        if (symbol := call.kernel.symbol) not in programs:
            raise call.kernel.error(f"names '{symbol}', which is no lowered kernel")
        own = programs[symbol].signature
        if (len(call.arguments), len(call.results)) != (len(own.arguments), len(own.results)):
            raise call.kernel.error(f"does not have the arguments and results of '{symbol}'")
        pairs = zip([*call.arguments, *call.results], own.arguments + own.results, strict=True)
        for value, parameter in pairs:
            first = parameters.setdefault(value, parameter)
            if (first.dtype, first.axes) != (parameter.dtype, parameter.axes):
                raise call.kernel.error(f"has {value.type} where '{symbol}' takes another type")
    for op in views:
        axes = tuple(zip(range(len(shape_of(op.results[0])))))
        parameters[op.results[0]] = replace(parameters[op.operands[0]], axes=axes)
    numbers = list(map(values.index, in_order))
    names = parameter_names(arguments, len(results))
    named = [replace(parameters[x], name=name) for x, name in zip(values, names, strict=False)]
    linkage = Linkage(
        Signature(tuple(named[: len(arguments)]), tuple(named[len(arguments) :])),
        [
            KernelCall(
                programs[call.kernel.symbol].signature,
                tuple(map(values.index, [*call.arguments, *call.results])),
            )
            for call in calls
        ],
        [
            Intermediate(tuple(range(len(shape_of(x)))), len(shape_of(x)) > 1 and x not in shared)
            for x in between
        ],
        [alias.renumbered(numbers.__getitem__) for alias in aliases.all],
    )
    return linkage.link(
        read(caller, "sym_name"), source, [programs[x.kernel.symbol] for x in calls]
    )
