"""Random linalg programs around products: many fit a kernel, and many only look as if they did."""

import random

from support.ir.linalg_text import Function

LOOPS = "pqrstuvw"


def random_program(seed):
    """The function, and its text."""
    writer = _Writer(random.Random(seed))
    return writer.function, writer.write()


class _Writer:
    def __init__(self, choices):
        self.random = choices
        self.function = Function()
        self.is_dynamic = choices.random() < 0.3
        self.values = []

    def write(self):
        self.values.append(self.first_product())
        steps = [self.unary, self.side, self.side, self.pair, self.view, self.view, self.slices]
        steps += [self.reduce, self.normalise, self.count, self.sibling, self.next_product]
        for _ in range(self.random.randrange(6)):
            x = self.values[-1] if self.random.random() < 0.8 else self.random.choice(self.values)
            self.values.append((x.shape and self.random.choice(steps)(x)) or x)
        extra = self.random.sample(self.values, self.random.random() < 0.3)
        return self.function.text(self.values[-1], *extra)

    def input(self, shape, views=2):
        """A tensor of that shape, which may be a view of an argument or computed from one."""
        f, rank, kind = self.function, len(shape), self.random.randrange(8) if views else None
        dim = self.random.randrange(rank) if rank else None
        if kind == 0 and rank > 1:
            order = self.random.sample(range(rank), rank)
            source = self.input([shape[order.index(d)] for d in range(rank)], views - 1)
            return f.transpose(source, order)
        if kind == 1 and 0 < rank < 5:
            source = self.input(
                [*shape[:dim], *self.parts(shape[dim]), *shape[dim + 1 :]], views - 1
            )
            return f.collapse(source, _merging(rank + 1, dim))
        if kind == 2 and rank > 1:
            dim = min(dim, rank - 2)
            merged = [*shape[:dim], shape[dim] * shape[dim + 1], *shape[dim + 2 :]]
            return f.expand(self.input(merged, views - 1), dim, shape[dim : dim + 2])
        if kind == 3:
            return f.map("arith.mulf a, b : f32", self.input(shape, views - 1), self.spread(shape))
        hidden = [d for d in range(rank) if self.is_dynamic and shape[d] > 1 and self.coin()]
        if kind == 4:
            return f.cast("extf", f.argument(shape, "f16", tuple(hidden)), "f32")
        return f.argument(shape, "f32", tuple(hidden))

    def spread(self, shape):
        """An input that broadcasts to a shape."""
        kept = shape[self.random.randrange(len(shape) + 1) if self.coin() else 0 :]
        return self.input([size if self.random.random() < 0.7 else 1 for size in kept], 1)

    def coin(self):
        return self.random.random() < 0.5

    def parts(self, size):
        outer = self.random.choice([n for n in range(1, size + 1) if size % n == 0])
        return outer, size // outer

    def first_product(self):
        pick = self.random.choice
        batch, m, n, k = (
            pick(["", "", "g"]),
            pick(["m", "m", "ml", ""]),
            pick(["n", "n", "no"]),
            pick(["k", "k", "kj"]),
        )
        self.sizes = {loop: pick([1, 2, 3, 4, 4, 6, 8]) for loop in "gmlnokj"}
        subscripts = [batch + m + k, pick([batch, ""]) + pick([k + n, n + k]), batch + m + n]
        self.subscripts = [
            "".join(self.random.sample(s, len(s))) if self.random.random() < 0.2 else s
            for s in subscripts
        ]
        self.lhs = self.input([self.sizes[loop] for loop in self.subscripts[0]])
        return self.product()

    def product(self):
        _, rhs, result = ([self.sizes[loop] for loop in s] for s in self.subscripts)
        outs = self.input(result) if self.random.random() < 0.2 else None
        return self.function.product(
            "{},{}->{}".format(*self.subscripts), self.lhs, self.input(rhs), outs
        )

    def sibling(self, x):
        y = self.product()
        return self.function.map("arith.subf a, b : f32", x, y) if x.shape == y.shape else y

    def next_product(self, x):
        loops = LOOPS[: len(x.shape)]
        w = self.input([x.shape[-1], 4])
        return self.function.product(f"{loops},{loops[-1]}z->{loops[:-1]}z", x, w)

    def unary(self, x):
        return self.function.map("math.absf a : f32; arith.addf t0, a : f32", x)

    def side(self, x):
        return self.function.map("arith.subf a, b : f32", x, self.spread(x.shape))

    def pair(self, x):
        y = self.random.choice([y for y in self.values if y.shape == x.shape])
        return self.function.map("arith.subf a, b : f32; arith.addf t0, a : f32", x, y)

    def count(self, x):
        index = f"linalg.index {self.random.randrange(len(x.shape))} : index"
        casts = "arith.index_cast t0 : index to i64; arith.sitofp t1 : i64 to f32"
        return self.function.map(f"{index}; {casts}; arith.addf t2, a : f32", x)

    def view(self, x):
        rank, kind = len(x.shape), self.random.randrange(3)
        dim = self.random.randrange(rank)
        if kind == 0 and rank < 6:
            return self.function.expand(x, dim, self.parts(x.shape[dim]))
        if kind == 1 and dim + 1 < rank:
            return self.function.collapse(x, _merging(rank, dim))
        return self.function.transpose(x, self.random.sample(range(rank), rank))

    def slices(self, x):
        dim = self.random.randrange(len(x.shape))
        size, count = self.parts(x.shape[dim])
        step = self.random.choice([1, count])

        def part():
            offset = self.random.randrange(x.shape[dim] - (size - 1) * step)
            aligned = offset - offset % size if step == 1 and self.random.random() < 0.8 else offset
            return self.function.slice(x, dim, aligned, size, step)

        return self.function.map("arith.subf a, b : f32", part(), part())

    def reduce(self, x, gone=None):
        loops = LOOPS[: len(x.shape)]
        gone = self.random.choice(["", "0"]) if gone is None else gone
        kept = "".join(loop if self.coin() else gone for loop in loops)
        op = self.random.choice(["addf", "maximumf", "minimumf"])
        return self.function.reduce(f"{loops}->{kept}", x, op)

    def normalise(self, x):
        return self.function.map("arith.subf a, b : f32", x, self.reduce(x, gone="0"))


def _merging(rank, dim):
    return [[d, d + 1] if d == dim else [d] for d in range(rank) if d != dim + 1]


def random_sum(seed):
    """A function that adds products of f16 or bf16, adapters and biases in some order."""
    choices, f = random.Random(seed), Function()
    element, rows, columns = choices.choice(["bf16", "bf16", "f16"]), choices.choice([2, 4]), 8

    def product(lhs, width):
        rhs = f.argument((lhs.shape[1], width), element)
        if choices.random() < 0.15:
            rhs = f.transpose(f.argument(rhs.shape[::-1], element), (1, 0))
        return f.named("matmul", [lhs, rhs], (rows, width))

    def term(kind):
        x = f.argument((rows, choices.choice([8, 16, 24, 4])), element)
        if kind == "bias":
            return f.argument((rows, columns))
        if kind == "plain":
            return product(x, columns)
        # A power of two, so that it rounds alike on either side of the cast.
        change = product(f.cast("truncf", product(x, 8), element), columns)
        return f.map("arith.constant 2.0 : f32; arith.mulf a, t0 : f32", change)

    kinds = choices.choices(["plain", "adapter", "bias"], k=choices.randrange(1, 5))
    terms = [term(kind) for kind in ("plain", *kinds)]
    while terms[1:]:
        choices.shuffle(terms)
        terms.append(f.map("arith.addf a, b : f32", terms.pop(), terms.pop()))
    return f, f.text(terms[0])
