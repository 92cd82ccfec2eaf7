"""Problem-level ops: the product and the epilogue's ops beyond `arith` and `math`."""

from __future__ import annotations

from gemmc.dialect.definition import Attribute, Op, Operand, Result


class Matmul(Op, name="gemm.matmul"):
    lhs = Operand()
    rhs = Operand()
    result = Result()


class Transpose(Op, name="gemm.transpose"):
    source = Operand()
    result = Result()


class Broadcast(Op, name="gemm.broadcast"):
    source = Operand()
    like = Operand()
    dims = Attribute(tuple)
    result = Result()


class Iota(Op, name="gemm.iota"):
    like = Operand()
    axis = Attribute(int)
    result = Result()


class Convert(Op, name="gemm.convert"):
    source = Operand()
    result = Result()
