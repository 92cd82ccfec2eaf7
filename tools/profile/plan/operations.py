"""cutlass_profiler's operations, written as jitted functions."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any

from gemmc.dialect.plan.workload import Sizes
from gemmc.dialect.rules.axes import brick_counts, count_blocks, metadata_counts
from gemmc.frontend.jit.blas import linear_combination
from gemmc.frontend.jit.function import jit
from gemmc.frontend.specialize.problem import with_exact_sums
from gemmc.frontend.specialize.sequence import kernels_of
from gemmc.frontend.tracing.matmul_functions import decoded, matmul, scale, unpack
from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.weights import SPARSE_KEPT, SPARSE_RUN, SPARSE_TYPES, Encoding
from gemmc.tools.profile.cli.sweep_flags import GROUPED, SPARSE, Point
from gemmc.tools.profile.cli.type_names import (
    COLUMN,
    TF32,
    VOID,
    bits,
    in_name,
    is_float,
    stored_as,
)
from gemmc.tools.profile.cli.values import NoKernel
from gemmc.tools.profile.plan.defaults import (
    AND,
    FAST_ACCUM,
    XOR,
    ProductKind,
    products_for,
    wish_of,
)
from gemmc.tools.profile.plan.problems import (
    DEFAULT_SIZES,
    EXAMPLE_SIZES,
    Source,
    Subject,
    example,
    fitted,
    traced_mlir,
)

DEFAULT_GROUPS = 8


def subjects_for(operation: str, point: Point) -> Iterator[Subject | NoKernel]:
    """One for each product that the point's filters sweep."""
    shapes = _groups(point) if operation == GROUPED else (_sizes(point),)
    for product in products_for(wish_of(point)):
        try:
            product = _sparse(product, shapes[0]) if operation == SPARSE else product
            source = _source(operation, product, point, shapes)
            yield Subject(operation, source, product, *fitted(source, shapes), shapes, False)
        except NoKernel as refusal:
            yield refusal


def _sparse(product: ProductKind, sizes: Sizes) -> ProductKind:
    if product.types.a not in SPARSE_TYPES or bits(product.types.b) not in (8, 16):
        raise NoKernel(f"spgemm takes operands of {', '.join(map(in_name, SPARSE_TYPES))}")
    if product.layouts[0] == COLUMN or sizes.k % SPARSE_RUN:
        raise NoKernel("a sparse A is row-major, and its K is a multiple of 4")
    return replace(product, sparse=True)


def _scales_shape(product: ProductKind, side: int, shape: tuple[int, int]) -> tuple[int, ...]:
    block = product.block[side], product.block[2]
    if product.is_block_scaled:
        return brick_counts(shape, block)
    return tuple(map(count_blocks, shape, block))


def _sizes(point: Point) -> Sizes:
    given = {axis: point[axis] for axis in "mnk" if axis in point}
    return replace(DEFAULT_SIZES, **given, batch=point.get("batch_count", 1))


def _groups(point: Point) -> tuple[Sizes, ...]:
    listed = [point[name] for name in ("problem-sizes", "problem-sizes-file") if name in point]
    is_uniform = not point.keys().isdisjoint((*"mnk", "num_groups"))
    if len(listed) + is_uniform > 1:
        raise NoKernel(
            "give the groups in one way: --problem-sizes, --problem-sizes-file, or --num_groups "
            "with --m, --n and --k"
        )
    if listed:
        return tuple(listed[0].shapes)
    if is_uniform:
        return (_sizes(point),) * int(point.get("num_groups", DEFAULT_GROUPS))
    return tuple(Sizes(16 * i, 32 * i, 64 * i) for i in range(1, DEFAULT_GROUPS + 1))


def _source(
    operation: str, product: ProductKind, point: Point, shapes: tuple[Sizes, ...]
) -> Source:
    """Without alpha or beta it is a plain product, and shares its tuned config with one."""
    types, numbers = product.types, {}
    if point.get("beta"):
        if types.c == VOID:
            raise NoKernel(f"beta is {point['beta']:g}, but a kernel whose C is void adds nothing")
        numbers["beta"] = point["beta"]
    if "alpha" in point or numbers:
        numbers["alpha"] = point.get("alpha", 1.0)
    is_exact = types.accum == "i32" and not is_float(types.d)
    numbers = {
        name: int(value) if is_exact and value.is_integer() and abs(value) < 2**31 else value
        for name, value in numbers.items()
    }
    per_byte = max(DTYPES[stored_as(dtype)].per_byte for dtype in types[:2])
    depths = {sizes.k for sizes in shapes}
    count = next((k for k in depths if k % per_byte), None)
    if count and len(depths) > 1:
        raise NoKernel(f"in a group of packed operands, each K must be a multiple of {per_byte}")
    kinds = tuple((name, isinstance(value, int)) for name, value in numbers.items())
    deepest = max(depths) if types.accum == "i32" else 0
    mlir = _mlir(product, shapes[0].batch > 1, kinds, count, deepest)
    name = {GROUPED: "gemm_grouped", SPARSE: SPARSE}.get(operation, "gemm")
    return Source(name, mlir, numbers=numbers)


@lru_cache(maxsize=256)
def _mlir(
    product: ProductKind,
    is_batched: bool,
    numbers: tuple[tuple[str, bool], ...],
    count: int | None,
    deepest: int,
) -> str:
    """`numbers` says which factors are integers. `count` fixes a K that ends inside a byte.

    `deepest` is the longest K that an integer sum must hold.
    """
    types, block = product.types, product.block
    m, n, k = EXAMPLE_SIZES.m, EXAMPLE_SIZES.n, count or EXAMPLE_SIZES.k
    batch = (EXAMPLE_SIZES.batch,) * is_batched

    def array(tensor: str, rows: int, columns: int) -> Any:
        dtype, layout = product.tensors[tensor]
        return example(stored_as(str(dtype)), (*batch, rows, columns), layout == COLUMN)

    def operand(side: int, x: Any, scales: Any) -> Any:
        """As [M or N, K]."""
        if DTYPES[stored_as(types[side])].packed:
            x = unpack(x, types[side], count=count)
        if not block:
            return x
        return scale(x, scales, block=(block[side], block[2]), swizzled=product.is_block_scaled)

    def gemm(
        a: Any, b: Any, a_scales: Any, b_scales: Any, e: Any, c: Any, alpha: Any, beta: Any
    ) -> Any:
        if product.sparse:
            encoding = Encoding(types.a, (1, None), 0, sparse=True, has_scales=False)
            a = decoded(encoding, iter([a, e]))
        d = matmul(
            operand(0, a, a_scales),
            operand(1, b.mT, b_scales).mT,
            acc="f16" if types.accum == "f16" else None,
            op=f"{product.math}_popc" if product.math in (AND, XOR) else None,
            precision=TF32 if TF32 in types[:2] else None,
            fast_accum=product.math == FAST_ACCUM,
        )
        return (
            d.astype(types.d) if alpha is None else linear_combination(d, c, alpha, beta, types.d)
        )

    depths = [-(-k // DTYPES[stored_as(dtype)].per_byte) for dtype in types[:2]]
    scales = [
        example(product.scales, batch + _scales_shape(product, side, (rows, k))) if block else None
        for side, rows in enumerate((m, n))
    ]
    factors = {"alpha": None, "beta": None} | {
        name: 1 if is_int else 1.0 for name, is_int in numbers
    }
    kept = depths[0] // SPARSE_KEPT if product.sparse else depths[0]
    metadata = example("i32", metadata_counts((*batch, m, k))) if product.sparse else None
    arrays = array("A", m, kept), array("B", depths[1], n), *scales, metadata
    c = array("C", m, n) if factors["beta"] else None
    form = jit(gemm).specialize(*arrays, c, **factors, out=array("D", m, n))
    (traced,) = kernels_of(form)
    return traced_mlir(replace(traced, problem=with_exact_sums(traced.problem, deepest)))
