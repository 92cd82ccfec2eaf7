"""Builds kernels in which each thread applies scalar rules to one element of some arrays."""

import operator

import ml_dtypes
import numpy as np
from mlir import ir
from mlir.dialects import llvm

from gemmc.dialect.context import create_context
from gemmc.dialect.evaluator.elementwise import RULES
from gemmc.dialect.hardware.targets import TARGETS
from gemmc.dialect.ir.casts import convert, narrow
from gemmc.dialect.ir.elements import dtype_of_value
from gemmc.lowering.emit.program import emit_ptx
from gemmc.lowering.math.conversions import pair_rule
from gemmc.lowering.math.elementwise import elementwise_rule, scalar_type
from gemmc.runtime import Kernel
from gemmc.runtime.dtypes import ARRAY_TYPES
from gemmc.runtime.format.description import Launch, Parameter, Program, Scalar, Signature, Variant

THREADS = 256
NUMPY = {dtype.mlir: dtype.numpy for dtype in ARRAY_TYPES.values()}


class Case:
    """One op, in generic form, on operands and results of the named element types."""

    def __init__(self, name, operands, results=None, attributes=""):
        self.name = name
        self.operands = operands.split()
        self.results = (results or self.operands[0]).split()
        self.attributes = attributes

    def __repr__(self):
        return f"{self.name} {self.attributes} {self.operands} -> {self.results}"

    def function(self):
        def tensors(types):
            return [f"tensor<?x{each}>" for each in types]

        names = [f"%x{i}" for i in range(len(self.operands))]
        arguments = ", ".join(map("{}: {}".format, names, tensors(self.operands)))
        operands, results = (", ".join(tensors(each)) for each in (self.operands, self.results))
        returned = ", ".join(f"%y#{i}" for i in range(len(self.results)))
        return f"""func.func @f({arguments}) -> ({results}) {{
          %y:{len(self.results)} = "{self.name}"({", ".join(names)}) {{{self.attributes}}}
              : ({operands}) -> ({results})
          return {returned} : {results}
        }}"""

    def rule(self, op, target):
        return elementwise_rule(op, target)

    def held_type(self, name):
        return scalar_type(ir.Type.parse(name))


class PairCase(Case):
    """A cast by its pair rule. Its vectors have two columns."""

    def rule(self, op, target):
        rule = pair_rule(op, target)
        return lambda operands: [rule(*operands)]

    def held_type(self, name):
        return ir.VectorType.get([2], super().held_type(name))


def first_op(module):
    return module.body.operations[0].regions[0].blocks[0].operations[0]


def kernel_ptx(cases, target, row_length=THREADS):
    """The kernel takes two arrays of 8-byte cells: a row per operand, and a row per result."""
    with create_context(), ir.Location.unknown():
        module = ir.Module.parse(f"""
          gpu.module @m [#nvvm.target<chip = "{target}", O = 3,
                                      features = "+ptx{TARGETS[target].ptx_version}">] {{
            llvm.func @elementwise(%in: !llvm.ptr, %out: !llvm.ptr) attributes {{nvvm.kernel}} {{
              %thread = nvvm.read.ptx.sreg.tid.x : i32
              %block = nvvm.read.ptx.sreg.ctaid.x : i32
              %threads = nvvm.read.ptx.sreg.ntid.x : i32
              %first = arith.muli %block, %threads : i32
              %column = arith.addi %first, %thread : i32
              %x = llvm.getelementptr %in[%column] : (!llvm.ptr, i32) -> !llvm.ptr, i64
              %y = llvm.getelementptr %out[%column] : (!llvm.ptr, i32) -> !llvm.ptr, i64
              llvm.return
            }}
          }}""")
        *_, inputs, outputs, end = first_op(module).regions[0].blocks[0]
        sources, results = (_rows(op.result, row_length) for op in (inputs, outputs))
        for case in cases:
            source = ir.Module.parse(case.function())
            rule = case.rule(first_op(source), TARGETS[target])
            with ir.InsertionPoint(end):
                types = map(case.held_type, case.operands)
                for value in rule([llvm.load(each, next(sources)) for each in types]):
                    llvm.store(value, next(results))
        return emit_ptx(module.operation)


def _rows(pointer, row_length):
    cell = ir.IntegerType.get_signless(64)
    while True:
        yield pointer
        pointer = llvm.getelementptr(pointer.type, pointer, [], [row_length], cell, None)


def run(cases, operands, target="sm_80"):
    """`operands` has a list of equally long vectors per case. So has the answer, of results."""
    length = len(operands[0][0])
    row_length = -(-length // THREADS) * THREADS
    rows = [row for each in operands for row in each]
    cells = np.zeros((len(rows), row_length), np.int64)
    for row, vector in zip(cells, rows, strict=True):
        _elements(row, vector.dtype, vector.ndim == 2)[:length] = vector
    count = sum(len(case.results) for case in cases)
    kernel = _kernel(kernel_ptx(cases, target, row_length), target, count)
    results = iter(kernel(cells))
    return [
        [
            _elements(next(results), NUMPY[each], isinstance(case, PairCase))[:length].copy()
            for each in case.results
        ]
        for case in cases
    ]


def evaluate(case, operands):
    """The results by the dialect's own NumPy rules."""
    with create_context(), np.errstate(all="ignore"):
        module = ir.Module.parse(case.function())
        op = first_op(module)
        dtypes = [dtype_of_value(result) for result in op.results]
        if case.name == "gemm.convert":
            wide = convert(*operands, *dtypes)
        else:
            wide = RULES[case.name](op, *operands)
        return list(map(narrow, wide if isinstance(wide, tuple) else [wide], dtypes))


def spacing(x, dtype):
    """One unit in the last place of `dtype`, at each float64 of `x`."""
    info = ml_dtypes.finfo(dtype)
    _, exponent = np.frexp(np.maximum(abs(x), float(info.smallest_normal)))
    return np.ldexp(float(info.eps), exponent - 1)


def _elements(row, dtype, paired):
    cells = row.view(dtype).reshape(len(row), -1)
    return cells[:, :2] if paired else cells[:, 0]


def _kernel(ptx, target, result_rows):
    axes = ((0,), (1,))
    signature = Signature(
        (Parameter("operands", "i64", ("rows", "n"), axes),),
        (Parameter("results", "i64", (str(result_rows), "n"), axes),),
    )
    pointers = (Scalar("pointer", "arg0_address"), Scalar("pointer", "arg1_address"))
    launch = Launch("elementwise", f"arg0_size1 // {THREADS}", THREADS, 1, 0, pointers)
    variant = Variant(target, {}, (), (launch,), "0", ptx, None)
    return Kernel(Program("elementwise", "", signature, (variant,)))


def every_case():
    """Each elementwise op of `arith`, `math` and `gemm` on each type that it takes, by family."""
    floats, integers = ["f16", "bf16", "f32", "f64"], ["i1", "i8", "i16", "i32", "i64"]

    def uniform(names, types, arity, result="{0}"):
        return [
            Case(name, f"{each} " * arity, result.format(each))
            for name in names.split()
            for each in types
        ]

    def casts(names, sources, results, allowed=lambda source, result: True):
        return [
            Case(name, source, result)
            for name in names.split()
            for source in sources
            for result in results
            if allowed(_width(source), _width(result))
        ]

    def comparisons(name, types, count):
        return [
            Case(name, f"{each} {each}", "i1", f"predicate = {predicate} : i64")
            for each in types
            for predicate in range(count)
        ]

    convertible = [*floats, "i1", "i8", "i16", "i32", "ui8", "ui16", "ui32"]
    return {
        "float": uniform(
            "arith.negf math.absf math.ceil math.floor math.round math.roundeven math.trunc",
            floats,
            1,
        )
        + uniform(
            "arith.addf arith.subf arith.mulf arith.maximumf arith.minimumf arith.maxnumf "
            "arith.minnumf math.copysign",
            floats,
            2,
        )
        + uniform("math.clampf math.fma", floats, 3)
        + uniform("math.isnan math.isinf math.isfinite math.isnormal", floats, 1, "i1")
        + comparisons("arith.cmpf", floats, 16)
        + [Case("arith.select", f"i1 {each} {each}", each) for each in floats + integers],
        "common functions": uniform(
            "math.sqrt math.rsqrt math.exp math.exp2 math.log math.log2 math.tanh math.erf "
            "math.erfc",
            floats,
            1,
        )
        + uniform("arith.divf", floats, 2),
        "rare functions": uniform(
            "math.sin math.cos math.tan math.asin math.acos math.atan math.sinh math.cosh "
            "math.asinh math.acosh math.atanh math.cbrt math.expm1 math.log1p math.log10",
            floats,
            1,
        )
        + uniform("math.sincos", floats, 1, "{0} {0}")
        + uniform("math.atan2 math.powf arith.remf", floats, 2)
        + [Case("math.fpowi", f"{a} {b}") for a, b in zip([*floats, "f32"], integers, strict=True)],
        "integer": uniform("math.absi math.ctlz math.cttz math.ctpop", integers, 1)
        + uniform(
            "arith.addi arith.subi arith.muli arith.divsi arith.divui arith.remsi arith.remui "
            "arith.floordivsi arith.ceildivsi arith.ceildivui arith.andi arith.ori arith.xori "
            "arith.shli arith.shrsi arith.shrui arith.maxsi arith.maxui arith.minsi arith.minui "
            "math.ipowi",
            integers,
            2,
        )
        + uniform("arith.mulsi_extended arith.mului_extended", integers, 2, "{0} {0}")
        + uniform("arith.addui_extended", integers, 2, "{0} i1")
        + comparisons("arith.cmpi", integers, 10),
        "cast": casts("gemm.convert", convertible, convertible)
        + casts("arith.extf", floats, floats, operator.lt)
        + casts("arith.truncf", floats, floats, operator.gt)
        + casts("arith.extsi arith.extui", integers, integers, operator.lt)
        + casts("arith.trunci", integers, integers, operator.gt)
        + casts("arith.sitofp arith.uitofp", integers, floats)
        + casts("arith.fptosi arith.fptoui", floats, integers)
        + casts("arith.bitcast", floats + integers, floats + integers, operator.eq),
    }


def _width(name):
    return int(name.lstrip("bfiu"))
