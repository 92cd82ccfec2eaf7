"""`erf` and `erfc` on float64 arrays, which NumPy lacks.

Each is a short Taylor series around the nearest of evenly spaced nodes, where Python's `math`
gives the value. The relative error is below 1e-14.
"""

from __future__ import annotations

import math
from functools import cache

import numpy as np

from gemmc.dialect.ir.casts import Array

_NODES_PER_UNIT = 256
_LAST_NODE = 28  # From here on erfc is 0 in float64.
_TERMS = 9


def erf(x: Array) -> Array:
    node, rise = _expand(x)
    return np.where(np.isnan(x), x, np.copysign(_tables()[0][node] + rise, x))


def erfc(x: Array) -> Array:
    node, rise = _expand(x)
    tail = _tables()[1][node] - rise
    return np.where(np.isnan(x), x, np.where(x < 0, 2 - tail, tail))


def _expand(x: Array) -> tuple[Array, Array]:
    """The node nearest to |x|, and how much erf rises from there to |x|."""
    magnitude = np.fmin(np.abs(x), _LAST_NODE)
    node = np.rint(magnitude * _NODES_PER_UNIT).astype(np.intp)
    step = magnitude - node / _NODES_PER_UNIT
    rise = np.zeros_like(step)
    for coefficients in _tables()[2][::-1]:
        rise += coefficients[node]
        rise *= step
    return node, rise


@cache
def _tables() -> tuple[Array, Array, Array]:
    """At each node: erf, erfc, and erf's Taylor coefficients from the first power up."""
    nodes = np.arange(_LAST_NODE * _NODES_PER_UNIT + 1) / _NODES_PER_UNIT
    # The derivatives of a Gaussian follow the recurrence of the Hermite polynomials.
    previous, derivative = np.zeros_like(nodes), 2 / math.sqrt(math.pi) * np.exp(-(nodes**2))
    coefficients = []
    for order in range(_TERMS):
        coefficients.append(derivative / math.factorial(order + 1))
        previous, derivative = derivative, -2 * (nodes * derivative + order * previous)
    return (
        np.array([math.erf(node) for node in nodes]),
        np.array([math.erfc(node) for node in nodes]),
        np.array(coefficients),
    )
