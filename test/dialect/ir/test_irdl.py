"""What the IRDL refuses by itself, as it does for a host that has none of the Python verifiers."""

import re

import pytest
from mlir import ir
from mlir.dialects import irdl

from gemmc.dialect.context import IRDL_FILE
from gemmc.dialect.ir.diagnostics import MLIRError

ARGUMENTS = "%bit: i1, %i: i32, %wide: i64, %t: tensor<8x8xf32>, %m: memref<8x8xf32>"
TILE, MEMORY = "tensor<8x8xf32>", "memref<8x8xf32>"
REDUCE = f'%0 = "gemm.reduce"(%t) {{kind = "max", block = array<i64: 1, 1>}} : ({TILE}) -> {TILE}'
LOOP = """"gemm.for_each_tile"(%i, %i, %i) ({ ^bb0(%a: i32, %b: i32, %c: i32): gpu.yield })
    {tile = array<i64: 8, 8>} : (i32, i32, i32) -> ()"""


@pytest.fixture(scope="module")
def parse():
    context = ir.Context()
    context.enable_multithreading(False)
    irdl.load_dialects(ir.Module.parse(IRDL_FILE.read_text(), context))
    return lambda op: ir.Module.parse(f"func.func @f({ARGUMENTS}) {{ {op}\n return }}", context)


@pytest.mark.parametrize(
    ("valid", "old", "new", "message"),
    [
        (
            f'%0 = "gemm.matmul"(%t, %t) : ({TILE}, {TILE}) -> {TILE}',
            f"(%t, %t) : ({TILE}, {TILE}) -> {TILE}",
            "(%bit, %bit) : (i1, i1) -> f64",
            "expected base type 'builtin.tensor' but got 'builtin.integer'",
        ),
        ('"gemm.used_rows"(%i) : (i32) -> ()', "%i) : (i32", "%wide) : (i64", "expected 'i32'"),
        (
            f'%0 = "gemm.extent"(%m) {{dim = 0}} : ({MEMORY}) -> i32',
            f"(%m) {{dim = 0}} : ({MEMORY})",
            f"(%t) {{dim = 0}} : ({TILE})",
            "expected base type 'builtin.memref'",
        ),
        (
            f'%0 = "gemm.accumulate"(%m, %bit) {{kind = "sum"}} : ({MEMORY}, i1) -> {MEMORY}',
            f"-> {MEMORY}",
            "-> memref<4x8xf32>",
            f"expected '{MEMORY}' but got 'memref<4x8xf32>'",
        ),
        (REDUCE, 'kind = "max", ', "", 'attribute "kind" is expected'),
        (REDUCE, '"max"', '"product"', "'\"product\"' does not satisfy"),
        (REDUCE, "array<i64: 1, 1>", "[1, 1]", "expected base attribute 'builtin.dense_array'"),
        (LOOP, "%c: i32", "%c: index", "expected 'i32' but got 'index'"),
    ],
    ids=["tensors", "index", "memref", "same type", "absent", "choice", "kind", "block argument"],
)
def test_the_irdl_alone_refuses_an_ill_typed_op(parse, valid, old, new, message):
    parse(valid)
    with pytest.raises(MLIRError, match=re.escape(message)):
        parse(valid.replace(old, new))
