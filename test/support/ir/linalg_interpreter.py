"""Runs a function of linalg, tensor and arith ops on NumPy arrays, one loop nest at a time.

It shares nothing with the importer, so it shows whether that keeps a program's meaning. A call of a
problem-level function goes to the evaluator.
"""

import itertools

import numpy as np
from mlir import ir
from mlir.dialects import linalg

from gemmc.dialect.analysis.axes import product_of
from gemmc.dialect.evaluator import evaluate
from gemmc.dialect.evaluator.elementwise import RULES
from gemmc.dialect.ir.attributes import argument_attributes, read
from gemmc.dialect.ir.casts import narrow
from gemmc.dialect.ir.elements import dtype_of_value, element_of

DYNAMIC = -(2**63)


def interpret(module, name, arguments):
    function = ir.SymbolTable(module.operation)[name]
    with module.context, np.errstate(all="ignore"):
        if product_of(function):
            return _evaluate_as_called(function, arguments)
        return _run(function.regions[0].blocks[0], arguments, {}, module)


def _evaluate_as_called(function, arguments):
    """Folds and unfolds as `gemmc.caller` says."""
    folded, sizes = [], {}
    for array, attributes in zip(arguments, argument_attributes(function), strict=True):
        if view := attributes.get("gemmc.caller"):
            sizes |= dict(zip(view["shape"], array.shape, strict=True))
            shape = [np.prod([array.shape[d] for d in group], dtype=int) for group in view["axes"]]
            array = array.transpose(_order(view)).reshape(shape)
            array = array.view(np.int8) if view["dtype"] == "bool" else array
        folded.append(array)
    results = evaluate(function, folded)
    for index, attributes in enumerate(argument_attributes(function, "res_attrs")):
        if view := attributes.get("gemmc.caller"):
            shape = [eval(view["shape"][dim], {}, sizes) for dim in _order(view)]
            array = results[index].reshape(shape).transpose(np.argsort(_order(view)))
            results[index] = array.view(bool) if view["dtype"] == "bool" else array
    return results


def _order(view):
    used = [dim for group in view["axes"] for dim in group]
    return used + [dim for dim in range(len(view["shape"])) if dim not in used]


def _run(block, arguments, outer, module, loops=()):
    values = outer | dict(zip(block.arguments, arguments, strict=True))
    *ops, terminator = block
    for op in ops:
        results = _results(op, [values[x] for x in op.operands], values, module, loops)
        for value, result in zip(op.results, results, strict=True):
            values[value] = np.asarray(result)
            if isinstance(value.type, ir.RankedTensorType):
                pairs = zip(value.type.shape, values[value].shape, strict=True)
                assert all(declared in (DYNAMIC, size) for declared, size in pairs), str(op)
    return [values[x] for x in terminator.operands]


def _results(op, xs, values, module, loops):
    def mixed(name):
        dynamic = (int(values[x]) for x in getattr(op, name))
        return [next(dynamic) if n == DYNAMIC else n for n in read(op, f"static_{name}")]

    match op.operation.name:
        case "func.call":
            return interpret(module, op.attributes["callee"].value, xs)
        case "cf.assert":
            assert xs[0], read(op, "msg")
            return []
        case "scf.for":
            carried = xs[3:]
            for index in range(*xs[:3]):
                carried = _run(op.body, [np.int64(index), *carried], values, module)
            return carried
        case "linalg.index":
            return [loops[read(op, "dim")]]
        case "tensor.empty":
            dynamic = iter(xs)
            shape = [next(dynamic) if n == DYNAMIC else n for n in op.result.type.shape]
            return [np.full(shape, 77).astype(_dtype(op.result))]
        case "tensor.dim":
            return [np.int64(xs[0].shape[xs[1]])]
        case "tensor.cast":
            return xs
        case "tensor.from_elements":
            return [np.array(xs)]
        case "tensor.extract":
            return [xs[0][tuple(xs[1:])]]
        case "tensor.reshape":
            return [xs[0].reshape(xs[1])]
        case "tensor.expand_shape":
            return [xs[0].reshape(mixed("output_shape"))]
        case "tensor.collapse_shape":
            groups = read(op, "reassociation")
            return [xs[0].reshape([np.prod([xs[0].shape[d] for d in group]) for group in groups])]
        case "tensor.extract_slice":
            fields = zip(mixed("offsets"), mixed("sizes"), mixed("strides"), strict=True)
            part = xs[0][np.ix_(*(start + step * np.arange(n) for start, n, step in fields))]
            return [
                part if part.ndim == op.result.type.rank else part.reshape(op.result.type.shape)
            ]
        case "arith.index_cast":
            return [xs[0].astype(_dtype(op.result))]
        case "arith.constant" if isinstance(op.result.type, ir.IndexType):
            return [np.int64(read(op, "value"))]
        case name if name in RULES:
            result = np.asarray(RULES[name](op, *np.broadcast_arrays(*xs)))
            is_index = isinstance(op.result.type, ir.IndexType)
            return [
                result.astype(np.int64) if is_index else narrow(result, dtype_of_value(op.result))
            ]
    return _structured(op, xs, values, module)


def _structured(op, xs, values, module):
    maps = [attribute.value for attribute in linalg.get_indexing_maps(op)]
    extents = {}
    for each, x in zip(maps, xs, strict=True):
        for expression, size in zip(each.results, x.shape, strict=True):
            if isinstance(expression, ir.AffineDimExpr):
                assert extents.setdefault(expression.position, size) == size, str(op)
    count = len(op.results)
    kept = sorted(loop for loop in extents if maps[-1].results and _uses(maps[-1], loop))
    summed = sorted(extents.keys() - kept)
    grid = dict(zip(kept, np.indices([extents[loop] for loop in kept]), strict=True))
    xs = [*xs[:-count], *(x.copy() for x in xs[-count:])]
    for point in itertools.product(*(range(extents[loop]) for loop in summed)):
        loops = grid | dict(zip(summed, map(np.int64, point), strict=True))
        places = [tuple(_affine(e, loops) for e in each.results) for each in maps]
        elements = [np.asarray(x[place]) for x, place in zip(xs, places, strict=True)]
        yielded = _run(op.regions[0].blocks[0], elements, values, module, loops)
        for x, place, element in zip(xs[-count:], places[-count:], yielded, strict=True):
            x[place] = element
    return xs[-count:]


def _uses(affine_map, loop):
    return any(f"d{loop}" in str(each).split() for each in affine_map.results)


def _affine(expression, loops):
    match expression:
        case ir.AffineDimExpr():
            return loops[expression.position]
        case ir.AffineConstantExpr():
            return expression.value
        case ir.AffineMulExpr():
            return _affine(expression.lhs, loops) * _affine(expression.rhs, loops)
    assert isinstance(expression, ir.AffineAddExpr)
    return _affine(expression.lhs, loops) + _affine(expression.rhs, loops)


def _dtype(value):
    return np.int64 if isinstance(element_of(value), ir.IndexType) else dtype_of_value(value).numpy
