"""Operands that meet their own transposes, against NumPy."""

import numpy as np
import pytest
from support.traced import array, assert_like_numpy, widened

import gemmc

thorough = pytest.mark.thorough
OPERANDS = {
    "an argument": lambda c: c + c.T * 2,
    "a computed value": lambda c: (d := c * 2) - d.T,
    "the transpose first": lambda c: (c.T + c * 2 + c.T * 4).T,
    "twice": lambda c: (d := c - c.T) * 2 + d.T,
    "a product": lambda c: (p := c @ c) - p.T,
    "totals": lambda c: c * (v := c.max(-1, keepdims=True)) - v.T,
    "totals without their axis": lambda c: c - c.max(-1),
    "totals of both": lambda c: c - (c + c.T).max(-1, keepdims=True),
}


@pytest.mark.parametrize("name", OPERANDS)
@pytest.mark.parametrize("run", ["reference", pytest.param("kernel", marks=thorough)])
def test_an_operand_meets_its_transpose(name, run):
    def f(c, y):
        return OPERANDS[name](c).astype(np.float16) @ y

    assert_like_numpy(f, array(20, 20), array(20, 8), run=run)


@thorough
def test_a_sweep_may_not_replace_what_it_reads_transposed():
    f = gemmc.jit(lambda y, c: (y @ y, (c - c.T).astype("f16")))
    y, c = array(8, 8), array(20, 20)
    with pytest.raises(gemmc.Error, match="overlaps c"):
        f(y, c, out=(np.empty((8, 8), np.float32), c))


SKEW = """
!m = tensor<?x?xf16>
func.func @f(%c: !m, %y: !m) -> tensor<?x?xf32> {
  %d = math.absf %c : !m
  %t = "gemm.transpose"(%d) : (!m) -> !m
  %s = arith.subf %d, %t : !m
  %r = "gemm.matmul"(%s, %y) : (!m, !m) -> tensor<?x?xf32>
  return %r : tensor<?x?xf32>
}
"""


def test_the_dialect_takes_one_too():
    kernel, c, y = gemmc.compile(SKEW, target="sm_80"), array(20, 20), array(20, 8)
    d = abs(widened(c))
    np.testing.assert_array_equal(kernel(c, y), (d - d.T) @ widened(y))
    with pytest.raises(gemmc.Error, match="16"):
        kernel(c[:16], y)


def test_an_op_may_give_one_result_to_the_tile_and_another_to_its_transpose():
    text = SKEW.replace("%d = math.absf", "%d, %e = math.sincos").replace("subf %d", "subf %e")
    kernel, c, y = gemmc.compile(text, target="sm_80"), array(20, 20), array(20, 8)
    wanted = (np.cos(widened(c)) - np.sin(widened(c)).T) @ widened(y)
    np.testing.assert_allclose(kernel(c, y), wanted, atol=0.05)
