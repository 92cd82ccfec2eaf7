"""Random epilogue DAGs for hypothesis, whose results are the same however they are compiled.

Every float stays a whole number and every multiplication is exact, so that fusing one with an
addition changes nothing.
"""

import operator
from dataclasses import dataclass

from hypothesis import strategies as st

import gemmc

FLOATS = ("f32", "f16", "bf16", "f64")
TYPES = (*FLOATS, "i32", "i16", "i8", "u8", "bool")
_INTEGER_OPERATORS = ("mul", "floordiv", "mod", "and_", "or_", "xor", "lshift", "rshift")


def _integer(x):
    return x.astype("i32") if x.dtype in FLOATS else x


def _on_integers(op):
    return lambda x, y, _: op(_integer(x), _integer(y))


def _factor(x):
    return gemmc.clip(x, -4000, 4000)


# Each takes three values, and uses those that it needs.
STEPS = {
    "add": lambda x, y, _: x + y,
    "subtract": lambda x, y, _: y - x,
    "multiply-add": lambda x, y, z: _factor(x) * _factor(y) + z,
    "halve": lambda x, y, _: gemmc.round(x * 0.5) + y,
    "distance": lambda x, y, _: gemmc.abs(-x + y),
    "relu": lambda x, y, _: gemmc.relu(x + y),
    "maximum": lambda x, y, _: gemmc.maximum(x, y),
    "clip": gemmc.clip,
    "where": lambda x, y, z: gemmc.where(y, x, z),
    "where-less": lambda x, y, z: gemmc.where(x < y, z, x),
    "at-least": lambda x, y, _: x >= y,
    "unequal": lambda x, y, _: x != y,
    "remainder": lambda x, y, _: _factor(x) % _factor(y),
    **{f"integer-{name}": _on_integers(getattr(operator, name)) for name in _INTEGER_OPERATORS},
    "invert": lambda x, *_: ~_integer(x),
    **{f"as-{dtype}": lambda x, y, _, dtype=dtype: (x + y).astype(dtype) for dtype in TYPES},
}


@dataclass(frozen=True)
class Epilogue:
    """The values are the product, the inputs, the iotas, then one for each step.

    A step is a name in `STEPS` and the positions of three values. A result is a position and a
    type. The first result adds up the product and all that nothing else uses, so that no step is
    dead and no error in the product is masked.
    """

    iotas: tuple[int, ...]
    steps: tuple[tuple[str, int, int, int], ...]
    results: tuple[tuple[int, str], ...]

    def __call__(self, product, inputs):
        values = [product, *inputs, *(gemmc.iota(product, axis) for axis in self.iotas)]
        for name, *positions in self.steps:
            values.append(STEPS[name](*(values[position] for position in positions)))
        used = {position for step in self.steps for position in step[1:3]}
        total = sum((v for i, v in enumerate(values) if i and i not in used), product)
        (_, first_type), *others = self.results
        return total.astype(first_type), *(values[i].astype(dtype) for i, dtype in others)


@st.composite
def epilogues(draw, inputs, rank):
    iotas = draw(st.lists(st.integers(-rank, -1), max_size=2, unique=True))
    count = 1 + inputs + len(iotas)
    from_product, steps = [0], []
    for position in range(count, count + draw(st.integers(0, 6))):
        anything = st.integers(0, position - 1)
        # A step may also combine inputs alone, such as a row with a column.
        x = draw(st.sampled_from(from_product) | anything)
        steps.append((draw(st.sampled_from(sorted(STEPS))), x, draw(anything), draw(anything)))
        if x in from_product:
            from_product.append(position)
    first = 0, draw(st.sampled_from((*FLOATS, "i32")))
    other = st.tuples(st.sampled_from(from_product[::-1]), st.sampled_from(TYPES))
    return Epilogue(tuple(iotas), tuple(steps), (first, *draw(st.lists(other, max_size=2))))
