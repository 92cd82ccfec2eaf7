"""cuBLAS as a peer, through cuBLASLt's C interface. It is only ever timed beside our kernels."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from ctypes import byref, c_double, c_float, c_int8, c_int32, c_int64, c_uint64, c_void_p
from typing import Any

from gemmc.dialect.plan.workload import Sizes
from gemmc.runtime.errors import Error
from gemmc.tools.profile.cli.type_names import COLUMN, TF32, VOID, stored_as
from gemmc.tools.profile.cli.values import NoKernel
from gemmc.tools.profile.plan.defaults import FAST_ACCUM, ProductKind

# What NVIDIA recommends for Hopper.
WORKSPACE_BYTES = 32 * 2**20

# The values of cudaDataType, cublasComputeType_t and the attributes' enumerations.
_DATA = {"f32": 0, "f64": 1, "f16": 2, "i8": 3, "i32": 10, "bf16": 14, "e4m3": 28, "e5m2": 29}
_COMPUTE = {"f32": 68, "f64": 70, "i32": 72, TF32: 77}
_TRANSPOSE_A, _TRANSPOSE_B, _FAST_ACCUM = 3, 4, 25
_BATCH_COUNT, _BATCH_STRIDE = 5, 6
_MAX_WORKSPACE, _REDUCTIONS, _IN_COMPUTE_TYPE = 1, 3, 2
# A cublasLtMatmulHeuristicResult_t, which starts with the algorithm.
_Heuristic = c_uint64 * 12


@functools.cache
def _library() -> tuple[Any, c_void_p]:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    try:
        library = ctypes.CDLL(load_nvidia_dynamic_lib("cublasLt").abs_path)
    except (OSError, RuntimeError):
        raise NoKernel("it is not installed; `pip install nvidia-cublas` adds it") from None
    handle = c_void_p()
    if status := library.cublasLtCreate(byref(handle)):
        raise Error(f"cublasLtCreate failed with status {status}")
    return library, handle


class Matmul:
    """One product, planned. It needs a current context, and `close`."""

    def __init__(self, product: ProductKind, sizes: Sizes, alpha: float, beta: float) -> None:
        self._objects: list[tuple[str, c_void_p]] = []
        types, layouts = product.types, product.layouts
        addend = types.d if types.c == VOID or not beta else types.c
        if product.block or not {*map(stored_as, types[:2]), addend, types.d} <= _DATA.keys():
            raise NoKernel("it has no such types, or no such scales")
        if product.sparse:
            raise NoKernel("it has no sparse products")
        if beta and layouts[2] != layouts[3]:
            raise NoKernel("its C must lie as its D does")
        self._library, self._handle = _library()
        # It is column-major, so a row-major D is computed as its transpose: B' A'.
        self._swapped = layouts[3] != COLUMN
        rows, columns = (sizes.n, sizes.m) if self._swapped else (sizes.m, sizes.n)
        sides = (1, 0) if self._swapped else (0, 1)
        transposed = [layouts[side] != layouts[3] for side in sides]
        self._operation = self._describe(product, transposed, alpha, beta)
        shapes = (rows, sizes.k), (sizes.k, columns)
        self._layouts = [
            *(
                self._layout(stored_as(types[side]), shape[::-1] if flip else shape, sizes.batch)
                for side, shape, flip in zip(sides, shapes, transposed, strict=True)
            ),
            *(self._layout(dtype, (rows, columns), sizes.batch) for dtype in (addend, types.d)),
        ]
        self._algorithm = self._choose()

    def launch(self, addresses: Sequence[int], workspace: int, stream: int) -> None:
        """Those of A, B, C and D."""
        a, b, c, d = map(c_void_p, addresses)
        operands = (b, a) if self._swapped else (a, b)
        (first, second), (alpha, beta), layouts = operands, self._factors, self._layouts
        self._call(
            *("Matmul", self._handle, self._operation, byref(alpha)),
            *(first, layouts[0], second, layouts[1], byref(beta), c, layouts[2], d, layouts[3]),
            *(self._algorithm, c_void_p(workspace), c_uint64(WORKSPACE_BYTES), c_void_p(stream)),
        )

    def close(self) -> None:
        for kind, handle in self._objects:
            self._call(f"{kind}Destroy", handle)

    def _describe(
        self, product: ProductKind, transposed: Sequence[bool], alpha: float, beta: float
    ) -> c_void_p:
        types = product.types
        if types.accum == "f16":
            raise NoKernel("its f16 sums are never promoted, so they are less exact than ours")
        is_whole = types.accum == types.d == "i32"
        if is_whole and (alpha % 1 or beta % 1):
            raise NoKernel("it scales an integer product by whole numbers only")
        factor = "i32" if is_whole else "f64" if types.accum == "f64" else "f32"
        scalar: Any = {"i32": c_int32, "f32": c_float, "f64": c_double}[factor]
        self._factors = [scalar(int(x) if is_whole else x) for x in (alpha, beta)]
        compute = _COMPUTE[TF32 if TF32 in types[:2] else types.accum]
        operation = self._create("MatmulDesc", compute, _DATA[factor])
        for attribute, flip in zip((_TRANSPOSE_A, _TRANSPOSE_B), transposed, strict=True):
            self._set("MatmulDesc", operation, attribute, c_int32(flip))
        if product.math == FAST_ACCUM:
            self._set("MatmulDesc", operation, _FAST_ACCUM, c_int8(1))
        return operation

    def _layout(self, dtype: str, shape: tuple[int, ...], batch: int) -> c_void_p:
        rows, columns = shape
        layout = self._create(
            "MatrixLayout", _DATA[dtype], c_uint64(rows), c_uint64(columns), c_int64(rows)
        )
        if batch > 1:
            self._set("MatrixLayout", layout, _BATCH_COUNT, c_int32(batch))
            self._set("MatrixLayout", layout, _BATCH_STRIDE, c_int64(rows * columns))
        return layout

    def _choose(self) -> Any:
        preference = self._create("MatmulPreference")
        self._set("MatmulPreference", preference, _MAX_WORKSPACE, c_uint64(WORKSPACE_BYTES))
        # Like ours, its split sums may not meet in the result's narrower type.
        self._set("MatmulPreference", preference, _REDUCTIONS, c_int32(_IN_COMPUTE_TYPE))
        heuristic, count = _Heuristic(), c_int32()
        status = self._library.cublasLtMatmulAlgoGetHeuristic(
            self._handle, self._operation, *self._layouts, preference, 1, heuristic, byref(count)
        )
        if status or not count.value:
            self.close()
            raise NoKernel("it has no kernel for these types, layouts and sizes")
        return heuristic

    def _create(self, kind: str, *arguments: object) -> c_void_p:
        handle = c_void_p()
        self._call(f"{kind}Create", byref(handle), *arguments)
        self._objects.append((kind, handle))
        return handle

    def _set(self, kind: str, handle: c_void_p, attribute: int, value: Any) -> None:
        size = c_uint64(ctypes.sizeof(value))
        self._call(f"{kind}SetAttribute", handle, attribute, byref(value), size)

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, f"cublasLt{function}")(*arguments):
            raise Error(f"cublasLt{function} failed with status {status}")
