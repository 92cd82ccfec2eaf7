"""Writes linalg functions as torch-mlir does, an op a line, and random arrays to call them with."""

import itertools
import math
import re
from typing import NamedTuple

import numpy as np

from gemmc.runtime.dtypes import ARRAY_TYPES

NUMPY = {dtype.mlir: dtype for dtype in ARRAY_TYPES.values()}


class Tensor(NamedTuple):
    """`shape` has the sizes that a test runs with. Those of the dimensions `hidden` are `?`."""

    name: str
    shape: tuple
    element: str
    hidden: tuple = ()

    @property
    def type(self):
        sizes = ("?" if dim in self.hidden else size for dim, size in enumerate(self.shape))
        return f"tensor<{''.join(f'{size}x' for size in sizes)}{self.element}>"


class Function:
    def __init__(self, name="main"):
        self.name = name
        self.arguments = []
        self.lines = []
        self._numbers = itertools.count()

    def argument(self, shape, element="f32", hidden=()):
        self.arguments.append(Tensor(f"%arg{len(self.arguments)}", tuple(shape), element, hidden))
        return self.arguments[-1]

    def emit(self, text):
        self.lines.append(f"%v{(number := next(self._numbers))} = {text}")
        return f"%v{number}"

    def text(self, *results):
        arguments = ", ".join(f"{x.name}: {x.type}" for x in self.arguments)
        names, types = (
            ", ".join(part) for part in zip(*((x.name, x.type) for x in results), strict=True)
        )
        body = "".join(f"  {line}\n" for line in [*self.lines, f"return {names} : {types}"])
        return f"func.func @{self.name}({arguments}) -> ({types}) {{\n{body}}}\n"

    def arrays(self, seed=0):
        """Small multiples of 1/4, so that sums are exact in any order."""
        random = np.random.default_rng(seed)

        def draw(x):
            low, high, unit = {"i1": (0, 2, 1), "i8": (-128, 128, 1)}.get(x.element, (-4, 5, 4))
            unit = unit if "f" in x.element else 1
            return np.asarray(random.integers(low, high, x.shape) / unit).astype(
                NUMPY[x.element].numpy
            )

        return [draw(x) for x in self.arguments]

    def dim(self, x, dim):
        return self.emit(
            f"tensor.dim {x.name}, {self.emit(f'arith.constant {dim} : index')} : {x.type}"
        )

    def einsum(self, spec, xs, body, element="f32", fill=None, outs=None):
        """A `linalg.generic` with a letter for each loop; `0` is that constant.

        In `body`, `a`, `b`, `c` and `out` are its arguments, and `;` ends an op. The last op's
        result is yielded, and an earlier one's is `t0`, `t1` and so on.
        """
        subscripts = re.split(",|->", spec)
        loops = sorted(set("".join(subscripts)) - {"0"})
        places = {
            s: (x, dim) for x, own in zip(xs, subscripts, strict=False) for dim, s in enumerate(own)
        }
        if outs is None:
            sources = [None if letter == "0" else places[letter] for letter in subscripts[-1]]
            outs = self.empty(sources, element, fill)
        maps = ", ".join(
            f"affine_map<({', '.join(loops)}) -> ({', '.join(own)})>" for own in subscripts
        )
        kinds = ", ".join(
            '"parallel"' if loop in subscripts[-1] else '"reduction"' for loop in loops
        )
        names = [*"abc"[: len(xs)], "out"]
        block = ", ".join(
            f"%{name}: {x.element}" for name, x in zip(names, [*xs, outs], strict=True)
        )
        ops = [re.sub(r"(?<![\w.])([abc]|out|t\d)\b", r"%\1", op) for op in body.split("; ") if op]
        code = "".join(f"%t{number} = {op}  " for number, op in enumerate(ops))
        last = f"%t{len(ops) - 1}" if ops else "%a"
        return outs._replace(
            name=self.emit(
                f"linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]}} "
                f"{_operands(xs, outs)} {{ ^bb0({block}): {code}"
                f"linalg.yield {last} : {outs.element} }} -> {outs.type}"
            )
        )

    def map(self, body, *xs, element=None):
        """Elementwise, with NumPy's broadcasting."""
        shape = np.broadcast_shapes(*(x.shape for x in xs))
        loops = "pqrstuvw"[: len(shape)]

        def subscript(x):
            pairs = zip(x.shape[::-1], shape[::-1], loops[::-1], strict=False)
            return "".join(loop if size == full else "0" for size, full, loop in pairs)[::-1]

        spec = f"{','.join(map(subscript, xs))}->{loops}"
        return self.einsum(spec, xs, body, element or xs[0].element)

    def cast(self, op, x, element):
        return self.map(f"arith.{op} a : {x.element} to {element}", x, element=element)

    def product(self, spec, a, b, outs=None):
        body = "arith.mulf a, b : f32; arith.addf out, t0 : f32"
        return self.einsum(spec, [a, b], body, fill=0.0, outs=outs)

    def named(self, op, xs, shape, element="f32", fill=0):
        outs = self.empty(shape, element, fill)
        return outs._replace(name=self.emit(f"linalg.{op} {_operands(xs, outs)} -> {outs.type}"))

    def reduce(self, spec, x, op="addf"):
        fill = {"addf": 0.0, "maximumf": "0xFF800000", "minimumf": 1.0, "addi": 0, "maxsi": 3}[op]
        return self.einsum(spec, [x], f"arith.{op} a, out : {x.element}", x.element, fill)

    def transpose(self, x, order):
        outs = self.empty([(x, dim) for dim in order], x.element)
        text = f"linalg.transpose {_operands([x], outs)} permutation = {list(order)}"
        return outs._replace(name=self.emit(text))

    def collapse(self, x, groups):
        shape = tuple(math.prod(x.shape[dim] for dim in group) for group in groups)
        hidden = tuple(dim for dim, group in enumerate(groups) if set(group) & set(x.hidden))
        y = Tensor("", shape, x.element, hidden)
        return y._replace(
            name=self.emit(f"tensor.collapse_shape {x.name} {groups} : {x.type} into {y.type}")
        )

    def expand(self, x, dim, parts):
        """Only the first part of a dynamic dimension is dynamic."""
        shape, extra = (*x.shape[:dim], *parts, *x.shape[dim + 1 :]), len(parts) - 1
        y = Tensor("", shape, x.element, tuple(d + extra * (d > dim) for d in x.hidden))
        sizes = list(map(str, shape))
        for old, new in zip(x.hidden, y.hidden, strict=True):
            divisor = self.emit(f"arith.constant {x.shape[old] // shape[new]} : index")
            sizes[new] = self.emit(f"arith.divsi {self.dim(x, old)}, {divisor} : index")
        groups = [[d + extra * (d > dim)] for d in range(len(x.shape))]
        groups[dim] = list(range(dim, dim + len(parts)))
        text = f"tensor.expand_shape {x.name} {groups} output_shape [{', '.join(sizes)}]"
        return y._replace(name=self.emit(f"{text} : {x.type} into {y.type}"))

    def slice(self, x, dim, offset, size, step=1):
        shape = (*x.shape[:dim], size, *x.shape[dim + 1 :])
        y = Tensor("", shape, x.element, tuple(d for d in x.hidden if d != dim))
        dims = range(len(shape))
        sizes = ", ".join(self.dim(x, d) if d in y.hidden else str(shape[d]) for d in dims)
        offsets, steps = (
            [offset * (d == dim) for d in dims],
            [step if d == dim else 1 for d in dims],
        )
        text = f"tensor.extract_slice {x.name}{offsets} [{sizes}] {steps} : {x.type} to {y.type}"
        return y._replace(name=self.emit(text))

    def empty(self, sources, element, fill=None):
        """A source is a size, None for 1, or a tensor and one of its dimensions."""
        shape, hidden, dynamic = [], [], []
        for place, source in enumerate(sources):
            x, dim = source if isinstance(source, tuple) else (None, source or 1)
            shape.append(x.shape[dim] if x else dim)
            if x and dim in x.hidden:
                hidden.append(place)
                dynamic.append(self.dim(x, dim))
        y = Tensor("", tuple(shape), element, tuple(hidden))
        name = self.emit(f"tensor.empty({', '.join(dynamic)}) : {y.type}")
        if fill is not None:
            number = float(fill) if "f" in element and not isinstance(fill, str) else fill
            value = self.emit(f"arith.constant {number} : {element}")
            name = self.emit(
                f"linalg.fill ins({value} : {element}) outs({name} : {y.type}) -> {y.type}"
            )
        return y._replace(name=name)


def _operands(xs, outs):
    """A scalar operand is a pair of its name and its type."""
    names, types = zip(*((x.name, x.type) if isinstance(x, Tensor) else x for x in xs), strict=True)
    return f"ins({', '.join(names)} : {', '.join(types)}) outs({outs.name} : {outs.type})"
