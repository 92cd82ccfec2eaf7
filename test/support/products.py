"""Describes a product of any types under any scalings, fills it and checks it against NumPy.

Both operands are `[rows, K]`, and the product is `a @ b.mT`. Elements are whole or half numbers
and scales are powers of two, so results are exact until a sum outgrows f32.
"""

import itertools
import math
import os
from dataclasses import dataclass, field, replace
from zlib import crc32

import numpy as np
import pytest
from support.arrays.quantized import E2M1, dequantized, integers, pack, swizzled
from support.guarded import (
    COLUMN_MAJOR,
    ROW_MAJOR,
    Blank,
    Guarded,
    Layout,
    assert_nowhere,
    by_device,
    converted,
    small_integers,
    to_numpy,
)

import gemmc
from gemmc.runtime.dtypes import DTYPES

NUMBER = "number"
RANGES = {"b1": (0, 2), "i4": (-8, 8), "u4": (0, 16), "i8": (-128, 128), "u8": (0, 256)}
TUNED_FOR = {"b": 3, "m": 4096, "n": 4096, "k": 4096}
# Changes to an operand, for `Product.but`.
STRIDED, BATCHED = {"layout": COLUMN_MAJOR}, {"batched": True}


@dataclass(frozen=True)
class Scaling:
    """A block is `rows` by `depth` of K; None is the whole axis. A type may be `NUMBER`."""

    rows: int | None
    depth: int | None
    dtype: str = "f32"
    zero: str | None = None
    layout: Layout = ROW_MAJOR
    swizzled: bool = False

    def __str__(self):
        zero = f"_z{self.zero}" if self.zero else "_swizzled" * self.swizzled
        return f"{self.rows or 'all'}x{self.depth or 'all'}{self.dtype}{zero}{_tag(self.layout)}"

    def stored(self, scales):
        if not self.swizzled:
            return scales
        return swizzled(converted(scales, self.dtype))

    def stored_shape(self, shape):
        *batch, rows, count = shape = self.shape(shape)
        return (*batch, -(-rows // 128), -(-count // 4) * 512) if self.swizzled else shape

    def shape(self, shape):
        *batch, rows, k = shape
        blocks = zip((rows, k), (self.rows, self.depth), strict=True)
        return (*batch, *(-(-extent // size) if size else 1 for extent, size in blocks))


def _tag(layout):
    return "_T" * (layout.order == "column") + f"_align{layout.align}" * (layout.align != 16)


@dataclass(frozen=True)
class OperandCase:
    """`scalings` start with the innermost."""

    dtype: str
    scalings: tuple[Scaling, ...] = ()
    layout: Layout = ROW_MAJOR
    batched: bool = False

    def __str__(self):
        name = "batched_" * self.batched + self.dtype + _tag(self.layout)
        return "*".join([name, *map(str, self.scalings)])

    def traced(self, arguments, count):
        x = next(arguments)
        if DTYPES[self.dtype].packed:
            x = gemmc.unpack(x, self.dtype, count=count)
        for scaling in self.scalings:
            scales, zero = next(arguments), next(arguments) if scaling.zero else None
            x = gemmc.scale(x, scales, (scaling.rows, scaling.depth), zero, scaling.swizzled)
        return x

    def blank(self, shape):
        per_byte, arrays = DTYPES[self.dtype].per_byte, Blank()
        yield arrays.output((*shape[:-1], -(-shape[-1] // per_byte)), self._stored, self.layout)
        for s in self.scalings:
            for dtype, number in [(s.dtype, 1.0), (s.zero, 1)][: 1 + bool(s.zero)]:
                stored = s.stored_shape(shape)
                yield number if dtype == NUMBER else arrays.output(stored, dtype, s.layout)

    def filled(self, arrays, shape, seed, small):
        """Its arguments, and the matrix that they stand for."""
        if self.dtype == "e2m1":
            codes = integers(0, 16, *shape, seed=seed)
            value = E2M1[codes]
        else:
            codes = value = self._elements(shape, seed, small)
        if DTYPES[self.dtype].packed:
            codes = pack(codes, DTYPES[self.dtype].bits)
        arguments = [arrays.input(codes, self._stored, self.layout)]
        for index, s in enumerate(self.scalings):
            blocks, salt = s.shape(shape), 2 * index + seed + 2
            scales = 0.5 if s.dtype == NUMBER else 2.0 ** integers(-1, 2, *blocks, seed=salt)
            zero = {None: 0, NUMBER: 2}.get(s.zero)
            if zero is None:
                zero = converted(self._elements(blocks, salt + 100, small), s.zero)
            for values, dtype in [(s.stored(scales), s.dtype), (zero, s.zero)][: 1 + bool(s.zero)]:
                is_number = dtype == NUMBER
                arguments.append(values if is_number else arrays.input(values, dtype, s.layout))
            value = dequantized(value, scales, (s.rows, s.depth), zero)
        return arguments, value.astype(np.float64)

    def _elements(self, shape, seed, small):
        if self.dtype not in RANGES:
            return small_integers(*shape, seed=seed)
        low, high = RANGES[self.dtype]
        if small:
            low, high = max(low, -2), min(high, 3)
        return integers(low, high, *shape, seed=seed)

    @property
    def _stored(self):
        return "u8" if DTYPES[self.dtype].packed else self.dtype


@dataclass(frozen=True)
class Product:
    """`count` fixes K. With a `result` type, the epilogue adds a bias and converts to it."""

    a: OperandCase
    b: OperandCase
    options: dict = field(default_factory=dict)
    count: int | None = None
    result: str | None = None
    out_layout: Layout = ROW_MAJOR

    def __str__(self):
        options = [str(v) if v is not True else name for name, v in self.options.items()]
        count = [f"count{self.count}"] * (self.count is not None)
        result = [f"to_{self.result}{_tag(self.out_layout)}"] * bool(self.result)
        return "-".join([str(self.a), str(self.b), *options, *count, *result])

    def but(self, a=None, b=None, **changes):
        """`a` and `b` hold changes to the operands."""
        return replace(self, a=replace(self.a, **a or {}), b=replace(self.b, **b or {}), **changes)

    def mirrored(self):
        return replace(self, a=self.b, b=self.a)

    @property
    def dtype(self):
        types = {self.a.dtype, self.b.dtype}
        is_integer = types <= RANGES.keys() and not (self.a.scalings or self.b.scalings)
        return "f64" if "f64" in types else "i32" if is_integer else "f32"

    def traced(self, arguments):
        """Takes what it needs from an iterator."""
        a, b = (operand.traced(arguments, self.count) for operand in (self.a, self.b))
        return gemmc.matmul(a, b.mT, **self.options)

    def function(self):
        def product(*arguments):
            y = self.traced(rest := iter(arguments))
            return (y + next(rest)).astype(self.result) if self.result else y

        return product

    def depth(self, k):
        """The nearest K that the operands can have."""
        per_byte = max(DTYPES[operand.dtype].per_byte for operand in (self.a, self.b))
        return k - k % per_byte if self.count is None else self.count

    def shapes(self, sizes):
        """Those of a, b and the result."""
        batch, k = (sizes["b"],), self.depth(sizes["k"])
        return (
            (*batch * self.a.batched, sizes["m"], k),
            (*batch * self.b.batched, sizes["n"], k),
            (*batch * (self.a.batched or self.b.batched), sizes["m"], sizes["n"]),
        )

    def blank(self, sizes=TUNED_FOR):
        """Arguments and an output to compile for."""
        a_shape, b_shape, shape = self.shapes(sizes)
        bias = [Blank().output(shape[-1:], self.dtype)] * bool(self.result)
        out = Blank().output(shape, self.result or self.dtype, self.out_layout)
        return [*self.a.blank(a_shape), *self.b.blank(b_shape), *bias], out

    def compile(self, target, config=None, max_sms=None):
        """For a large problem, whose tiles are those that matter."""
        arguments, out = self.blank()
        jitted = gemmc.jit(self.function(), target=target, config=config, max_sms=max_sms)
        return jitted.compile(*arguments, out=out)

    def filled(self, arrays, sizes):
        """The operands' arguments, their product, and how far from it a sum in f32 may be."""
        a_shape, b_shape, _ = self.shapes(sizes)
        small = self.options.get("acc") == "f16"
        lhs, a = self.a.filled(arrays, a_shape, 0, small)
        rhs, b = self.b.filled(arrays, b_shape, 1, small)
        b = b.swapaxes(-1, -2)
        wanted = (1 - a) @ b + a @ (1 - b) if self.options.get("op") == "xor_popc" else a @ b
        if self.dtype != "f32":
            return [*lhs, *rhs], wanted, 0
        magnitude = np.abs(a) @ np.abs(b)
        halvings = sum(len(x.scalings) + (x.dtype == "e2m1") for x in (self.a, self.b))
        return (
            [*lhs, *rhs],
            wanted,
            np.where(magnitude < 2 ** (23 - halvings), 0, magnitude / 2**20),
        )

    def check(self, run, sizes):
        with Guarded() as arrays:
            arguments, wanted, slack = self.filled(arrays, sizes)
            dtype = self.result or self.dtype
            if self.result:
                bias = small_integers(sizes["n"]) * 4
                arguments.append(arrays.input(bias, self.dtype))
                wanted = wanted + bias
            out = arrays.output(wanted.shape, dtype, self.out_layout)
            run(*arguments, out=out)
            assert_near(out, wanted, slack, dtype)

    def check_on(self, target, config=None):
        """One kernel at several sizes."""
        kernel = self.compile(target, config)
        for sizes in self.sizes_for(kernel):
            self.check(kernel, sizes)
        return kernel

    def sizes_for(self, kernel):
        """They end just past a tile, a k-tile and a block of scales; then K is 0."""
        *tile, depth = kernel.config["tile"]
        rows, columns = tile[::-1] if kernel.config["swap_ab"] else tile
        blocks = [s.depth or 0 for operand in (self.a, self.b) for s in operand.scalings]
        k = max([depth, *blocks]) + math.gcd(depth, 64) // 2 + 11
        # The simulator takes a second tile across only to reach a second block of scales.
        n = 139 if any(s.rows not in (1, None) for s in self.b.scalings) else min(columns - 3, 75)
        runs = by_device(
            [(2, rows + 5, n, k), (1, 3, 5, 0)],
            [
                (3, 3 * rows + 5, 3 * columns + 3, 4 * k),
                (2, 256, 512, 512),
                (1, 1, 1, 9),
                (2, 3, 5, 0),
            ],
        )
        return [dict(zip("bmnk", run, strict=True)) for run in runs]


def assert_near(out, wanted, slack, dtype):
    """`out` is what something within `slack` of `wanted` converts to."""
    found = to_numpy(out).astype(np.float64)
    low, high = (converted(wanted + s, dtype).astype(np.float64) for s in (-slack, slack))
    assert_nowhere(~((low <= found) & (found <= high)), found, wanted)


def product(a, b, on_a=(), on_b=(), *, count=None, result=None, **options):
    """`on_a` and `on_b` are a `Scaling` or several."""
    on_a, on_b = ((s,) if isinstance(s, Scaling) else tuple(s) for s in (on_a, on_b))
    if a == "b1":
        options.setdefault("op", "xor_popc")
    return Product(OperandCase(a, on_a), OperandCase(b, on_b), options, count, result)


def skewed(align, order="row"):
    return {"layout": Layout(order, align)}


def on(targets, *products, **config):
    """Each product on each target. In "80 (90a)", the second is for thorough runs only.

    Of several such targets a product gets one, unless GEMMC_TEST_ALL_KERNELS is set.
    """
    parameters, extras = [], [word for word in targets.split() if word.startswith("(")]
    for each, word in itertools.product(products, targets.split()):
        is_left_out = word in extras and word != extras[crc32(str(each).encode()) % len(extras)]
        if is_left_out and not os.environ.get("GEMMC_TEST_ALL_KERNELS"):
            continue
        target, marks = f"sm_{word.strip('()')}", [pytest.mark.thorough] * word.startswith("(")
        preset = ["x".join(map(str, v)) if isinstance(v, tuple) else v for v in config.values()]
        name = "-".join(map(str, [target, each, *preset]))
        parameters.append(pytest.param(each, target, config, id=name, marks=marks))
    return parameters


def cases(*groups):
    return pytest.mark.parametrize(("case", "target", "config"), list(itertools.chain(*groups)))
