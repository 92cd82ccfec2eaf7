"""Keeps an integer product from wrapping on its way to a float, or to any other type.

A function sees such a product as i32, and as in NumPy it may wrap while it stays one. Whether it
can depends on K, which a trace does not know, so the problem is adjusted once K is known.
"""

from __future__ import annotations

from dataclasses import replace

from gemmc.dialect.plan.workload import longest_i32_sum
from gemmc.dialect.rules.axes import rule_of
from gemmc.dialect.rules.graph import ARGUMENT, CONVERT, GROUPED_MATMUL, MATMUL
from gemmc.frontend.specialize.problem import AttributeValue, Problem, ProblemStep

_PRODUCTS = (MATMUL, GROUPED_MATMUL)


def with_exact_sums(problem: Problem, depth: int) -> Problem:
    """Sums in i64 if i32 could wrap at K = `depth`. Otherwise the kernel refuses such a K."""
    products = {
        number: step
        for number, step in enumerate(problem.steps)
        if step.op in _PRODUCTS and step.dtype == "i32" and "acc" not in dict(step.attributes)
    }
    sums, is_converted = set(products), False
    for number, step in enumerate(problem.steps):
        if sums.isdisjoint(_values(step)):
            continue
        if step.dtype == "i32":
            sums.add(number)
        else:
            is_converted = True
    if not is_converted:
        return problem
    lhs, rhs = (_stored_type(problem, x) for x in next(iter(products.values())).operands[:2])
    if depth > longest_i32_sum(lhs, rhs):
        return _in_i64(problem, sums)
    steps = list(problem.steps)
    for number, step in products.items():
        steps[number] = step._replace(attributes=(*_without_exact(step), ("exact", True)))
    return replace(problem, steps=tuple(steps))


def _in_i64(problem: Problem, sums: set[int]) -> Problem:
    """The steps in `sums` compute in i64. Of those that are results, the low bits are stored."""
    steps: list[ProblemStep] = []
    sites = []
    renumbered: dict[int, int] = {}

    def add(step: ProblemStep, origin: int) -> int:
        steps.append(step)
        sites.append(problem.sites[origin])
        return len(steps) - 1

    def cast(op: str, dtype: str, number: int) -> int:
        return add(
            ProblemStep(op, dtype, problem.steps[number].rank, (renumbered[number],)), number
        )

    for number, step in enumerate(problem.steps):
        operands = [renumbered[operand] for operand in step.operands]
        if not sums.isdisjoint(_values(step)):
            if (step.op, step.dtype) == (CONVERT, "i64"):
                renumbered[number] = operands[0]
                continue
            for index, operand in enumerate(_values(step)):
                if operand not in sums and problem.steps[operand].dtype == "i32":
                    operands[index] = cast(CONVERT, "i64", operand)
        if step.op in _PRODUCTS:
            step = step._replace(attributes=_without_exact(step))
        dtype = "i64" if number in sums else step.dtype
        renumbered[number] = add(step._replace(dtype=dtype, operands=tuple(operands)), number)
    results = [
        cast("arith.trunci", "i32", x) if x in sums else renumbered[x] for x in problem.results
    ]
    return replace(problem, steps=tuple(steps), results=tuple(results), sites=tuple(sites))


def _values(step: ProblemStep) -> tuple[int, ...]:
    """The operands that the epilogue computes with. Most others only lend a shape."""
    return () if step.op in _PRODUCTS else step.operands[: rule_of(step.op).reads]


def _without_exact(product: ProblemStep) -> tuple[tuple[str, AttributeValue], ...]:
    return tuple(pair for pair in product.attributes if pair[0] != "exact")


def _stored_type(problem: Problem, operand: int) -> str:
    while problem.steps[operand].op != ARGUMENT:
        operand = problem.steps[operand].operands[0]
    return problem.steps[operand].dtype
