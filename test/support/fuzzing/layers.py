"""Random functions of several products, with work before, between and after them.

Every value is a small whole number, so each type holds it and NumPy's result is exact.
"""

import itertools
from dataclasses import dataclass
from types import SimpleNamespace

import ml_dtypes
import numpy as np
from support.gathers import picks, take

import gemmc

OPERANDS = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "i8": np.int8,
    "f32": np.float32,
}
WIDTHS = (8, 16, 20, 24, 40, 72)
LEADING = ((), (), (), (2,), (2, 3))


def _pool(x, window, kind):
    *leading, rows, columns = x.shape
    blocks = x.reshape(*leading, rows // window[0], window[0], columns // window[1], window[1])
    return getattr(blocks, kind)((-3, -1))


NUMPY = SimpleNamespace(
    cast=lambda x, dtype: x,
    clip=np.clip,
    where=np.where,
    split=np.split,
    pool=_pool,
    iota=lambda x, axis: np.indices(x.shape)[axis],
    mT=lambda x: x.swapaxes(-1, -2),
    concatenate=np.concatenate,
    unflatten=lambda x, sizes: x.reshape(*x.shape[:-1], *sizes),
    flatten=lambda x: x.reshape(*x.shape[:-2], -1),
    take=np.take_along_axis,
    gather=take,
)
GEMMC = SimpleNamespace(
    cast=lambda x, dtype: x.astype(dtype),
    clip=gemmc.clip,
    where=gemmc.where,
    split=gemmc.split,
    pool=gemmc.pool,
    iota=gemmc.iota,
    mT=lambda x: x.mT,
    concatenate=gemmc.concatenate,
    unflatten=lambda x, sizes: x.unflatten(-1, sizes),
    flatten=lambda x: x.flatten(-2),
    take=gemmc.take_along_axis,
    gather=lambda x, index, axis: x[(..., index, *[slice(None)] * (-1 - axis))],
)


@dataclass
class Layer:
    """Each step is the text of an expression in `v`, the values so far, and `a`, the arguments."""

    arguments: list
    steps: list[str]
    results: list[int]

    def run(self, library, arguments):
        values = []
        for step in self.steps:
            values.append(eval(step, vars(library) | {"v": values, "a": arguments}))
        return values

    def jitted(self, **options):
        def layer(*arguments):
            values = self.run(GEMMC, arguments)
            return tuple(values[result] for result in self.results)

        return gemmc.jit(layer, **options)

    def expected(self):
        return self.run(NUMPY, [each.astype(np.float64) for each in self.arguments])

    def check(self, found):
        values = self.expected()
        for result, array in zip(self.results, found, strict=True):
            np.testing.assert_array_equal(
                array.astype(float), values[result], str(self), strict=True
            )

    def __str__(self):
        shapes = [f"a[{i}]: {x.dtype} {x.shape} {x.strides}" for i, x in enumerate(self.arguments)]
        steps = [f"v[{i}] = {step}" for i, step in enumerate(self.steps)]
        return "\n".join([*shapes, *steps, f"return {self.results}"])


def random_layer(seed, products=2, gathers=False, sums=False, ranges=0):
    random = np.random.default_rng(seed)
    layer = Layer([], [], [])

    def pick(choices):
        return choices[random.integers(len(choices))]

    def argument(shape, dtype=None):
        array = random.integers(-2, 3, shape).astype(
            OPERANDS[dtype or pick(("f16", "bf16", "f32"))]
        )
        if len(shape) == 2 and random.random() < 0.2:
            array = np.asfortranarray(array)
        layer.arguments.append(array)
        return f"a[{len(layer.arguments) - 1}]"

    def index(*shape, among):
        layer.arguments.append(picks(*shape, among=among, dtype=pick((np.int32, np.int64))))
        return f"a[{len(layer.arguments) - 1}]"

    def gather(y, shape):
        axis, count = pick((-2, -2, -1)), pick((1, 6, 20))
        match pick(("own", "own", "input", "vector", "combine", "operand")):
            case "input":
                table = argument((count, shape[-1]) if axis == -2 else (shape[-2], count))
                return f"{y} + gather({table}, {index(shape[axis], among=count)}, {axis})"
            case "vector":
                line = f"gather({argument((count,))}, {index(shape[axis], among=count)}, -1)"
                return f"{y} + {line}{'[:, None]' * (axis == -2)}"
            case "combine" if len(shape) == 2:
                rows = f"gather({y}, {index(count, pick((1, 2, 8)), among=shape[0])}, -2)"
                return f"clip({rows}, -9, 9).{pick(('sum', 'max'))}(1)"
            case "operand":
                table, rows = argument((count, shape[-1])), index(pick(WIDTHS), among=count)
                return f"{operand(y, 'f16')} @ mT(gather({table}, {rows}, -2))"
        return f"gather({y}, {index(count, among=shape[axis])}, {axis})"

    def operand(name, dtype):
        return f"cast(clip({name}, -3, 3), '{dtype}')"

    def product(y, shape):
        dtype, (rows, columns) = pick(tuple(OPERANDS)), shape[-2:]
        alike = [f"v[{i}]" for i, x in enumerate(layer.expected()) if x.shape == shape]
        lhs, width = operand(y, dtype), pick(WIDTHS)
        match pick(("plain", "plain", "plain", "left", "gate", "both")):
            case "left":
                return f"{argument((width, rows), dtype)} @ {lhs}"
            case "gate":
                first, second = (argument((columns, width), dtype) for _ in range(2))
                return f"clip({lhs} @ {first}, 0, 4) * ({lhs} @ {second})"
            case "both":
                return f"{lhs} @ mT({operand(pick(alike), dtype)})"
        return f"{lhs} @ mT({argument((width, columns), dtype)})"

    def sum_of_products(y, shape):
        dtype, columns, width = pick(("bf16", "bf16", "f16")), shape[-1], pick(WIDTHS)
        is_turned = random.random() < 0.7

        def times(lhs, depth):
            if is_turned:
                return f"{lhs} @ mT({argument((width, depth), dtype)})"
            return f"{lhs} @ {argument((depth, width), dtype)}"

        terms = [times(operand(y, dtype), columns)]
        for depth in (pick((8, 16, 72, 136)) for _ in range(pick((1, 1, 2, 4)))):
            match pick(("adapter", "adapter", "argument", "bias")):
                case "adapter":
                    # Only two columns count, so that 16 bits hold the product and its multiples.
                    down = argument((depth, columns), dtype)
                    layer.arguments[-1][:, 1:-1] = 0
                    low = f"cast({operand(y, dtype)} @ mT({down}), '{dtype}')"
                    terms.append(times(low, depth) + pick(("", " * 3", " * -2")))
                case "argument":
                    terms.append(times(argument((*shape[:-1], depth), dtype), depth))
                case "bias":
                    terms.append(argument((width,)))
        return " + ".join(terms[at] for at in random.permutation(len(terms)))

    def work(y, shape):
        (rows, columns), axis = shape[-2:], pick((-1, -1, -2))
        alike = [f"v[{i}]" for i, x in enumerate(layer.expected()) if x.shape == shape]
        kinds = ["bias", "join", "join", "spread", "mask", "turn", "best", "concat"]
        kinds += ["range", "rotate"] * (shape[axis] > 2) + ["heads"] * (not columns % 4)
        kinds += ["halves", "steps", "pool"] * (not rows % 2 and not columns % 2 and y not in cut)
        match kind := pick(kinds):
            case "bias":
                return f"{y} + {argument(pick((shape, (columns,), (rows, 1))))}"
            case "join":
                return f"clip({y}, -4, 4) * clip({pick(alike)}, -4, 4) + {pick(alike)}"
            case "spread":
                reduction = pick(("max", "min", "sum"))
                return f"{y} - clip({y}, -9, 9).{reduction}({axis}, keepdims=True)"
            case "best":
                best = f"{y}.{pick(('argmax', 'argmin'))}({axis}, keepdims=True)"
                return f"{y} + {pick((best, f'take({pick(alike)}, {best}, {axis})'))}"
            case "range":
                return f"{y}[..., {pick(('1:', ':-1', '1:3', '-2:'))}{', :' * (axis == -2)}]"
            case "concat":
                return f"concatenate([{y}, {pick(('', '-'))}{pick(alike)}], {axis})"
            case "rotate":
                return f"{y} + 2 * concatenate(split({y}, [2], {axis})[::-1], {axis})"
            case "heads":
                heads = f"unflatten({y}, {pick(((-1, 4), (2, -1)))})"
                top = pick(("max(-1)[..., None]", "max(-1, keepdims=True)"))
                return f"flatten({heads} - {heads}.{top})"
            case "mask":
                return f"where(iota({y}, -1) < iota({y}, -2) + 3, {y}, 1.0)"
            case "turn" if len(layer.arguments) > 1:
                return f"{operand(f'mT({y})', 'f16')} @ {argument((rows, 16), 'f16')}"
            case "halves":
                return f"split({y}, 2, {axis})[0] - split({y}, 2, {axis})[1]"
            case "steps":
                return f"{y}[..., 1::2] - {y}[..., ::2]"
        return f"pool({y}, {pick(((1, 2), (2, 2)))}, 'max')" if kind == "pool" else f"-{y}"

    cut = set()
    layer.steps.append(
        f"cast({argument((*pick(LEADING), pick((1, 6, 20, 36)), pick(WIDTHS)))}, 'f32')"
    )
    makers = [product] * products + [work] * int(random.integers(1, 5)) + [gather] * 2 * gathers
    makers += [sum_of_products] * sums
    for maker in (makers[at] for at in random.permutation(len(makers))):
        values = layer.expected()
        source = len(values) - 1 if random.random() < 0.8 else int(random.integers(len(values)))
        layer.steps.append(f"cast({maker(f'v[{source}]', values[source].shape)}, 'f32')")
        if "@" not in layer.steps[-1] and (f"v[{source}]" in cut or _cuts(layer.steps[-1])):
            cut.add(f"v[{len(values)}]")
    whole = len(layer.steps) - 1
    for _ in range(ranges):
        layer.steps.append(f"v[{whole}][..., {pick(('1:', ':-1', '2:', ':1'))}]")
        part, shape = f"v[{len(layer.steps) - 1}]", layer.expected()[-1].shape
        if 0 in shape:
            layer.steps.pop()
        elif random.random() < 0.8:
            cut.add(part)
            layer.steps.append(f"cast({work(part, shape)}, 'f32')")
    text = "".join(layer.steps)
    layer.results += [i for i in range(1, len(layer.steps)) if f"v[{i}]" not in text]
    if random.random() < 0.4:
        layer.steps.append(f"clip(v[{pick(layer.results)}], -9, 9).sum({pick((-1, -2, None))})")
        layer.results += [len(layer.steps) - 1]
    layer.results += [int(random.integers(1, len(layer.steps)))] * (random.random() < 0.3)
    return layer


def random_heads(seed):
    """A product whose ranges are cut into heads, with work that its own epilogue can do."""
    random = np.random.default_rng(seed)
    layer = Layer([], [], [])

    def pick(choices):
        return choices[random.integers(len(choices))]

    def argument(*shape, dtype=None):
        dtype = OPERANDS[dtype or pick(("f16", "bf16", "f32"))]
        layer.arguments.append(random.integers(-2, 3, shape).astype(dtype))
        return f"a[{len(layer.arguments) - 1}]"

    def step(text, dtype="f32"):
        layer.steps.append(f"cast({text}, '{dtype}')")
        return f"v[{len(layer.steps) - 1}]"

    def table(length):
        match pick(("vector", "rows", "rows", "range", "gathered", "column")):
            case "vector":
                return argument(length)
            case "range":
                return f"{argument(*rows, 2 * length)}[..., None, {length}:]"
            case "gathered":
                source = argument(5, length)
                layer.arguments.append(picks(*rows, among=5))
                return f"gather({source}, a[{len(layer.arguments) - 1}], -2)[..., None, :]"
            case "column":
                return argument(*rows, 1, 1)
        return f"{argument(*rows, length)}[..., None, :]"

    def work(x):
        half = pick([size for size in (width // 2, width // 2, width // 4, 2) if size < width])
        if half < 2:
            return f"{x} - {x}.max(-1, keepdims=True)"
        low, high = f"{x}[..., :{half}]", f"{x}[..., {half}:{2 * half}]"
        rest = f", {x}[..., {2 * half}:]" * (2 * half < width)
        match pick(("total", "table", "turn", "turn", "pairs")):
            case "total":
                kind = pick(("sum", "max", "min", "mean"))
                return f"{x} - {x}.{kind}(-1, keepdims=True)" + f" * {width}" * (kind == "mean")
            case "table":
                return f"{x} * ({table(width)} + 1)"
            case "turn":
                return f"{x} + concatenate([-{high}, {low}{rest}], -1) * {table(width)}"
        c, s = table(half), table(half)
        return f"concatenate([{low} * {c} - {high} * {s}, {high} * {c} + {low} * {s}{rest}], -1)"

    width, dtype = pick((2, 4, 8, 16, 32, 64, 64, 128, 128)), pick(tuple(OPERANDS))
    rows = (*pick(LEADING[2:]), pick((1, 6, 20, 72)))
    unit, depth = max(width, 64), pick((16, 72, 272))
    ends = np.cumsum([0, *(unit * pick((1, 1, 2, 3)) for _ in range(pick((1, 2, 3))))]).tolist()
    ends[-1] += pick((0, 0, width))
    product = (
        f"{argument(*rows, depth, dtype=dtype)} @ mT({argument(ends[-1], depth, dtype=dtype)})"
    )
    y = step(f"clip(cast({product}, 'f32') + {argument(ends[-1])}, -9, 9)", pick(("f32", "bf16")))
    layer.results += [0] * (random.random() < 0.2)
    for index, (start, stop) in enumerate(itertools.pairwise(ends)):
        x = f"{y}[..., {start}:{stop}]"
        if random.random() < 0.3:
            x = f"unflatten({y}, (-1, {width}))[..., {start // width}:{stop // width}, :]"
        else:
            x = f"unflatten({x}, (-1, {width}))"
        for _ in range(pick((0, 1, 2) if index else (1, 2, 3))):
            x = step(f"clip({work(step(x))}, -99, 99)")
        step(pick((x, x, f"flatten({x})")), pick(("f32", "f16", "bf16", "i8")))
        layer.results.append(len(layer.steps) - 1)
    return layer


def _cuts(step):
    """A combine's rows are a leading axis, which nothing may divide."""
    return any(word in step for word in ("split", "::", "pool", "clip(gather"))
