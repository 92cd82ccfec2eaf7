"""Verifies the product: the chain of ops under each operand, the types, and the options."""

from __future__ import annotations

from typing import Any

from mlir import ir

from gemmc.dialect.analysis.axes import Use, body_of, operand_uses, product_use, products_of
from gemmc.dialect.analysis.extents import PACKED_AXIS, location_of, parameters_of
from gemmc.dialect.analysis.operand_chains import links_of, operand_chains, operand_dtype
from gemmc.dialect.ir.casts import is_exact
from gemmc.dialect.ir.diagnostics import LocatedError
from gemmc.dialect.ir.elements import dtype_of_value, element_of, is_packed
from gemmc.dialect.ops.problem import Matmul, Scale, Transpose
from gemmc.dialect.plan.workload import K
from gemmc.runtime.dtypes import DTYPES, FP8_TYPES, OPERAND, DType, mlir_names, types_for

WIDENINGS = ("arith.extf", "arith.extsi", "arith.extui", "gemm.convert")
BIT_OPS = ("xor_popc", "and_popc")
# The shortest step that an instruction on scaled types takes along K.
K_BLOCK_MULTIPLE = 16


def check_products(function: ir.OpView) -> None:
    products = products_of(function)
    links: list[Use] = []
    for product in products:
        operands = operand_uses(product_use(product))
        for side, operand in zip(("left", "right"), operands, strict=True):
            _check_chain(product, side, operand)
            links += links_of(operand)
    _check_confined(function, links)
    for product in products:
        _check_product(function, product)


def _check_product(function: ir.OpView, product: Matmul) -> None:
    _check_packed_axes(function, product)
    lhs, rhs = (DTYPES[chain.dtype] for chain in operand_chains(product))
    result = _result_type(product)
    _check_types(product, lhs, rhs, result)
    _check_op(product, lhs, rhs)
    _check_acc(product, lhs, rhs, result)
    _check_accuracy(product, lhs, rhs, result)


def _check_chain(product: Matmul, side: str, operand: Use) -> None:
    """From the product down: scales, then at most one widening, with transposes anywhere."""
    widened = False
    outer: Scale | None = None
    use = operand
    while not isinstance(use.value.owner, ir.Block):
        op: Any = use.value.owner
        if isinstance(op, Scale) and not widened:
            _check_scale(op, use, outer)
            outer = op
        elif op.operation.name in WIDENINGS and not widened:
            _check_widening(op)
            widened = True
        elif not isinstance(op, Transpose):
            raise product.error(
                f"takes its {side} operand from '{op.operation.name}'; an operand must be an "
                "argument, then at most one exact widening, then any 'gemm.scale', "
                "with transposes anywhere"
            )
        use = operand_uses(use)[0]


def _check_scale(op: Scale, scaled: Use, outer: Scale | None) -> None:
    block = op.block[scaled.axes[-2:].index(K)]
    if block > 0 and block % K_BLOCK_MULTIPLE:
        below = block - block % K_BLOCK_MULTIPLE
        near = " or ".join(str(size) for size in (below, below + K_BLOCK_MULTIPLE) if size)
        raise op.error(
            f"has a block of {block} along K, which no instruction can honour; it must be a "
            f"multiple of {K_BLOCK_MULTIPLE}, such as {near}, or -1 for the whole axis"
        )
    if outer is not None and outer.zeros is not None:
        raise outer.error("has zeros, but its source is scaled; only the innermost may have them")
    for role, value in (("scales", op.scales), ("zeros", op.zeros)):
        if value is None or not isinstance(value.type, ir.ShapedType):
            continue
        while isinstance(value.owner, Transpose):
            value = value.owner.source
        if not isinstance(value.owner, ir.Block):
            raise op.error(
                f"takes its {role} from '{value.owner.operation.name}'; "
                "they must be an argument, transposed or not, or a scalar"
            )


def _check_widening(op: ir.OpView) -> None:
    name, source, result = op.operation.name, op.operands[0], op.results[0]
    narrow = DTYPES[operand_dtype(source, unsigned=name == "arith.extui")]
    found = f"'{name}' takes an operand of the product from {element_of(source)}"
    if narrow.name == "b1":
        raise LocatedError(op.location, f"{found}; packed bits are multiplied as they are")
    if not is_exact(narrow, dtype_of_value(result)):
        exact = ", ".join(t.mlir for t in DTYPES.values() if is_exact(narrow, t)) or "no type"
        raise LocatedError(
            op.location,
            f"{found} to {element_of(result)}, which is not an exact widening; "
            f"it widens exactly to {exact}",
        )


def _check_confined(function: ir.OpView, links: list[Use]) -> None:
    """Scaled and packed values exist only inside the product, so nothing else may read them."""
    inside = {link.value for link in links}
    packed = {link.value for link in links if is_packed(links_of(link)[-1].value)}
    scaled = {
        link.value
        for link in links
        if any(isinstance(below.value.owner, Scale) for below in links_of(link))
    }
    for position, argument in enumerate(body_of(function).arguments):
        if is_packed(argument) and argument not in inside:
            raise LocatedError(
                location_of(argument, function),
                f"argument {position} is a tensor of {element_of(argument)}, which means packed "
                "bits, so it can only be an operand of the product; "
                "a mask or a small integer of one byte per element is i8",
            )
    confined = packed | scaled
    for op in body_of(function):
        if isinstance(op, Matmul) or not inside.isdisjoint(op.results):
            continue
        if isinstance(op, Scale):
            raise op.error(
                "is legal only on the way into the product; after it, broadcast and multiply"
            )
        for operand in op.operands:
            if operand in confined:
                kind = "scaled" if operand in scaled else "packed"
                raise LocatedError(
                    op.location,
                    f"'{op.operation.name}' reads a {kind} operand; only the product may",
                )


def _check_packed_axes(function: ir.OpView, product: Matmul) -> None:
    parameters = parameters_of(function)
    for chain in operand_chains(product):
        value, axes = chain.argument
        position = ir.BlockArgument(value).arg_number
        dim = parameters[position][1].get(PACKED_AXIS, len(axes) - 1)
        if DTYPES[chain.dtype].packed and dim != axes.index(K):
            raise LocatedError(
                location_of(value, function),
                f"argument {position} is packed along dimension {dim}, but K is its dimension "
                f"{axes.index(K)}; pack it along K and give it {PACKED_AXIS} = {axes.index(K)}, "
                "or store it transposed",
            )


def _result_type(product: Matmul) -> str:
    """It follows the types that the product is given, after any widening or scaling."""
    given = [dtype_of_value(value) for value in (product.lhs, product.rhs)]
    if any(dtype.name == "f64" for dtype in given):
        return "f64"
    if any(dtype.kind == "float" for dtype in given):
        return "f32"
    return "i64" if str(element_of(product.result)) == "i64" else "i32"


def _check_types(product: Matmul, lhs: DType, rhs: DType, result: str) -> None:
    names = {lhs.name, rhs.name}
    found = f"cannot multiply {lhs.mlir} x {rhs.mlir}"
    if not names.issubset(types_for(OPERAND)):
        legal = ", ".join(mlir_names(types_for(OPERAND)))
        raise product.error(f"{found}; the operand types are {legal}")
    if "b1" in names and lhs != rhs:
        raise product.error(f"{found}; i1 goes only with i1")
    if (lhs.packed or rhs.packed) and ("f32" in names or result == "f64"):
        raise product.error(
            f"{found}{' in f64' if result == 'f64' else ''}; "
            "a packed type goes with types of at most 16 bits, such as f16 or bf16"
        )
    if str(element_of(product.result)) != result:
        raise product.error(
            f"gives {result}, not {element_of(product.result)}; cast the result afterwards"
        )


def _check_op(product: Matmul, lhs: DType, rhs: DType) -> None:
    if lhs.name == "b1" and product.op not in BIT_OPS:
        given = "" if product.op is None else f', not "{product.op}"'
        raise product.error(f'of i1 x i1 needs op = "xor_popc" or "and_popc"{given}')
    if lhs.name != "b1" and product.op is not None:
        raise product.error(
            f'does not support op = "{product.op}" on {lhs.mlir} x {rhs.mlir}; '
            "only i1 x i1 takes an op, so leave it out"
        )


def _check_acc(product: Matmul, lhs: DType, rhs: DType, result: str) -> None:
    names = {lhs.name, rhs.name}
    legal = ["i32" if result == "i64" else result]
    if result == "f32" and "float" not in (lhs.kind, rhs.kind):
        legal.append("i32")
    beside_f16 = "f16" in names and min(lhs.bits, rhs.bits) <= 8
    if result == "f32" and (beside_f16 or names <= {"f16", *FP8_TYPES}):
        legal.append("f16")
    if product.acc is not None and product.acc not in legal:
        sums = " or ".join(f'"{name}"' for name in legal)
        advice = '; "f16" needs f16 or fp8 on both sides, or f16 beside a narrower type'
        raise product.error(
            f'does not support acc = "{product.acc}"; {lhs.mlir} x {rhs.mlir} sums in {sums}'
            + (advice if product.acc == "f16" else "")
        )


def _check_accuracy(product: Matmul, lhs: DType, rhs: DType, result: str) -> None:
    if product.precision not in (None, "tf32"):
        raise product.error(
            f'does not support precision = "{product.precision}"; it is "tf32", or left out'
        )
    if product.precision and (result == "f64" or "f32" not in (lhs.name, rhs.name)):
        raise product.error(
            f'does not support precision = "tf32" on {lhs.mlir} x {rhs.mlir}; '
            "it needs an f32 argument as an operand and no f64, so leave it out"
        )
    if product.exact and result != "i32":
        raise product.error(f"does not support exact on a result of {result}; only i32 can wrap")
    if product.fast_accum and product.acc != "f16" and not {lhs.name, rhs.name} <= {*FP8_TYPES}:
        raise product.error(
            f"does not support fast_accum on {lhs.mlir} x {rhs.mlir}; "
            'only fp8 x fp8 and acc = "f16" have sums to promote, so leave it out'
        )
